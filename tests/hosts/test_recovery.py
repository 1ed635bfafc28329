"""Faults that come unannounced."""

import signal
import threading
import time

import pytest
import ray
from support import lab, wait_for, work
from support.drivers import driver
from support.flags import flag, no_flags  # noqa: F401

from zoo_cluster import ClusterError, Evacuate, HeadLostError
from zoo_cluster.node.ray import patches

slow = pytest.mark.slow


def test_a_killed_raylet_is_restarted_in_place_and_no_other_node_is(start):
    changes = []
    ctx = start(on_change=changes.append)
    head, node = work.members(ctx)
    bystander, check = work.actor_on(head), work.start_squares()
    lab.daemon(node, "raylet").kill()
    new = work.await_successor(ctx, node)
    assert (new.id, new.restarts) == (node.id, 1)
    assert work.on_every_node(ctx, work.hostname) == [head.host, node.host]
    check()
    assert work.count(bystander) == 2
    assert "its raylet was killed by SIGKILL" in ctx.logs(1, previous=True)
    assert wait_for(lambda: changes)[-1].membership.members[1].node_id == new.ray_node_id
    assert {each["NodeID"]: each["Alive"] for each in ray.nodes()}[node.ray_node_id] is False


@slow
def test_a_node_that_has_used_up_its_restarts_moves_to_another_executor(start):
    ctx = start(num_ray_nodes=2, ray_node_cpu_cores=1, max_restarts=1)
    node = work.members(ctx)[1]
    for _ in range(2):
        lab.daemon(node, "raylet").kill()
        earlier, node = node, work.await_successor(ctx, node)
    assert earlier.restarts == 1
    assert node.executor != earlier.executor


@pytest.mark.parametrize(
    "victim",
    ["gcs_server", pytest.param("raylet", marks=slow), pytest.param("executor", marks=slow)],
)
@pytest.mark.corner
def test_a_lost_head_is_rebuilt_and_the_driver_goes_on(start, victim, tmp_path):
    changes = []
    (tmp_path / "note.txt").write_text("shipped")
    ctx = start(
        {"runtime_env": {"working_dir": str(tmp_path)}}, on_change=changes.append, gcs_restart=victim == "executor"
    )
    head, other = work.members(ctx)
    actor, old_ref = work.actor_on(other), ray.put(bytes(200_000))
    endless = work.on(other, lambda: time.sleep(600))
    threading.Timer(0.3, (lab.executor(head) if victim == "executor" else lab.daemon(head, victim)).kill).start()
    with pytest.raises((HeadLostError, ray.exceptions.RayError)):
        ray.get(endless)
    work.await_successor(ctx, head)
    ctx.wait_for_nodes(2, 90)
    assert sorted(work.on_every_node(ctx, work.hostname)) == lab.HOSTS
    assert work.on_every_node(ctx, lambda: open("note.txt").read()) == ["shipped"] * 2
    for use in (lambda: ray.get(old_ref, timeout=20), lambda: work.count(actor)):
        with pytest.raises(Exception) as raised:
            use()
        assert not isinstance(raised.value, TimeoutError)
    assert wait_for(lambda: changes)[-1].generation == 2
    assert ctx.redis_address == ctx.status().address == ray.get_runtime_context().gcs_address


@slow
def test_the_driver_lives_through_90_seconds_without_a_head_and_starts_no_ray_of_its_own(sc):
    body = """
        import ray, zoo_cluster
        from support import lab, wait_for, work
        ctx = RayContext(sc, gcs_restart=False)
        ctx.init()
        ctx.pause()
        lab.daemon(work.members(ctx)[0], "gcs_server").kill()
        time.sleep(float(os.environ["HEADLESS"]))
        ctx.isolate("host1", force=True); ctx.isolate("host2", force=True); ctx.resume()
        wait_for(lambda: not work.members(ctx))
        try:
            ray.put(1)
        except zoo_cluster.HeadLostError:
            say("refused", sum(lab.name_of(each) == "gcs_server" for each in lab.processes()))
        ctx.readmit("host1"); ctx.readmit("host2"); ctx.wait_for_nodes(2, 60)
        say("hosts", *sorted(work.on_every_node(ctx, work.hostname)))
    """
    with driver(sc, body, HEADLESS="90") as program:
        assert program.expect("SAY refused", 180) == "0"
        assert program.expect("SAY hosts") == "host1 host2"
        assert program.wait() == 0


