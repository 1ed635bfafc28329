"""The controller's decisions, in simulated time."""

import cProfile
import pstats

import pytest
from support.simulation import World, running

from zoo_cluster.controller.core.drain import ISOLATED
from zoo_cluster.wire.errors import ClusterError
from zoo_cluster.wire.messages.client import ClusterStopping, RayletLost, RayletReady
from zoo_cluster.wire.parsers import Range
from zoo_cluster.wire.reports import Demand, HealthResult
from zoo_cluster.wire.states import CLUSTER_MOVES, NODE_MOVES, ClusterState, NodeState
from zoo_cluster.wire.views import Replacement


def is_at_rest(world, size):
    fleet = world.fleet
    if not world.is_quiet or fleet.exclusions.evacuated or len(fleet.nodes) != size + 1:
        return False
    return not any(node.departure for node in fleet.nodes.values())


def assert_settles(world, size):
    fleet = world.fleet
    for _ in range(20_000):
        world.step(1)
        if fleet.state == "PROTECTED":
            world.command.resume()
        if is_at_rest(world, size):
            break
    world.run(60, step=1)
    assert (fleet.state, world.ranks()) == ("RUNNING", list(range(size)))
    assert [member.rank for member in fleet.membership.current.members] == list(range(size))
    assert world.ray.published == fleet.membership.current
    assert {node.ray.gcs_address for node in fleet.nodes.values()} == {world.agents[fleet.head.id].gcs_address}
    assert world.ray.has_gcs(fleet.head.ray.gcs_address)
    assert list(world.client.sessions.values()) == [world.query.raylet()]
    assert set(world.agents) == set(fleet.nodes)
    assert all(node.slots.missing == 0 for node in fleet.nodes.values())
    assert len(world.spark.tasks) == sum(node.slots.needed for node in fleet.nodes.values())
    assert not fleet.gcs.orphans
    assert world.most_ranks <= size
    assert world.most_nodes <= size + 1


