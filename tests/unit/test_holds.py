"""What a client's holds keep, and for how long, in simulated time."""

import pytest
from support.simulation import running

from zoo_cluster.wire.errors import ClusterError
from zoo_cluster.wire.messages.client import NodeDraining, NodeEnded, RayletLost
from zoo_cluster.wire.parsers import Range
from zoo_cluster.wire.reports import Demand
from zoo_cluster.wire.views import Hold, HoldKind


def hold_last_node(world, kind):
    node = world.node(2)
    world.command.set_hold(Hold("rows", kind, (node.id,)))
    return node


def asked_to_move(world):
    return [notice.node.id for notice in world.client.heard(NodeDraining)]


@pytest.mark.parametrize("kind", [HoldKind.BLOCKS, HoldKind.WORK])
def test_a_held_node_drains_only_after_the_release(kind):
    world = running()
    node = hold_last_node(world, kind)
    world.command.scale(Range(2, 2))
    world.run(3600, step=1)
    assert (node.state, world.agents[node.id].drain_attempt) == ("DRAINING", 0)
    assert asked_to_move(world) == ([node.id] if kind is HoldKind.BLOCKS else [])
    world.drain_s = 10
    world.command.release_hold("rows")
    world.run(4)
    assert node.state == "DRAINING", "drain_timeout counts from the release"
    assert [notice.node.id for notice in world.run(15).client.heard(NodeEnded)] == [node.id]


def test_rows_that_land_on_a_draining_node_are_asked_to_move_once():
    world = running()
    node = hold_last_node(world, HoldKind.WORK)
    world.command.scale(Range(2, 2))
    world.run(700, step=1)
    for _ in range(2):
        world.command.set_hold(Hold("rows", HoldKind.BLOCKS, (node.id,)))
        world.run(10)
    assert (node.state, asked_to_move(world)) == ("DRAINING", [node.id])
    world.command.set_hold(Hold("rows", HoldKind.BLOCKS, (world.node(1).id,)))
    world.run(5)
    assert node.state == "STOPPED"


@pytest.mark.parametrize("kind", [HoldKind.BLOCKS, HoldKind.WORK])
def test_a_hold_keeps_no_node_that_has_failed(kind):
    world = running()
    node = hold_last_node(world, kind)
    world.inflict("agent", node)
    assert (world.run(10).ranks(), node.state) == ([0, 1, 2], "LOST")


def test_work_is_not_idle_for_autoscale():
    world = running(num_ray_nodes="1:3", autoscale=True, idle_timeout=10)
    world.ray.demand = [Demand({"CPU": 1}, 2)]
    node = hold_last_node(world.run(10), HoldKind.WORK)
    world.ray.demand = []
    world.ray.idle_s = 1000
    assert (world.run(100).ranks(), node.state) == ([0, 1], "RUNNING")
    world.command.release_hold("rows")
    assert world.run(9).ranks() == [0, 1]
    assert world.run(5).ranks() == [0]


@pytest.mark.parametrize(("kind", "state"), [(HoldKind.WORK, "RUNNING"), (HoldKind.BLOCKS, "STOPPING")])
def test_only_work_puts_off_auto_stop(kind, state):
    world = running(auto_stop=10)
    hold_last_node(world, kind)
    world.ray.idle_s = 1000
    world.run(100).command.release_hold("rows")
    assert world.run(9).query.state == state
    assert world.run(3).query.state == "STOPPING"


def without_the_owner(world, seconds):
    for _ in range(seconds * 2):
        world.observe.owner_was_away(0.5)
        world.run(0.5)
    return world


def test_an_owner_that_cannot_run_keeps_its_lost_raylet():
    world = running(gcs_restart=False)
    world.client.leaves_lost_raylets = False
    driver = world.agents[world.fleet.driver.id]
    world.inflict("raylet", world.node(0))
    without_the_owner(world, 600).run(110)
    assert driver.report.epoch == 1
    assert world.run(20).query.raylet().generation == 2


def test_the_cluster_does_not_fail_for_nodes_that_an_absent_owner_has_not_launched():
    world = running(elastic_timeout=60)
    world.spark.replaces_executors = False
    world.client.finishes_saves = False
    world.inflict("executor", world.node(2))
    assert not without_the_owner(world, 600).run(50).saves
    assert world.run(15).saves == 1
    assert not without_the_owner(world, 600).fleet.is_ending, "on_save has had no chance yet"
    assert world.run(70).fleet.is_ending


def test_a_stop_waits_for_an_absent_owner_to_leave_ray():
    world = running()
    world.command.set_hold(Hold("rows", HoldKind.WORK, (), stop_grace_s=2))
    world.command.stop("somebody else asked for it")
    assert without_the_owner(world, 600).query.stop_must_wait()
    assert not world.run(3).query.stop_must_wait()


@pytest.mark.parametrize("client_leaves", [True, False])
def test_a_lost_raylet_is_kept_until_its_client_leaves_or_for_two_minutes(client_leaves):
    world = running(gcs_restart=False)
    world.client.leaves_lost_raylets = False
    driver = world.agents[world.fleet.driver.id]
    world.inflict("raylet", world.node(0))
    world.run(60 if client_leaves else 118)
    assert len(world.client.heard(RayletLost)) == 1
    assert (driver.raylet_lives, driver.report.epoch, world.query.raylet()) == (True, 1, None)
    if client_leaves:
        world.client.disconnect("session 1")
    assert world.run(5).query.raylet().generation == 2
    assert driver.report.epoch == 2


def test_a_hold_on_an_old_raylet_is_refused():
    world = running()
    old = world.query.raylet()
    hold = Hold("late", HoldKind.RAYLET, (old.node_id,), old.generation)
    world.inflict("raylet", world.fleet.driver)
    for seconds in (0.25, 20):  # without a raylet, and with the next
        world.run(seconds)
        with pytest.raises(ClusterError, match="generation 1 is not the current one"):
            world.command.set_hold(hold)
    assert world.query.raylet().generation == 2


def test_a_stop_waits_for_a_holds_grace_or_its_release():
    world = running()
    hold = Hold("rows", HoldKind.WORK, (), stop_grace_s=5)
    world.command.set_hold(hold)
    world.run(20).command.stop("it was asked to")
    assert world.run(4).query.stop_must_wait()
    assert not world.run(2).query.stop_must_wait()
    world.command.set_hold(hold)
    assert world.run(4).query.stop_must_wait()
    world.command.release_hold("rows")
    assert not world.query.stop_must_wait()
    with pytest.raises(ClusterError, match="The cluster has stopped"):
        world.command.set_hold(hold)
