"""A node outlives its session's folder, even if its Python came as an archive there."""

import os
import subprocess
import sys

from support import ROOT

AGENT = """
import os, shutil, subprocess, sys
from zoo_cluster.node import session_folder
from zoo_cluster.node.linux.node_dir import NodeDir
folder = os.getcwd()
node_dir = NodeDir(sys.argv[1])
session_folder.leave(node_dir)
shutil.rmtree(folder)
subprocess.run([sys.executable, "-c", "import installed, shipped; print(open('link').read())"], check=True)
node_dir.remove()
"""


def test_the_python_the_modules_and_the_files_stay_until_the_node_ends(tmp_path):
    folder = tmp_path / "executor/session"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    (next(folder.glob("env/lib/*/site-packages")) / "installed.py").touch()
    (folder / "modules").mkdir()
    (folder / "modules/shipped.py").touch()
    (folder / "table").write_text("rows")
    (folder / "link").symlink_to(folder / "table")
    (tmp_path / "node").mkdir()
    env = os.environ | {"SPARK_JOB_ARTIFACT_UUID": "session", "PYTHONPATH": f"{ROOT}:{folder}/modules"}
    command = [folder / "env/bin/python", "-c", AGENT, tmp_path / "node"]
    assert subprocess.check_output(command, cwd=folder, env=env, text=True) == "rows\n"
    assert list(tmp_path.rglob("*")) == [tmp_path / "executor"]
