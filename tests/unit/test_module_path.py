"""A node imports the same copy of a library as the process that starts it."""

import subprocess
import sys

import pytest
from support import ROOT

ASK_BOTH = """
import os, subprocess, sys
sys.path.insert(0, {root!r})
{setup}
from zoo_cluster.node import executor
code = "import library, only_there; print(library.COPY)"
exec(code)
subprocess.run([sys.executable, "-c", code], env=executor.environment([]), check=True)
print("site-packages" in executor.environment([])["PYTHONPATH"])
"""


@pytest.mark.parametrize(
    ("pth", "setup", "expected"),
    [
        ("{other}", "", "site site False"),
        ("import site; site.addsitedir({other!r})", "", "site site False"),
        ("", "sys.path.append({other!r})", "site site True"),
        ("", "sys.path.insert(0, {other!r})", "other other False"),
    ],
    ids=["named in a .pth file", "added by a .pth file's code", "appended", "put first"],
)
def test_a_folder_keeps_its_side_of_site_packages(tmp_path, pth, setup, expected):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    site_packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    (other := tmp_path / "other").mkdir()
    (site_packages / "library.py").write_text("COPY = 'site'")
    (site_packages / "other.pth").write_text(pth.format(other=str(other)))
    (other / "library.py").write_text("COPY = 'other'")
    (other / "only_there.py").touch()
    script = ASK_BOTH.format(root=str(ROOT), setup=setup.format(other=str(other)))
    printed = subprocess.check_output([tmp_path / "venv/bin/python", "-uc", script], cwd=tmp_path, text=True)
    assert printed.split() == expected.split()
