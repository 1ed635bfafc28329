"""The controller's decisions, in simulated time."""

import pytest
from support.simulation import World

from zoo_cluster.model.fleet import ISOLATED, Departure
from zoo_cluster.model.parsers import Range
from zoo_cluster.model.states import CLUSTER_MOVES, NODE_MOVES, ClusterState, NodeState


def running(*arguments, **settings):
    world = World(*arguments, **settings).run(10)
    assert world.fleet.state == "RUNNING"
    return world


def assert_settles(world, size):
    fleet = world.fleet
    for _ in range(20_000):
        world.step(1)
        if fleet.state == "PROTECTED":
            world.commands.resume()
        if (
            not world._queue
            and not fleet.evacuated
            and len(fleet.nodes) == size + 1
            and not any(n.departure for n in fleet.nodes.values())
        ):
            break
    world.run(60, step=1)
    assert (fleet.state, world.ranks()) == ("RUNNING", list(range(size)))
    assert [member.rank for member in fleet.membership.members] == list(range(size))
    assert {node.report["head"] for node in fleet.nodes.values()} == {fleet.head.ray_id}
    assert set(world.agents) == set(fleet.nodes)
    assert all(len(node.holders) == node.slots for node in fleet.nodes.values())
    assert world.most_ranks <= size
    assert world.most_nodes <= size + 1


