"""A forked worker beside one that has a new interpreter, as stock Ray's have."""

import sys
import uuid

import pytest
import ray
from support import printed, wait_for, work

from zoo_cluster.driver.ray import readiness

pytestmark = [pytest.mark.slow, pytest.mark.corner]
STOCK = {"PYTHON_NOT_FORKED": "1"}  # an interpreter reads such names as it starts, so its workers get a new one
SET_BY_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
PRELOAD = ["numpy.random", "pandas", "pyarrow", "sklearn.cluster"]


def make_probe():
    class Probe:
        def is_forked(self):

            return "zoo_cluster.node.forkserver" in sys.modules

        def has(self, module):

            return module in sys.modules

        def surroundings(self):
            import os

            return dict(os.environ), os.getcwd(), sys.path

        def threads(self):
            from concurrent.futures import ThreadPoolExecutor

            import pyarrow
            import sklearn.cluster  # noqa: F401
            from threadpoolctl import threadpool_info

            def counts():
                return sorted((pool["filepath"], pool["num_threads"]) for pool in threadpool_info())

            return pyarrow.cpu_count(), counts(), ThreadPoolExecutor().submit(counts).result()

        def pickled_size_of_one_row(self):
            import importlib.util

            assert importlib.util.find_spec("pyarrow")  # as libraries ask, before they import it
            import pyarrow

            return len(ray.cloudpickle.dumps(pyarrow.table({"x": range(100_000)}).slice(0, 1)))

        def draw(self):
            import random

            import numpy

            return random.random(), numpy.random.random()

    return ray.remote(Probe)


def probe(env_vars, **options):
    return make_probe().options(runtime_env={"env_vars": env_vars}, **options).remote()


def ask(actor, method, *arguments):
    return ray.get(getattr(actor, method).remote(*arguments), timeout=60)


def comparable(actor):
    variables, folder, module_path = ask(actor, "surroundings")
    return {name: variables[name] for name in variables.keys() - {*SET_BY_THE_SHELL, *STOCK}}, folder, module_path


def test_a_forked_worker_behaves_as_a_new_one(start, tmp_path):
    (tmp_path / "helper.py").write_text("")
    init = {"runtime_env": {"working_dir": str(tmp_path)}}
    ctx = start(init, preload=PRELOAD, env={"CUDA_VISIBLE_DEVICES": "4,6"}, extra_params={"num-gpus": 2})
    wait_for(lambda: ask(probe({}), "has", "sklearn.cluster"))
    variables = {"GREETING": "a b $HOME ${UNSET}"}
    draws = []
    for options in ({"num_cpus": 1}, {"num_cpus": 2, "num_gpus": 0.5}):
        forked, stock = probe(variables, **options), probe(variables | STOCK, **options)
        assert (ask(forked, "is_forked"), ask(stock, "is_forked")) == (True, False)
        assert comparable(forked) == comparable(stock)
        assert ask(forked, "threads") == ask(stock, "threads")
        draws += ask(forked, "draw")
        ray.kill(forked)
        ray.kill(stock)
    assert len(set(draws)) == 4
    assert work.messages(ctx, "warning") == []


@pytest.fixture(autouse=True)
def as_a_driver_of_ray_core(monkeypatch):
    """Other tests have imported Ray's libraries into this process."""
    monkeypatch.setattr(readiness, "RAY_LIBRARIES", ())


def new_worker_has(module, env_vars=()):
    actor = probe(dict(env_vars), num_cpus=1)
    assert ask(actor, "is_forked")
    return ask(actor, "has", module)


def import_in_a_task(module):
    ray.get(ray.remote(lambda: __import__(module) and None).remote())


