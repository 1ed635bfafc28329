"""Ray's libraries size the cluster, and work that no size would help is reported."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import ray
from ray.autoscaler.sdk import request_resources
from support import printed, wait_for, work

pytestmark = [pytest.mark.slow, pytest.mark.spark(python="full")]
ELASTIC = {"ray_node_cpu_cores": 1, "autoscale": True, "idle_timeout": 1}
ASK_AND_WAIT = """
import sys, ray, ray.autoscaler.sdk, zoo_cluster
zoo_cluster.attach()
ray.autoscaler.sdk.request_resources(num_cpus=2)
sys.stdin.read()
"""


def await_size(ctx, size):
    wait_for(lambda: len(work.members(ctx)) == ctx.status().membership.size == size)


@pytest.mark.corner
@pytest.mark.parametrize("autoscaler_v2", ["0", "1"])  # each has a place of its own for the request
def test_a_request_adds_nodes_until_its_job_is_killed(start, autoscaler_v2):
    ctx = start(num_ray_nodes="1:3", env={"RAY_enable_autoscaler_v2": autoscaler_v2}, **ELASTIC)
    with subprocess.Popen([sys.executable, "-c", ASK_AND_WAIT], stdin=subprocess.PIPE) as job:
        await_size(ctx, 2)
        job.kill()
    await_size(ctx, 1)
    wait_for(lambda: any("has lapsed" in message for message in work.messages(ctx, "scale")))
    request_resources(num_cpus=2)  # the same again
    await_size(ctx, 2)


@pytest.mark.corner
def test_ray_data_grows_and_shrinks_the_cluster(start):
    ctx = start(num_ray_nodes="1:2", **ELASTIC)
    head = work.members(ctx)[0].ray_node_id
    first_nodes = {node.ray_node_id for node in ctx.status().nodes}

    def note_node(batch):
        time.sleep(0.5)
        return {"node": [ray.get_runtime_context().get_node_id()]}

    ds = ray.data.range(200, override_num_blocks=200).map_batches(note_node, batch_size=None)
    (row,) = ds.filter(lambda row: row["node"] != head).take(1)
    assert row["node"] in {node["NodeID"] for node in ray.nodes()} - first_nodes  # it may have left already
    await_size(ctx, 1)


def test_elastic_ray_train_grows_and_shrinks_the_cluster(start):
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    ctx = start(num_ray_nodes="1:2", **ELASTIC)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as shared:

        def loop():
            context = train.get_context()
            Path(shared, f"{context.get_world_rank()} of {context.get_world_size()}").write_text(os.uname().nodename)
            while context.get_world_size() < 2:  # until Train starts it again, with more workers
                time.sleep(0.1)

        scaling = train.ScalingConfig(num_workers=(1, 2), elastic_resize_monitor_interval_s=1)
        DataParallelTrainer(loop, scaling_config=scaling, run_config=train.RunConfig(storage_path=shared)).fit()
        assert sorted(Path(shared, f"{rank} of 2").read_text() for rank in range(2)) == ["host1", "host2"]
    assert work.messages(ctx, "scale")[0] == "2 nodes are wanted: request_resources() asks for them"
    await_size(ctx, 1)


@pytest.mark.corner
def test_only_work_that_can_never_run_is_reported(start, capfd):
    ctx = start(num_ray_nodes=2, ray_node_cpu_cores=1)
    nothing = ray.remote(lambda: None)
    holders = [work.actor_on(node, num_cpus=1) for node in work.members(ctx)]
    pending_group = ray.util.placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD")
    waiting = [nothing.remote(), pending_group.ready()]
    never = [
        *(nothing.options(num_cpus=2).remote() for _ in range(3)),
        ray.remote(num_gpus=1, num_cpus=0)(type("Model", (), {})).remote(),
        ray.util.placement_group([{"CPU": 1}] * 3).ready(),
        ray.util.placement_group([{"CPU": 1}] * 2, strategy="STRICT_PACK"),
    ]
    shapes = ["actor needs {CPU: 2}", "actor needs {GPU: 1}", "group needs 3 x {CPU: 1}", "group needs 1 x {CPU: 2}"]
    never.append(nothing.options(label_selector={"zone": "moon"}).remote())
    shapes.append("needs {CPU: 1} where zone is moon")

    def all_are_printed():
        return all(shape in printed() for shape in shapes)

    wait_for(all_are_printed)
    for cores in (3, 4):  # Ray would take the second line for a repeat of the first
        never.append(nothing.options(num_cpus=cores).remote())
        shapes.append(f"actor needs {{CPU: {cores}}}")
        wait_for(all_are_printed)
    for holder in holders:
        ray.kill(holder)
    ray.get(waiting[1], timeout=60)
    ray.util.remove_placement_group(pending_group)
    ray.get(waiting[0], timeout=60)
    messages = work.messages(ctx, "infeasible")
    assert len(messages) == len(shapes)
    for message in messages:
        assert printed().count(f"zoo_cluster: {message}") == 1
