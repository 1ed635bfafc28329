"""What counts as a program's own code, and when its workers are out of date."""

import importlib
import json
import os
import signal
import socket
import sys
from contextlib import ExitStack

import pytest
from support.libraries import install, write

from zoo_cluster import ConfigError
from zoo_cluster.environment import installed, own_files
from zoo_cluster.environment.own_modules import OwnModuleSearch
from zoo_cluster.environment.program import Program
from zoo_cluster.node.ray.copied_variables import without_this_host
from zoo_cluster.wire.specs import ClusterSpec


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A script's folder, and after it a folder of libraries."""
    monkeypatch.syspath_prepend(install(tmp_path / "site", "library"))
    monkeypatch.syspath_prepend(write(tmp_path / "project", {"helper.py": "N = 1"}))
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "project"
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(installed.attributes_of(module).get("__spec__")):
            del sys.modules[name]


@pytest.fixture
def program(project):
    with ExitStack() as undo:
        program = Program(ClusterSpec("c", [], 0, "", environment="auto"), lambda: None)
        program.serve_itself(socket.create_server(("127.0.0.1", 0)), "127.0.0.1", print, undo)
        program.watch_imports(undo)
        program.begin_job()
        yield program


def find(program, name):
    return program._own_source._find_module(program.current().id, name)


def test_own_modules_are_those_that_an_import_would_find_outside_the_libraries(project):
    files = [
        "package/__init__.py",
        "package.py",
        "utils/deep/tool.py",
        "library/notes.py",
        "json/x.py",
        "results/1.csv",
    ]
    write(project, dict.fromkeys([*files, "colorsys.py", ".secret.py", "pyspark/__init__.py"], ""))
    found = OwnModuleSearch().find()
    assert {name: paths for name, paths in found.items() if str(project.parent) in paths[0]} == {
        "helper": [f"{project}/helper.py"],
        "colorsys": [f"{project}/colorsys.py"],
        "package": [f"{project}/package"],
        "utils": [f"{project}/utils"],
    }


def test_an_editable_install_and_a_module_whose_folder_has_left_the_path_are_own_too(project, tmp_path, monkeypatch):
    source = write(tmp_path / "source", {"edited/__init__.py": "", "gone.py": ""})
    metadata = {"direct_url.json": json.dumps({"dir_info": {"editable": True}}), "top_level.txt": "edited\n"}
    write(tmp_path / "site/other_name-1.dist-info", metadata)

    class Finder:
        def find_spec(self, name, *_):
            return importlib.machinery.PathFinder.find_spec(name, [str(source)])

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder()])
    importlib.import_module("gone")
    found = OwnModuleSearch().find()
    assert (found["edited"], found["gone"]) == ([f"{source}/edited"], [f"{source}/gone.py"])


