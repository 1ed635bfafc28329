"""Applications that count their tasks in unusual ways."""

import pyspark
import pytest
from pyspark.sql import SparkSession
from support import apps, connect, wait_for

pytestmark = pytest.mark.slow
LOW_RATIO = {
    "spark__executor__cores": 1,
    "spark__dynamicAllocation__enabled": "true",
    "spark__dynamicAllocation__shuffleTracking__enabled": "true",
    "spark__dynamicAllocation__executorIdleTimeout": "3s",
    "spark__dynamicAllocation__executorAllocationRatio": 0.3,
}


@pytest.mark.spark(python="full", **LOW_RATIO)
def test_with_a_low_allocation_ratio_nodes_and_jobs_get_executors_and_give_them_back(sc, start):
    spark = SparkSession.builder.getOrCreate()
    ctx = start(num_ray_nodes=2)
    assert len(apps.hosts_of(sc)) == 2
    ds = ctx.from_spark(spark.range(0, 10, 1, 1))
    wait_for(lambda: len(apps.hosts_of(sc)) == 2)
    doubled = ctx.map_batches(spark.range(0, 10, 1, 1), lambda batch: {"id": batch["id"] * 2}, schema="id long")
    assert [row.id for row in doubled.collect()] == list(range(0, 20, 2))
    back = ctx.to_spark(ds)
    ctx.stop()
    wait_for(lambda: not sc.statusTracker().getActiveJobsIds())
    wait_for(lambda: len(apps.hosts_of(sc)) == 2)  # those with a copy outlast the idle timeout
    assert [row.id for row in back.collect()] == list(range(10))


@pytest.mark.skipif(pyspark.__version__.startswith("3."), reason="Spark Connect needs Spark 4")
@pytest.mark.long
def test_a_low_allocation_ratio_holds_up_nothing_under_spark_connect():
    script = """
    with RayContext(spark, num_ray_nodes=2) as ctx:
        say("rows", ctx.to_spark(ctx.from_spark(spark.range(0, 10, 1, 1))).count())
    """
    with connect.server(**LOW_RATIO), connect.client(script) as program:
        assert program.expect("SAY rows", 240) == "10"
        assert program.wait(30) == 0


@pytest.mark.skipif(tuple(pyspark.__version__.split(".")[:2]) < ("4", "3"), reason="fractions came with Spark 4.3")
@pytest.mark.spark(spark__task__cpus=0.5)
def test_a_node_reserves_its_cores_from_tasks_that_take_half_a_core(sc, start):
    start(slots="reserve", ray_node_cpu_cores=1)
    tracker = sc.statusTracker()
    wait_for(lambda: sum(tracker.getStageInfo(stage).numActiveTasks for stage in tracker.getActiveStageIds()) == 4)
