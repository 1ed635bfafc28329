import json
import os
import subprocess
import sys

import pytest
from support import BARE_PYTHON, ROOT, apps, lab
from support.drivers import Program

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def free_cores():
    apps.stop()


@pytest.mark.parametrize("template", ["local", pytest.param("standalone", marks=pytest.mark.corner)])
def test_spark_submit_runs_the_bootstrap_script(baseline, tmp_path, template):
    remote = [
        "--master",
        os.environ["LAB_MASTER"],
        "--conf",
        f"spark.pyspark.python={BARE_PYTHON}",
        "--conf",
        f"spark.pyspark.driver.python={sys.executable}",
    ]
    command = [
        "spark-submit",
        *remote * (template != "local"),
        "--properties-file",
        ROOT / f"conf/{template}.conf",
        ROOT / "conf/bootstrap.py",
    ]
    with Program(command, cwd=tmp_path) as program:
        hosts = [program.expect(f"Hello from rank {rank} on") for rank in range(2)]
        assert sorted(hosts) == (["driver"] * 2 if template == "local" else lab.HOSTS)
        assert program.wait() == 0
        assert baseline.left() == []


JOB = """
import os, subprocess, sys, time
imported_before = set(sys.modules)
import helper, ray, ray.data, zoo_cluster
from pyspark.sql import SparkSession
def say(*words): print("SAY", *words, flush=True)
assert not {"numpy", "pyarrow"} & imported_before  # they read OMP_NUM_THREADS once
run, size = int(os.environ["ZOO_CLUSTER_RUN"]), zoo_cluster.membership().size
if run == 0:
    assert ray.init(runtime_env={"env_vars": {"FACTOR": "7"}}).address_info["gcs_address"] == os.environ["RAY_ADDRESS"]
subprocess.Popen(["setsid", "sleep", "9301"])
multiply = ray.remote(lambda: helper.VALUE * int(os.environ.get("FACTOR", 1)))
say("run", run, size, sys.argv[1:], ray.get(multiply.remote()))
spark = SparkSession.builder.master("local[1]").config("spark.sql.shuffle.partitions", 3).getOrCreate()
spark.range(5).createTempView("numbers")
assert not spark.sparkContext._jsc.getPersistentRDDs()
spark.sparkContext.parallelize([1], 1).cache()
hosts = spark.sparkContext.parallelize(range(2), 2).map(lambda _: os.uname().nodename).collect()
say("spark", "driver" in hosts, spark.conf.get("spark.sql.shuffle.partitions"))
if run == 0:
    spark.sparkContext.parallelize(range(4), 4).foreach(lambda _: time.sleep(600))  # it takes every slot
if run == 1:
    ctx = zoo_cluster.RayContext.get()
    assert ctx.sc is spark.sparkContext
    zoo_cluster.RayContext(env={"COLOUR": "red"}, storage="~/ray_results")
    try:
        zoo_cluster.RayContext(env={"COLOUR": "blue"}, storage="/elsewhere", lease_ttl=77)
    except zoo_cluster.ConfigError as error:
        say("refused", error)
    back = ctx.to_spark(ray.data.from_spark(spark.table("numbers")))
    say("rows", sorted(row.id for row in back.collect()), "raylet.out" in ctx.logs(0).files)
spark.stop()
sys.exit(10 + run)
"""


def test_run_lends_its_spark_and_repeats_after_a_change_for_free_and_after_a_failure_within_its_limit(tmp_path):
    (tmp_path / "helper.py").write_text("VALUE = 6")
    (script := tmp_path / "a job.py").write_text(JOB)
    flags = ["--master", os.environ["LAB_MASTER"], "--num-ray-nodes", "1:2", "--restarts", "1", "--env", "COLOUR=red"]
    flags += [f"--conf={key}={value}" for key, value in apps.COMMON.items()]
    with Program(["zoo-cluster", "run", *flags, script, "--verbose", "a b"]) as program:
        assert program.expect("SAY run") == "0 2 ['--verbose', 'a b'] 42"
        program.expect("its spark.master cannot apply")
        assert program.expect("SAY spark") == "False 3"
        subprocess.run(["zoo-cluster", "scale", "1"], check=True)
        assert program.expect("SAY run") == "1 1 ['--verbose', 'a b'] 6"
        assert "differ from it: lease_ttl, env, storage. " in program.expect("SAY refused")
        assert program.expect("SAY rows") == "[0, 1, 2, 3, 4] True"
        assert program.expect("SAY run")[:3] == "2 1"
        assert program.expect("SAY spark") == "False 3"
        assert program.wait() == 12


def test_a_killed_run_takes_its_script_along(tmp_path, baseline):
    (script := tmp_path / "job.py").write_text(
        "import signal, time; signal.signal(15, signal.SIG_IGN); print('SAY up', flush=True); time.sleep(600)"
    )
    with Program(["zoo-cluster", "run", "--master", "local[1]", script]) as program:
        program.expect("SAY up")
        assert json.loads(subprocess.check_output(["zoo-cluster", "ls", "--json"]))[0]["pid"] == program.pid
        program.process.kill()
        baseline.await_nothing_left()
    assert json.loads(subprocess.check_output(["zoo-cluster", "ls", "--json"])) == []
