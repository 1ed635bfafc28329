"""map_batches on two hosts. A test makes several promises, so that they share a cluster."""

import datetime as dt
import gc
import os
import signal
import socket
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from pyspark.errors import PySparkException
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from support import lab, wait_for, work

from zoo_cluster import ClusterError, ConfigError

pytestmark = [pytest.mark.spark(python="full"), pytest.mark.slow]
TAGGED = "id long, model string, host string"


@pytest.fixture
def spark(sc):
    return SparkSession.builder.getOrCreate()


@pytest.fixture
def folder():
    """One that all hosts see, for signals between actors and the test. They may write late, so the lab removes it."""
    return Path(tempfile.mkdtemp(dir=os.environ["LAB_LOGS"]))


def tagging_model():
    """Made here so that it is pickled by value: executors cannot import the tests."""

    class Tagger:
        def __init__(self, on_batch=lambda batch: None):
            self.name = uuid.uuid4().hex
            self.on_batch = on_batch

        def __call__(self, batch):
            self.on_batch(batch)
            rows = len(batch["id"])
            return {**batch, "model": [self.name] * rows, "host": [socket.gethostname()] * rows}

    return Tagger


def tagged(ctx, df, on_batch=None, **options):
    arguments = [on_batch] if on_batch else []
    return ctx.map_batches(df, tagging_model(), schema=TAGGED, fn_constructor_args=arguments, **options)


def actors():
    return [process for process, line in lab.processes().items() if line.startswith("ray::MapBatches")]


def ids(rows):
    return [row.id for row in rows]


@pytest.mark.corner
@pytest.mark.spark35
def test_a_model_loads_once_per_actor_and_its_plan_lives_until_stop(spark, start, folder):
    def meet(batch):
        """The first actor would else take every batch while the other still loads."""
        (folder / socket.gethostname()).touch()
        while len(os.listdir(folder)) < 2:
            time.sleep(0.01)

    ctx = start(idle_timeout=12, port_range="21000:21999")  # longer than Spark takes between two jobs
    tagged(ctx, spark.range(0, 8000, 1, 8), meet, concurrency=2, batch_size=100).createOrReplaceTempView("tagged")
    gc.collect()
    assert not living_actors(ctx)

    first = spark.table("tagged").collect()
    assert ids(first) == list(range(8000))
    models = {row.model for row in first + spark.table("tagged").collect()}
    living = living_actors(ctx)
    assert len(models) == len(living) == 2
    processes = [lab.process(host, pid) for host, pid in living]
    ports = [port for host, pid in living for port in listening_ports(host, pid)]
    assert ports and all(21000 <= port <= 21999 for port in ports)

    wait_for(lambda: not any(map(lab.is_alive, processes)))
    later = spark.table("tagged").limit(5).collect()
    assert len(later) == 5
    assert later[0].model not in models

    ctx.stop()
    with pytest.raises(PySparkException, match="its Ray cluster does not answer"):
        spark.table("tagged").limit(1).collect()
    with pytest.raises(ClusterError):
        tagged(ctx, spark.range(1))


def living_actors(ctx):
    """Returns the host and pid of each."""
    hosts = {node.ray_node_id: node.host for node in ctx.status().nodes}
    rows = [row for row in ray._private.state.actors().values() if "MapBatches" in row["ActorClassName"]]
    return [(hosts[row["Address"]["NodeID"]], row["Pid"]) for row in rows if row["State"] == "ALIVE"]


def listening_ports(host, pid):
    lines = lab.run_on(host, "ss", "-Hltnp").splitlines()
    return [int(line.split()[3].rpartition(":")[2]) for line in lines if f"pid={pid}," in line]


