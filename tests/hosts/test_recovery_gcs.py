"""A GCS that comes back. Each test puts one cluster through several faults, because a start is dear."""

import os
import signal
import sys
import time
import uuid

import pytest
import ray
from ray.autoscaler.sdk import request_resources
from ray.util import state
from ray.util.placement_group import placement_group, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import lab, printed, tools, wait_for, work
from support.drivers import Program

import zoo_cluster
from zoo_cluster.node.ray import gcs_store, patches
from zoo_cluster.node.ray.gcs import Gcs

pytestmark = pytest.mark.skipif(patches.GCS_STORE.missing() is not None, reason="this Ray has no store for its GCS")
slow = pytest.mark.slow
SECOND_DRIVER = """
import ray, zoo_cluster
zoo_cluster.attach()
print("attached", flush=True)
input()
ray.get(ray.remote(lambda: print("printed by a task")).remote())
input()
"""


class Job:
    """All kinds of state that a job can have on one node."""

    def __init__(self, ctx, node):
        self._ctx = ctx
        self._node = node
        self._session = (ctx.status().generation, ctx.status().address, ray.get_runtime_context().get_job_id())
        self._actor = work.actor_on(node, name="counter")
        self._count = 1
        self._object = work.on(node, lambda: os.urandom(200_000), max_retries=0)
        ray.wait([self._object], fetch_local=False)
        self._group = placement_group([{"CPU": 1, f"node:{node.node_ip}": 0.01}])
        assert self._group.wait(60)
        self._task = work.on(node, lambda: time.sleep(600), max_retries=0)

    def check(self):
        status = self._ctx.status()
        assert (status.generation, status.address, ray.get_runtime_context().get_job_id()) == self._session
        assert [work.count(self._actor), work.count(ray.get_actor("counter"))] == [self._count + 1, self._count + 2]
        self._count += 2
        assert ray.get(work.on(self._node, lambda data: len(data), self._object), timeout=60) == 200_000
        assert placement_group_table(self._group)["state"] == "CREATED"
        in_group = PlacementGroupSchedulingStrategy(self._group)
        assert ray.get(work.on(self._node, work.hostname, scheduling_strategy=in_group), timeout=60) == self._node.host
        assert ray.wait([self._task], timeout=0)[0] == []
        assert state.get_actor(self._actor._actor_id.hex()).state == "ALIVE"
        assert [member.node_id for member in zoo_cluster.membership().members] == ray_node_ids(self._ctx)[:2]
        assert not work.messages(self._ctx, "head_lost")


def ray_node_ids(ctx):
    return [node.ray_node_id for node in ctx.status().nodes]


def returns(ctx):
    return sum("is back" in text for text in work.messages(ctx, "gcs"))


def survive(ctx, victim, number, node):
    """Signals a daemon, makes an actor at once, and waits until the cluster has recovered."""
    earlier_returns = returns(ctx)
    signalled_at = time.monotonic()
    victim.send_signal(number)
    work.actor_on(node)
    print(f"a new actor ran {time.monotonic() - signalled_at:.1f} s after {number.name}")
    wait_for(lambda: returns(ctx) > earlier_returns and ctx.status().state == "RUNNING")


def await_output(node):
    mark = uuid.uuid4().hex
    ray.get(work.on(node, lambda: print(mark)))
    wait_for(lambda: mark in printed(), 20)


@pytest.mark.corner
def test_a_job_outlives_a_killed_gcs_a_frozen_one_and_the_heads_raylet(start, capfd):
    ctx = start(gcs_restart=True)
    request_resources(bundles=[{"CPU": 1}] * 3, bundle_label_selectors=[{"zone": "!moon"}, *[{"zone": "mars"}] * 2])
    head, worker = work.members(ctx)
    job, raylets = Job(ctx, worker), ray_node_ids(ctx)
    on_head = work.actor_on(head)
    gcs = Gcs(ctx.redis_address)
    requested = gcs.read_state().requested
    assert sorted(bundle.count for bundle in requested) == [1, 2]
    wait_for(lambda: work.messages(ctx, "infeasible"))  # so the controller has seen the request

    for number in (signal.SIGKILL, signal.SIGSTOP):
        survive(ctx, lab.daemon(head, "gcs_server"), number, worker)
        job.check()
        await_output(worker)
        wait_for(lambda: gcs.read_state().requested == requested, 20)
    assert work.count(on_head) == 2
    assert ray_node_ids(ctx) == raylets
    states = [event.state for event in ctx.events() if event.kind == "cluster_state"]
    assert states == ["STARTING", "RUNNING", "RECOVERING", "RUNNING", "RECOVERING", "RUNNING"]

    survive(ctx, lab.daemon(head, "raylet"), signal.SIGKILL, worker)
    job.check()
    await_output(work.members(ctx)[0])
    assert ray_node_ids(ctx)[1:] == raylets[1:]
    assert {each["NodeID"] for each in ray.nodes() if each["Alive"]} == set(ray_node_ids(ctx))
    assert ray.cluster_resources()["node:__internal_head__"] == 1
    assert [node.restarts for node in ctx.status().nodes] == [1, 0, 0]


