"""Node groups and dynamic allocation, on a real Spark. The GPUs are declared by a script, and none is real."""

import gc
import os

import pytest
import ray
from pyspark.sql import SparkSession
from support import apps, wait_for, work

from zoo_cluster import ConfigError, RayContext, membership
from zoo_cluster.spark import MAX_NUM_WORKER_NODES, setup_ray_cluster, shutdown_ray_cluster

pytestmark = pytest.mark.slow
DYNAMIC = {
    "spark__dynamicAllocation__enabled": "true",
    "spark__dynamicAllocation__shuffleTracking__enabled": "true",
    "spark__dynamicAllocation__executorIdleTimeout": "3s",
}
GPU_GROUP = {"num_ray_nodes": "0:1", "ray_node_gpus": 1, "resources": {"trainer": 1}, "labels": {"disk": "ssd"}}


def sizes(ctx):
    return {group.name: group.running_nodes for group in ctx.status().groups if group.running_nodes}


@pytest.mark.corner
@pytest.mark.spark(python="full", spark__executor__cores=1, spark__executor__resource__gpu__amount=0, **DYNAMIC)
def test_a_pipeline_gets_cpu_nodes_from_zero_and_a_gpu_executor_only_while_it_trains(sc, start):
    groups = {"gpu": {**GPU_GROUP, "ray_node_cpu_cores": 2}}
    ctx = start(num_ray_nodes="0:1", head="driver", autoscale=True, idle_timeout=2, groups=groups)
    assert (apps.hosts_of(sc), membership().size) == ([], 0)

    rows = ctx.from_spark(SparkSession(sc).range(100, numPartitions=1))
    (cpu_node,) = work.members(ctx)
    ray.cloudpickle.register_pickle_by_value(work)
    cpu_work = [ray.remote(work.group_disk_and_devices).remote() for _ in range(20)]
    assert {answer[:2] for answer in ray.get(cpu_work, timeout=60)} == {("default", None)}
    assert not [event for event in ctx.events() if "group gpu" in event.message]

    train = ray.remote(num_gpus=1, resources={"trainer": 1})(work.group_disk_and_devices)
    pin = ray.remote(resources={"trainer": 1})(lambda: bytes(1_000_000)).remote()  # keeps the node for a look at it
    group, disk, device = ray.get(train.remote(), timeout=90)
    assert (group, disk, device in ("0", "1")) == ("gpu", "ssd", True)
    gpu_node = work.members(ctx)[1]
    executor = sc._jsc.sc().statusStore().executorSummary(gpu_node.executor)
    assert (gpu_node.group, gpu_node.cpus, executor.totalCores()) == ("gpu", 2, 2)
    del pin

    wait_for(lambda: len(apps.hosts_of(sc)) == 1 and sizes(ctx) == {"default": 1})
    assert (work.members(ctx)[0].id, len(rows.take_all())) == (cpu_node.id, 100)
    del rows
    gc.collect()
    wait_for(lambda: not apps.hosts_of(sc), 90)
    assert (ctx.status().state, membership().size) == ("RUNNING", 0)


@pytest.mark.corner
@pytest.mark.spark35
@pytest.mark.spark(
    spark__executor__instances=3,
    spark__dynamicAllocation__maxExecutors=3,
    spark__executor__cores=1,
    spark__executor__resource__gpu__amount=1,
    spark__task__resource__gpu__amount=1,
    **DYNAMIC,
)
def test_with_dynamic_allocation_nodes_get_gpus_and_leave_spark_an_executor(sc, start):
    ctx = start()
    assert (ctx.status().min_nodes, ctx.status().max_nodes) == (1, 2)
    ctx.wait_for_nodes(2, 90)
    seen = work.on_every_node(ctx, lambda: os.environ["CUDA_VISIBLE_DEVICES"], num_gpus=1)
    assert [[device] for device in seen] == [node.gpus for node in work.members(ctx)]
    ctx.stop()

    setup_ray_cluster(max_worker_nodes=MAX_NUM_WORKER_NODES)
    try:
        assert RayContext.get().status().membership.size == 3
    finally:
        shutdown_ray_cluster()


@pytest.mark.corner
@pytest.mark.spark(spark__executor__resource__gpu__amount=2, spark__task__resource__gpu__amount=0.5)
def test_groups_share_fixed_executors(sc, start):
    with pytest.raises(ConfigError, match="Group gpu does not fit: ray_node_gpus is 3"):
        start(groups={"gpu": {**GPU_GROUP, "ray_node_gpus": 3}})
    ctx = start(num_ray_nodes=2, groups={"gpu": GPU_GROUP})
    ctx.scale(2, group="GPU")
    ctx.wait_for_nodes(group="gpu", timeout=60)
    assert sorted((node.group, len(node.gpus)) for node in work.members(ctx)) == [("default", 0)] * 2 + [("gpu", 1)] * 2
    wait_for(lambda: ray.cluster_resources().get("trainer") == 2)
    ctx.scale(0, group="gpu")
    wait_for(lambda: len(ctx.status().nodes) == 3)
    assert [node.rank for node in work.members(ctx)] == [0, 1]
