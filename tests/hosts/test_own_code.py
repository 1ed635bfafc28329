"""Own modules, added files and Spark's habits, on hosts that see none of the driver's files."""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
from jupyter_client.manager import start_new_kernel
from pyspark import SparkFiles
from pyspark.sql import SparkSession
from support import lab, work
from support.drivers import BORROW, Program, environment
from support.libraries import write

from zoo_cluster import ClusterError
from zoo_cluster.driver import connection_file
from zoo_cluster.environment import own_files
from zoo_cluster.wire import RELEASE

slow = pytest.mark.slow
HELPER = """
import pathlib
def value(): return {0}
def neighbour(): return (pathlib.Path(__file__).parent / "beside.txt").read_text()
class Model:
    def value(self): return {0}
    def __call__(self, batch): return {{"id": batch["id"] * 0 + {0}}}
"""
REMOTE = """
import ray
@ray.remote
def task(): return {0}
@ray.remote
class Actor:
    def value(self): return {0}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The script's folder, in the driver's own /tmp."""
    write(tmp_path, {"helper.py": HELPER.format(1), "beside.txt": "text"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for name in ("helper", "pack", "utils", "utils.tool"):
        sys.modules.pop(name, None)


@pytest.mark.corner
def test_modules_and_packages_come_at_their_first_import_with_only_their_own_files(start, project):
    write(project, {"pack/__init__.py": "", "pack/data/table.csv": "1,2", "pack/.env": "", "utils/tool.py": "N = 3"})
    write(project, {"utils/notes.csv": "", "unused.py": "", "huge/__init__.py": "", "huge/model.bin": ""})
    os.truncate(project / "huge/model.bin", own_files.MAX_PACKAGE_BYTES + 1)
    helper = importlib.import_module("helper")
    ctx = start()

    def look():
        import pack
        from utils.tool import N

        table = Path(pack.__file__).with_name("data").joinpath("table.csv").read_text()
        child = subprocess.check_output([sys.executable, "-c", "import helper; print(helper.value(), end='')"])
        depot = Path(os.environ["ZOO_CLUSTER_HOME"], "depot")
        copied = {
            path.name for parcel in depot.glob("*/files") if not parcel.is_symlink() for path in parcel.rglob("*")
        }
        return helper.value(), N, table, child, sorted(name for name in copied if "pyc" not in name)

    names = ["__init__.py", "data", "helper.py", "pack", "table.csv", "tool.py"]
    assert work.on_every_node(ctx, look) == [(1, 3, "1,2", b"1", names)] * 2

    def look_elsewhere():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "unused.py").write_text("WHOSE = 'the task'")
            sys.path.insert(0, folder)
            return __import__("unused").WHOSE

    assert ray.get(ray.remote(look_elsewhere).remote()) == "the task"
    with pytest.raises(ImportError, match=r"limit is 100 MB. Its largest files are huge/model.bin \(95 MiB\)"):
        ray.get(ray.remote(lambda: __import__("huge")).remote())


@slow
@pytest.mark.corner
@pytest.mark.parametrize("runtime_env", [None, {"working_dir": "."}], ids=["plain", "working_dir"])
def test_after_a_reload_new_work_runs_the_new_code_and_old_actors_live_on(sc, start, project, runtime_env):
    helper = importlib.import_module("helper")
    ctx = start({"runtime_env": runtime_env})
    task = ray.remote(helper.value)
    nested = ray.remote(lambda: ray.get(ray.remote(lambda: helper.value()).remote()))
    old_actor = ray.remote(num_cpus=0)(helper.Model).remote()
    kept = ray.put("kept")
    assert ray.get([task.remote(), nested.remote(), old_actor.value.remote()]) == [1, 1, 1]
    (project / "helper.py").write_text(HELPER.format(22))
    importlib.reload(helper)
    new_actor = ray.remote(num_cpus=0, runtime_env={"env_vars": {"A": "b"}})(helper.Model).remote()
    refs = [task.remote(), nested.remote(), new_actor.value.remote(), old_actor.value.remote(), kept]
    assert ray.get(refs) == [22, 22, 22, 1, "kept"]
    assert work.on_every_node(ctx, lambda: helper.value(), runtime_env={"env_vars": {"A": "b"}}) == [22, 22]
    if runtime_env:
        assert ray.get(ray.remote(lambda: helper.neighbour()).remote()) == "text"


@slow
@pytest.mark.spark(python="full")
def test_a_dataset_lives_through_a_reload_and_map_batches_gets_the_new_class(sc, start, project):
    helper = importlib.import_module("helper")
    ctx = start()
    frame = SparkSession(sc).range(0, 2, numPartitions=1)
    dataset = ctx.from_spark(frame)
    for value in (1, 22):
        (project / "helper.py").write_text(HELPER.format(value))
        importlib.reload(helper)
        assert [row.id for row in ctx.map_batches(frame, helper.Model, schema="id long").collect()] == [value] * 2
    assert dataset.map(lambda row: {"id": row["id"] + helper.value()}).take_all() == [{"id": 22}, {"id": 23}]


@slow
@pytest.mark.spark(python="full")
def test_serve_deploys_the_reloaded_code(start, project):
    from ray import serve

    helper = importlib.import_module("helper")
    start({"runtime_env": {"working_dir": "."}}, num_ray_nodes=1)
    try:
        for value in (1, 22):
            if value > 1:
                (project / "helper.py").write_text(HELPER.format(value))
                importlib.reload(helper)
            assert serve.run(serve.deployment(helper.Model).bind()).value.remote().result() == value
    finally:
        serve.shutdown()


@slow
def test_autoreload_in_a_real_kernel_reaches_tasks_and_actors(sc, project):
    manager, client = start_new_kernel(env=environment(sc), cwd=project)

    def run(code):
        reply = client.execute_interactive(code, timeout=120)["content"]
        assert reply["status"] == "ok", reply

    def edit(value):
        (project / "helper.py").write_text((HELPER + REMOTE).format(value))
        os.utime(project / "helper.py", (time.time() + value,) * 2)  # autoreload goes by the time

    try:
        edit(1)
        run("%load_ext autoreload\n%autoreload 2")
        run(f"import ray, helper\nfrom pyspark import *\nfrom zoo_cluster import *\n{BORROW}ctx = RayContext(sc)")
        run("ctx.init(); from helper import value; task = ray.remote(lambda: value())")
        for value in (1, 22, 333):
            if value > 1:
                edit(value)
            run("actors = [helper.Actor.remote(), ray.remote(helper.Model).remote()]")
            run("refs = [task.remote(), helper.task.remote(), *(actor.value.remote() for actor in actors)]")
            run(f"assert ray.get(refs) == [{value}] * 4, ray.get(refs)")
        run("ctx.stop()")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


CLIENT = """
import os, sys, ray, zoo_cluster, helper
ctx = zoo_cluster.attach(connection_file=sys.argv[1])
added = ctx.add_file("beside.txt")
task = ray.remote(scheduling_strategy="SPREAD")(lambda: (helper.value(), open(added).read()))
print("SAY", set(ray.get([task.remote() for _ in range(6)])), flush=True)
ray.shutdown()
"""


@slow
def test_each_client_gets_its_own_version_of_a_module_at_the_same_path(start, project):
    helper = importlib.import_module("helper")
    ctx = start()
    file = f"{os.environ['LAB_LOGS']}/own-code.json"
    spec = ctx._cluster.spec.for_clients()
    connection_file.write(file, connection_file.ConnectionFile(spec, os.getpid(), release=RELEASE))
    assert work.on_every_node(ctx, lambda: helper.value()) == [1, 1]
    for host, folder, value in (("driver", project / "other", 2), ("host2", project, 3)):
        write(lab.path_on(host, folder), {"helper.py": HELPER.format(value), "beside.txt": host, "job.py": CLIENT})
        enter = ["nsenter", "-t", str(lab.init_of(host)), "-m", "-u", "-n", *["-p"] * (host != "driver")]
        with Program([*enter, "env", "-C", folder, sys.executable, "job.py", file]) as program:
            assert program.expect("SAY") == str({(value, host)})
            assert program.wait() == 0
    assert work.on_every_node(ctx, lambda: helper.value(), runtime_env={"env_vars": {"NEW": "worker"}}) == [1, 1]


@pytest.mark.corner
def test_an_added_folder_is_copied_once_for_all_workers_also_to_a_later_node(start, project):
    write(project, {"models/small one/weights.bin": b"\1" * 2**22, "models/small one/.config": "{}"})
    ctx = start(num_ray_nodes=1)
    model = ctx.add_file("models/small one")

    def look(weights):
        return os.fspath(model), sorted(os.listdir(model)), Path(weights).read_bytes() == b"\1" * 2**22

    (first,) = work.members(ctx)
    refs = [work.on(first, look, model / "weights.bin") for _ in range(3)]
    ((path, names, is_whole),) = {(path, *map(str, rest)) for path, *rest in ray.get(refs)}
    assert (path.endswith("/small one"), names, is_whole) == (True, "['.config', 'weights.bin']", "True")
    assert ray.get(work.actor_on(first).call.remote(lambda: str(model))) == path != str(model)
    (project / "models/small one/weights.bin").unlink()  # so the next node can only have it from the first
    ctx.scale(2)
    ctx.wait_for_nodes(2)
    assert [seen[2] for seen in work.on_every_node(ctx, look, model / "weights.bin")] == [True, True]


@slow
@pytest.mark.spark35
@pytest.mark.spark(python="full", spark__app__name="with added files")
def test_sparks_habits_work_in_ray_tasks(sc, start, project, monkeypatch):
    from ray import tune

    write(project, {"lookup.txt": "early", "later.txt": "late", "src/mine.py": ""})
    sc.addFile(f"{project}/lookup.txt")
    table = sc.broadcast({"offset": 7})
    monkeypatch.setenv("COLOUR", "red")
    monkeypatch.setenv("TMPDIR", "/tmp")
    ctx = start({"runtime_env": {"working_dir": "src", "env_vars": dict(os.environ)}})
    sc.addFile(f"{project}/later.txt")

    def habits(passed):
        files = [Path(SparkFiles.get(name)).read_text() for name in ("lookup.txt", "later.txt")]
        return [*files, Path("lookup.txt").read_text(), table.value, passed.value, os.environ["COLOUR"]]

    seen = work.on_every_node(ctx, habits, table, runtime_env={"env_vars": dict(os.environ)})
    assert seen == [["early", "late", "early", {"offset": 7}, {"offset": 7}, "red"]] * 2
    assert ctx.token not in ray.get(ray.remote(lambda: str(ray.get_runtime_context().runtime_env)).remote())
    assert sc.parallelize([1]).map(lambda number: number + table.value["offset"]).collect() == [8]
    table.destroy()
    with pytest.raises(ClusterError, match="broadcast has been destroyed"):
        ray.put(table)
    config = tune.RunConfig(storage_path=str(project / "results"), verbose=0)
    results = tune.Tuner(lambda _: {"size": len(Path("lookup.txt").read_text())}, run_config=config).fit()
    assert results[0].metrics["size"] == 5


@slow
@pytest.mark.parametrize(
    "python", [pytest.param(name, marks=pytest.mark.spark(python=name)) for name in ("full", "empty")]
)
def test_ray_in_a_spark_task_says_at_once_that_it_is_not_connected(sc, start, python):
    ctx = start(num_ray_nodes=1)
    ref, actor = ray.put(1), work.actor_on(work.members(ctx)[0])
    calls = [
        lambda _: ray.get(ref),
        lambda _: ray.get(actor.add.remote()),
        lambda _: __import__("ray").put(1),
    ]
    for call in calls:
        with pytest.raises(Exception, match="Spark tasks are not connected to Ray"):
            sc.parallelize([1], 1).map(call).collect()
    assert sc.parallelize([1], 1).map(lambda _: "ray").collect() == sc.parallelize(["ray"], 1).collect() == ["ray"]
    ctx.stop()
    with pytest.raises(ClusterError):  # the driver has kept its own guard
        ThreadPoolExecutor(1).submit(ray.put, 1).result()