@slow
@pytest.mark.parametrize("fast_start", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_head_on_the_driver_keeps_its_gcs_until_the_store_is_damaged(start, fast_start):
    ctx = start(gcs_restart=True, head="driver", fast_start=fast_start)
    _, worker, head = ctx.status().nodes
    job, raylets = Job(ctx, worker), ray_node_ids(ctx)
    work.actor_on(worker, name="kept", lifetime="detached")
    with Program([sys.executable, "-c", SECOND_DRIVER]) as second:
        second.expect("attached")
        survive(ctx, lab.daemon(head, "gcs_server"), signal.SIGKILL, worker)
        second.go_on()
        second.expect("printed by a task", 60)
        second.go_on()
        assert second.wait() == 0
    job.check()

    lab.daemon(head, "raylet").kill()  # the driver's session goes with it
    work.await_successor(ctx, head)
    assert work.count(ray.get_actor("kept")) == 2
    assert ray_node_ids(ctx)[:2] == raylets[:2]

    head = ctx.status().nodes[-1]
    for folder in lab.folders(["driver"]):
        for pointer in folder.glob(f"ray/{gcs_store.FOLDER_NAME}/**/CURRENT"):
            pointer.write_text("damaged")
    lab.daemon(head, "gcs_server").kill()
    work.await_successor(ctx, head)
    assert len(work.messages(ctx, "head_lost")) == 1
    assert sorted(work.on_every_node(ctx, work.hostname)) == lab.HOSTS


@slow
def test_a_head_that_cannot_keep_a_store_runs_without_one(start):
    ctx = start(gcs_restart=True, num_ray_nodes=1, pre_hook=f"touch $ZOO_CLUSTER_HOME/ray/{gcs_store.FOLDER_NAME}")
    assert sum("did not start on a store" in text for text in work.messages(ctx, "warning")) == 1
    assert len(work.on_every_node(ctx, work.hostname)) == 1


@slow
def test_a_paused_cluster_ends_the_session_and_starts_its_gcs_again_when_it_is_resumed(start):
    ctx = start(gcs_restart=True)
    head, worker = work.members(ctx)
    raylets = ray_node_ids(ctx)
    work.actor_on(worker, name="kept", lifetime="detached")
    endless = work.on(worker, lambda: time.sleep(600))
    ctx.pause()
    lab.daemon(head, "gcs_server").kill()
    with pytest.raises(zoo_cluster.HeadLostError, match="paused"):
        ray.get(endless)
    ctx.resume()
    wait_for(lambda: ctx.status().generation == 2)
    ctx.wait_for_nodes(2, 60)
    assert work.count(ray.get_actor("kept")) == 2
    assert ray_node_ids(ctx) == raylets


@slow
@pytest.mark.spark(python="full")
def test_rays_tools_keep_their_address_and_see_new_work(start):
    ctx = start(gcs_restart=True)
    head, worker = work.members(ctx)
    address = ctx.address_info["webui_url"]
    assert len(state.list_nodes()) == 3
    for daemon in ("gcs_server", "raylet"):
        survive(ctx, lab.daemon(head, daemon), signal.SIGKILL, worker)
        assert {node.node_id for node in state.list_nodes() if node.state == "ALIVE"} == set(ray_node_ids(ctx))
        actor = work.actor_on(worker)
        actor_id = actor._actor_id.hex()
        wait_for(lambda known=actor_id: known in tools.fetch(f"http://{address}/logical/actors", ctx.token))
    output = tools.ray_command("job", "submit", "--", sys.executable, "-c", tools.JOB)
    assert f"JOB SEES {ctx.redis_address}" in output
