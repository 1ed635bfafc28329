"""Jobs on a YARN and an HDFS that require Kerberos."""

import os
import sys
from pathlib import Path

import psutil
import pytest
import yarn_client
from support import EMPTY_PYTHON, lab, need, wait_for
from support.drivers import Program

from zoo_cluster.wire import network

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ENCRYPTED = {
    "spark__authenticate": "true",
    "spark__network__crypto__enabled": "true",
    "spark__io__encryption__enabled": "true",
}
WHOLE_JOB = """
import base64, os, pathlib, pickle, ray, ray.data
from pyspark.sql import SparkSession
from ray import train
from support import lab, storage, work
from zoo_cluster import RayContext
spark = SparkSession.builder.getOrCreate()
spark.sparkContext.setLogLevel("ERROR")
spark.range(0, 100, numPartitions=2).write.parquet("whole/in")

def loop():
    total = sum(batch["id"].sum() for batch in train.get_dataset_shard("train").iter_batches())
    os.mkdir("state")
    pathlib.Path("state/total").write_text(str(total))
    train.report({}, checkpoint=train.Checkpoint.from_directory("state"))

def secrets():
    tokens = pathlib.Path(os.environ["HADOOP_TOKEN_FILE_LOCATION"]).read_bytes()
    assert b"HDFS_DELEGATION_TOKEN" in tokens
    key_line = pathlib.Path(os.environ["RAY_TLS_SERVER_KEY"]).read_bytes().splitlines()[1]
    return tokens, repr(tokens).encode(), base64.b64encode(tokens), key_line

with RayContext(spark, storage="hdfs:///user/analyst/whole/results") as ctx:
    uses_tls = work.on_every_node(ctx, lambda: os.getenv("RAY_USE_TLS"))
    print("SAY nodes", ctx.status().nodes[0].libraries.environment, *uses_tls)
    rows = ray.data.read_parquet("hdfs:///user/analyst/whole/in").union(ctx.from_spark(spark.range(100, 110, 1, 1)))
    rows = rows.materialize()
    rows.write_parquet("hdfs://lab/user/analyst/whole/out")
    config = train.RunConfig(**ctx.storage)
    result = storage.data_parallel_trainer()(loop, run_config=config, datasets={"train": rows}).fit()
    print("SAY rows", ctx.to_spark(rows).count(), spark.read.parquet("whole/out").count())
    texts = [*lab.processes().values(), ctx.status().to_dict(), ctx.events(), ctx.logs(0), ctx.logs("driver")]
    shown = " ".join(map(str, texts)).encode() + pickle.dumps(result.checkpoint)
    (node_secrets,) = work.on_every_node(ctx, secrets)
    print("SAY leaks", sum(secret in shown for secret in node_secrets))
with train.Checkpoint(f"hdfs://{result.checkpoint.path}").as_directory() as folder:
    print("SAY total", pathlib.Path(folder, "total").read_text(), flush=True)
"""


@pytest.fixture(autouse=True)
def needs_hdfs():
    need("LAB_HDFS_DIR" in os.environ, "needs the secure HDFS: run scripts/test secure")


@pytest.mark.yarn_smoke
def test_the_whole_job_runs_encrypted_on_empty_executors(submit, baseline):
    roomy = {"spark__executor__instances": 1, "spark__executor__memoryOverhead": "6g"}
    with submit(WHOLE_JOB, spark__pyspark__python=EMPTY_PYTHON, **roomy, **ENCRYPTED) as program:
        assert program.expect("SAY nodes", 400) == "driver 1"
        assert program.expect("SAY rows", 400) == "110 110"
        assert program.expect("SAY leaks") == "0"
        assert program.expect("SAY total") == "5995"
        assert program.wait() == 0
    baseline.await_nothing_left(30)


def test_in_cluster_mode_checkpoints_go_to_the_users_home_by_default(submit):
    job = """
from pyspark import SparkContext
from support import storage
from zoo_cluster import RayContext
with RayContext(SparkContext()) as ctx:
    assert ctx.storage.path == "/user/analyst/ray_results"
    from ray import tune
    tune.Tuner(storage.resumable_trial(), param_space={"number": 1}, run_config=tune.RunConfig(name="plain")).fit()
    assert ctx.storage.filesystem.get_file_info("/user/analyst/ray_results/plain/tuner.pkl").is_file
"""
    options = {"spark__pyspark__python": sys.executable, "spark__driver__memoryOverhead": "4g"}
    with submit(job, mode="cluster", **options) as program:
        assert program.wait(400) == 0, yarn_client.newest_logs()[-5000:]


def test_killing_a_busy_application_leaves_nothing(submit, baseline):
    job = """
import time, ray
from pyspark import SparkContext
from support import work
from zoo_cluster import RayContext
sc = SparkContext()
ctx = RayContext(sc, encryption="on")
ctx.init()
filesystem, folder = ctx.filesystem("hdfs:///user/analyst/busy")

def write_for_ever():
    work.leave_stubborn_children()
    with filesystem.open_output_stream(f"{folder}/{time.time()}") as file:
        while True:
            file.write(bytes(2**16))
            time.sleep(0.01)

ray.get([work.on(node, write_for_ever) for node in work.members(ctx)])
"""
    with submit(job, mode="cluster", spark__pyspark__python=sys.executable) as program:

        def is_busy():
            assert program.process.poll() is None, yarn_client.newest_logs()[-5000:]
            return sum("janino.SimpleCompiler" in line for line in lab.processes().values()) == 2

        wait_for(is_busy, 400)
        yarn_client.kill_application(yarn_client.newest_application())
        baseline.await_nothing_left(30, but=[psutil.Process(program.pid)])
        assert program.wait() != 0


def test_a_spark_connect_client_uses_hdfs_through_a_node_with_its_containers_token(submit, monkeypatch):
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)  # a Connect server ignores spark.pyspark.python
    script = """
import ray.data
from pyspark.sql import SparkSession
from zoo_cluster import RayContext
spark = SparkSession.builder.remote("sc://localhost:15002").getOrCreate()
spark.range(100).write.parquet("connect/in")
with RayContext(spark, encryption="on", storage="hdfs:///user/analyst/connect") as ctx:
    rows = ray.data.read_parquet("hdfs:///user/analyst/connect/in")
    rows.write_parquet(f"{ctx.storage.path}/out", filesystem=ctx.storage.filesystem)
print("SAY", spark.read.parquet("connect/out").groupBy().sum().first()[0], flush=True)
"""
    server_class = ("--class", "org.apache.spark.sql.connect.service.SparkConnectServer")
    roomy = {"spark__executor__instances": 1, "spark__executor__memoryOverhead": "4g"}
    with submit(Path("spark-internal"), *server_class, spark__pyspark__python=sys.executable, **roomy):
        wait_for(lambda: network.is_listening("127.0.0.1", 15002), 300)
        with Program([sys.executable, "-c", script]) as client:
            assert client.expect("SAY", 400) == "4950"
            assert client.wait() == 0