@pytest.mark.parametrize("steering", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_a_small_cluster_settles_after_any_storm(seed, steering):
    slots = ["share", "reserve"][seed % 2]
    head = ["executor", "driver"][seed // 2 % 2]
    world = running(
        5, 2, seed, num_ray_nodes="3:6", ray_node_cpu_cores=1, slots=slots, head=head, gcs_restart=seed < 16
    )
    world.audits_rest = seed % 5 < 2
    world.storm(300, at_a_time=1, step=[0.25, 1, 3][seed % 3], steering=steering)
    assert_settles(world, 6)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_thousand_nodes_settle_after_a_hundred_thousand_faults():
    world = World(1050, 1, 7, num_ray_nodes="500:1000", slots="reserve").run(30)
    assert len(world.ranks()) == 1000
    world.keeps_history = False
    world.storm(100_000, 25, 1)
    assert_settles(world, 1000)


def test_every_state_can_be_reached_and_can_end():
    for moves, first, states in (
        (CLUSTER_MOVES, ClusterState.STARTING, ClusterState),
        (NODE_MOVES, NodeState.LAUNCHING, NodeState),
    ):
        assert {first}.union(*moves.values()) == set(moves) == set(states)
        assert all(not targets or "STOPPING" in targets | {state} for state, targets in moves.items())


def test_a_link_that_comes_back_within_the_lease_costs_nothing():
    world = running()
    world.inflict("brief cut", world.node(1))
    world.run(30)
    assert set(world.starts.values()) == {1}
    assert [text for text in world.said("node_state") if "SUSPECT" in text]
    assert not world.changes


def test_restarts_back_off_and_then_the_rank_moves():
    world = running(3, num_ray_nodes=2, max_restarts=3)
    node = world.node(1)
    waits = []
    for _ in range(3):
        world.inflict("raylet", node)
        world.step()
        waits.append(node.restarts.not_before - world.now)
        world.run(5)
    assert (waits, node.restarts.count, node.state) == ([0, 1, 2], 3, "RUNNING")
    world.inflict("raylet", node)
    assert world.run(5).node(1).executor != node.executor


def test_restarts_outside_the_window_are_forgotten():
    world = running(max_restarts=1, restart_window=10)
    node = world.node(1)
    for _ in range(3):
        world.inflict("raylet", node)
        world.run(12)
    assert (world.node(1), node.restarts.count) == (node, 3)


def test_faults_that_come_together_get_one_decision_and_one_on_change():
    world = running(5, gcs_restart=False)
    for rank in (0, 2, 3):
        world.inflict("raylet", world.node(rank))
    world.run(10)
    assert len(world.said("head_lost")) == len(world.changes) == 1
    assert set(world.starts.values()) == {2}
    assert [world.node(rank).restarts.count for rank in range(5)] == [1, 0, 0, 0, 0]


def test_healthy_nodes_are_not_restarted_for_anothers_fault():
    world = running(4)
    healthy = [world.node(0), world.node(3), world.fleet.driver]
    world.inflict("executor", world.node(1))
    world.inflict("raylet", world.node(2))
    world.run(20)
    assert [world.starts[node.id] for node in healthy] == [1, 1, 1]
    assert world.ranks() == [0, 1, 2, 3]


def test_a_gap_is_closed_by_moving_the_last_rank_alone():
    world = running(5, num_ray_nodes="2:5")
    world.spark.replaces_executors = False
    before = [world.node(rank) for rank in range(5)]
    world.inflict("executor", before[1])
    world.run(30)
    assert [world.node(rank) for rank in range(4)] == [before[0], before[4], before[2], before[3]]
    assert world.fleet.state == "RUNNING"
    assert [each.size for each in world.changes] == [4]


def test_below_min_it_keeps_trying_unless_there_is_a_timeout():
    for timeout, end in ((None, "DEGRADED"), (60, "STOPPING")):
        world = running(elastic_timeout=timeout)
        world.spark.replaces_executors = False
        world.inflict("executor", world.node(2))
        assert world.run(50).fleet.state == "DEGRADED"
        assert world.run(3600, step=5).fleet.state == end
        assert world.saves == world.query.progress().failed == bool(timeout)
        assert "its executor ended" in world.fleet.reason


@pytest.mark.parametrize(
    ("recovery", "fault", "state", "ranks"),
    [
        ("none", "raylet", "STOPPING", None),
        ("scale_in", "raylet", "RUNNING", [0, 1]),
        ("restart", "raylet", "RUNNING", [0, 1, 2]),
        ("restart", "agent", "STOPPING", None),
        ("reschedule", "brief cut", "RUNNING", [0, 1, 2]),
    ],
)
def test_only_allowed_steps_are_taken(recovery, fault, state, ranks):
    world = running(4, num_ray_nodes="2:3", recovery=recovery)
    node = world.node(2)
    world.inflict(fault, node)
    assert world.run(60).fleet.state == state
    assert ranks is None or world.ranks() == ranks
    assert (node.state == "RUNNING") == (recovery == "restart" and fault == "raylet")


def test_bootstrap_failures_protect_the_cluster():
    world = running(4, num_ray_nodes=2)
    world.broken_hosts = {executor.host for executor in world.spark.executors.values()}
    world.command.scale(Range(2, 3))
    assert world.run(600).fleet.state == "PROTECTED"
    assert len(world.said("bootstrap_failure")) == 10
    assert world.ranks() == [0, 1]
    world.broken_hosts = set()
    world.command.resume()
    assert world.run(10).ranks() == [0, 1, 2]


def test_a_paused_cluster_is_left_as_it_is():
    world = running()
    world.command.pause()
    node = world.node(1)
    world.inflict("agent", node)
    assert world.run(100).node(1) is node
    world.command.resume()
    assert world.run(10).node(1) is not node


def test_nodes_are_launched_in_batches():
    world = World(30, launch_batch=8)
    for _ in range(60):
        world.step()
        assert len(world.fleet.launches.requests) <= 8
    assert len(world.ranks()) == 30


def test_batches_grow_unless_their_size_is_set():
    world = World(1600).run(10)
    sizes = [size for _, size in world.spark.launches]
    assert (sizes[0], len(world.ranks())) == (100, 1600)
    assert max(sizes) > 300


@pytest.mark.parametrize(("delay", "sizes"), [(4, [3]), (200, [2, 3])])
def test_on_change_waits_a_while_for_a_node_that_spark_is_slow_to_place(delay, sizes):
    world = running(3, num_ray_nodes=1)
    world.spark.delays_s["2"] = delay
    world.command.scale(Range(3, 3))
    assert [change.size for change in world.run(310).changes] == sizes


def test_launches_back_off_while_spark_sends_tasks_to_a_full_executor():
    world = running(2, num_ray_nodes=1)
    spare = world.spark.executors.pop(next(name for name in world.spark.executors if name != world.node(0).executor))
    world.spark.launches.clear()
    world.command.scale(Range(1, 2))
    times = [time for time, _ in world.run(100).spark.launches]
    assert times[1] - times[0] < 2
    assert 10 <= times[-1] - times[-2] < 12
    world.spark.executors[spare.id] = spare
    assert world.run(15).ranks() == [0, 1]


def test_a_replacement_that_hangs_is_given_up_at_the_start_timeout():
    world = running(3, num_ray_nodes=2, start_timeout=40)
    node = world.node(1)
    world.hanging_hosts.add(node.host)
    world.inflict("raylet", node)
    assert world.run(35).node(1) is node
    assert world.run(15).ranks() == [0, 1]
    assert world.node(1).host != node.host
    assert "within start_timeout (40 s)" in world.said("bootstrap_failure")[0]


def test_an_agent_that_dies_before_its_first_call_is_replaced_in_seconds():
    world = World(3)
    world.spark.delays_s = {"1": 1, "2": 1}
    while world.fleet.head is None:
        world.step()
    world.stillborn_agents = 1
    assert (world.run(15).fleet.state, world.ranks()) == ("RUNNING", [0, 1, 2])
    (lost,) = [text for text in world.said("node_state") if "LOST" in text]
    assert "its agent never called the driver" in lost


def test_health_checks_can_be_turned_off():
    for on in (True, False):
        world = running(health_checks=on, health_grace=30)
        world.tell(world.agents[world.node(1).id], health=HealthResult(failures_in_a_row=3, error="no"))
        assert world.run(15).node(1).restarts.count == 0
        assert world.run(15).node(1).restarts.count == on


@pytest.mark.parametrize(
    ("demand", "wanted"),
    [(Demand({"CPU": 1}, 5), 4), (Demand({"CPU": 1}, 999), 6), (Demand({"CPU": 3}, 1), 1), (Demand({"GPU": 1}, 1), 1)],
)
def test_autoscale_asks_at_once_for_what_fits(demand, wanted):
    world = running(6, 2, num_ray_nodes="1:6", autoscale=True)
    world.ray.demand = [demand]
    world.run(1.25)  # one poll of the GCS, and one pass
    assert world.query.progress().wanted_nodes == wanted
    assert len(world.said("scale")) <= 1


def test_auto_stop_ends_an_idle_cluster():
    world = running(auto_stop=10)
    long_tasks = [0] * 80
    short_tasks = [0.1] * 80
    no_tasks = [step / 4 for step in range(1, 40)]
    for idle_s in long_tasks + short_tasks + no_tasks:
        world.ray.idle_s = idle_s
        world.step()
    assert world.fleet.state == "RUNNING"
    world.ray.idle_s = 10.5
    world.run(1.25)
    assert (world.fleet.state, world.query.progress().failed) == ("STOPPING", False)


def test_a_replaced_loss_is_over_though_max_is_out_of_reach():
    world = running(num_ray_nodes="2:8", recovery="wait, restart, reschedule")
    world.inflict("agent", world.node(1))
    assert (world.run(6).fleet.state, len(world.changes)) == ("RUNNING", 1)
    assert world.run(60).fleet.state == "RUNNING"


def test_a_slow_planned_drain_runs_into_no_timeout():
    world = running(elastic_timeout=10, recovery="wait, restart, reschedule")
    world.drain_s = 1000
    old = world.node(1)
    world.command.replace(1, force=False)
    assert world.query.replacement(1, old.id) is Replacement.PENDING
    assert (world.run(60).fleet.state, world.ranks(), old.state) == ("RUNNING", [0, 1, 2], "STOPPED")
    assert world.query.replacement(1, old.id) is Replacement.DONE


def test_replace_keeps_a_healthy_node_whose_successor_cannot_start():
    world = running(4, num_ray_nodes=3)
    world.broken_hosts = {executor.host for executor in world.spark.executors.values()}
    old = world.node(1)
    world.command.replace(1, force=False)
    assert (world.run(120).node(1), old.departure) == (old, None)
    assert world.query.replacement(1, old.id) is Replacement.FAILED


def test_an_evacuated_executor_gets_no_successor():
    world = running(2, 2, num_ray_nodes=2, ray_node_cpu_cores=1)
    old = world.node(1)
    world.inflict("evacuate", old)
    assert (world.run(20).node(1).executor != old.executor, world.saves) == (True, 1)


def test_readmit_calls_off_a_move_that_has_not_begun():
    world = running(4, num_ray_nodes=3)
    node = world.node(1)
    world.drain_s = 20
    world.command.replace(2, force=False)  # nodes move one at a time, so the other must wait
    world.run(1).command.isolate(node.host, force=False)
    assert world.run(2).node(1).departure.reason == ISOLATED
    world.command.readmit(node.host)
    assert world.run(60).node(1) is node


def test_a_protected_cluster_still_heals_the_drivers_node():
    world = running(4, num_ray_nodes=2)
    world.broken_hosts = {executor.host for executor in world.spark.executors.values()}
    world.command.scale(Range(2, 3))
    assert world.run(600).fleet.state == "PROTECTED"
    world.inflict("agent", world.fleet.driver)
    assert world.run(20).query.raylet().generation == 2


@pytest.mark.parametrize("victim", ["head", "driver"])
@pytest.mark.parametrize(
    ("fault", "within_s", "cause"),
    [
        ("raylet", 1, "its raylet was killed by SIGKILL"),
        ("agent", 2, "its agent ended"),
        ("silence", 32, "its agent was silent for the whole lease of 30 s"),
    ],
)
def test_a_paused_cluster_lets_go_of_a_dead_head_or_driver(victim, fault, within_s, cause):
    world = running()
    node = getattr(world.fleet, victim)
    world.command.pause()
    if fault == "silence":
        world.cut_off(node, 1000)
    else:
        world.inflict(fault, node)
    world.run(within_s)
    assert world.client.heard(RayletLost) == [RayletLost(f"{node.label}: {cause}, and the cluster is paused")]
    assert [status.failure for status in world.query.snapshot(str).nodes if status.id == node.id] == [cause]
    world.run(10)
    assert (world.query.raylet(), world.client.sessions) == (None, {})
    assert (node.state, node.restarts.count) == ("RUNNING", 0)
    world.command.resume()
    assert world.run(15).query.raylet().generation == 2


def test_a_paused_cluster_keeps_its_session_through_a_brief_cut_and_a_workers_death():
    world = running()
    world.command.pause()
    world.inflict("brief cut", world.node(0))
    world.inflict("agent", world.node(1))
    assert not world.run(60).client.heard(RayletLost)


@pytest.mark.parametrize(
    ("fault", "rank"),
    [("replace", 1), ("replace", 0), ("agent", 2), ("executor", 1), ("decommission", 1), ("isolate", 1)],
)
def test_autoscale_replaces_a_busy_node_without_spare_room(fault, rank):
    world = running(num_ray_nodes="1:3", autoscale=True, reschedule_timeout=40)
    world.ray.demand = [Demand({"CPU": 1}, 2)]
    assert world.run(10).ranks() == [0, 1, 2]
    world.ray.demand = []
    old = world.node(rank)
    if fault == "isolate":
        world.command.isolate(old.host, force=False)
        world.run(10).command.readmit(old.host)
    else:
        world.inflict(fault, old)
    assert world.run(120).ranks() == [0, 1, 2]
    assert old.id not in world.fleet.nodes
    world.ray.idle_s = 100
    assert world.run(120).ranks() == [0]


def test_turning_autoscale_off_during_an_idle_drain_restores_max():
    world = running(num_ray_nodes="1:2", autoscale=True, idle_timeout=5)
    world.ray.demand = [Demand({"CPU": 1}, 1)]
    node = world.run(10).node(1)
    world.ray.demand = []
    world.ray.idle_s = 100
    while node.state != "DRAINING":
        world.step()
    world.command.change_settings({"autoscale": False})
    assert (world.run(20).ranks(), node.state) == ([0, 1], "STOPPED")


@pytest.mark.parametrize("error", ["the GCS timed out", None])
def test_an_orphan_is_ended_until_the_gcs_says_that_it_is_gone(error):
    world = running(4, num_ray_nodes=3)
    world.ray.end_error = error
    world.ray.ignores_ends = True
    orphan = world.agents[world.node(1).id]
    world.cut_off(world.node(1), 1000)
    world.run(40)
    assert orphan.raylet_lives
    assert world.ray.end_attempts > 3
    assert len(world.said("orphan")) == 1
    assert [error in text for text in world.said("warning")] == ([True] if error else [])

    world.inflict("agent", world.fleet.driver)  # it makes the calls
    world.ray.end_error = None
    world.ray.ignores_ends = False
    attempts = world.run(20).ray.end_attempts
    assert not orphan.raylet_lives
    assert world.run(20).ray.end_attempts == attempts


def test_a_host_that_the_driver_cannot_reach_fails_the_start():
    world = World(3)
    world.unreachable_hosts.add("host1")
    progress = world.run(5).query.progress()
    assert progress.failed
    assert "on host1 cannot start: the driver cannot reach it" in progress.reason


def test_a_size_that_cannot_fit_fails_the_start():
    progress = World(2, num_ray_nodes=3).run(1).query.progress()
    assert (progress.state, progress.failed, progress.does_not_fit) == ("STOPPING", True, True)


def test_nodes_get_the_memory_of_their_group():
    world = running(ray_node_memory="2g", object_store_memory="500m")
    sizes = {(spec.group, spec.memory, spec.object_store) for spec in world.specs.values()}
    assert sizes == {("default", 2 * 10**9, 500 * 10**6)}


def test_a_host_can_be_isolated_by_the_address_that_spark_knows():
    world = World(4, num_ray_nodes=3)
    world.spark.knows_only_addresses = True
    node = world.run(10).node(1)
    world.command.isolate(f"address{node.executor}", force=False)
    assert world.run(20).query.snapshot(str).isolated == [node.host]
    assert world.node(1).host != node.host


def test_a_raylet_that_a_client_cannot_reach_is_restarted_once():
    world = running()
    for _ in range(2):
        world.command.report_raylet_failure(1, "timed out")
        world.run(15)
    assert [notice.raylet.generation for notice in world.client.heard(RayletReady)] == [1, 2]
    assert "the driver cannot connect to it: timed out" in world.client.heard(RayletLost)[0].reason


def test_a_save_that_never_ends_holds_up_a_departure_only_for_the_hook_timeout():
    world = running(4, num_ray_nodes=3, hook_timeout=10)
    world.client.finishes_saves = False
    old = world.node(1)
    world.inflict("evacuate", old)
    assert world.run(14).node(1) is old
    assert world.run(6).node(1) is not old


def test_nothing_waits_for_a_save_without_on_save():
    world = running(4, num_ray_nodes=3, on_save=None)
    old = world.node(1)
    world.inflict("evacuate", old)
    assert world.run(5).node(1) is not old
    assert world.saves == 0


def test_the_end_names_the_hosts_that_did_not_confirm_it():
    world = running()
    silent = world.node(1)
    world.cut_off(silent, 1000)
    world.command.stop("it was asked to")
    world.command.stop("of something later", failed=True)
    with pytest.raises(ClusterError, match="The cluster has stopped: it was asked to"):
        world.command.pause()
    world.command.retire_nodes()
    assert [node.id for node in world.run(2).query.nodes()] == [silent.id]
    world.command.abandon_nodes()
    world.command.finish()
    progress = world.run(1).query.progress()
    assert (progress.state, progress.unreached_hosts) == ("STOPPED", (silent.host,))
    assert world.client.heard(ClusterStopping) == [ClusterStopping("it was asked to", failed=False)]
    assert f"no answer from {silent.host}" in world.said("warning")[0]


def calls_per_node_to_start(size):
    world = World(size)
    world.spark.knows_only_addresses = True
    with cProfile.Profile() as profile:
        while world.query.state == "STARTING":
            world.step()
    assert len(world.ranks()) == size
    return pstats.Stats(profile).total_calls / size


def test_the_work_of_a_start_grows_linearly():
    assert calls_per_node_to_start(4000) < 1.3 * calls_per_node_to_start(500)
