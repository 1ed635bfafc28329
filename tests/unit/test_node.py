"""A node's life cycle. The fork server is a fake, and the test plays the runners on real sockets."""

import os
import socket
import threading
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
from support.agent_peers import Peer, run_until

from zoo_cluster.node import node as node_module
from zoo_cluster.node.disk import Disk
from zoo_cluster.node.linux.node_dir import NodeDir
from zoo_cluster.node.memory import Budget
from zoo_cluster.node.node import RayNode
from zoo_cluster.node.ray import gcs_store
from zoo_cluster.node.ray.options import head_ports
from zoo_cluster.node.runner_link import LOCAL_SECRET
from zoo_cluster.wire.calls import Call, Reply
from zoo_cluster.wire.event_loop import EventLoop
from zoo_cluster.wire.messages.agent import PollGcs
from zoo_cluster.wire.messages.runner import (
    DrainRaylet,
    GcsChanged,
    HookOutcome,
    RayDaemon,
    RayFailed,
    RayStarted,
    RelaunchGcs,
    RunHook,
    StartRay,
    StepReached,
)
from zoo_cluster.wire.reports import GcsReport, HealthResult, NodeReport
from zoo_cluster.wire.specs import ClusterSpec, Container, DesiredState, DrainMode, HookSpec, NodeSpec

GCS = "127.0.0.1:1"
RUN = DesiredState(epoch=1, run_ray=True, gcs_address=GCS)
RUN_HEAD = DesiredState(epoch=1, run_ray=True)
HOOK = HookSpec(command="true")


class FakeForkServer:
    def __init__(self, loop, cleanup):
        self._loop = loop
        self._cleanup = cleanup
        self.forked = []
        self.kills = []

    def fork(self, job, descriptors=()):
        agents_end, runners_end = map(self._cleanup.enter_context, socket.socketpair())
        self.forked.append((job, Peer(self._loop, runners_end, LOCAL_SECRET, caller=True)))
        return agents_end

    def kill_children(self, *, keep_server):
        self.kills.append("children" if keep_server else "all")

    def next_runner(self, expected_job):
        run_until(self._loop, lambda: self.forked)
        job, runner = self.forked.pop(0)
        assert job == expected_job
        return runner


class Rig:
    def __init__(self, folder, cleanup, on_driver=False, **settings):
        self.loop = cleanup.enter_context(closing(EventLoop()))
        self.server = FakeForkServer(self.loop, cleanup)
        self.disk = Disk(self.loop)
        cleanup.callback(self.disk.files.join, 20)  # so that its output belongs to this test
        cleanup.callback(self.disk.files.stop)
        cleanup.callback(self.disk.cleaner.stop)
        self.reports = []
        cluster = ClusterSpec("cluster", [], 0, "secret", **settings)
        spec = NodeSpec("node", cores=1, executor_cores=1, on_driver=on_driver, ip="127.0.0.1")
        budget = Budget(total=3, object_store=1, tasks=2)
        node_dir = NodeDir(str(folder))
        self.node = RayNode(self.loop, cluster, spec, node_dir, budget, self.server, self.disk, self._on_change)
        self.node.prepare()

    def _on_change(self):
        self.reports.append(self.node.report)

    def wait_for(self, condition):
        run_until(self.loop, lambda: condition(self.node.report))

    def ray_runner(self):
        runner = self.server.next_runner("node.ray_runner")
        runner.job = runner.receive(StartRay)
        return runner

    def hook_runner(self):
        runner = self.server.next_runner("node.hook")
        runner.job = runner.receive(RunHook)
        return runner

    def start(self, desired=RUN):
        self.node.set_desired_state(desired)
        runner = self.ray_runner()
        runner.send(StepReached("raylet launched"))
        runner.send(RayStarted(f"ray-{desired.epoch}", GCS, fast_start=True, daemons=[RayDaemon(7, "raylet")]))
        self.wait_for(lambda report: report.ray)
        return runner

    def finish_disk_work(self):
        done = []
        self.disk.files.call(lambda: True, done.append)
        run_until(self.loop, lambda: done)


@pytest.fixture
def make_rig(tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "spill").mkdir()
    with ExitStack() as cleanup:
        yield lambda **settings: Rig(tmp_path, cleanup, **settings)


def test_a_node_starts_once_and_reports_its_addresses(make_rig):
    rig = make_rig()
    runner = rig.start()
    assert runner.job.options["address"] == GCS
    assert rig.reports[-1].ray.raylet_address == f"127.0.0.1:{runner.job.options['node-manager-port']}"
    assert rig.node.daemons == {7: "raylet"}
    assert [step.name for step in rig.node.take_start_steps()] == ["raylet launched"]
    rig.node.set_desired_state(RUN)
    rig.finish_disk_work()
    assert rig.server.forked == []
    assert rig.server.kills == []


