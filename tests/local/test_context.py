import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
from pyspark.sql import SparkSession
from support import apps, lab, wait_for, work
from support.drivers import driver

from zoo_cluster import ClusterError, ConfigError, RayContext, StartupError, init_spark_on_local
from zoo_cluster.process import pids_from_gpid
from zoo_cluster.utils import is_local

slow = pytest.mark.slow


@pytest.mark.corner
def test_the_interface_of_analytics_zoo(sc, baseline, capsys):
    with pytest.warns(UserWarning, match="token replaces it"):
        ctx = RayContext(sc, None, "123456", "250m", False, {"A": 1}, {"resources": {"licence": 2}}, False, 2, 1)
    assert RayContext.get(initialize=False) is ctx
    assert (is_local(sc), ctx.initialized, ctx.status().state, ctx.process_monitor) == (True, False, "STOPPED", None)
    with RayContext.get() as same:
        assert same is ctx
        assert ctx.address_info["redis_address"] == ctx.redis_address == ctx.address_info["gcs_address"]
        assert ray.get_runtime_context().namespace == "az"
        assert (ctx.total_cores, ray.cluster_resources()["licence"]) == (2, 4)
        assert ray.cluster_resources()["object_store_memory"] == 3 * 250_000_000
        assert work.on_every_node(ctx, lambda: os.environ["A"]) == ["1", "1"]
        monitor = ctx.ray_processesMonitor
        assert (monitor.master.master_addr, len(monitor.slaves)) == (ctx.redis_address, 1)
        assert {"raylet", "gcs_server"} <= {psutil.Process(pid).name() for pid in pids_from_gpid(monitor.master.pgid)}
        monitor.print_ray_remote_err_out()
        assert "tag: ray-master" in capsys.readouterr().out
    ctx.stop()
    pids = [pid for info in ctx.process_monitor.process_infos for pid in info.pids]
    assert len(pids) > 6
    assert not set(pids) & {each.pid for each in lab.processes()}
    assert baseline.left() == []
    with pytest.raises(ClusterError, match="has stopped"):
        ctx.scale(1)


def test_keywords_reach_ray_and_a_session_or_none_will_do(sc):
    for given in (SparkSession(sc), None):
        ctx = RayContext(given)
        ctx.init(driver_cores=1, namespace="mine", runtime_env={"env_vars": {"B": "2"}})
        try:
            if given is None:  # a laptop's program follows, whose keywords go on top
                ray.init(log_to_driver=False)
                with pytest.raises(RuntimeError, match="twice"):
                    ray.init()
            assert (ray.get_runtime_context().namespace, ray.cluster_resources()["CPU"]) == ("mine", 5)
            assert work.on_every_node(ctx, lambda: os.environ["B"]) == ["2"]
        finally:
            ctx.stop()


@pytest.mark.corner
def test_running_the_init_cell_again_reuses_the_cluster_or_says_to_stop_it(sc, start):
    first = start(num_ray_nodes=2, pre_hook=lambda: None)
    actor = work.actor_on(work.members(first)[1])
    ray.init(ignore_reinit_error=True, namespace="too late")  # it must not end the actor
    again = start(num_ray_nodes=2, pre_hook=lambda: None)
    assert again.init() == first.init()
    with pytest.raises(ConfigError, match="differ from it: num_ray_nodes, pre_hook. Stop it first"):
        start(num_ray_nodes=1)
    assert work.count(actor) == 2
    assert RayContext.get().status().id == again.status().id
    ray.shutdown()
    assert ray.get(ray.put(1)) == 1
    ray.shutdown()
    with pytest.raises(ValueError, match="resources must not be provided"):
        ray.init(resources={"mine": 1})
    assert ray.get(ray.put(1)) == 1  # without the refused keyword
    ray.shutdown()
    with pytest.warns(UserWarning, match="ignores num_cpus"):
        ray.init(num_cpus=64)
    assert ray.get_runtime_context().gcs_address == first.redis_address
    with pytest.raises(ConfigError, match=r"Stop it first, with RayContext.get\(\).stop\(\)"):
        (changed := RayContext(first.sc, num_ray_nodes=3)).init()
    changed.stop()
    assert first.status().state == "RUNNING"
    RayContext.get().stop()
    assert not first.initialized


def test_init_and_stop_from_several_threads_and_after_a_failure(sc, baseline):
    ctx, environment = RayContext(sc), dict(os.environ)
    with pytest.raises(ClusterError, match="no_such_keyword"):
        ctx.init(no_such_keyword=1)
    assert (ctx.status().state, baseline.left()) == ("FAILED", [])
    with ThreadPoolExecutor(3) as pool:
        assert len({info["redis_address"] for info in pool.map(lambda _: ctx.init(), range(3))}) == 1
        assert work.on_every_node(ctx, work.hostname) == ["driver"]
        assert list(pool.map(lambda _: ctx.stop() or baseline.left(), range(3))) == [[]] * 3
    assert not ray.is_initialized()
    assert {name for name in os.environ if name.startswith("RAY_")} <= set(environment)


