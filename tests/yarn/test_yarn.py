import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest
import yarn_client
from support import EMPTY_PYTHON, ROOT, need
from support.drivers import Program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
UP = """
import os, time, ray, yarn_client
from pyspark import SparkContext
from support import apps, lab, wait_for, work
from zoo_cluster import RayContext
def say(*words): print("SAY", *words, flush=True)
sc = SparkContext()
sc.setLogLevel("ERROR")
ctx = RayContext(sc)
ctx.init()
say("up", sc.applicationId, ctx.status().slots, len(work.members(ctx)), ctx.total_cores)
"""
DYNAMIC = {
    "spark__dynamicAllocation__enabled": "true",
    "spark__dynamicAllocation__shuffleTracking__enabled": "true",
    "spark__dynamicAllocation__executorIdleTimeout": "5s",
    "spark__zoo__num_ray_nodes": 2,
}


@pytest.mark.parametrize(
    ("mode", "conf"),
    [
        ("client", {}),
        ("cluster", {}),
        ("client", DYNAMIC),
        ("cluster", DYNAMIC),
    ],
    ids=["client", "cluster", "client-dynamic", "cluster-dynamic"],
)
def test_spark_submit_runs_the_bootstrap_script_in_a_shipped_environment(submit, baseline, mode, conf):
    with submit(ROOT / "conf/bootstrap.py", mode=mode, **conf) as program:
        status = program.wait(300)
        output = program.output + yarn_client.newest_logs()
    assert status == 0, output[-5000:]
    assert re.findall(r"Hello from rank (\d)", output) == ["0", "1"]
    baseline.await_nothing_left(30)


def test_containers_with_only_python_get_libraries_own_code_and_files(submit, tmp_path, baseline):
    (tmp_path / "helper.py").write_text("def double(rows): return {'id': rows['id'] * int(open('factor.txt').read())}")
    (tmp_path / "factor.txt").write_text("2")
    job = """
import helper
from pyspark.sql import SparkSession
from zoo_cluster import RayContext
spark = SparkSession.builder.getOrCreate()
with RayContext(spark) as ctx:
    ctx.init(runtime_env={"working_dir": "empty"})
    doubled = ctx.map_batches(spark.range(0, 10, numPartitions=1), helper.double, schema="id long")
    print("SAY", doubled.groupBy().sum().first()[0], ctx.status().nodes[0].libraries.environment, flush=True)
"""
    (tmp_path / "empty").mkdir()
    options = ("--files", "factor.txt")
    with submit(job, *options, spark__pyspark__python=EMPTY_PYTHON, spark__executor__instances=1) as program:
        assert program.expect("SAY", 300) == "90 driver"
        assert program.wait() == 0
    baseline.await_nothing_left(30)


def test_in_cluster_mode_a_write_to_the_drivers_container_is_refused_at_once(submit, tmp_path):
    job = f"""
import pytest, ray.data
from pyspark import SparkContext
from zoo_cluster import RayContext
with RayContext(SparkContext()) as ctx:
    with pytest.raises(PermissionError, match="deleted with the Spark application"):
        ray.data.range(1).write_parquet("out")
    with pytest.raises(Exception, match="set `storage`"):
        ctx.storage
with RayContext(SparkContext.getOrCreate(), storage={str(tmp_path / "lasting")!r}) as ctx:
    ctx.storage.filesystem.open_output_stream("kept").close()
"""
    with submit(job, mode="cluster", spark__pyspark__driver__python=sys.executable) as program:
        assert program.wait(300) == 0, yarn_client.newest_logs()[-5000:]
    assert os.listdir(tmp_path / "lasting") == ["kept"]


def test_files_and_hadoops_token_file_resolve_in_tasks(submit, tmp_path):
    (tmp_path / "table.txt").write_text("shipped")
    look = """
def look():
    import sys
    has_tokens = os.path.isfile(os.environ["HADOOP_TOKEN_FILE_LOCATION"])
    return open("table.txt").read(), has_tokens, "/container_" in sys.executable
say("seen", set(work.on_every_node(ctx, look)))
"""
    with submit(UP + look, "--files", "table.txt") as program:
        assert program.expect("SAY up", 300).endswith("share 2 4")
        assert program.expect("SAY seen") == "{('shipped', True, True)}"
        assert program.wait() == 0


def test_nodes_outlive_sparks_idle_timeout_and_executors_go_back_after_stop(submit):
    rest = """
before = work.members(ctx)
time.sleep(15)
say("kept", [node.ray_node_id for node in before] == [node.ray_node_id for node in work.members(ctx)])
ctx.stop()
wait_for(lambda: len(yarn_client.running_containers(sc.applicationId)) == 1)
"""
    with submit(UP + rest, **DYNAMIC) as program:
        assert program.expect("SAY up", 300).endswith("reserve 2 4")
        assert program.expect("SAY kept") == "True"
        assert program.wait() == 0