def test_a_node_preloads_what_a_worker_has_imported_if_that_is_known_to_be_safe(start):
    ctx = start(num_ray_nodes=1, ray_node_cpu_cores=2)
    assert not new_worker_has("pandas")
    import_in_a_task("pandas")
    import_in_a_task("sklearn")
    wait_for(lambda: new_worker_has("pandas"))
    assert not new_worker_has("ray.data")
    import_in_a_task("ray.data")
    assert new_worker_has("ray.data")
    assert not new_worker_has("sklearn")
    assert not new_worker_has("ray.data", {"RAY_DATA_TRACE_ALLOCATIONS": "1"})  # which its import reads
    forked, stock = probe({}, num_cpus=1), probe(STOCK, num_cpus=1)
    assert comparable(forked) == comparable(stock)
    assert ask(forked, "threads") == ask(stock, "threads")
    ray.kill(stock)
    assert not {*ask(forked, "draw")} & {*ask(probe({}, num_cpus=1), "draw")}
    assert "without preload" not in ctx.logs(0).files["node.log"]


def test_a_node_preloads_what_the_driver_has_imported_before_any_worker_does(start, monkeypatch):
    import sklearn.linear_model  # noqa: F401  with SciPy
    from ray import train  # noqa: F401

    monkeypatch.undo()
    ctx = start(num_ray_nodes=1, ray_node_cpu_cores=2)
    wait_for(lambda: new_worker_has("ray.train"))
    assert new_worker_has("scipy.stats")
    assert not new_worker_has("sklearn")
    forked, stock = probe({}, num_cpus=1), probe(STOCK, num_cpus=1)
    assert comparable(forked) == comparable(stock)
    assert ask(forked, "threads") == ask(stock, "threads")
    assert "without preload" not in ctx.logs(0).files["node.log"] + ctx.logs("driver").files.get("node.log", "")


def test_an_empty_preload_turns_that_off(start):
    start(num_ray_nodes=1, preload=[])
    import_in_a_task("ray.data")
    assert not any(new_worker_has("ray.data") for _ in range(5))


def test_a_node_that_runs_short_of_memory_gives_up_preloading_and_keeps_its_workers(start):
    ctx = start(num_ray_nodes=1, ray_node_cpu_cores=2, ray_node_memory="2GiB")
    import_in_a_task("ray.data")
    wait_for(lambda: new_worker_has("ray.data"))
    actor = work.actor_on(work.members(ctx)[0])

    def has_given_up_after_a_bite():
        ray.get(actor.call.remote(lambda: vars(ray).setdefault("kept", []).append(b"x" * 16 * 2**20)))
        return "preloading was given up" in ctx.logs(0).files["node.log"]

    wait_for(has_given_up_after_a_bite, 120)
    ray.get(actor.call.remote(lambda: vars(ray)["kept"].clear()))
    assert not new_worker_has("ray.data")
    assert work.messages(ctx, "out_of_memory") == []


def test_an_actor_imports_arrow_only_to_use_it_and_then_behaves_as_a_new_one(start):
    start()
    forked, stock = probe({}, num_cpus=1), probe(STOCK, num_cpus=1)
    assert (ask(forked, "has", "pyarrow"), ask(stock, "has", "pyarrow")) == (False, True)
    assert ask(forked, "pickled_size_of_one_row") == ask(stock, "pickled_size_of_one_row") < 10_000
    assert ask(forked, "threads") == ask(stock, "threads")


def make_task():
    def task(uses_numpy):
        import os

        had_numpy = "numpy" in sys.modules
        threads = None
        if uses_numpy:
            import numpy  # noqa: F401
            import pyarrow
            from threadpoolctl import threadpool_info

            blas = [pool["num_threads"] for pool in threadpool_info()]
            threads = {"blas": blas, "arrow": pyarrow.cpu_count(), "variable": os.environ["OMP_NUM_THREADS"]}
        return {"pid": os.getpid(), "had_numpy": had_numpy, "threads": threads}

    return ray.remote(task)


