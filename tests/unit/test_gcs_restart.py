"""A GCS that comes back, in simulated time."""

import pytest
from support.simulation import running

from zoo_cluster.controller.core import gcs
from zoo_cluster.wire.messages.client import GcsRestarted, RayletLost
from zoo_cluster.wire.parsers import Range
from zoo_cluster.wire.reports import Demand

HEADS = pytest.mark.parametrize("head", ["executor", "driver"])


def states(world):
    return [event.state for event in world.events if event.kind == "cluster_state"]


def attempts(world):
    return sum("is started again" in text for text in world.said("gcs"))


def assert_rebuilt(world, size=3):
    assert (world.query.state, world.ranks(), len(world.said("head_lost"))) == ("RUNNING", list(range(size)), 1)
    assert world.fleet.raylet.generation == 2
    assert not world.said("bootstrap_failure")


@HEADS
@pytest.mark.parametrize("fault", ["GCS", "frozen GCS"])
def test_the_gcs_alone_is_started_again_however_often_it_fails(head, fault):
    world = running(head=head)
    for _ in range(15):
        assert world.break_gcs(fault)
        world.run(8)
    assert states(world) == ["RUNNING", *["RECOVERING", "RUNNING"] * 15]
    assert set(world.starts.values()) == {1}
    assert (len(world.client.heard(GcsRestarted)), world.client.heard(RayletLost)) == (15, [])
    assert (world.changes, world.said("host"), world.fleet.head.restarts.count) == ([], [], 0)


def test_the_status_names_the_cause_and_keeps_the_address():
    world = running()
    address = world.query.snapshot(str).address
    world.inflict("raylet", world.fleet.head)
    world.step()
    status = world.query.snapshot(str)
    assert (status.state, status.address) == ("RECOVERING", address)
    assert "its raylet was killed" in status.reason
    assert not world.query.progress().is_ready


@HEADS
def test_a_head_whose_raylet_died_goes_on_from_its_store(head):
    world = running(head=head)
    node = world.fleet.head
    address = node.ray.gcs_address
    world.inflict("raylet", node)
    world.run(20)
    assert (world.query.state, node.ray.gcs_address, node.restarts.count) == ("RUNNING", address, 1)
    assert [node_id for node_id, count in world.starts.items() if count > 1] == [node.id]
    assert world.fleet.raylet.generation == {"executor": 1, "driver": 2}[head]
    assert world.ray.published == world.fleet.membership.current


@HEADS
def test_a_damaged_store_gets_a_bounded_number_of_attempts(head):
    world = running(head=head)
    world.break_gcs("damaged store")
    assert_rebuilt(world.run(30))
    assert attempts(world) == gcs.MAX_ATTEMPTS


def test_a_gcs_that_dies_in_each_warm_up_is_given_up():
    world = running()
    while not world.said("head_lost") and world.now < 100:
        world.break_gcs()
        world.run(1)
    assert_rebuilt(world.run(30))
    assert attempts(world) == gcs.MAX_ATTEMPTS


def test_a_head_that_cannot_start_from_its_store_starts_without_it():
    world = running()
    node = world.fleet.head
    world.agents[node.id].store_is_damaged = True
    world.inflict("raylet", node)
    assert_rebuilt(world.run(30))
    assert world.fleet.head is node


@pytest.mark.parametrize("fault", ["GCS", "raylet"])
def test_a_restart_that_hangs_is_given_up(fault):
    world = running()
    world.hanging_hosts.add(world.fleet.head.host)
    world.break_gcs() if fault == "GCS" else world.inflict(fault, world.fleet.head)
    world.run(gcs.MAX_OUTAGE_S - 1)
    assert (world.query.state, world.said("head_lost")) == ("RECOVERING", [])
    world.hanging_hosts.clear()
    assert_rebuilt(world.run(30))


@pytest.mark.parametrize("fault", ["GCS", "raylet"])
def test_an_executor_that_goes_during_the_restart_takes_the_store_with_it(fault):
    world = running()
    node = world.fleet.head
    world.break_gcs() if fault == "GCS" else world.inflict(fault, node)
    world.step(0.01)
    world.inflict("executor", node)
    assert_rebuilt(world.run(30))


@pytest.mark.parametrize("fault", ["GCS", "frozen GCS"])
@pytest.mark.parametrize("settings", [{"gcs_restart": False}, {"recovery": "reschedule"}, {"max_restarts": 0}])
def test_the_settings_can_rule_it_out(settings, fault):
    world = running(lease_ttl=5, **settings)  # without a restart, a frozen GCS has the lease
    world.break_gcs(fault)
    assert_rebuilt(world.run(30))
    assert not world.said("gcs")


def test_a_paused_cluster_leaves_its_gcs_dead_until_it_is_resumed():
    world = running()
    world.command.pause()
    world.break_gcs()
    world.run(10)
    assert "its GCS was killed by SIGKILL, and the cluster is paused" in world.client.heard(RayletLost)[0].reason
    assert not world.said("gcs")
    world.command.resume()
    world.run(10)
    assert (world.query.state, set(world.starts.values()), len(world.client.sessions)) == ("RUNNING", {1}, 1)


def test_a_node_whose_start_meets_the_outage_is_not_blamed():
    world = running()
    node = world.node(1)
    world.inflict("raylet", node)
    while node.state != "STARTING":
        world.step(0.01)
    world.gcs_start_s = 5
    world.break_gcs()
    world.run(20)
    assert (world.node(1), node.restarts.count, world.starts[node.id]) == (node, 1, 3)
    assert (world.query.state, world.said("bootstrap_failure")) == ("RUNNING", [])


def test_what_a_new_gcs_does_not_know_yet_stops_and_shrinks_nothing():
    world = running(3, num_ray_nodes="1:3", autoscale=True, auto_stop=2)
    world.spark.delays_s = dict.fromkeys("012", 100)
    world.ray.demand = [Demand({"CPU": 1}, 2)]
    scalings = world.run(5).said("scale")
    assert world.fleet.default_group.wanted == 3
    world.break_gcs()
    assert (world.run(10).query.state, world.said("scale")) == ("RUNNING", scalings)


def test_a_new_gcs_is_told_what_request_resources_asked_for():
    world = running(3, num_ray_nodes="1:3", autoscale=True, idle_timeout=1)
    world.ray.idle_s = 100
    world.ray.start_job("trainer")
    world.ray.requested = requested = [Demand({"CPU": 1}, 3)]
    nodes = world.run(10).fleet.members()
    world.break_gcs()
    world.run(20)
    assert (world.ray.requested, world.fleet.members(), len(nodes)) == (requested, nodes, 3)


def test_a_new_gcs_is_told_of_a_drain_and_its_deadline():
    world = running(3, num_ray_nodes=3, drain_timeout=30)
    world.drain_s = 100
    agent = world.agents[world.node(2).id]
    world.command.scale(Range(2, 2))
    world.run(2)
    deadline = agent.drain_deadline
    world.break_gcs()
    world.run(5)
    assert agent.drain_deadline == pytest.approx(deadline)