def test_a_users_token_is_adopted_and_disabling_is_honoured(start, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("the-users-own-token\r\n")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    ctx = start()
    assert work.on_every_node(ctx, lambda: os.environ["RAY_AUTH_TOKEN"]) == ["the-users-own-token"]
    ctx.stop()
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with pytest.warns(UserWarning, match="turns Ray's authentication off"):
        ctx = start()
    assert (ctx.token, work.on_every_node(ctx, lambda: os.environ["RAY_AUTH_MODE"])) == (None, ["disabled"])


def test_a_bad_hook_or_config_edit_is_an_event_and_a_good_edit_takes_effect(start, tmp_path):
    (config := tmp_path / "zoo.conf").write_text("num_ray_nodes 1\nray_node_cpu_cores 1\n")
    release, calls = threading.Event(), []

    def on_change(status):
        calls.append(status.membership.size)
        release.wait() if len(calls) == 1 else 1 / 0

    ctx = start(config=config, on_change=on_change, hook_timeout=0.5)
    config.write_text("num_ray_nodes 2\nray_node_cpu_cores one\n")
    assert "line 2: ray_node_cpu_cores" in wait_for(lambda: work.messages(ctx, "config_error"))[0]
    assert ctx.status().max_nodes == 1
    config.write_text("num_ray_nodes 2\nray_node_cpu_cores 1\n")
    wait_for(lambda: "hook_timeout" in str(work.messages(ctx, "hook_error")))
    ctx.scale(1)
    wait_for(lambda: "ZeroDivisionError" in str(work.messages(ctx, "hook_error")))
    release.set()
    assert calls == [2, 1]


@slow
def test_auto_stop_waits_for_work_that_has_no_worker_yet_and_for_the_last_actor(start, baseline):
    ctx = start(auto_stop=6)
    [node] = work.members(ctx)
    slow_start = {"py_executable": f"""sh -c 'sleep 9; exec "$0" "$@"' {sys.executable}"""}
    assert ray.get(work.on(node, lambda: 1, runtime_env=slow_start)) == 1
    actor = work.actor_on(node)
    started = ctx.status().uptime
    wait_for(lambda: ctx.status().uptime > started + 9)
    assert work.count(actor) == 2
    ray.kill(actor)
    wait_for(lambda: ctx.status().state == "STOPPED")
    assert baseline.left() == []
    with pytest.raises(ClusterError, match="auto_stop"):
        ray.put(1)


@slow
def test_a_worker_beyond_ray_node_memory_is_killed_with_the_reason(start):
    ctx = start(ray_node_memory="1g", ray_node_cpu_cores=1)
    actor = work.actor_on(work.members(ctx)[0])
    with pytest.raises(ray.exceptions.ActorDiedError, match="out of memory.*Raise ray_node_memory") as caught:
        ray.get(actor.call.remote(lambda: len([b"x" * 1_200_000_000, time.sleep(60)])))
    assert "out of memory" in ctx.logs(caught.value).worker.ending
    assert work.on_every_node(ctx, work.hostname) == ["driver"]


@slow
def test_ray_connected_to_something_else_is_refused(sc):
    body = """
        import ray
        ray.init(num_cpus=0, include_dashboard=False, _temp_dir=os.environ["FOLDER"])
        try:
            RayContext(sc).init()
        except RuntimeError as error:
            say(error)
        say("theirs", ray.get(ray.put(1)))
    """
    with driver(sc, body, FOLDER=os.environ["LAB_LOGS"], RAY_AUTH_MODE="disabled") as program:
        assert "ray.shutdown()" in program.expect("SAY Ray is already connected")
        assert program.expect("SAY theirs") == "1"
        assert program.wait() == 0


@slow
@pytest.mark.long
def test_fifty_cycles_leave_threads_descriptors_and_memory_flat(sc):
    me, samples = psutil.Process(), []
    for _ in range(50):
        with RayContext(sc, ray_node_cpu_cores=1, head="driver"):
            assert ray.get(ray.put(1)) == 1
        gc.collect()
        samples.append((me.num_threads(), me.num_fds(), me.memory_info().rss / 2**20))
    early, late = ([min(column) for column in zip(*part, strict=True)] for part in (samples[5:10], samples[-5:]))
    print(early, late)
    assert late[0] <= early[0] + 2
    assert late[1] <= early[1] + 2
    assert late[2] <= early[2] + 25


@slow
def test_eight_nodes_start_at_once_and_a_stopped_spark_is_refused():
    apps.stop()
    sc = init_spark_on_local(8, {"spark.zoo.num_ray_nodes": 8, "spark.ui.enabled": False})
    assert init_spark_on_local(8) is sc
    with RayContext(sc, port_range="22000:22399") as ctx:
        assert len(set(work.on_every_node(ctx, lambda: os.getsid(0)))) == 8
    apps.stop()
    with pytest.raises(StartupError, match="SparkContext is stopped"):
        ctx.init()
