"""Nodes that Spark is decommissioning, in simulated time."""

import pytest
from support.simulation import running

from zoo_cluster.wire.reports import Demand

LONG_GRACE_S = 1000


def give_notice(world, ranks):
    nodes = [world.node(rank) for rank in ranks]
    for node in nodes:
        world.spark.decommission(node.executor, LONG_GRACE_S)
    return nodes


def busy(*arguments, **settings):
    """Returns a world whose nodes have more work than any drain has time for."""
    world = running(*arguments, **settings)
    world.drain_s = 1000
    return world


@pytest.mark.parametrize("slots", ["share", "reserve"])
def test_eight_nodes_drain_together_while_their_successors_start(slots):
    world = busy(17, num_ray_nodes=9, slots=slots)
    old = give_notice(world, range(1, 9))
    world.run(1.5)
    assert [node.state for node in old] == ["DRAINING"] * 8
    assert (world.run(3).ranks(), {node.state for node in old}) == (list(range(9)), {"DRAINING"})
    assert (world.run(30).fleet.state, {node.state for node in old}) == ("RUNNING", {"STOPPED"})
    assert (world.saves, [change.size for change in world.changes]) == (1, [9])


def test_no_node_drains_before_on_save_has_returned():
    world = busy(5, num_ray_nodes=3, hook_timeout=10)
    world.client.finishes_saves = False
    old = give_notice(world, [1, 2])
    world.run(14)
    assert [node.state for node in old] == ["RUNNING"] * 2
    world.run(3)
    assert [node.state for node in old] == ["DRAINING"] * 2


def test_a_notice_waits_neither_for_room_nor_for_another_drain():
    world = busy(4, num_ray_nodes="2:4")
    world.command.replace(3, force=False)
    world.run(1).command.replace(2, force=False)
    old = give_notice(world, [1, 2])
    world.run(2)
    assert ([node.state for node in old], world.saves) == (["DRAINING"] * 2, 1)


def test_a_notice_during_a_switch_still_gets_on_save():
    world = busy(3, num_ray_nodes=2, hook_timeout=10)
    world.client.finishes_saves = False
    world.command.replace(1, force=False)
    (old,) = give_notice(world.run(0.5), [1])
    assert (world.run(10).saves, old.state) == (1, "RUNNING")
    assert (world.run(10).ranks(), old.state) == ([0, 1], "DRAINING")


def test_a_head_with_notice_moves_at_once_and_to_a_node_without():
    world = busy(6, num_ray_nodes=4)
    old = give_notice(world, [0, 2, 3])
    assert (world.run(15).ranks(), len(world.said("head_lost")), world.saves) == ([0, 1, 2], 1, 1)
    assert {node.state for node in old} == {"STOPPED"}


@pytest.mark.parametrize("fault", ["replace", "evacuate"])
def test_replace_and_evacuate_keep_their_order(fault):
    world = busy(6, num_ray_nodes=3)
    old = [world.node(1), world.node(2)]
    for node in old:
        world.inflict(fault, node)
    for _ in range(320):
        world.step()
        assert world.ranks() == [0, 1, 2]
        assert [node.state for node in old] != ["DRAINING"] * 2
    assert {node.state for node in old} == {"STOPPED"}


def test_without_reschedule_the_successor_still_comes_first():
    world = running(3, num_ray_nodes=2, recovery="restart")
    (old,) = give_notice(world, [1])
    assert (world.run(30).fleet.state, world.ranks(), old.state) == ("RUNNING", [0, 1], "STOPPED")


def test_ray_is_told_when_the_node_will_be_ended():
    world = busy(3, num_ray_nodes=2, drain_timeout=17)
    (old,) = give_notice(world, [1])
    agent = world.agents[old.id]
    while old.state != "STOPPING":
        world.step()
    assert agent.drain_deadline == world.now


def test_an_idle_node_has_no_deadline():
    world = running(num_ray_nodes="1:2", autoscale=True, idle_timeout=5)
    world.ray.demand = [Demand({"CPU": 1}, 1)]
    agent = world.agents[world.run(10).node(1).id]
    world.ray.demand = []
    world.ray.idle_s = 100
    assert (world.run(20).ranks(), agent.drain_attempt, agent.drain_deadline) == ([0], 1, None)
