"""The controller in its own process, with its owner's handle and others'. Spark, Ray and the agents are simulated."""

import json
import logging
import os
import queue
import socket
import threading
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import psutil
import pytest
from support import wait_for
from support.controller import record_of, start_controller
from support.crowd import Crowd, CrowdLauncher

from zoo_cluster import ClusterError, ConfigError, EventKind
from zoo_cluster.cli import remote as commands
from zoo_cluster.driver import controller_process
from zoo_cluster.driver.handle import ClusterHandle
from zoo_cluster.wire import codec
from zoo_cluster.wire.calls import Call, Reply, Request
from zoo_cluster.wire.channel import Channel
from zoo_cluster.wire.errors import ClusterGone
from zoo_cluster.wire.messages import client as api
from zoo_cluster.wire.specs import ClusterSpec
from zoo_cluster.wire.views import Hold, HoldKind

SECRET = "the-cluster-secret"


class Simulated:
    def __init__(self, log_folder=None, node_dir=None, **settings):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        spec = ClusterSpec("abc", ["127.0.0.1"], port, SECRET)
        self.record = record_of(spec)
        self.crowd = Crowd(port, SECRET, node_dir)
        self.crowd_thread = threading.Thread(target=self.crowd.run, daemon=True)
        self.crowd_thread.start()
        self.handle = start_controller(spec, listener, CrowdLauncher(3, self.tell_crowd), log_folder, **settings)
        self.process = psutil.Process(self.handle._process.pid)
        self.expected_errors = 0

    def tell_crowd(self, method, argument):
        self.crowd.loop.post(partial(getattr(self.crowd, method), argument))

    def start(self):
        self.handle.wait_until(lambda progress: progress.state == "RUNNING", 30, "It did not start")
        return self

    def node(self, rank):
        return next(node for node in self.handle.request(api.ListNodes()) if node.rank == rank)

    def errors(self):
        return [event.message for event in self.handle.request(api.GetEvents()).events if event.kind == "error"]

    def heal_a_raylet(self, rank):
        node = self.node(rank)
        self.tell_crowd("kill_raylet", node.id)
        wait_for(lambda: self.node(rank).epoch == node.epoch + 1 and self.node(rank).state == "RUNNING")

    def stop(self):
        self.handle.stop("the test is over")
        self.crowd.is_running = False
        self.crowd_thread.join()


@pytest.fixture
def start():
    started = []

    def start(**arguments):
        started.append(Simulated(**arguments).start())
        return started[-1]

    yield start
    for cluster in started:
        cluster.stop()
        assert len(cluster.errors()) == cluster.expected_errors, cluster.errors()


@pytest.fixture(params=["as the owner", "over TCP"])
def connect(request):
    opened = []

    def connect(cluster):
        if request.param == "as the owner":
            return cluster.handle
        opened.append(ClusterHandle.connect(cluster.record))
        return opened[-1]

    yield connect
    for handle in opened:
        handle.close()


def notices_of(handle):
    notices = queue.SimpleQueue()
    handle.subscribe(notices.put)

    def next_of(kind):
        while not isinstance(notice := notices.get(timeout=30), kind):
            pass
        return notice

    return next_of


def test_a_cluster_runs_without_a_client_and_a_command_shows_in_the_next_status(start, connect):
    handle = connect(start())
    status = handle.request(api.GetStatus())
    assert (status.id, status.state, status.membership.size) == ("abc", "RUNNING", 3)
    handle.request(api.Pause())
    assert handle.request(api.GetStatus()).state == "PAUSED"
    assert handle.request(api.GetLogs(1)).files == {"node.log": "live output"}


def test_a_refusal_keeps_its_type_and_hides_the_secret(start, connect):
    with pytest.raises(ConfigError, match=r"No executor runs on a host '\[secret\]'"):
        connect(start()).request(api.Isolate(SECRET))


def test_an_unknown_request_is_refused_and_the_next_one_is_answered(start, connect):
    @dataclass(frozen=True)
    class Teleport(Request[None]):
        pass

    handle = connect(start())
    with pytest.raises(ClusterError, match="'Teleport' is not expected"):
        handle.request(Teleport())
    with pytest.raises(ClusterError, match="lease_ttl cannot change"):
        handle.request(api.ChangeSettings({"lease_ttl": 5}))
    assert handle.progress().state == "RUNNING"