def threads_in_a_later_task(env_vars, first_cpus, later_cpus):
    """Returns whether the worker had NumPy from the start, and its thread counts once a later task uses it."""

    def on_one_worker():
        runtime_env = {"env_vars": env_vars | {"NEW_WORKER": uuid.uuid4().hex}}
        first = ray.get(make_task().options(num_cpus=first_cpus, runtime_env=runtime_env).remote(False))
        later = ray.get(make_task().options(num_cpus=later_cpus, runtime_env=runtime_env).remote(True))
        return first["pid"] == later["pid"] and (first["had_numpy"], later["threads"])

    return wait_for(on_one_worker)


def test_numpy_has_the_threads_of_a_workers_first_task_though_a_later_task_imports_it(start):
    start(num_ray_nodes=1, ray_node_cpu_cores=2)
    for cpus in ((1, 2), (2, 1)):
        forked_had_numpy, forked = threads_in_a_later_task({}, *cpus)
        stock_had_numpy, stock = threads_in_a_later_task(STOCK, *cpus)
        assert (forked_had_numpy, stock_had_numpy) == (False, True)
        assert forked == stock
        assert forked["blas"] == [cpus[0]]


def test_the_task_that_proves_a_node_ready_does_not_limit_the_users_threads(start):
    start(num_ray_nodes=1, ray_node_cpu_cores=2)
    assert ray.get(make_task().options(num_cpus=2).remote(True))["threads"]["blas"] == [2]


def test_what_cannot_be_forked_gets_a_new_interpreter_and_one_line_says_why(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("")
    ctx = start(preload=["no_such_module"])
    (warning,) = wait_for(lambda: work.messages(ctx, "warning"))
    assert "workers start without preload: importing no_such_module failed with ModuleNotFoundError" in warning

    assert ask(probe({"RAY_DEDUP_LOGS_AGG_WINDOW_S": "9"}), "is_forked") is False
    assert ask(probe({"RAY_DEDUP_LOGS_AGG_WINDOW_S": "8"}), "is_forked") is False
    assert ctx.logs(0).files["raylet.err"].count("their runtime_env sets RAY_DEDUP_LOGS_AGG_WINDOW_S") == 1
    assert ask(probe({"PYTHONPATH": f"{tmp_path}:${{PYTHONPATH}}"}), "is_forked") is False
    assert "brings a module sitecustomize" in ctx.logs(0).files["raylet.err"]


def test_a_failed_preload_is_printed_once_for_all_nodes(start, capfd):
    ctx = start(num_ray_nodes=2, preload=["no_such_module"])
    wait_for(lambda: len(work.messages(ctx, "warning")) == 2)
    ray.remote(resources={"absent": 1})(lambda: None).remote()  # its line comes later, by the same way

    wait_for(lambda: "absent" in printed())
    assert printed().count("zoo_cluster: workers start without preload: importing no_such_module") == 1


def test_what_a_new_worker_prints_just_before_the_stop_reaches_the_driver(start, capfd):
    ctx = start(num_ray_nodes=2)
    words = ["alpha", "bravo", "charlie", "delta"]
    say = ray.remote(max_calls=1)(lambda word: print(f"last {word}"))
    ray.get([say.remote(word) for word in words])
    ctx.stop()
    output = capfd.readouterr().out
    assert [word for word in words if f"last {word}" in output] == words


def test_workers_compute_with_a_library_whose_import_starts_a_native_thread_pool(start, tmp_path):
    (tmp_path / "prices.py").write_text(
        "import polars\n"
        "def total(): return polars.LazyFrame({'k': [1, 2] * 500}).group_by('k').len().collect()['len'].sum()\n"
        "total()\n"
    )
    ctx = start(preload=["prices"], env={"PYTHONPATH": str(tmp_path)})
    (warning,) = wait_for(lambda: work.messages(ctx, "warning"))
    assert "importing prices starts a thread" in warning
    actor = work.actor_on(work.members(ctx)[0])
    assert ray.get(actor.call.remote(lambda: __import__("prices").total()), timeout=60) == 1000