def test_a_gcs_that_died_is_started_again_once_per_order_and_nothing_is_killed(make_rig):
    rig = make_rig(gcs_restart=True)
    runner = rig.start(RUN_HEAD)
    assert runner.job.store_gcs
    runner.send(GcsChanged(GcsReport(0, "its GCS was killed by SIGKILL")))
    rig.wait_for(lambda report: report.gcs.failure)
    for attempt in (1, 1, 2):
        rig.node.set_desired_state(replace(RUN_HEAD, gcs_attempt=attempt))
    assert [runner.receive(RelaunchGcs).attempt for _ in range(2)] == [1, 2]
    runner.send(GcsChanged(GcsReport(2), pid=8))
    rig.wait_for(lambda report: report.gcs == GcsReport(2))
    assert (rig.node.report.failure, rig.node.daemons, rig.server.kills) == (None, {7: "raylet", 8: "GCS"}, [])


@pytest.mark.parametrize("resume_gcs", [True, False])
def test_a_head_keeps_its_store_and_its_ports_only_if_it_resumes(make_rig, tmp_path, resume_gcs):
    rig = make_rig(gcs_restart=True)
    first = rig.start(RUN_HEAD).job.options
    store = tmp_path / "ray" / gcs_store.FOLDER_NAME
    store.mkdir()
    second = rig.start(replace(RUN_HEAD, epoch=2, resume_gcs=resume_gcs)).job.options
    assert store.exists() == resume_gcs
    assert (head_ports(first) == head_ports(second)) == resume_gcs


def test_a_head_whose_store_does_not_work_starts_without_it(make_rig):
    rig = make_rig(gcs_restart=True)
    rig.node.set_desired_state(RUN_HEAD)
    rig.ray_runner().send(RayFailed("its GCS was killed by SIGABRT", blames_gcs_store=True))
    assert not rig.ray_runner().job.store_gcs
    assert rig.node.report.failure is None


def test_a_new_epoch_starts_ray_afresh_and_keeps_the_fork_server(make_rig):
    rig = make_rig()
    first = rig.start()
    first.send(RayFailed("old news"))
    second = rig.start(DesiredState(epoch=2, run_ray=True, gcs_address=None))
    assert first.is_closed()
    assert second.job.options["head"] is True
    assert rig.server.kills == ["children"]
    assert NodeReport(epoch=2) in rig.reports
    assert rig.node.report.ray.node_id == "ray-2"
    assert rig.node.report.failure is None


def test_a_start_that_is_called_off_forks_nothing(make_rig):
    rig = make_rig()
    rig.node.set_desired_state(RUN)
    rig.node.set_desired_state(replace(RUN, run_ray=False))
    rig.finish_disk_work()
    assert rig.server.forked == []


def test_a_runner_that_dies_early_fails_the_node_and_takes_the_fork_server_along(make_rig):
    rig = make_rig()
    rig.node.set_desired_state(RUN)
    rig.ray_runner().close()
    rig.wait_for(lambda report: report.failure == "the process that leads its Ray daemons died")
    assert rig.server.kills == ["all"]


def test_a_failed_node_on_the_driver_is_killed_only_when_the_controller_says_so(make_rig):
    rig = make_rig(on_driver=True)
    rig.start().send(RayFailed("its GCS was killed by SIGKILL"))
    rig.wait_for(lambda report: report.failure)
    assert rig.server.kills == []
    rig.node.set_desired_state(replace(RUN, run_ray=False))
    assert rig.server.kills == ["children"]


def test_a_removal_that_stalls_holds_up_neither_the_loop_nor_the_next_starts(make_rig, tmp_path, monkeypatch):
    disk_works = threading.Event()
    remove_tree = node_module.remove_tree

    def stalled_remove_tree(path):
        assert threading.current_thread() is not threading.main_thread()
        disk_works.wait(60)
        remove_tree(path)

    monkeypatch.setattr(node_module, "remove_tree", stalled_remove_tree)
    (tmp_path / "spill/blocks").mkdir()
    rig = make_rig()
    for epoch in (1, 2, 3):
        (tmp_path / "spill/objects").mkdir()
        (tmp_path / "ray/session").mkdir()
        rig.start(replace(RUN, epoch=epoch))
    assert len(os.listdir(tmp_path / "ray")) == 3
    (tmp_path / "ray/session").mkdir()
    disk_works.set()
    run_until(rig.loop, lambda: os.listdir(tmp_path / "ray") == ["session"])
    run_until(rig.loop, lambda: os.listdir(tmp_path / "spill") == ["blocks"])


def test_a_folder_that_has_vanished_fails_the_start(make_rig, tmp_path):
    rig = make_rig()
    (tmp_path / "spill").rmdir()
    rig.node.set_desired_state(RUN)
    rig.wait_for(lambda report: report.failure)
    assert "spill" in rig.node.report.failure


def test_each_drain_attempt_is_asked_once_and_its_answer_reported(make_rig):
    rig = make_rig()
    runner = rig.start()
    for attempt, accepted in ((1, False), (2, True)):
        desired = replace(RUN, drain=DrainMode.IF_IDLE, drain_attempt=attempt)
        rig.node.set_desired_state(desired)
        rig.node.set_desired_state(desired)
        call = runner.receive(Call)
        assert call.open(DrainRaylet) == DrainRaylet(DrainMode.IF_IDLE)
        runner.send(Reply.success(call.id, accepted))
    rig.wait_for(lambda report: report.accepted_drain == 2)
    assert rig.node.report.refused_drain == 1
    assert runner.poll() == []