def test_a_subscriber_follows_the_raylet_and_hears_of_the_end(start, connect):
    cluster = start()
    next_of = notices_of(connect(cluster))
    assert next_of(api.RayletReady).raylet.generation == 1
    cluster.heal_a_raylet(0)
    assert "its raylet died" in next_of(api.RayletLost).reason
    assert next_of(api.RayletReady).raylet.generation == 2
    cluster.handle.request(api.Stop("enough", failed=True))
    assert next_of(api.ClusterEnded) == api.ClusterEnded("enough", failed=True)


def test_the_holds_of_a_remote_client_go_with_it(start):
    cluster = start()
    with ClusterHandle.connect(cluster.record) as remote:
        remote.request(api.SetHold(Hold("rows", HoldKind.WORK, (cluster.node(2).id,), stop_grace_s=600)))
        cluster.handle.request(api.Stop("enough"))
        assert len(cluster.handle.request(api.ListNodes())) == 4
    wait_for(lambda: cluster.handle.progress().has_ended)


def test_after_the_end_queries_are_answered_and_commands_say_why_not(start):
    cluster = start()
    cluster.heal_a_raylet(1)
    with ClusterHandle.connect(cluster.record) as remote:
        cluster.stop()
        with pytest.raises(ClusterGone):
            remote.progress()
    handle = cluster.handle
    assert handle.request(api.GetStatus()).state == "STOPPED"
    assert len(handle.request(api.GetStatus(before_stop=True)).nodes) == 4
    assert handle.request(api.GetLogs(1, previous=True)).files == {"node.log": "the last output"}
    with pytest.raises(ClusterError, match="has stopped: the test is over"):
        handle.request(api.Scale(1, 1))


def test_the_owner_of_a_killed_controller_is_told_and_keeps_the_events(start):
    cluster = start()
    next_of = notices_of(cluster.handle)
    cluster.process.kill()
    assert next_of(api.ClusterEnded) == api.ClusterEnded("The cluster's controller was killed by SIGKILL.", failed=True)
    assert not cluster.process.is_running(), "nor is it a zombie"
    assert cluster.handle.request(api.GetStatus()).state == "FAILED"
    assert "RUNNING" in [event.state for event in cluster.handle.request(api.GetEvents()).events]
    with pytest.raises(ClusterError, match="controller was killed"):
        cluster.handle.request(api.Scale(1, 1))
    cluster.expected_errors = 1


def test_a_controller_that_gets_sigterm_stops_in_order(start):
    cluster = start()
    next_of = notices_of(cluster.handle)
    cluster.process.terminate()
    assert next_of(api.ClusterEnded) == api.ClusterEnded("its controller got SIGTERM", failed=False)


def test_a_stop_waits_for_an_owner_that_does_not_read(start):
    cluster = start()
    cluster.handle.subscribe(lambda notice: None)
    cluster.handle.request(api.SetHold(Hold("session", HoldKind.WORK, (), stop_grace_s=2)))
    has_paused, may_read = threading.Event(), threading.Event()
    cluster.handle._loop.post(lambda: (has_paused.set(), may_read.wait()))
    has_paused.wait()
    with ClusterHandle.connect(cluster.record) as other:
        try:
            other.request(api.Stop("a colleague asked for it"))
            with pytest.raises(psutil.TimeoutExpired):
                cluster.process.wait(4)
            assert "RUNNING" in {node.state for node in other.request(api.ListNodes())}
        finally:
            may_read.set()
    assert cluster.handle.wait_for_end().state == "STOPPED"


def test_a_forked_child_is_told_at_once_that_the_handle_is_not_its_own(start, monkeypatch):
    cluster = start()
    with monkeypatch.context() as patch, pytest.raises(ClusterError, match="forked child"):
        patch.setattr(os, "getpid", lambda: 1)
        cluster.handle.progress()


def test_a_stop_ends_a_suspended_controller(start, monkeypatch):
    cluster = start()
    monkeypatch.setattr(cluster.handle, "_timeout_s", 0.3)
    cluster.process.suspend()
    cluster.stop()
    assert (cluster.handle.progress().state, cluster.process.is_running()) == ("STOPPED", False)


