"""init() and stop() with a real controller, real threads and real sockets. Spark, Ray and the agents are simulated."""

import os
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
from support import wait_for
from support.crowd import Crowd, CrowdLauncher

from zoo_cluster import RayContext, StartupError, cluster, context, owner
from zoo_cluster.driver.handle import LastingHandle
from zoo_cluster.driver.ray import readiness
from zoo_cluster.driver.spark.application import Application
from zoo_cluster.driver.spark.classic import SparkApp
from zoo_cluster.driver.startup import Startup
from zoo_cluster.node import versions
from zoo_cluster.wire.messages import client as api
from zoo_cluster.wire.views import Hold, HoldKind


class Spark(SparkApp):
    """A local one without a JVM."""

    def __init__(self):
        Application.__init__(self, self, {"spark.executor.instances": "2"}, "4.0.0", "local[2]", "simulated")

    pythonExec = sys.executable
    _secure_root = None

    def prefer_own_python(self):
        pass

    def driver_ip(self, driver_host=None):
        return "127.0.0.1"


SPARK = Spark()


class Launcher(CrowdLauncher):
    def __init__(self, app, cluster, driver_ip, on_first_job):
        super().__init__(app.configured_executors, self._post)
        self._cluster = cluster
        self._crowd = None
        self._thread = None

    def start(self, emit):
        self._crowd = Crowd(self._cluster.driver_port, self._cluster.secret)
        self._thread = threading.Thread(target=self._crowd.run, daemon=True)
        self._thread.start()
        super().start(emit)

    def close(self):
        if self._crowd:
            self._crowd.is_running = False

    def join(self, timeout_s):
        if self._thread:
            self._thread.join(timeout_s)

    def _post(self, method, argument):
        wait_for(lambda: self._crowd)  # an order can come before `start`, and a real launcher queues it
        self._crowd.loop.post(partial(self._unless_refused, getattr(self._crowd, method), argument))

    def _unless_refused(self, method, argument):
        try:
            method(argument)
        except ConnectionError:
            self._crowd.is_running = False


class Ray:
    connect_hangs = False

    def __init__(self, cluster, keywords, program):
        self._raylet = None

    def connect(self, raylet, is_obsolete, reason):
        if self.connect_hangs:
            wait_for(is_obsolete)
            raise ConnectionError("its node went away meanwhile")
        self._raylet = raylet
        return {"gcs_address": raylet.gcs_address}

    def is_connected(self):
        return self._raylet is not None

    def is_connected_to(self, raylet):
        return raylet == self._raylet

    def disconnect(self, spared_thread):
        self._raylet = None

    def __getattr__(self, name):
        return lambda *arguments: None


def in_use():
    threads = sorted(thread.name for thread in threading.enumerate() if thread.name.startswith("zoo_cluster"))
    return threads, len(os.listdir("/proc/self/fd"))


@pytest.fixture
def new_context(monkeypatch):
    """Makes contexts, and checks that they leave no thread and no descriptor although they are still referred to."""
    monkeypatch.setattr(context.spark_app, "context_of", lambda sc: sc)
    monkeypatch.setattr(context.spark_app, "describe", lambda sc: SPARK)
    monkeypatch.setattr(versions, "check_dashboard", lambda: None)
    monkeypatch.setattr(readiness, "run_a_task_on", lambda node_ids, timeout: None)
    monkeypatch.setattr(owner, "RddLauncher", Launcher)
    monkeypatch.setattr(cluster, "RayDriver", Ray)
    monkeypatch.setattr(owner.OwnedCluster, "latest", None)
    monkeypatch.setattr(RayContext, "_current", None)
    threads_before, descriptors_before = in_use()
    made = []

    def new_context(**settings):
        made.append(RayContext(SPARK.context, **settings))
        return made[-1]

    yield new_context
    for ctx in made:
        ctx.stop()
    wait_for(lambda: len(in_use()[0]) <= len(threads_before), 10)
    wait_for(lambda: in_use()[1] <= descriptors_before, 10)


def test_clusters_that_start_and_stop_leave_nothing(new_context, tmp_path):
    (config := tmp_path / "zoo.properties").write_text("idle_timeout = 5\n")
    for _ in range(3):
        ctx = new_context(config=config, log_dir=tmp_path, status_port=0, include_webui=True, on_change=print)
        with ctx:
            assert ctx.status().state == "RUNNING"
        assert ctx.status().state == "STOPPED"


def test_a_taken_status_port_is_named_and_leaves_no_port_open(new_context):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ctx = new_context(status_port=taken.getsockname()[1], include_webui=True)
        with pytest.raises(StartupError, match="The status page cannot listen"):
            ctx.init()


@pytest.mark.parametrize(
    ("part", "name"), [(owner.OwnedCluster, "start"), (subprocess, "Popen"), (LastingHandle, "subscribe")]
)
def test_an_interrupt_early_in_init_leaves_a_stopped_cluster(new_context, monkeypatch, part, name):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr(part, name, interrupt)
    ctx = new_context()
    with pytest.raises(KeyboardInterrupt):
        ctx.init()
    assert ctx.status().state == "STOPPED"


def test_a_driver_that_cannot_connect_in_time_is_told_of_start_timeout(new_context, monkeypatch):
    def follow_once_the_nodes_are_up(startup, show, follow=Startup.follow):  # that alone may outlast the timeout
        wait_for(lambda: "the driver to connect" in startup._handle.progress().waiting_for)
        return follow(startup, show)

    monkeypatch.setattr(Startup, "follow", follow_once_the_nodes_are_up)
    monkeypatch.setattr(Ray, "connect_hangs", True)
    with pytest.raises(StartupError, match=r"within start_timeout \(2 s\): waiting for the driver to connect"):
        new_context(start_timeout=2).init()


def test_a_change_that_waits_for_the_last_call_of_on_change_is_dropped_at_the_stop(new_context):
    sizes = []
    release = threading.Event()

    def on_change(status):
        sizes.append(status.membership.size)
        release.wait()

    ctx = new_context(on_change=on_change, drain_timeout=0)
    ctx.init()
    owned = ctx._require_cluster()
    ctx.scale(1)
    wait_for(lambda: sizes)
    version = owned.handle.progress().settled_version
    ctx.scale(2)
    wait_for(lambda: owned.handle.progress().settled_version > version)
    owned.handle.request(api.SetHold(Hold("keeps it STOPPING", HoldKind.WORK, (), stop_grace_s=60)))
    owned.handle.request(api.Stop("enough"))
    wait_for(lambda: not owned._ray.is_connected())
    release.set()
    try:
        wait_for(lambda: "zoo_cluster-changes" not in in_use()[0], 10)
    finally:
        owned.handle.request(api.ReleaseHold("keeps it STOPPING"))
    assert sizes == [1]


def test_a_slow_connect_does_not_count_as_idle_time(new_context, monkeypatch):
    monkeypatch.setattr(Ray, "advertise", lambda self, raylet: time.sleep(2.5), raising=False)
    ctx = new_context(auto_stop=1)
    ctx.init()
    wait_for(lambda: ctx.status().state == "STOPPED")


def test_a_context_on_another_living_session_is_refused_and_ends_no_cluster(new_context, monkeypatch):
    monkeypatch.setattr(context.spark_app, "is_stopped", lambda sc: False)
    first = new_context()
    first.init()
    second = RayContext(Spark())
    with pytest.raises(StartupError, match="another Spark session.*RayContext.get"):
        second.init()
    second.stop()
    assert first.status().state == "RUNNING"
    RayContext.get().stop()
    assert first.status().state == "STOPPED"
