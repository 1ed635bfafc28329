"""scripts/check_imports.py, and what the package loads."""

import itertools
import runpy
import subprocess
import sys

import pytest
from support import ROOT

SCRIPT = ROOT / "scripts/check_imports.py"
LAYERS = ["data", "driver", "controller", "view", "storage", "node", "wire"]
OTHER_MODULES = ["__init__", "context", "cli/x", "controller/core/fleet", "node/ray/x", "node/linux/x"]


@pytest.fixture
def problems_with(tmp_path):
    """Checks a package that has an empty module `x` in every layer, and the given files."""
    problems = runpy.run_path(str(SCRIPT))["problems"]
    package = tmp_path / "zoo_cluster"

    def problems_with(files):
        empty = [*OTHER_MODULES, *(f"{layer}/x" for layer in LAYERS)]
        for name, text in {**dict.fromkeys(empty, ""), **files}.items():
            path = package / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return "\n".join(problems(package))

    return problems_with


def test_imports_go_down_the_layers_and_never_up(problems_with):
    for upper, lower in itertools.pairwise(LAYERS):
        found = problems_with({f"{lower}/x": f"from ..{upper} import x"})
        assert f"{lower} may not import {upper}.x, which is in a higher layer" in found
        assert problems_with({f"{upper}/x": "from ..wire import x"}) == ""


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("cli/a", "from ..context import RayContext"),
        ("controller/a", "from ..node.linux import x"),
        ("controller/core/a", "from .fleet import Fleet"),
        ("driver/ray/a", "from ray._private import node; node._jvm"),
        ("driver/a", "import ray; self._raylet = None"),
    ],
)
def test_an_allowed_import_passes(problems_with, file, text):
    assert problems_with({file: text}) == ""


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("wire/a", "from .. import context", "a.py:1: wire may not import context"),
        ("wire/a", "from .. import __version__", "wire may not import the package"),
        ("context", "from .cli import x", "top level may not import cli.x"),
        ("node/a", "def f():\n    import zoo_cluster.view.x", "a.py:2: node may not import view.x"),
        ("controller/a", "from ..node.ray.x import y", "controller may not import node.ray.x"),
        ("controller/a", "import ray.util", "controller may not import ray.util"),
        ("controller/core/a", "from pyspark import sql", "controller may not import pyspark.sql"),
        ("controller/core/a", "from ...node.linux import x", "controller.core may not import node.linux.x"),
        ("controller/a", "from .core.fleet import Node", "may import controller.core.fleet"),
        ("node/a", "from ray._private import node", "only adapters may import ray._private.node"),
        ("driver/a", "sc._jvm", "only adapters may use _jvm"),
        ("driver/a", "ray._raylet.GcsClient", "only adapters may use _raylet"),
        ("driver/a", "from ..wire.gone import x", "there is no module wire.gone"),
        ("extras/a", "", "the folder extras is not one of the layers"),
    ],
)
def test_a_forbidden_import_is_named(problems_with, file, text, said):
    assert said in problems_with({file: text})


@pytest.mark.parametrize(
    "closing_import",
    ["from . import a", "def f():\n    from .a import g", "if TYPE_CHECKING:\n    import zoo_cluster.view.a"],
)
def test_a_circle_is_named(problems_with, closing_import):
    files = {"view/a": "from . import b", "view/b": "from .c import f", "view/c": ""}
    assert problems_with(files) == ""
    files["view/c"] = closing_import
    assert problems_with(files) == "a circle of imports: view.a -> view.b -> view.c -> view.a"


def test_what_is_shipped_imports_only_what_is_shipped(problems_with):
    files = {"node/bundle": "SHIPPED = ('wire', 'data.task')", "data/task": "from ..wire import x"}
    assert problems_with(files) == ""
    files["data/task"] = "from . import x"
    assert "data.task is shipped to the nodes, and data.x is not" in problems_with(files)


def test_the_exit_status_tells_of_a_problem(problems_with, tmp_path):
    command = [sys.executable, SCRIPT, tmp_path / "zoo_cluster"]
    problems_with({})
    assert subprocess.run(command).returncode == 0
    problems_with({"wire/x": "from ..view import x"})
    assert subprocess.run(command).returncode == 1


@pytest.mark.parametrize(
    "code",
    [
        "from zoo_cluster import *; import zoo_cluster.cli",
        "from zoo_cluster import RayContext; RayContext(num_ray_nodes=2)",
        "from zoo_cluster.process import session_execute; session_execute('true')",
        "import zoo_cluster.node.entry, zoo_cluster.node.task, zoo_cluster.node.executor_jobs",
    ],
)
def test_no_library_is_loaded_before_it_is_needed(code):
    report = "import sys; print({'ray', 'pyspark', 'psutil', 'javaproperties'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", f"{code}; {report}"], text=True) == "set()\n"
