import re
import subprocess
import sys
from importlib import import_module

import pytest
from support import ROOT

import zoo_cluster
from zoo_cluster import cli
from zoo_cluster.cli.demo import count_primes
from zoo_cluster.wire import settings

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]


def test_every_exported_name_can_be_loaded():
    assert "RayContext" in zoo_cluster.__all__
    for name in zoo_cluster.__all__:
        assert getattr(zoo_cluster, name).__name__ == name


@pytest.mark.parametrize(("low", "high", "primes"), [(0, 2, 0), (0, 100, 25), (100, 200, 21), (49, 50, 0)])
def test_the_demo_counts_primes(low, high, primes):
    assert count_primes(low, high) == primes


def test_the_manual_lists_every_setting_as_it_is_defined():
    table = subprocess.check_output([sys.executable, ROOT / "scripts/settings_table.py"], text=True)
    assert table in (ROOT / "docs/settings.md").read_text()


def test_the_api_reference_is_made_from_todays_docstrings():
    reference = subprocess.check_output([sys.executable, ROOT / "scripts/api_reference.py"], text=True)
    assert reference == (ROOT / "docs/api.md").read_text()


def test_links_in_the_manual_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                assert anchor in anchors_in(path), (page, target)


def test_no_example_escapes_the_tests_that_run_them():
    assert [page for page in PAGES if re.search(r"(?m)^```(py|python3|pycon)$", page.read_text())] == []


def anchors_in(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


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


def test_every_subcommand_has_its_function():
    (commands,) = [action.choices for action in cli.parser()._actions if isinstance(action.choices, dict)]
    for name, command in commands.items():
        module = import_module(f"zoo_cluster.cli.{command.get_default('module')}")
        assert callable(getattr(module, name.replace("-", "_")))