@pytest.mark.corner
def test_columns_errors_and_streams_pass_through(sc, spark, start, folder):
    ctx = start()
    schema = "`a.b` long, text string, money decimal(20, 4), moment timestamp, nest struct<a: array<double>>, "
    schema += "table map<string, long>, ratio float"
    moment = dt.datetime(2024, 3, 31, 1, 30, 0, 123456, dt.timezone.utc)
    rows = [(2**62 + 1, "é😀", Decimal("-0.0001"), moment, ([1.5],), {"k": None}, 0.5), (None,) * 7]
    awkward = spark.createDataFrame(sc.parallelize(rows, 1), schema)
    for batch_format in ("numpy", "pandas", "pyarrow"):
        same = ctx.map_batches(awkward, lambda batch: batch, schema=schema, batch_format=batch_format)
        assert same.collect() == awkward.collect()

    def embed(batch, width):
        matrix = np.outer(batch["id"], np.ones(width, np.float32))
        return {"array": matrix, "vector": matrix}

    embedded = ctx.map_batches(spark.range(1, 2, 1, 3), embed, schema="array array<float>, vector vector", fn_args=[2])
    assert embedded.collect() == [([1.0, 1.0], Vectors.dense(1, 1))]

    def divide_by_zero(batch):
        return 1 / 0

    class Broken:
        def __init__(self):
            raise FileNotFoundError("no weights here")

        def __call__(self, batch):
            return batch

    one = spark.range(0, 1, 1, 1)
    with pytest.raises(PySparkException, match=r"(?s)in divide_by_zero.*ZeroDivisionError") as caught:
        ctx.map_batches(one, divide_by_zero, schema="id long").collect()
    assert "MapBatches" in ctx.logs(caught.value).worker.actor_class
    with pytest.raises(PySparkException, match=r"(?s)could not load Broken.*in __init__.*no weights here"):
        ctx.map_batches(one, Broken, schema="id long").collect()
    with pytest.raises(ConfigError, match="two columns named 'id'"):
        ctx.map_batches(one.select("id", "id"), embed, schema="id long")

    class FromFile:
        def __init__(self):
            self.weight = int((folder / "weights").read_text())

        def __call__(self, batch):
            return {"id": batch["id"] + self.weight}

    for weight in (1, 2):
        (folder / "weights").write_text(str(weight))
        assert ids(ctx.map_batches(one, FromFile, schema="id long").collect()) == [weight]

    (folder / "in").mkdir()
    source = spark.readStream.schema("id long").csv(str(folder / "in"))
    writer = tagged(ctx, source, concurrency=1).writeStream.option("checkpointLocation", str(folder / "checkpoint"))
    query = writer.format("memory").queryName("streamed").start()
    try:
        for number in range(2):
            gc.collect()
            (folder / "new").write_text(f"{number}\n")
            (folder / "new").rename(folder / "in" / f"{number}.csv")
            wait_for(lambda number=number: spark.table("streamed").count() > number or query.exception())
    finally:
        query.stop()
    streamed = spark.table("streamed").collect()
    assert sorted(ids(streamed)) == [0, 1]
    assert streamed[0].model == streamed[1].model


def gate(folder):
    """Returns a function that makes a model wait until the test opens the gate."""

    def wait_at_the_gate(batch):
        (folder / "entered").touch()
        (folder / socket.gethostname()).touch()
        while not (folder / "gate").exists():
            time.sleep(0.01)

    return wait_at_the_gate


def test_rows_stay_on_their_host_and_wait_for_a_slow_model(spark, start, folder):
    def add_source(batches):
        import pyarrow as pa

        for batch in batches:
            (folder / f"read-{batch['id'][0]}").touch()
            source = pa.repeat(socket.gethostname().ljust(1000), len(batch))
            yield pa.RecordBatch.from_pydict({"id": batch["id"], "source": source})

    def mapped(rows, partitions):
        df = spark.range(0, rows, 1, partitions).mapInArrow(add_source, "id long, source string")
        options = {"concurrency": 2, "batch_size": 10, "fn_constructor_args": [gate(folder)]}
        return ctx.map_batches(df, tagging_model(), schema=f"{TAGGED}, source string", **options)

    def has_stopped_reading():
        read_counts.append(len(list(folder.glob("read-*"))))
        return len(read_counts) > 40 and read_counts[-40] == read_counts[-1]

    ctx = start()
    (folder / "gate").touch()
    two_tasks = mapped(4000, 2)
    wait_for(lambda: len({row.host for row in two_tasks.select("host").collect()}) == 2)
    for path in folder.iterdir():
        path.unlink()
    with ThreadPoolExecutor() as threads:
        job = threads.submit(two_tasks.collect)
        try:  # a task that runs alone uses both actors
            wait_for(lambda: (folder / "read-0").exists() and (folder / "read-2000").exists())
        finally:
            (folder / "gate").touch()
        rows = job.result()
    assert ids(rows) == list(range(4000))
    assert sum(row.host == row.source.strip() for row in rows) > 0.6 * len(rows)

    # 400 batches of 10 MB lie before a model that is stuck.
    for path in folder.iterdir():
        path.unlink()
    read_counts = []
    with ThreadPoolExecutor() as threads:
        job = threads.submit(mapped(4_000_000, 1).count)
        try:
            wait_for((folder / "entered").exists)
            wait_for(has_stopped_reading)
        finally:
            spark.sparkContext.cancelAllJobs()
        assert "cancel" in str(job.exception())
    assert 0 < read_counts[-1] < 10