def test_killing_a_container_and_then_the_application_leaves_nothing(submit, baseline):
    rest = """
actors = [work.actor_on(node) for node in work.members(ctx)]
ray.get([actor.call.remote(work.leave_stubborn_children) for actor in actors])
node = work.members(ctx)[1]
tree = lab.tree(node)
os.killpg(os.getpgid(lab.executor(node).pid), 9)  # as a NodeManager does
wait_for(lambda: not any(map(lab.is_alive, tree)), 10)
say("replaced", work.await_successor(ctx, node).executor != node.executor, work.count(actors[0]))
input()
"""
    with submit(UP + rest) as program:
        application = program.expect("SAY up", 300).split()[0]
        assert program.expect("SAY replaced") == "True 2"
        yarn_client.kill_application(application)
        baseline.await_nothing_left(30, but=psutil.Process(program.pid).children())
        os.killpg(program.pid, signal.SIGKILL)


def test_yarn_counts_rays_memory_and_a_greedy_actor_gets_an_error_instead_of_a_killed_container(submit):
    rest = """
import ray.exceptions
containers, node = yarn_client.running_containers(sc.applicationId), work.members(ctx)[1]
counted = lambda: sum(yarn_client.counted_memory(sc.applicationId).values()) // 2**20
blocks = [work.on(each, lambda: b"x" * 20_000_000) for each in work.members(ctx) for _ in range(20)]
ray.get([ray.remote(lambda data: len(data)).remote(block) for block in blocks])
del blocks
time.sleep(90)
actor, before = work.actor_on(node), counted()
ray.get(actor.call.remote(lambda: setattr(os, "kept", b"x" * 400 * 2**20)))
wait_for(lambda: counted() - before > 350)
try:
    ray.get(actor.call.remote(lambda: [b"x" * 2**26 for _ in range(64) if not time.sleep(0.1)] and None))
except ray.exceptions.ActorDiedError as error:
    say("error", str(error).splitlines()[-1])
time.sleep(3)
same_containers = containers == yarn_client.running_containers(sc.applicationId)
say("same", same_containers, work.members(ctx)[1].ray_node_id == node.ray_node_id)
"""
    with submit(UP + rest) as program:
        assert re.search("out of memory.*Raise spark.executor.memoryOverhead", program.expect("SAY error", 400))
        assert program.expect("SAY same") == "True True"
        assert program.wait() == 0


def test_the_smallest_container_runs_tasks_and_refuses_rays_tools(submit):
    rest = """
from ray.util import state
containers = yarn_client.running_containers(sc.applicationId)
work.on_every_node(ctx, work.hostname)
try:
    state.list_nodes()
except Exception as error:
    say("error", " ".join(str(error).split()))
time.sleep(7)  # YARN checks every 3 s
say("same", containers == yarn_client.running_containers(sc.applicationId), ctx.status().state)
"""
    with submit(UP + rest, spark__executor__memoryOverhead="1166m") as program:  # the least that 0.1.0 takes
        assert "ray[default]" in program.expect("SAY error", 300)  # the executors have plain Ray
        assert program.expect("SAY same") == "True RUNNING"
        assert program.wait() == 0


def test_too_little_overhead_is_named_and_ray_node_memory_overrides_that(submit):
    job = UP.replace(
        "ctx.init()\n",
        "try:\n    ctx.init()\nexcept RuntimeError as error:\n    say('error', error)\n"
        "ctx = RayContext(sc, ray_node_memory='1g')\nctx.init()\n",
    )
    with submit(job, spark__executor__memoryOverhead="384m", spark__executor__memory="2g") as program:
        assert re.search(r"Set spark.executor.memoryOverhead to at least \d+m", program.expect("SAY error", 300))
        assert program.expect("SAY up").endswith("2 4")
        assert program.wait() == 0


@pytest.mark.parametrize("kind", ["venv", "conda"])
def test_init_spark_on_yarn_packs_the_environment_once(tmp_path, kind):
    conda = Path(os.environ.get("TEST_CONDA_ENV", "/nowhere"))
    need(
        kind == "venv" or conda.is_dir(), "needs a conda environment with Ray in TEST_CONDA_ENV: run scripts/test yarn"
    )
    (tmp_path / "extra.py").write_text("VALUE = 5")
    script = f"""
import os, sys
from support import work
from zoo_cluster import RayContext, init_spark_on_yarn
from zoo_cluster.driver.spark import packing
sys.prefix += "/bare"  # the current environment, as far as packing goes: this one is much smaller
name = {conda.name if kind == "conda" else None!r}
sc = init_spark_on_yarn(os.environ["HADOOP_CONF_DIR"], name, 2, 1, "1g", extra_python_lib="extra.py")
packing._pack = None
print("SAY cached", packing.packed_environment(name) in sc.getConf().get("spark.yarn.dist.archives"))
sys.prefix = os.path.dirname(sys.prefix)
with RayContext(sc) as ctx:
    seen = work.on_every_node(ctx, lambda: (__import__("extra").VALUE, "/python_env/" in sys.executable))
    print("SAY seen", seen, flush=True)
sc.stop()
"""
    env = {
        **os.environ,
        "PYTHONPATH": str(ROOT / "tests"),
        "XDG_CACHE_HOME": str(tmp_path),
        "CONDA_ENVS_DIRS": str(conda.parent),
    }
    with Program([sys.executable, "-c", script], env, cwd=tmp_path) as program:
        assert program.expect("SAY cached", 400) == "True"
        assert program.expect("SAY seen", 300) == "[(5, True), (5, True)]"
        assert program.wait() == 0