CHANGES = {
    "nothing": (lambda project: None, False),
    "an edit alone": (lambda project: write(project, {"helper.py": "N = 22"}), False),
    "new results": (lambda project: write(project, {"run_2/scores.csv": "", "log.txt": ""}), False),
    "a library's import": (lambda project: importlib.import_module("library"), False),
    "a reload": (lambda project: importlib.reload(sys.modules["helper"]), True),
    "a new module": (lambda project: write(project, {"second.py": ""}), True),
    "a new folder on the path": (lambda project: sys.path.append(str(write(project / "a b", {"far.py": ""}))), True),
    "an install": (lambda project: install(project.parent / "site", "later"), True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_only_what_outdates_workers_makes_a_revision(project, program, change):
    for path in (project / "helper.py", project, project.parent / "site"):
        os.utime(path, (5, 5))  # or the change could fall into the same tick of the clock
    importlib.import_module("helper")
    before = program.current()
    make_change, is_revised = CHANGES[change]
    make_change(project)
    assert program.current().revision == before.revision + is_revised
    assert program.current().revision == before.revision + is_revised


def test_a_reload_is_not_lost_to_an_interrupt(project, program, monkeypatch):
    helper = importlib.import_module("helper")
    before = program.current()
    importlib.reload(helper)
    with monkeypatch.context() as interrupted, pytest.raises(KeyboardInterrupt):
        interrupted.setattr(program, "_tell_source", lambda _: signal.default_int_handler(signal.SIGINT, None))
        program.current()
    assert program.current().revision == before.revision + 1


def test_a_submit_searches_nothing_and_wakes_no_lazy_module(project, program, monkeypatch):
    write(project, {"lazy.py": "raise ImportError('woken')"})
    metadata = {"direct_url.json": '{"dir_info": {"editable": true}}', "top_level.txt": "helper"}
    write(project.parent / "site/helper-1.dist-info", metadata)
    spec = importlib.machinery.PathFinder.find_spec("lazy", [str(project)])
    spec.loader = importlib.util.LazyLoader(spec.loader)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lazy", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["lazy"])
        current = program.current()
        patch.setattr(program, "search", None)
        assert program.current() is current


def test_a_module_comes_with_the_files_in_its_package_and_no_others(project, program):
    inside = ["pack/__init__.py", "pack/data/table.csv"]
    others = ["pack/.env", "pack/.git/config", "pack/__pycache__/x.pyc", "beside.csv", "utils/tool.py", "utils/big.csv"]
    write(project, dict.fromkeys(inside + others, "#"))
    (project / "pack/loop").symlink_to("loop")
    os.utime(project, (5, 5))

    def files(name):
        return [entry.name for entry in program._own_source._contents_of(find(program, name).key) if entry.size]

    assert (files("pack"), files("helper"), files("utils.tool")) == (inside, ["helper.py"], ["tool.py"])
    assert find(program, "utils").key is None
    assert [find(program, name) for name in ("utils.big", "utils./etc", "library", "beside")] == [None] * 4


def test_a_large_package_is_refused_with_its_largest_files(project, program):
    write(project, {"pack/__init__.py": "", "pack/small.bin": bytes(2**21), "pack/huge.bin": ""})
    os.truncate(project / "pack/huge.bin", own_files.MAX_PACKAGE_BYTES)
    os.utime(project, (5, 5))
    found = find(program, "pack")
    assert found.key is None
    assert "limit is 100 MB. Its largest files are pack/huge.bin (95 MiB), pack/small.bin (2 MiB)." in found.refusal


@pytest.mark.parametrize(
    ("path", "error", "said"),
    [
        ("nothing", FileNotFoundError, "project/nothing"),
        ("/dev/null", OSError, "neither a file nor a folder"),
        ("hdfs://lab/model", OSError, "needs Spark's connector"),
        ("/", ConfigError, "whole disk"),
        ("", ConfigError, "not ''"),
        (7, ConfigError, "not 7"),
    ],
)
def test_add_file_refuses_at_once_what_it_cannot_offer(program, path, error, said):
    with pytest.raises(error, match=said):
        program.add_file(path)


def test_an_added_file_is_its_own_path_in_the_driver(project, program):
    added = program.add_file(f"../{project.name}/")
    assert (os.fspath(added), str(added / "helper.py")) == (str(project), f"{project}/helper.py")
    assert ((added / "helper.py").read_text(), hasattr(added, "read")) == ("N = 1", False)
    assert repr(added / "a") == f"<added file {project}/a>"


def test_a_copy_of_the_environment_loses_only_what_is_of_this_host_and_unchanged():
    own = {"PATH": "/a", "HOME": "/b", "CUDA_VISIBLE_DEVICES": "", "HF_TOKEN": "t", "RAY_DATA_X": "1", "LANG": "C"}
    ours = {"RAY_AUTH_TOKEN": "secret", "RAY_RAYLET_PID": "7", "RAY_grpc_keepalive_time_ms": "1"}
    kept = {"HF_TOKEN": "t", "RAY_DATA_X": "1", "LANG": "C"}
    assert without_this_host(own | ours, own | ours) == without_this_host(own, own | ours) == kept
    assert without_this_host(own | {"HOME": "/c"}, own) == kept | {"HOME": "/c"}
    assert without_this_host({"PATH": "/a"}, own) == {"PATH": "/a"}