@pytest.mark.parametrize("seed", range(24))
def test_a_small_cluster_settles_after_any_storm(seed):
    slots, head = ["share", "reserve"][seed % 2], ["executor", "driver"][seed // 2 % 2]
    world = running(5, 2, seed, num_ray_nodes="3:6", ray_node_cpu_cores=1, slots=slots, head=head)
    world.storm(300, 1, [0.25, 1, 3][seed % 3])
    assert_settles(world, 6)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_thousand_nodes_settle_after_a_hundred_thousand_faults():
    world = World(1050, 1, 7, num_ray_nodes="500:1000", slots="reserve").run(30)
    assert len(world.ranks()) == 1000
    world.keeps_events = False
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
    node, waits = world.node(1), []
    for _ in range(3):
        world.inflict("raylet", node)
        world.step()
        waits.append(node.start_after - world.ledger.now)
        world.run(5)
    assert (waits, node.restarts, node.state) == ([0, 1, 2], 3, "RUNNING")
    world.inflict("raylet", node)
    assert world.run(5).node(1).executor != node.executor


def test_restarts_outside_the_window_are_forgotten():
    world = running(max_restarts=1, restart_window=10)
    node = world.node(1)
    for _ in range(3):
        world.inflict("raylet", node)
        world.run(12)
    assert (world.node(1), node.restarts) == (node, 3)


def test_faults_that_come_together_get_one_decision_and_one_on_change():
    world = running(5)
    for rank in (0, 2, 3):
        world.inflict("raylet", world.node(rank))
    world.run(10)
    assert len(world.said("head_lost")) == len(world.changes) == 1
    assert set(world.starts.values()) == {2}
    assert [world.node(rank).restarts for rank in range(5)] == [1, 0, 0, 0, 0]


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
    world.replaces_executors = False
    before = [world.node(rank) for rank in range(5)]
    world.inflict("executor", before[1])
    world.run(30)
    assert [world.node(rank) for rank in range(4)] == [before[0], before[4], before[2], before[3]]
    assert world.fleet.state == "RUNNING"
    assert [each.size for each in world.changes] == [4]


def test_below_min_it_keeps_trying_unless_there_is_a_timeout():
    for timeout, end in ((None, "DEGRADED"), (60, "STOPPING")):
        world = running(elastic_timeout=timeout)
        world.replaces_executors = False
        world.inflict("executor", world.node(2))
        assert world.run(50).fleet.state == "DEGRADED"
        assert world.run(3600, step=5).fleet.state == end
        assert world.saves == world.ledger.failed == bool(timeout)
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
    world.broken_hosts = {executor.host for executor in world.executors.values()}
    world.commands.scale(Range(2, 3))
    assert world.run(600).fleet.state == "PROTECTED"
    assert len(world.said("bootstrap_failure")) == 10
    assert world.ranks() == [0, 1]
    world.broken_hosts = set()
    world.commands.resume()
    assert world.run(10).ranks() == [0, 1, 2]


def test_a_paused_cluster_is_left_as_it_is():
    world = running()
    world.commands.pause()
    world.inflict("agent", node := world.node(1))
    assert world.run(100).node(1) is node
    world.commands.resume()
    assert world.run(10).node(1) is not node


def test_nodes_are_launched_in_batches():
    world = World(30, launch_batch=8)
    for _ in range(60):
        world.step()
        assert len(world.fleet.requests) <= 8
    assert len(world.ranks()) == 30


def test_batches_grow_unless_their_size_is_set():
    world = World(1600).run(10)
    sizes = [size for _, size in world.launches]
    assert (sizes[0], len(world.ranks())) == (100, 1600)
    assert max(sizes) > 300


@pytest.mark.parametrize(("delay", "sizes"), [(4, [3]), (200, [2, 3])])
def test_on_change_waits_a_while_for_a_node_that_spark_is_slow_to_place(delay, sizes):
    world = running(3, num_ray_nodes=1)
    world.delays["2"] = delay
    world.commands.scale(Range(3, 3))
    assert [change.size for change in world.run(310).changes] == sizes


def test_launches_back_off_while_spark_sends_tasks_to_a_full_executor():
    world = running(2, num_ray_nodes=1)
    spare = world.executors.pop(next(name for name in world.executors if name != world.node(0).executor))
    world.launches.clear()
    world.commands.scale(Range(1, 2))
    times = [time for time, _ in world.run(100).launches]
    assert times[1] - times[0] < 2
    assert 10 <= times[-1] - times[-2] < 12
    world.executors[spare.id] = spare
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
    lost, call = [], world.launch_driver_node
    world.launch_driver_node = lambda node: lost.append(node) if node.rank == 1 and not lost else call(node)
    assert (world.run(15).fleet.state, world.ranks()) == ("RUNNING", [0, 1, 2])
    assert lost[0].state == "LOST"


def test_health_checks_can_be_turned_off():
    for on in (True, False):
        world = running(health_checks=on, health_grace=30)
        world.tell(world.agents[world.node(1).id], failed_checks=3, check_error="no")
        assert world.run(15).node(1).restarts == 0
        assert world.run(15).node(1).restarts == on


def survey(world, demand=(), idle=0):
    nodes = {
        n.ray_id: {
            "dead": False,
            "idle": idle,
            "working": not idle,
            "total": {"CPU": 2},
            "free": {"CPU": 2 if idle else 0},
        }
        for n in world.fleet.members()
    }
    world.intake.surveyed({"nodes": nodes, "demand": list(demand)})
    world.step()


@pytest.mark.parametrize(
    ("demand", "wanted"),
    [([({"CPU": 1}, 5)], 4), ([({"CPU": 1}, 999)], 6), ([({"CPU": 3}, 1)], 1), ([({"GPU": 1}, 1)], 1)],
)
def test_autoscale_asks_at_once_for_what_fits(demand, wanted):
    world = running(6, 2, num_ray_nodes="1:6", autoscale=True)
    survey(world, demand)
    assert world.fleet.wanted == wanted


def test_auto_stop_ends_an_idle_cluster():
    world = running(auto_stop=10)
    for idle in [0] * 80 + [0.1] * 80 + [step / 4 for step in range(1, 40)]:  # long tasks, short tasks, none
        survey(world, idle=idle)
    assert world.fleet.state == "RUNNING"
    survey(world, idle=10.5)
    survey(world, idle=10.75)
    assert (world.fleet.state, world.ledger.failed) == ("STOPPING", False)


def test_a_replaced_loss_is_over_though_max_is_out_of_reach():
    world = running(num_ray_nodes="2:8", recovery="wait, restart, reschedule")
    world.inflict("agent", world.node(1))
    assert (world.run(6).fleet.state, len(world.changes)) == ("RUNNING", 1)
    assert world.run(60).fleet.state == "RUNNING"


def test_a_slow_planned_drain_runs_into_no_timeout():
    world = running(elastic_timeout=10, recovery="wait, restart, reschedule")
    world.drain_time, old = 1000, world.commands.replace(1, force=False)
    assert (world.run(60).fleet.state, world.ranks(), old.state) == ("RUNNING", [0, 1, 2], "STOPPED")


def test_replace_keeps_a_healthy_node_whose_successor_cannot_start():
    world = running(4, num_ray_nodes=3)
    world.broken_hosts = {executor.host for executor in world.executors.values()}
    old = world.commands.replace(1, force=False)
    assert (world.run(120).node(1), old.departure) == (old, None)


def test_an_evacuated_executor_gets_no_successor():
    world = running(2, 2, num_ray_nodes=2, ray_node_cpu_cores=1)
    world.inflict("evacuate", old := world.node(1))
    assert (world.run(20).node(1).executor != old.executor, world.saves) == (True, 1)


def test_readmit_calls_off_a_move_that_has_not_begun():
    world = running()
    host = (node := world.node(1)).host
    world.commands.pause()
    world.commands.isolate(host, force=False)
    node.departure = Departure(ISOLATED)
    world.commands.readmit(host)
    world.commands.resume()
    assert world.run(20).node(1) is node


def test_a_protected_cluster_still_heals_the_drivers_node():
    world = running(4, num_ray_nodes=2)
    world.broken_hosts = {executor.host for executor in world.executors.values()}
    world.commands.scale(Range(2, 3))
    assert world.run(600).fleet.state == "PROTECTED"
    world.inflict("agent", world.fleet.driver)
    assert world.run(20).fleet.generation == 2


def test_a_paused_cluster_lets_go_of_a_dead_head():
    world = running()
    world.commands.pause()
    world.inflict("raylet", world.node(0))
    assert (world.run(5).fleet.session, world.node(0).restarts) == ("closed", 0)
    world.commands.resume()
    assert world.run(10).fleet.generation == 2
