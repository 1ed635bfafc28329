"""Polls of the GCS that fail while every node is up, in simulated time."""

from support.simulation import running


def test_auto_stop_works_through_the_head_when_the_drivers_node_cannot_poll():
    world = running(auto_stop=60)
    world.ray.failing_pollers = {world.fleet.driver.id}
    world.ray.idle_s = 1000
    world.run(90)
    assert "idle for auto_stop" in world.fleet.reason
    assert world.said("warning") == []


def test_when_every_poll_fails_the_status_an_event_and_the_drivers_say_so_until_one_works():
    world = running(auto_stop=60)
    world.ray.failing_pollers = set(world.fleet.nodes)
    world.ray.idle_s = 1000
    world.run(120)
    (warning,) = world.said("warning")
    assert warning == "every poll of the GCS fails, so autoscale and auto_stop cannot act: DecodeError"
    assert (world.query.state, world.fleet.reason, world.ray.told) == ("DEGRADED", warning, [warning])

    world.ray.failing_pollers = set()
    world.run(30)
    assert world.query.state == "RUNNING"  # the time that nobody saw does not count as idle
    world.run(60)
    assert "idle for auto_stop" in world.fleet.reason