def test_a_call_fails_if_ray_is_down_or_goes_down(make_rig):
    rig = make_rig()
    replies = []
    rig.node.call_runner(PollGcs(), replies.append)
    runner = rig.start()
    rig.node.call_runner(PollGcs(), replies.append)
    runner.send(RayFailed("its raylet was killed by SIGKILL"))
    rig.wait_for(lambda report: report.failure)
    assert [reply.error for reply in replies] == ["Ray is not running on this node"] * 2


def test_ray_waits_for_the_pre_hook_in_every_epoch(make_rig):
    rig = make_rig(pre_hook=HOOK)
    for epoch in (1, 2):
        rig.node.set_desired_state(replace(RUN, epoch=epoch))
        hook = rig.hook_runner()
        assert hook.job == RunHook(HOOK)
        rig.finish_disk_work()
        assert rig.server.forked == []
        hook.send(HookOutcome())
        rig.start(replace(RUN, epoch=epoch))


def test_a_pre_hook_that_fails_before_the_first_epoch_fails_that_epoch(make_rig):
    rig = make_rig(pre_hook=HOOK)
    rig.hook_runner().send(HookOutcome(error="no licence"))
    rig.wait_for(lambda report: report.failure)
    rig.node.set_desired_state(RUN)
    rig.finish_disk_work()
    assert rig.node.report == NodeReport(epoch=1, failure="pre_hook failed: no licence")
    assert rig.server.forked == []


def test_health_checks_count_failures_in_a_row_and_outlive_their_process(make_rig):
    rig = make_rig(health_check=HOOK)
    rig.start()
    hook = rig.hook_runner()
    hook.send(HookOutcome(error="too hot"))
    hook.close()
    rig.wait_for(lambda report: report.health == HealthResult(2, "its process died"))
    hook = rig.hook_runner()
    hook.send(HookOutcome(evacuate="maintenance"))
    hook.send(HookOutcome(error="too hot"))
    rig.wait_for(lambda report: report.health == HealthResult(1, "too hot", evacuate="maintenance"))


NEXT_RAY = "2.99.0"


def test_a_failed_trial_starts_again_by_ray_start_with_a_new_budget_and_keeps_to_that(make_rig):
    rig = make_rig(ray_version=NEXT_RAY)
    rig.node.set_desired_state(RUN)
    first = rig.ray_runner()
    assert first.job.fast_start and first.job.is_trial
    first.send(RayFailed("no such attribute"))
    second = rig.start()
    assert not second.job.fast_start and not second.job.is_trial
    assert rig.server.kills == ["all"]
    assert rig.node.report.fallback == "no such attribute"
    assert rig.node.report.ray.object_store == second.job.options["object-store-memory"] > 1
    assert not any(report.failure for report in rig.reports)
    assert not rig.start(replace(RUN, epoch=2)).job.fast_start


def test_a_trial_that_hangs_falls_back_and_a_second_failure_is_final(make_rig, monkeypatch):
    monkeypatch.setattr(node_module, "TRIAL_TIMEOUT_S", 0.01)
    rig = make_rig(ray_version=NEXT_RAY)
    rig.node.set_desired_state(RUN)
    rig.ray_runner().send(StepReached("Ray imported"))
    rig.ray_runner().send(RayFailed("this too"))
    rig.wait_for(lambda report: report.failure == "this too")
    assert "was not up after" in rig.node.report.fallback


def test_a_fast_start_that_has_worked_once_is_not_blamed_again(make_rig):
    rig = make_rig(ray_version=NEXT_RAY)
    rig.start().send(RayFailed("its raylet was killed"))
    rig.wait_for(lambda report: report.failure)
    job = rig.start(replace(RUN, epoch=2)).job
    assert job.fast_start and not job.is_trial


@pytest.mark.parametrize("lacks_private_name", [True, False])
def test_a_tested_ray_falls_back_only_for_a_missing_name(make_rig, lacks_private_name):
    rig = make_rig(ray_version="2.61.0")
    rig.node.set_desired_state(RUN)
    rig.ray_runner().send(RayFailed("why", lacks_private_name))
    rig.wait_for(lambda report: report.failure or report.fallback)
    assert (rig.node.report.failure is None) == lacks_private_name


def test_a_container_that_is_too_small_for_the_fallback_names_both_causes(make_rig):
    container = Container(2**30, 512 * 2**20, 0, "spark.executor.memoryOverhead", counts_rss=True)
    rig = make_rig(ray_version=NEXT_RAY, container=container)
    rig.node.set_desired_state(RUN)
    rig.ray_runner().send(RayFailed("no such attribute"))
    rig.wait_for(lambda report: report.failure)
    assert "Set spark.executor.memoryOverhead to at least" in rig.node.report.failure
    assert "no such attribute" in rig.node.report.failure
