"""Once to_spark has returned, no one executor is needed for its DataFrame. No one disk is needed for a transfer."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import ray
from pyspark import StorageLevel
from pyspark.sql import SparkSession
from support import apps, lab, wait_for, work

from zoo_cluster import ClusterError
from zoo_cluster.driver.spark import arrow as spark_arrow
from zoo_cluster.driver.spark import copies

pytestmark = [pytest.mark.spark(python="full"), pytest.mark.slow]
ROWS = 600_000


@pytest.fixture
def spark(sc):
    return SparkSession.builder.getOrCreate()


def numbers(spark):
    return spark.range(0, ROWS, 1, 6)


def is_whole(df):
    """It checks the order too."""
    return df.toPandas()["id"].tolist() == list(range(ROWS))


def executor_on(host):
    processes = lab.processes(host).items()
    return next((each for each, line in processes if "ExecutorBackend" in line and lab.name_of(each) == "java"), None)


def lose_executor(sc, host):
    """Returns when Spark has another there."""

    def ports():
        return {(info.host(), info.port()) for info in sc._jsc.sc().statusTracker().getExecutorInfos()}

    before = ports()
    executor_on(host).kill()
    wait_for(lambda: ports() != before and len(apps.hosts_of(sc)) == len(set(apps.hosts_of(sc))) == 2)


@pytest.mark.spark35
def test_a_dataframe_outlives_the_cluster_and_either_executor(sc, spark, start, monkeypatch):
    ctx = start(head="driver")
    ds = ctx.from_spark(numbers(spark))
    first = ctx.to_spark(ds)
    node = next(node for node in work.members(ctx) if node.host == "host1")
    lose_executor(sc, "host1")
    assert is_whole(first)

    # The other executor has just found no peer for the first one's rows, and does not look again by itself.
    work.await_successor(ctx, node)
    quick = ctx.to_spark(ds)
    monkeypatch.setattr(spark_arrow, "_batch_decoder", lambda _: None)  # as in a Spark without SparkR
    slow = ctx.to_spark(ds)
    ctx.stop()
    lose_executor(sc, "host2")
    assert is_whole(quick)
    assert is_whole(slow)


@contextmanager
def small_disk(host, folder, subfolders=(), size="100k"):
    """Mounts a disk that by default fills up with the first block."""
    lab.run_on(host, "mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder)
    try:
        for name in subfolders:
            lab.path_on(host, f"{folder}/{name}").mkdir()
        yield folder
    finally:
        lab.run_on(host, "umount", "--lazy", folder)


def spill_folder(node):
    return ray.get(work.on(node, lambda: os.path.realpath(f"{os.environ['ZOO_CLUSTER_HOME']}/spill")), timeout=60)


def full_store(node):
    return small_disk(node.host, f"{spill_folder(node)}/blocks")


@contextmanager
def full_block_manager(node):
    """Spark spreads its blocks over 64 subfolders of the local dir, in which the node's own folder lies too."""
    local_dir = Path(spill_folder(node)).parents[1]
    for_each = "for n in $(seq 0 63); do folder=$0/$(printf %02x $n); {}; done"
    mount = "mkdir -p $folder && mount -t tmpfs -o size=100k none $folder"
    lab.run_on(node.host, "sh", "-ec", for_each.format(mount), local_dir)
    try:
        yield f"{node.host}: {local_dir}"
    finally:
        lab.run_on(node.host, "sh", "-ec", for_each.format("umount --lazy $folder"), local_dir)


def test_a_full_disk_fails_a_transfer_only_if_no_other_has_room(spark, start, monkeypatch):
    # As for a result that is larger than the executors' memory.
    monkeypatch.setattr(copies, "storage_level", lambda: StorageLevel.DISK_ONLY_2)
    ctx = start()
    first, second = work.members(ctx)
    with_room = ctx.from_spark(numbers(spark))
    with ExitStack() as disks:
        first_store = disks.enter_context(full_store(first))
        first_place = disks.enter_context(full_block_manager(first))
        assert ctx.from_spark(numbers(spark)).to_pandas()["id"].tolist() == list(range(ROWS))
        with pytest.warns(UserWarning, match="No other executor could take a second copy"):
            assert is_whole(ctx.to_spark(with_room))

        with full_block_manager(second) as second_place, pytest.raises(ClusterError, match="no room") as raised:
            ctx.to_spark(with_room)
        assert first_place in str(raised.value)
        assert second_place in str(raised.value)

        second_store = disks.enter_context(full_store(second))
        for transfer in (lambda: ctx.from_spark(numbers(spark)), lambda: ctx.to_spark(with_room)):
            with pytest.raises(Exception, match="No node of Ray could store the rows") as raised:
                transfer()
            for host, folder in ((first.host, first_store), (second.host, second_store)):
                raised.match(rf"{host}: [^;]* in {folder} \(No space left on device\)")


def test_rows_that_one_node_can_neither_hold_nor_spill_go_to_the_other(spark, start):
    ctx = start(object_store_memory="80MiB")
    df = spark.range(0, 300_000, 1, 4).selectExpr("id", "repeat('x', 1000) as padding")

    @contextmanager
    def no_room_to_spill(node):
        """Its block store has room, so the node is given rows to load."""
        folder = spill_folder(node)
        with small_disk(node.host, folder, ["blocks"]), small_disk(node.host, f"{folder}/blocks", size="1g"):
            with pytest.raises(OSError, match="No space left"):
                lab.path_on(node.host, f"{folder}/filler").write_bytes(bytes(10**6))
            yield f"{node.host}: {folder}"

    first, second = work.members(ctx)
    with no_room_to_spill(first) as first_place:
        totals = ctx.to_spark(ctx.from_spark(df)).selectExpr("count(distinct id)", "sum(length(padding))").first()
        assert tuple(totals) == (300_000, 3 * 10**8)
        with no_room_to_spill(second) as second_place, pytest.raises(ClusterError, match="disks to spill") as raised:
            ctx.from_spark(df)
    assert first_place in str(raised.value)
    assert second_place in str(raised.value)
