import os
import time

import pytest
import ray
from support import apps, lab, wait_for, work

from zoo_cluster import ConfigError, WaitTimeout, membership

slow = pytest.mark.slow
DYNAMIC = pytest.mark.spark(
    spark__executor__cores=1,
    spark__dynamicAllocation__enabled="true",
    spark__dynamicAllocation__shuffleTracking__enabled="true",
    spark__dynamicAllocation__executorIdleTimeout="3s",
    spark__dynamicAllocation__maxExecutors=3,
)


def test_scale_keeps_ranks_dense_and_stable(start):
    sizes = []
    ctx = start(num_ray_nodes=1, ray_node_cpu_cores=1, on_change=lambda status: sizes.append(status.membership.size))
    ctx.scale(4)
    four = ctx.wait_for_nodes(4, 60).membership
    assert work.on_every_node(ctx, lambda: (membership().rank, membership().size)) == [(rank, 4) for rank in range(4)]
    assert sorted(four.hosts) == sorted(lab.HOSTS * 2)
    wait_for(lambda: 4 in sizes)
    ctx.scale(2)
    wait_for(lambda: sizes[-1] == 2 and len(ctx.status().nodes) == 3)
    assert sizes == [4, 2]
    assert membership().members == four.members[:2]
    assert membership().version > four.version
    with pytest.raises(ConfigError, match="at most 4"):
        ctx.scale(5)
    with pytest.raises(WaitTimeout, match="3 nodes did not run"):
        ctx.wait_for_nodes(3, timeout=0.1)


@slow
@pytest.mark.corner
def test_autoscale_follows_tasks_actors_and_groups_and_keeps_needed_objects(start):
    ctx = start(num_ray_nodes="1:3", ray_node_cpu_cores=1, autoscale=True, idle_timeout=1)

    def settles_at(count):
        wait_for(lambda: len(ctx.status().nodes) == count + 1 and ctx.status().membership.size == count)

    settles_at(1)
    group = ray.util.placement_group([{"CPU": 1}] * 3, strategy="STRICT_SPREAD")
    ray.get(group.ready(), timeout=60)
    ctx.wait_for_nodes(3, 60)
    needed = work.on(work.members(ctx)[2], lambda: bytes(1_000_000), max_retries=0)
    ray.wait([needed], fetch_local=False)
    ray.util.remove_placement_group(group)
    settles_at(2)
    assert ray.get(needed) == bytes(1_000_000)
    del needed
    settles_at(1)
    holder = ray.remote(num_cpus=1)(type("Holder", (), {"ping": lambda self: 1}))
    actors = [holder.remote() for _ in range(2)]
    assert ray.get([actor.ping.remote() for actor in actors], timeout=60) == [1, 1]
    own_rank = ray.remote(lambda: membership().rank)
    assert wait_for(lambda: ray.get(own_rank.remote(), timeout=60)) == 2  # None while the node is still joining


@slow
@DYNAMIC
def test_under_dynamic_allocation_it_gains_keeps_and_gives_back_executors(sc, start):
    ctx = start(num_ray_nodes="1:2", autoscale=True, idle_timeout=1)
    head = work.members(ctx)[0]
    assert ctx.status().slots == "reserve"
    refs = [ray.remote(lambda: time.sleep(600)).remote() for _ in range(2)]
    ctx.wait_for_nodes(2, 90)
    assert len(apps.hosts_of(sc)) == 2
    for ref in refs:
        ray.cancel(ref, force=True)
    wait_for(lambda: len(apps.hosts_of(sc)) == 1)  # Spark's idle timeout has passed, and spared the head's executor
    assert [node.ray_node_id for node in work.members(ctx)] == [head.ray_node_id]
    ctx.stop()
    wait_for(lambda: not apps.hosts_of(sc))


@slow
def test_a_cancelled_reserve_task_gets_its_slot_back(sc, start):
    ctx = start(slots="reserve")
    before, jobs = [node.ray_node_id for node in ctx.status().nodes], sc.statusTracker().getActiveJobsIds()
    assert "zoo_cluster: hold the slots of Ray nodes" in sc._jsc.sc().statusStore().job(jobs[0]).description().get()
    sc.cancelAllJobs()
    tracker = sc.statusTracker()
    wait_for(lambda: set(tracker.getActiveJobsIds()) - set(jobs))
    wait_for(lambda: sum(tracker.getStageInfo(stage).numActiveTasks for stage in tracker.getActiveStageIds()) == 4)
    assert [node.ray_node_id for node in ctx.status().nodes] == before


@slow
@pytest.mark.corner
@pytest.mark.spark(spark__decommission__enabled="true")
def test_decommissioning_gets_on_save_and_then_a_hot_switch(start):
    saved = []
    ctx = start(num_ray_nodes=2, ray_node_cpu_cores=1, slots="reserve", on_save=saved.append)
    head, node = work.members(ctx)
    executor = lab.executor(node)
    lab.disturbed.add(node.host)  # Spark lists the executor for a while after its end
    executor.send_signal(30)  # SIGPWR
    assert work.await_successor(ctx, node).executor == head.executor
    assert [each.nodes[1].state for each in saved] == ["RUNNING"]
    wait_for(lambda: not lab.is_alive(executor))


GPUS = {"spark__executor__resource__gpu__amount": 2}


@slow
@pytest.mark.corner
@pytest.mark.parametrize(
    "slots",
    [
        pytest.param("auto", marks=pytest.mark.spark(**GPUS, spark__task__resource__gpu__amount=0.5), id="fraction"),
        pytest.param("share", marks=pytest.mark.spark(**GPUS, spark__task__resource__gpu__amount=0.5), id="share"),
        pytest.param("auto", marks=pytest.mark.spark(**GPUS, spark__task__resource__gpu__amount=0), id="zero"),
    ],
)
def test_each_node_gets_its_own_gpus(start, slots):
    """The devices are declared by a discovery script. No real GPU is used."""
    ctx = start(num_ray_nodes=4, slots=slots)
    seen = work.on_every_node(ctx, lambda: (os.uname().nodename, os.environ["CUDA_VISIBLE_DEVICES"]), num_gpus=1)
    assert sorted(seen) == [(host, gpu) for host in lab.HOSTS for gpu in "01"]
    assert seen == [(node.host, *node.gpus) for node in work.members(ctx)]
    assert ray.cluster_resources()["GPU"] == 4
    ctx.stop()
    ctx = start(slots=slots)
    assert [sorted(node.gpus) for node in work.members(ctx)] == [["0", "1"]] * 2