def test_a_controller_takes_the_cluster_down_when_its_owners_link_ends(start):
    cluster = start()
    with ClusterHandle.connect(cluster.record) as guest:
        next_of = notices_of(guest)
        cluster.handle.close()
        assert next_of(api.ClusterEnded) == api.ClusterEnded("The cluster's driver has died.", failed=True)


def test_an_error_in_one_pass_is_reported_and_the_loop_goes_on(start, monkeypatch):
    faulty = """
from zoo_cluster.controller.core.core import Core
def run_pass(core, plain=Core.run_pass):
    Core.run_pass = plain
    1 / 0
Core.run_pass = run_pass
main()
"""
    monkeypatch.setattr(controller_process, "START", controller_process.START.removesuffix(";main()") + faulty)
    cluster = start()
    assert "ZeroDivisionError" in cluster.errors()[0]
    cluster.expected_errors = 1


def test_the_stop_command_says_at_once_that_a_cluster_has_just_ended(start, monkeypatch):
    cluster = start()
    handle = ClusterHandle.connect(cluster.record)
    cluster.stop()
    handle.close()
    monkeypatch.setattr(commands, "_connect", lambda options: handle)
    monkeypatch.setattr(commands, "STOP_TIMEOUT_S", 1)
    with pytest.raises(ClusterGone, match="abc has ended"):
        commands.stop(None)


def test_a_controller_that_never_started_can_be_stopped():
    record = record_of(ClusterSpec("abc", ["127.0.0.1"], 1, SECRET))
    handle = controller_process.ControllerProcess(record, CrowdLauncher(0, None))
    handle.stop("interrupted")
    assert (handle.progress().state, handle.request(api.ListNodes())) == ("STOPPED", [])


def test_a_controller_that_does_not_answer_is_an_error_and_no_hang():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        record = record_of(ClusterSpec("abc", ["127.0.0.1"], silent.getsockname()[1], SECRET))
        with (
            ClusterHandle.connect(record, timeout_s=0.2) as handle,
            pytest.raises(ClusterError, match="Is it suspended"),
        ):
            handle.progress()


def test_another_release_is_refused_at_both_ends(start):
    record = start().record
    with pytest.raises(ClusterError, match="runs another release"):
        ClusterHandle.connect(replace(record, release=None))
    with closing(Channel.connect(["127.0.0.1"], record.port, SECRET, 10, handshake=10)) as channel:
        channel.wire.send({**codec.encode(Call.of(0, api.Stop("from another release"))), "release": "0.1.0"})
        channel.flush()
        with pytest.raises(ConnectionError):
            channel.receive(Reply, 10)


def test_a_blocked_log_handler_stops_neither_healing_nor_status_nor_stop(start):
    release = threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: release.wait()
    logger = logging.getLogger("zoo_cluster")
    cluster = start()
    logger.addHandler(handler)
    try:
        cluster.handle.request(api.RecordEvent(EventKind.WARNING, "this one blocks"))
        cluster.heal_a_raylet(1)
        cluster.stop()
        assert cluster.handle.request(api.GetStatus()).state == "STOPPED"
    finally:
        release.set()
        logger.removeHandler(handler)


def test_a_stalled_log_dir_stops_neither_healing_nor_discovery_nor_stop(start, tmp_path):
    (log_folder := tmp_path / "logs").mkdir()
    pipes = [log_folder / "events.jsonl", log_folder / "heartbeat.new"]
    for pipe in pipes:
        os.mkfifo(pipe)  # opening it blocks until someone reads
    try:
        cluster = start(log_folder=str(log_folder), node_dir=str(tmp_path))
        cluster.heal_a_raylet(1)
        wait_for((tmp_path / "cluster.json").exists)
        assert json.loads((tmp_path / "cluster.json").read_text())["port"] == cluster.record.port
        cluster.stop()
        assert cluster.handle.request(api.GetStatus()).state == "STOPPED"
    finally:
        for pipe in pipes:
            out_of_reach = pipe.rename(tmp_path / "pipe")  # first: a writer that is let go would rename it too
            os.close(os.open(out_of_reach, os.O_RDONLY | os.O_NONBLOCK))
