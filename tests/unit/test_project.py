import re
import subprocess
import sys

import pytest
from support import ROOT

import zoo_cluster
from zoo_cluster import cli
from zoo_cluster.model import settings


def test_importing_the_package_loads_neither_ray_nor_pyspark():
    script = (
        "import sys; from zoo_cluster import *; import zoo_cluster.cli; print({'ray', 'pyspark'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    assert "RayContext" in zoo_cluster.__all__


@pytest.mark.parametrize(
    ("file", "line", "allowed"),
    [
        ("policy/a.py", "from ..model import x", True),
        ("policy/a.py", "from ..system import x", False),
        ("driver/a.py", "import zoo_cluster.view.card", False),
        ("model/a.py", "from .. import context", False),
        ("agent/a.py", "from ray._private import node", False),
    ],
)
def test_the_import_check_tells_right_from_wrong(tmp_path, file, line, allowed):
    (path := tmp_path / "zoo_cluster" / file).parent.mkdir(parents=True)
    path.write_text(line)
    checked = subprocess.run(
        [sys.executable, ROOT / "scripts/check_imports.py", tmp_path / "zoo_cluster"], capture_output=True
    )
    assert (checked.returncode == 0) == allowed


def test_the_manual_lists_every_setting_as_it_is_defined():
    table = subprocess.check_output([sys.executable, ROOT / "scripts/settings_table.py"], text=True)
    assert table in (ROOT / "docs/settings.md").read_text()


def test_links_in_the_manual_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (path := page.parent / target if target else page).exists(), (page, target)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
                for title in re.findall(r"(?m)^#+ (.*)", path.read_text())
            ]


@pytest.mark.parametrize("name", ["local", "standalone", "yarn", "kubernetes"])
def test_templates_are_valid_with_their_suggestions_too(name):
    text = (ROOT / f"conf/{name}.conf").read_text().replace("#spark.", "spark.")
    assert settings.merge(settings.from_file(text.encode(), name)) != settings.Settings()


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("run --help", 0, "--lease-ttl"),
        ("status -c nothing", 3, "No cluster 'nothing'"),
        ("scale 3:1", 2, "backwards"),
        ("run --lease-tl=3 x.py", 2, "Did you mean --lease-ttl"),
        ("run --lease-ttl soon x.py", 2, "'soon' is not a time"),
        ("run missing.py", 2, "no script missing.py"),
        ("demo --env A", 2, "KEY=VALUE"),
    ],
)
def test_the_command_explains_itself(capsys, words, status, said):
    with pytest.raises(SystemExit) as ended:
        sys.exit(cli.main(words.split()))
    assert ended.value.code == status
    assert said in "".join(capsys.readouterr())
