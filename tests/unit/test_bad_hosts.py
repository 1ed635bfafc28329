"""A bad host costs only itself, in simulated time."""

import pytest
from support.simulation import World, running

from zoo_cluster.controller.core.hosts import records
from zoo_cluster.wire.parsers import Range
from zoo_cluster.wire.views import Replacement

START_FAULTS = ["broken_hosts", "unreachable_hosts", "hosts_without_python"]


def isolated(world):
    return world.query.snapshot(str).isolated


def states(world):
    return [event.state for event in world.events if event.kind == "cluster_state"]


def back_offs(world):
    return [int(text.split("no new node for ")[1].split()[0]) for text in world.said("host") if "no new node" in text]


def break_host(world, rank):
    node = world.node(rank)
    world.broken_hosts.add(node.host)
    world.inflict("agent", node)
    return node.host


@pytest.mark.parametrize("steering", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_a_cluster_settles_after_a_storm_with_bad_hosts(seed, steering):
    slots = ["share", "reserve"][seed % 2]
    head = ["executor", "driver"][seed // 2 % 2]
    world = running(5, 2, seed, num_ray_nodes="3:6", ray_node_cpu_cores=1, slots=slots, head=head, start_timeout=30)
    world.storm(150, at_a_time=1, step=[1, 3][seed // 4], steering=steering, bad_hosts=True)
    assert back_offs(world)
    for _ in range(1000):  # longer than the longest back-off
        world.step(3)
        if world.fleet.state == "PROTECTED":
            world.command.resume()
    assert (world.fleet.state, world.ranks()) == ("RUNNING", list(range(6)))
    assert world.ray.published == world.fleet.membership.current
    assert set(world.agents) == set(world.fleet.nodes)
    assert not {node.host for node in world.fleet.members()} & set(isolated(world))
    assert world.most_ranks <= 6
    assert world.most_nodes <= 7


@pytest.mark.parametrize("fault", START_FAULTS)
@pytest.mark.parametrize("bad", range(8))
def test_the_start_succeeds_whichever_host_is_bad(bad, fault):
    world = World(8, num_ray_nodes="2:8")
    getattr(world, fault).add(f"host{bad}")
    assert world.run(4).fleet.state == "RUNNING"
    assert (world.run(10).ranks(), isolated(world)) == (list(range(7)), [f"host{bad}"])
    assert not world.said("head_lost")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("hosts", "bad"), [(2, 1), (8, 6), (60, 15)])
def test_many_bad_hosts_do_not_protect_a_cluster_that_has_good_ones(hosts, bad, seed):
    world = World(hosts, seed=seed, num_ray_nodes=f"1:{hosts}")
    world.broken_hosts = {f"host{number}" for number in range(bad)}
    world.run(10).run(300, step=1)
    assert (len(world.ranks()), set(isolated(world))) == (hosts - bad, world.broken_hosts)
    assert "PROTECTED" not in states(world)


@pytest.mark.parametrize("fault", START_FAULTS)
@pytest.mark.parametrize(("hosts", "size"), [(1, "1"), (2, "1:2"), (8, "2:8"), (100, "2:100")])
def test_the_start_fails_in_seconds_when_the_cause_is_everywhere(hosts, size, fault):
    world = World(hosts, num_ray_nodes=size)
    getattr(world, fault).update(executor.host for executor in world.spark.executors.values())
    progress = world.run(10).query.progress()
    assert progress.failed
    assert "on host" in progress.reason


def test_the_start_does_not_try_a_head_on_each_of_many_hosts():
    world = World(100, num_ray_nodes=2)
    world.broken_hosts = {executor.host for executor in world.spark.executors.values()}
    assert world.run(30).query.progress().failed
    assert len(world.said("bootstrap_failure")) < 15


@pytest.mark.parametrize("fault", START_FAULTS)
def test_the_start_fails_at_once_if_min_needs_the_bad_host(fault):
    world = World(8, num_ray_nodes=8)
    getattr(world, fault).add("host5")
    assert "on host5" in world.run(2).query.progress().reason


@pytest.mark.parametrize("protected_failure_count", [1, 10])
def test_losses_on_healthy_hosts_are_replaced_beside_a_bad_one(protected_failure_count):
    world = running(8, num_ray_nodes="2:8", protected_failure_count=protected_failure_count)
    host = break_host(world, 3)
    world.run(300, step=1)
    lost = world.node(1)
    world.inflict("agent", lost)
    assert (world.run(10).ranks(), isolated(world)) == (list(range(7)), [host])
    assert lost.id not in world.fleet.nodes
    assert "PROTECTED" not in states(world)


def test_a_host_is_tried_with_back_off_and_is_listed_until_a_node_runs_there():
    world = running(3, num_ray_nodes="2:3")
    host = break_host(world, 2)
    world.run(60, step=1)
    changes = len(world.changes)
    for _ in range(2000):
        world.step(2)
        assert isolated(world) == [host]
    assert back_offs(world) == [60, 120, 240, 480, 960, 1800, 1800]
    assert len(world.changes) == changes
    assert len(world.said("scale")) == 1
    world.broken_hosts.clear()
    assert (world.run(1800, step=2).ranks(), isolated(world)) == ([0, 1, 2], [])
    assert [event.host for event in world.events if "is back" in event.message] == [host]
    assert not records(world.run(700, step=2).fleet)


def test_a_host_whose_raylets_keep_dying_is_set_aside():
    world = running(8, num_ray_nodes="2:8")
    others = [world.node(rank) for rank in range(7)]
    world.crashing_hosts.add(world.node(7).host)
    assert world.run(3600, step=1).crashes == 24
    assert [world.starts[node.id] for node in others] == [1] * 7


@pytest.mark.parametrize("settings", [{"elastic_timeout": 30}, {"recovery": "wait, restart, reschedule"}])
def test_no_host_is_set_aside_if_the_cluster_would_fail_without_it(settings):
    world = running(3, **settings)
    world.crashing_hosts.add(world.node(2).host)
    assert not world.run(300, step=0.5).query.is_ending
    assert world.crashes > 10


def test_a_cluster_below_min_tries_an_excluded_host_at_once():
    world = running(3, num_ray_nodes="2:3")
    host = break_host(world, 2)
    assert isolated(world.run(20)) == [host]
    world.broken_hosts.clear()
    world.spark.replaces_executors = False
    world.inflict("executor", world.node(1))
    assert {node.host for node in world.run(5).fleet.members()} == {world.node(0).host, host}


def test_setting_a_host_aside_evicts_no_running_node():
    world = running(2, 2, num_ray_nodes="2:4", ray_node_cpu_cores=1)
    victim, neighbour = (node for node in world.fleet.members() if node.host != world.node(0).host)
    host = break_host(world, victim.rank)
    assert (isolated(world.run(20)), neighbour.state, neighbour.departure) == ([host], "RUNNING", None)
    world.inflict("raylet", neighbour)
    assert (isolated(world.run(10)), neighbour.state) == ([host], "RUNNING")


def test_nodes_that_are_lost_together_count_as_one_failure():
    world = running(2, 4, num_ray_nodes=8, ray_node_cpu_cores=1)
    for node in world.fleet.members():
        if node.host != world.node(0).host:
            world.inflict("agent", node)
    assert (len(world.run(10).ranks()), world.said("host")) == (8, [])


def test_planned_moves_count_against_no_host():
    world = running(2, num_ray_nodes=2)
    for _ in range(5):
        world.command.replace(0, force=True)
        world.run(15)
    assert (world.ranks(), records(world.fleet)) == ([0, 1], {})


def test_a_users_isolation_outlasts_every_back_off():
    world = running(3, num_ray_nodes="2:3")
    host = break_host(world, 2)
    world.run(20).command.isolate(host, force=False)
    world.broken_hosts.clear()
    world.command.resume()
    assert (world.run(4000, step=5).ranks(), isolated(world)) == ([0, 1], [host])


@pytest.mark.parametrize("command", ["readmit", "resume"])
def test_a_user_can_cut_the_back_off_short(command):
    world = running(3, num_ray_nodes="2:3")
    host = break_host(world, 2)
    assert isolated(world.run(20)) == [host]
    world.broken_hosts.clear()
    if command == "readmit":
        world.command.readmit(host)
    else:
        world.command.resume()
    assert (world.run(5).ranks(), isolated(world)) == ([0, 1, 2], [])


def test_protected_applies_once_no_other_host_is_usable():
    world = running(3, num_ray_nodes="1:3", head="driver")
    break_host(world, 2)
    assert isolated(world.run(20))
    break_host(world, 1)
    break_host(world, 0)
    assert world.run(120).fleet.state == "PROTECTED"
    world.broken_hosts.clear()
    world.command.resume()
    assert (world.run(10).ranks(), isolated(world)) == ([0, 1, 2], [])


def test_the_head_is_not_rebuilt_on_a_bad_host():
    world = running(3, num_ray_nodes="2:3", start_timeout=20)
    world.spark.replaces_executors = False
    node = world.node(2)
    world.hanging_hosts.add(node.host)
    world.inflict("agent", node)
    world.run(30).inflict("executor", world.node(0))
    assert world.run(10).query.raylet().generation == 2


def test_replace_keeps_its_node_when_the_only_spare_host_is_set_aside():
    world = running(3, num_ray_nodes=2)
    (spare,) = {executor.host for executor in world.spark.executors.values()} - {world.node(0).host, world.node(1).host}
    world.broken_hosts.add(spare)
    old = world.node(1)
    world.command.replace(1, force=False)
    assert (world.run(15).query.replacement(1, old.id), isolated(world)) == (Replacement.FAILED, [spare])
    assert old.state == "RUNNING"


def test_a_host_that_spark_knows_by_address_is_listed_once():
    world = World(3, num_ray_nodes="2:3")
    world.spark.knows_only_addresses = True
    world.hosts_without_python.add("host2")
    assert isolated(world.run(15)) == ["address2"]
    world.hosts_without_python.clear()
    world.command.scale(Range(3, 3))
    assert (world.run(70).ranks(), isolated(world)) == ([0, 1, 2], [])
