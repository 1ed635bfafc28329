"""The archive that travels to the nodes, and what a task gets from it."""

import ast
import inspect
import io
import marshal
import os
import shutil
import subprocess
import sys
import zipfile
from types import CodeType

import pytest
from support import ROOT

from zoo_cluster import __version__
from zoo_cluster.node import bundle, loader

USERS_MODULE = """
import pickle, sys
import zoo_cluster
from zoo_cluster import *
from zoo_cluster import RayContext, attach
from zoo_cluster.process import ProcessMonitor
from zoo_cluster.spark import MAX_NUM_WORKER_NODES, setup_ray_cluster

def train(ctx: RayContext | None = None, nodes=MAX_NUM_WORKER_NODES):
    return isinstance(ctx, RayContext)

assert not train()
assert pickle.loads(pickle.dumps(RayContext)) is RayContext
for shipped in (membership, get_storage, Evacuate, HeadLostError, Membership, NodeState, Status):
    assert "code.zip" in sys.modules[shipped.__module__].__file__, shipped
"""


@pytest.fixture(scope="module")
def files():
    return zipfile.ZipFile(io.BytesIO(bundle.archive()))


@pytest.fixture
def on_a_node(tmp_path):
    """Gives a function that runs code with the archive first on its path, and then only the given folders."""
    (tmp_path / "code.zip").write_bytes(bundle.archive())

    def on_a_node(code, *folders, flags="-S"):
        env = {"PYTHONPATH": os.pathsep.join(map(str, [tmp_path / "code.zip", *folders]))}
        ended = subprocess.run([sys.executable, flags, "-c", code], env=env, cwd="/", capture_output=True, text=True)
        return ended.stdout + ended.stderr

    return on_a_node


def test_the_archive_is_small_and_holds_only_what_is_shipped(files):
    assert len(bundle.archive()) < 600_000
    assert [name for name in files.namelist() if "/" not in name] == ["sitecustomize.py"]
    parts = {name.split("/")[1] for name in files.namelist() if "/" in name}
    assert parts == {"__init__.pyc", *(name.partition(".")[0] for name in bundle.SHIPPED)}
    assert "zoo_cluster/data/frames/transfer.pyc" not in files.namelist()
    for name in set(bundle.SHIPPED) - {"environment.sitecustomize"}:
        stem = f"zoo_cluster/{name.replace('.', '/')}"
        assert {f"{stem}.pyc", f"{stem}/__init__.pyc"} & set(files.namelist()), name


def lines_of(code):
    return [line for start, end, line in code.co_lines() for _ in range(start, end)]


def lost_constants(whole, packed):
    assert packed.co_code == whole.co_code  # so every assert is there
    assert lines_of(packed) == lines_of(whole)
    for before, after in zip(whole.co_consts, packed.co_consts, strict=True):
        if isinstance(before, CodeType):
            yield from lost_constants(before, after)
        elif before != after:
            yield inspect.cleandoc(before)


@pytest.mark.corner
def test_the_bytecode_keeps_its_lines_and_every_constant_but_the_docstrings(files):
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    for name in (name for name in files.namelist() if name.endswith(".pyc")):
        tree = ast.parse((ROOT / name.removesuffix("c")).read_text())
        docstrings = {ast.get_docstring(node) for node in ast.walk(tree) if isinstance(node, documented)}
        packed = marshal.loads(files.read(name)[loader.PYC_HEADER_BYTES :])
        assert set(lost_constants(compile(tree, name, "exec"), packed)) == docstrings - {None}, name


@pytest.mark.parametrize("use", ["RayContext()", "RayContext.get()", "attach('team')", "setup_ray_cluster(2)"])
def test_a_users_module_imports_on_a_bare_node_and_a_drivers_name_explains_itself(on_a_node, use):
    said = on_a_node(f"{USERS_MODULE}\nprint('imported')\n{use}")
    assert said.startswith("imported"), said
    assert "ClusterError: " in said
    assert f"install zoo_cluster {__version__} on the executors" in said


def test_an_installed_copy_supplies_the_rest_if_it_is_the_same_release(on_a_node, tmp_path):
    code = f"{USERS_MODULE}\nprint(RayContext(num_ray_nodes=2) and 'made')"
    assert on_a_node(code, flags="-s") == "made\n"  # as this checkout is installed
    copy = shutil.copytree(ROOT / "zoo_cluster", tmp_path / "site/zoo_cluster")
    assert on_a_node(code, copy.parent) == "made\n"
    (copy / "wire/__init__.py").write_text("RELEASE = '0.0.1'")
    assert "RayContext is not in the part of zoo_cluster that is shipped" in on_a_node(code, copy.parent)
    shutil.rmtree(copy / "wire")
    assert "RayContext is not in the part of zoo_cluster that is shipped" in on_a_node(code, copy.parent)