def test_no_fault_drops_or_doubles_a_row(spark, start, folder):
    def once(name):
        with suppress(FileExistsError):
            (folder / name).touch(exist_ok=False)
            return True

    def crash_a_task(batches):
        for batch in batches:
            yield batch
            if batch["id"][0].as_py() == 10_000 and once("task crashed"):
                os._exit(1)

    def misbehave(batch):
        first = batch["id"][0]
        if first == 1000 and once("actor killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        # Only one host waits. An actor that waits can stall both tasks, and the other host would get no batch.
        if socket.gethostname() == (folder / "victim").read_text() and first >= 5000:
            wait_at_the_gate(batch)
        elif not (folder / "entered").exists():
            time.sleep(0.1)  # so that rows are left when that host's actors have loaded

    def run_through(fault):
        for name in ["gate", "entered"]:
            (folder / name).unlink(missing_ok=True)
        (folder / "victim").write_text(work.members(ctx)[1].host)
        with ThreadPoolExecutor() as threads:
            job = threads.submit(mapped.collect)
            try:
                wait_for(lambda: (folder / "entered").exists() or job.done())
                fault()
            finally:
                (folder / "gate").touch()
            assert ids(job.result(90)) == list(range(40_000))

    def kill_raylet(rank):
        lab.daemon(work.members(ctx)[rank], "raylet").kill()

    ctx = start(gcs_restart=False)
    wait_at_the_gate = gate(folder)
    source = spark.range(0, 40_000, 1, 2).mapInArrow(crash_a_task, "id long")
    mapped = tagged(ctx, source, misbehave, concurrency=4, batch_size=500)
    victim = work.members(ctx)[1]
    run_through(lambda: kill_raylet(1))
    assert (folder / "task crashed").exists()
    assert (folder / "actor killed").exists()
    work.await_successor(ctx, victim)
    mapped = tagged(ctx, source, misbehave, concurrency=2, batch_size=500)
    head = work.members(ctx)[0]
    run_through(lambda: lab.daemon(head, "gcs_server").kill())
    work.await_successor(ctx, head)  # the job may end before the controller knows of the loss
    ctx.wait_for_nodes(2)
    mapped = tagged(ctx, source, misbehave, concurrency=2, batch_size=500)
    run_through(lambda: ctx.scale(1))
    wait_for(lambda: len(work.members(ctx)) == 1)


def test_tasks_that_hold_every_slot_start_the_node_that_they_wait_for(spark, start, folder):
    ctx = start(num_ray_nodes=1)
    node = work.members(ctx)[0]
    with ThreadPoolExecutor() as threads:
        job = threads.submit(tagged(ctx, spark.range(0, 120, 1, 12), gate(folder)).collect)
        try:
            wait_for((folder / "entered").exists)
            lab.process(node.host, node.agent_pid).kill()
            work.await_successor(ctx, node)
        finally:
            (folder / "gate").touch()
        assert ids(job.result()) == list(range(120))


def test_it_never_deadlocks_on_cpus_gpus_or_slots(spark, start):
    ctx = start(num_ray_nodes=1, extra_params={"resources": {"device": 1}})
    df = spark.range(0, 40, 1, 2)
    hog = work.actor_on(work.members(ctx)[0], num_cpus=2)
    assert ids(tagged(ctx, df).collect()) == list(range(40))
    assert ids(tagged(ctx, df, num_cpus=1).collect()) == list(range(40))
    assert "found no free CPU" in str(work.messages(ctx, "warning"))
    ray.kill(hog)

    def step(frame, amount):
        return ctx.map_batches(frame, lambda batch: {"id": batch["id"] + amount}, schema="id long", resources=device)

    device = {"device": 1}
    assert ids(step(step(df, 100), 1000).collect()) == list(range(1100, 1140))
    with pytest.raises(PySparkException, match=r"needs \{'GPU': 9\}, which no node has"):
        tagged(ctx, df, num_gpus=9).collect()
    ctx.stop()

    with pytest.raises(ClusterError, match="reserve every task slot"):
        tagged(start(slots="reserve"), df)


def test_a_batch_that_kills_every_actor_fails_its_job_and_the_error_leads_to_their_output(spark, start, tmp_path):
    def crash(batch):
        print(Path(last_words).read_text(), flush=True)
        os._exit(1)

    ctx = start()
    (tmp_path / "words.txt").write_text("a bad batch")
    last_words = ctx.add_file(tmp_path / "words.txt")
    with pytest.raises(PySparkException, match="lost 4 actors on one batch") as caught:
        tagged(ctx, spark.range(0, 1, 1, 1), crash).collect()
    assert ctx.logs(caught.value).worker.stdout == "a bad batch\n"


@pytest.mark.spark(
    python="full",
    spark__speculation="true",
    spark__speculation__quantile=0.5,
    spark__speculation__multiplier=1,
    spark__speculation__efficiency__enabled="false",
)
def test_a_speculative_task_doubles_no_row(spark, start, folder):
    def straggle(batches):
        from pyspark import TaskContext

        task = TaskContext.get()
        (folder / f"{task.partitionId()}-{task.attemptNumber()}").touch()
        for index, batch in enumerate(batches):
            if index == 4 and (task.partitionId(), task.attemptNumber()) == (0, 0):
                time.sleep(600)
            yield batch

    df = spark.range(0, 200_000, 1, 4).mapInArrow(straggle, "id long")
    assert ids(tagged(start(), df).select("id").collect()) == list(range(200_000))
    assert (folder / "0-1").exists()


def test_batches_leave_a_frozen_node_which_closes_no_link(spark, start, folder):
    ctx = start(lease_ttl=5)
    frozen = []
    with ThreadPoolExecutor() as threads:
        job = threads.submit(tagged(ctx, spark.range(0, 400, 1, 4), gate(folder), concurrency=2).collect)
        try:
            wait_for(lambda: all((folder / host).exists() for host in lab.HOSTS))
            frozen = lab.tree(work.members(ctx)[1])
            for process in frozen:
                process.suspend()
            (folder / "gate").touch()
            assert ids(job.result(70)) == list(range(400))
        finally:
            (folder / "gate").touch()
            for process in filter(lab.is_alive, frozen):
                with suppress(psutil.NoSuchProcess):  # those that run again end the others
                    process.resume()


def test_autoscale_adds_a_node_for_actors_while_tasks_fill_every_slot(spark, start, folder):
    ctx = start(num_ray_nodes="1:2", autoscale=True)
    mapped = tagged(ctx, spark.range(0, 120, 1, 12), gate(folder), concurrency=2, num_cpus=2)
    with ThreadPoolExecutor() as threads:
        job = threads.submit(mapped.collect)
        try:
            wait_for(lambda: all((folder / host).exists() for host in lab.HOSTS), 90)
        finally:
            (folder / "gate").touch()
        assert ids(job.result()) == list(range(120))


def test_auto_stop_waits_for_a_task_whose_actors_have_gone(spark, start, folder):
    def pause_halfway(batches):
        for index, batch in enumerate(batches):
            if index == 3:
                while not (folder / "gate").exists():  # the pause counts from when the first actor works
                    time.sleep(0.01)
                time.sleep(14)
            yield batch

    df = spark.range(0, 50_000, 1, 1).mapInArrow(pause_halfway, "id long")
    ctx = start(idle_timeout=1, auto_stop=8)
    keeper = work.actor_on(work.members(ctx)[0])  # the start of Spark's job must not count as idle time
    with ThreadPoolExecutor() as threads:
        job = threads.submit(tagged(ctx, df, gate(folder)).collect)
        try:
            wait_for(lambda: (folder / "entered").exists() or job.done())
            ray.kill(keeper)
        finally:
            (folder / "gate").touch()
        rows = job.result()
    assert ids(rows) == list(range(50_000))
    assert rows[0].model != rows[-1].model
    wait_for(lambda: ctx.status().state == "STOPPED")