@slow
@pytest.mark.corner
@pytest.mark.parametrize("victim", ["raylet", "agent"])
def test_the_drivers_own_node_is_healed(start, victim):
    ctx = start()
    *others, own = ctx.status().nodes
    work.actor_on(others[1], name="kept", lifetime="detached")
    (lab.daemon(own, "raylet") if victim == "raylet" else lab.process("driver", own.agent_pid)).kill()
    work.await_successor(ctx, own)
    assert ray.get(ray.put(bytes(200_000))) == bytes(200_000)
    assert work.count(ray.get_actor("kept")) == 2
    assert [node.ray_node_id for node in work.members(ctx)] == [node.ray_node_id for node in others]


@slow
def test_a_head_on_the_driver_is_rebuilt_after_its_agent_is_killed(start):
    ctx = start(head="driver")
    own = ctx.status().nodes[-1]
    lab.process("driver", own.agent_pid).kill()
    work.await_successor(ctx, own)
    assert sorted(work.on_every_node(ctx, work.hostname)) == lab.HOSTS


@slow
@pytest.mark.corner
@pytest.mark.parametrize("step", ["connect", "listen_error_messages"])
@pytest.mark.parametrize("gcs_restart", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_gcs_that_dies_while_the_driver_connects_is_replaced(sc, step, gcs_restart):
    script = """
    import threading
    import ray
    from support import lab, work
    ctx = RayContext(sc, gcs_restart=os.environ["GCS_RESTART"])
    step, victims = getattr(ray._private.worker, os.environ["STEP"]), []
    start = threading.Thread.start

    def kill_the_first_head():
        if not victims:
            victims.append(lab.daemon(ctx.status().nodes[0], "gcs_server"))
            victims[0].kill()

    if os.environ["STEP"] == "connect":  # before Ray's native client exists
        ray._private.worker.connect = lambda *given, **named: kill_the_first_head() or step(*given, **named)
    else:
        threading.Thread.start = lambda t: [t._target is step and kill_the_first_head(), start(t)]
    with ctx:
        say("hosts", *sorted(work.on_every_node(ctx, work.hostname)), len(work.messages(ctx, "head_lost")))
    """
    with driver(sc, script, STEP=step, GCS_RESTART=str(gcs_restart)) as program:
        rebuilds = 0 if gcs_restart and not patches.GCS_STORE.missing() else 1
        assert program.expect("SAY hosts") == f"host1 host2 {rebuilds}"
        assert program.wait() == 0


@slow
def test_a_frozen_raylet_is_restarted_after_the_lease(start):
    ctx = start(head="driver", lease_ttl=9)
    node, check = work.members(ctx)[0], work.start_squares()
    raylet = lab.daemon(node, "raylet")
    frozen_at = time.monotonic()
    raylet.send_signal(signal.SIGSTOP)
    wait_for(lambda: not lab.is_alive(raylet), 30)
    assert time.monotonic() - frozen_at > 9
    assert work.await_successor(ctx, node).restarts == 1
    check()


@slow
def test_a_frozen_agent_and_its_ray_node_are_ended_as_orphans(start):
    ctx = start(recovery="restart, reschedule, scale_in", lease_ttl=60)
    node = work.members(ctx)[1]
    agent, raylet = lab.process(node.host, node.agent_pid), lab.daemon(node, "raylet")
    agent.send_signal(signal.SIGSTOP)
    work.await_successor(ctx, node)
    wait_for(lambda: not lab.is_alive(raylet))
    agent.send_signal(signal.SIGCONT)
    wait_for(lambda: not lab.is_alive(agent))
    assert work.messages(ctx, "orphan")


@slow
@pytest.mark.corner
def test_a_brief_cut_keeps_the_node_and_its_actors(start):
    ctx = start()
    node = work.members(ctx)[1]
    actor, check = work.actor_on(node), work.start_squares()
    with lab.cut(node.host):
        wait_for(lambda: work.members(ctx)[1].state == "SUSPECT")
    wait_for(lambda: ctx.status().state == "RUNNING")
    assert work.members(ctx)[1].ray_node_id == node.ray_node_id
    assert work.count(actor) == 2
    check()


@slow
@pytest.mark.parametrize("fault", [lab.cut, lab.powered_off])
def test_the_rank_of_a_host_that_is_gone_for_good_moves(start, fault):
    ctx = start(num_ray_nodes=2, ray_node_cpu_cores=1, lease_ttl=5)
    (head, node), check = work.members(ctx), work.start_squares(20)
    with fault(node.host):
        assert work.await_successor(ctx, node).host == head.host
        check()
    ctx.purge() if fault is lab.cut else lab.run_on(node.host, "zoo-cluster", "sweep")


@slow
def test_a_head_whose_host_goes_silent_is_rebuilt_elsewhere(start):
    ctx = start(num_ray_nodes="1:2", lease_ttl=4)
    head, other = ctx.wait_for_nodes(2, 60).nodes[:2]
    endless = work.on(head, lambda: time.sleep(600))
    with lab.cut(head.host):
        with pytest.raises((HeadLostError, ray.exceptions.RayError)):
            ray.get(endless)
        wait_for(lambda: ctx.status().generation == 2)
        ctx.wait_for_nodes(1, 60)
        assert work.on_every_node(ctx, work.hostname) == [other.host]


@slow
def test_it_scales_in_above_min_and_out_again_when_capacity_returns(start):
    ctx = start(num_ray_nodes="1:2", reschedule_timeout=1)
    node = ctx.wait_for_nodes(2, 60).nodes[1]
    with lab.powered_off(node.host):
        wait_for(lambda: "the cluster carries on with 1 of 2 nodes" in work.messages(ctx, "scale"))
        wait_for(lambda: ctx.status().state == "RUNNING")
        assert len(work.on_every_node(ctx, work.hostname)) == 1
    ctx.wait_for_nodes(2, 120)
    assert sorted(work.on_every_node(ctx, work.hostname)) == lab.HOSTS


@slow
def test_below_min_it_saves_while_ray_runs_and_then_fails_with_the_first_cause(start, baseline):
    saved = []
    ctx = start(
        elastic_timeout=3,
        recovery="reschedule, scale_in",
        on_save=lambda status: saved.append((status.state, ray.get(ray.put(7)))),
    )
    node = work.members(ctx)[1]
    ctx.pause()
    lab.daemon(node, "raylet").kill()
    wait_for(lambda: "SIGKILL" in ctx.logs(1))
    ctx.isolate(node.host)
    ctx.resume()
    wait_for(lambda: ctx.status().state == "FAILED")
    assert saved == [("DEGRADED", 7)]
    assert baseline.left() == []
    cause = f"node 1 on {node.host}: its raylet was killed by SIGKILL"
    assert cause in ctx.status().reason
    for later in (lambda: ctx.scale(2), ctx.wait_for_nodes, lambda: ray.put(1)):
        with pytest.raises(ClusterError, match=cause):
            later()


@slow
def test_a_failing_health_check_restarts_its_node_and_evacuate_switches_it(start):
    def check():
        import os

        if os.path.exists("/tmp/leave") and os.unlink("/tmp/leave") is None:
            raise Evacuate("spot instance")
        return not os.path.exists("/tmp/sick")

    saved = []
    ctx = start(
        num_ray_nodes=2,
        ray_node_cpu_cores=1,
        health_check=check,
        health_interval=0.1,
        health_grace=0,
        on_save=saved.append,
    )
    node = work.members(ctx)[1]
    flag(node.host, "sick").touch()
    wait_for(lambda: work.members(ctx)[1].restarts)
    flag(node.host, "sick").unlink()
    node = work.await_successor(ctx, node)
    assert not saved
    flag(node.host, "leave").touch()
    assert work.await_successor(ctx, node).id != node.id
    assert [each.nodes[1].ray_node_id for each in saved] == [node.ray_node_id]
