"""Once from_spark has returned, its Dataset gives the same rows for as long as it is used."""

import gc
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from pyspark.sql import SparkSession
from support import lab, wait_for, work

from zoo_cluster.data.frames import jobs

pytestmark = [pytest.mark.spark(python="full"), pytest.mark.slow]
ROWS = 200_000


@pytest.fixture
def spark(sc):
    return SparkSession.builder.getOrCreate()


def unrepeatable(spark):
    """A query that gives other rows each time that it runs."""
    return spark.range(0, ROWS, 1, 4).selectExpr("id", "reflect('java.lang.Math', 'random') as noise")


def rows_of(ds):
    return [block.to_pydict() for block in ray.get(ds.to_arrow_refs(), timeout=90)]


def stored_rows(host):
    """Reads the files, since Ray would keep on the driver's node a copy of all that the driver gets."""
    import pyarrow as pa

    tables = [pa.ipc.open_stream(path.read_bytes()).read_all() for path in lab.stored_blocks([host])]
    return sorted((table.to_pydict() for table in tables), key=lambda block: block["id"][0])


def is_everywhere_twice(blocks):
    return all(len({path.name for path in lab.stored_blocks([host])}) == blocks for host in lab.HOSTS)


@pytest.mark.corner
def test_rows_outlive_the_loss_of_an_executor_and_are_copied_again(spark, start):
    ctx = start()
    ds = ctx.from_spark(unrepeatable(spark))
    head, node = work.members(ctx)
    expected = stored_rows(node.host)
    assert sum(len(block["id"]) for block in expected) == ROWS
    lab.executor(node).kill()
    work.await_successor(ctx, node)
    assert rows_of(ds) == expected
    wait_for(lambda: is_everywhere_twice(4))

    lost = ctx.from_spark(unrepeatable(spark))
    for path in lab.stored_blocks([head.host]):
        path.unlink()
    node = work.members(ctx)[1]
    processes = lab.tree(node)
    lab.process(node.host, node.agent_pid).kill()
    wait_for(lambda: not any(map(lab.is_alive, processes)))  # its raylet serves rows until the guard has ended it
    with pytest.raises(Exception, match="rows from Spark were lost.*from_spark"):
        rows_of(lost)


@pytest.mark.corner
def test_a_derived_dataset_keeps_its_source_and_an_unused_one_is_freed(spark, start, request):
    ctx = start(drain_timeout=1)
    gc.disable()  # as in a program that only waits
    request.addfinalizer(gc.enable)
    source = ctx.from_spark(spark.range(0, ROWS, 1, 4))
    derived = source.map_batches(lambda batch: {"id": batch["id"] * 2}).materialize()
    kept = {path.name for path in lab.stored_blocks()}
    del source
    unused = ctx.from_spark(spark.range(10))
    assert {path.name for path in lab.stored_blocks()} > kept
    assert len(unused.map(lambda row: row).map_batches(lambda batch: batch).take_all()) == 10  # fused steps
    assert unused.take(1) == [{"id": 0}]
    del unused
    wait_for(lambda: {path.name for path in lab.stored_blocks()} == kept)
    ctx.scale(1)
    wait_for(lambda: len(ctx.status().nodes) == 2)
    assert sum(sum(block["id"]) for block in rows_of(derived)) == ROWS * (ROWS - 1)
    del derived
    wait_for(lambda: not lab.stored_blocks(), 60)


def test_the_only_copies_move_before_their_node_leaves(spark, start):
    ctx = start(head="driver", num_ray_nodes=1, drain_timeout=1)
    ds = ctx.from_spark(unrepeatable(spark))
    (node,) = work.members(ctx)
    expected = stored_rows(node.host)
    ctx.isolate(node.host)
    wait_for(lambda: node.id not in [each.id for each in ctx.status().nodes])
    assert rows_of(ds) == expected


class Gate:
    """Holds up a Spark job until a file exists, in a folder that all hosts share."""

    def __init__(self, folder):
        self.reached = os.path.join(folder, "reached")
        self.opened = os.path.join(folder, "opened")

    def before_last_partition(self, df):
        reached = self.reached
        opened = self.opened

        def wait(batches):
            from pyspark import TaskContext

            if TaskContext.get().partitionId() == 7:
                open(reached, "w").close()
                while not os.path.exists(opened):
                    time.sleep(0.05)
            yield from batches

        return df.mapInArrow(wait, df.schema)


def stays_true(condition, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.1)


def states(ctx):
    return {node.id: node.state for node in ctx.status().nodes if node.executor}


def test_no_node_leaves_and_no_cluster_stops_in_the_middle_of_from_spark(spark, start, request):
    folder = os.path.join(os.environ["LAB_LOGS"], request.node.name)
    os.mkdir(folder)
    gate = Gate(folder)
    df = gate.before_last_partition(spark.range(0, ROWS, 1, 8))
    ctx = start(num_ray_nodes=2, autoscale=True, idle_timeout=1, drain_timeout=0, auto_stop=3)
    nodes = set(states(ctx))
    with ThreadPoolExecutor() as pool:
        call = pool.submit(ctx.from_spark, df)
        try:
            wait_for(lambda: os.path.exists(gate.reached))
            ctx.scale("1:2")
            stays_true(lambda: states(ctx) == dict.fromkeys(nodes, "RUNNING"), 5)
            ctx.scale(1)
            wait_for(lambda: "DRAINING" in states(ctx).values())
            stays_true(lambda: sorted(states(ctx).values()) == ["DRAINING", "RUNNING"], 2)
        finally:
            open(gate.opened, "w").close()
        ds = call.result(60)
    busy = work.on(work.members(ctx)[0], lambda: time.sleep(60), num_cpus=1)
    wait_for(lambda: len(states(ctx)) == 1)
    assert [number for block in rows_of(ds) for number in block["id"]] == list(range(ROWS))
    ray.cancel(busy)


def test_to_spark_holds_a_leaving_node_and_gets_over_a_lost_one(spark, start, monkeypatch):
    ctx = start(drain_timeout=0)
    ds = ctx.from_spark(spark.range(0, ROWS, 1, 8))
    read = jobs.FrameBuilder._read
    disturbances = []

    def disturbed_read(*arguments):
        while disturbances:
            disturbances.pop()()
        return read(*arguments)

    def kill_node():
        node = work.members(ctx)[1]
        lab.process(node.host, node.agent_pid).kill()
        work.await_successor(ctx, node)

    def replace_node():
        node = work.members(ctx)[1]
        threading.Thread(target=ctx.replace, args=[node.rank], daemon=True).start()
        wait_for(lambda: states(ctx)[node.id] == "DRAINING")
        stays_true(lambda: states(ctx).get(node.id) == "DRAINING", 2)

    monkeypatch.setattr(jobs.FrameBuilder, "_read", disturbed_read)
    for disturbance in (kill_node, replace_node):
        disturbances.append(disturbance)
        totals = ctx.to_spark(ds).selectExpr("count(*)", "sum(id)").first()
        assert tuple(totals) == (ROWS, sum(range(ROWS)))
    wait_for(lambda: list(states(ctx).values()) == ["RUNNING"] * 2)


def test_rows_outlive_the_loss_of_a_host(spark, start):
    ctx = start(lease_ttl=5)
    ds = ctx.from_spark(unrepeatable(spark))
    node = work.members(ctx)[1]
    expected = stored_rows(node.host)
    with lab.powered_off(node.host):
        lab.disturbed.add(node.host)
        assert rows_of(ds) == expected
    for folder in lab.folders([node.host]):  # a host without power removes nothing
        shutil.rmtree(folder)
