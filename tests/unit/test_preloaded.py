"""A fork of the server of `preload` behaves as if it had made the imports itself, or there is no fork."""

import ast
import subprocess
import sys

import pytest

SERVER = """
import os, sys
from zoo_cluster.node.ray import forkable_imports, runtime_env, worker
worker.preload()
imports = forkable_imports.ForkableImports()
obstacle = imports.add(["library"]) or imports.add(["colorsys"])  # a server learns of more later
print(repr(obstacle), flush=True)
for _ in range(0 if obstacle else 2):
    if os.fork() == 0:
        imports.repair_child()
        print(repr(eval(sys.argv[1], vars(sys.modules["library"]) | globals())), flush=True)
        os._exit(0)
    os.wait()
os._exit(0)
"""


@pytest.fixture
def in_two_workers(tmp_path):
    """Returns why there is no fork, or else the expression's value in each of two."""

    def run(source, expression="None"):
        (tmp_path / "library.py").write_text(source)
        printed = subprocess.check_output([sys.executable, "-c", SERVER, expression], cwd=tmp_path, timeout=100)
        obstacle, *values = map(ast.literal_eval, printed.decode().splitlines())
        return obstacle or values

    return run


def test_each_worker_reads_on_from_where_the_import_stopped(in_two_workers, tmp_path):
    (tmp_path / "words").write_text("one two")
    source = "words = open('words', 'rb', buffering=0); words.read(4)"
    assert in_two_workers(source, "words.read()") == [b"two", b"two"]


def test_generators_differ_between_workers_unless_their_seed_is_fixed(in_two_workers):
    source = """
import random, numpy
unseeded = [random, random.Random(), numpy.random, numpy.random.RandomState(), numpy.random.default_rng()]
unseeded += unseeded[-1].spawn(1)
seeded = [random.Random(1), numpy.random.RandomState(1), numpy.random.default_rng(1)]
"""
    first, second = in_two_workers(source, "[[each.random() for each in kind] for kind in (unseeded, seeded)]")
    assert len({*first[0], *second[0]}) == 12
    assert first[1] == second[1]


@pytest.mark.corner
def test_workers_draw_different_ids_from_ray_or_are_not_forked(in_two_workers):
    first, second = in_two_workers("import ray.data, ray.train, ray.tune", "ray.PlacementGroupID.from_random().hex()")
    assert first != second
    outcome = in_two_workers("import ray; ray.UniqueID.from_random()", "ray.UniqueID.from_random().hex()")
    assert "draws a random value" in outcome or outcome[0] != outcome[1]  # a newer Ray seeds anew after a fork


def test_a_fixed_seed_of_the_global_generators_is_kept(in_two_workers):
    source = "import random, numpy; random.seed(1); numpy.random.seed(1)"
    expected = (0.13436424411240122, 0.417022004702574)
    assert in_two_workers(source, "random.random(), numpy.random.random()") == [expected] * 2


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("out = open('out', 'w')", "/out open"),
        ("import socket; link = socket.socketpair()", "keeps socket:"),
        ("import multiprocessing; lock = multiprocessing.Lock()", "maps shared memory"),
        ("import uuid; name = uuid.uuid4()", "draws a random value"),
        ("import random; name = random.random()", "draws a random value"),
        ("import numpy; name = numpy.random.default_rng(); name.random()", "draws a random value"),
        ("import tempfile; scratch = tempfile.mkdtemp(dir='.')", "draws a random value"),
        ("import polars; polars.DataFrame({'x': [2, 1]}).lazy().sort('x').collect()", "starts a thread"),
    ],
)
def test_what_a_fork_would_lose_or_share_rules_it_out(in_two_workers, source, reason):
    assert reason in in_two_workers(source)


@pytest.mark.slow
def test_the_usual_libraries_are_forked_also_with_threads_of_openblas(in_two_workers, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    source = "import numpy, pandas, pyarrow, ray.data, ray.serve, ray.train, sklearn.cluster"
    assert in_two_workers(source, "int((numpy.ones((300, 300)) @ numpy.ones((300, 300)))[0, 0])") == [300, 300]


def test_a_variable_that_a_native_library_may_have_read_needs_a_new_interpreter(in_two_workers):
    names = ["XGBOOST_UNKNOWN", "DMLC_LOG_STACK_TRACE_DEPTH"]
    expression = f"[runtime_env.obstacle_in_variables([name]) for name in {names}]"
    (other, its_own), _ = in_two_workers("import xgboost", expression)
    assert other is None
    assert "libxgboost.so may have read" in its_own
