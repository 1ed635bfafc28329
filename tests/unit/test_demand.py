"""request_resources(), and work that can never run, in simulated time."""

import json
import random

import pytest
from support.simulation import running

from zoo_cluster.node.ray.gcs import parse_request
from zoo_cluster.wire.parsers import Range
from zoo_cluster.wire.reports import Demand, LabelConstraint, PendingPlacementGroup

GROUP_ID = "ab" * 18
IDLE_S = 1000


def cpus(count, each=1):
    return [Demand({"CPU": each}, count)]


def group(*bundles, spread=False, has_fallback=False):
    return PendingPlacementGroup([Demand(bundle, 1) for bundle in bundles], spread, has_fallback)


def in_zone(*zones, negated=False):
    """Returns a task whose later zones are fallbacks."""
    return Demand({"CPU": 1}, 1, [[LabelConstraint("zone", [zone], negated)] for zone in zones])


def idle_world(**settings):
    """One node of two cores, which may become four, and a notebook that stays connected."""
    world = running(4, 2, **{"num_ray_nodes": "1:4", "autoscale": True, "idle_timeout": 5, **settings})
    world.ray.idle_s = IDLE_S
    world.ray.start_job("notebook")
    return world.run(2)


def size_after(world, seconds=30):
    return len(world.run(seconds).ranks())


# request_resources()


@pytest.mark.parametrize(
    ("request_", "size"),
    [
        (cpus(2), 1),
        (cpus(5), 3),
        (cpus(10**6), 4),
        (cpus(3, each=1.5), 3),
        (cpus(1, each=3), 1),
        (cpus(9, each=0), 1),
        ([Demand({"GPU": 1}, 4), *cpus(4)], 2),
        ([Demand({"CPU": 2, "GPU": 0}, 2)], 2),
        ([in_zone("moon")] * 8, 1),
    ],
)
def test_a_request_sets_the_size_and_keeps_its_idle_nodes(request_, size):
    world = idle_world()
    world.ray.requested = request_
    assert size_after(world, 10) == size
    nodes = set(world.fleet.nodes)
    assert set(world.run(600, step=1).fleet.nodes) == nodes
    world.ray.requested = []
    assert size_after(world) == 1


def test_a_request_counts_the_cores_that_are_in_use():
    world = idle_world()
    world.ray.idle_s = 0
    world.ray.requested = cpus(4)
    assert size_after(world) == 2
    world.ray.demand = cpus(1)
    assert world.run(1.25).query.progress().wanted_nodes == 3


def test_a_smaller_request_frees_the_highest_ranks():
    world = idle_world()
    world.ray.requested = cpus(8)
    kept = [world.run(10).node(rank) for rank in range(2)]
    world.ray.requested = cpus(3)
    assert world.run(30).fleet.members() == kept


def test_a_request_changes_nothing_without_autoscale():
    world = idle_world(num_ray_nodes=2, autoscale=False)
    world.ray.requested = cpus(8)
    assert size_after(world) == 2


def test_a_requested_node_that_is_lost_is_replaced():
    world = idle_world()
    world.ray.requested = cpus(6)
    world.inflict("executor", world.run(10).node(1))
    assert size_after(world, 120) == 3


def test_a_request_does_not_put_off_auto_stop():
    world = idle_world(auto_stop=60)
    world.ray.requested = cpus(8)
    assert size_after(world, 20) == 4
    assert "auto_stop" in world.run(60).fleet.reason


def test_a_request_ends_with_its_job_and_the_next_job_can_make_it_again():
    world = idle_world()
    for script in ("first", "second"):
        world.ray.start_job(script)
        world.run(5).ray.requested = cpus(8)
        assert size_after(world) == 4
        world.ray.end_job(script)
        assert (size_after(world), world.ray.requested) == (1, [])
    assert sum("has lapsed" in message for message in world.said("scale")) == 2


def test_a_request_lapses_although_the_gcs_does_not_clear_it():
    world = idle_world()
    world.ray.order_error = "the GCS timed out"
    world.ray.requested = cpus(8)
    world.run(10).ray.end_job("notebook")
    assert size_after(world) == 1
    world.ray.order_error = None
    assert world.run(2).ray.requested == []


def test_the_request_of_a_job_that_came_and_went_between_two_polls_adds_nothing():
    world = idle_world()
    world.ray.start_job("script")
    world.ray.requested = cpus(8)
    world.ray.end_job("script")
    assert (world.run(30).most_nodes, world.ray.requested) == (1, [])


def test_a_request_outlives_a_job_that_began_after_it():
    world = idle_world()
    world.ray.requested = cpus(8)
    world.run(5).ray.start_job("script")
    world.run(5).ray.end_job("script")
    assert size_after(world) == 4


def test_a_job_that_follows_another_at_once_keeps_their_equal_request():
    world = idle_world()
    world.ray.start_job("first")
    world.ray.requested = cpus(8)
    world.run(10).ray.end_job("first")
    world.ray.start_job("second")
    assert size_after(world) == 4
    world.ray.end_job("second")
    assert size_after(world) == 1


def test_a_stored_request_is_counted_by_shape():
    stored = json.dumps([{"CPU": 1, "GPU": 1}, {"CPU": 2}, {"GPU": 1, "CPU": 1}]).encode()
    assert parse_request(stored) == [Demand({"CPU": 1, "GPU": 1}, 2), Demand({"CPU": 2}, 1)]
    for senseless in (None, b"", b"\xff", b"{}", b"7"):
        assert parse_request(senseless) == []


@pytest.mark.parametrize("seed", range(3))
def test_no_stored_request_troubles_the_controller(seed):
    chance = random.Random(seed)
    amounts = [0, 1, 0.5, -1, 1e-320, 10**400, float("nan"), float("inf"), "1", None, [1], True]
    world = idle_world()
    for _ in range(50):
        bundles = [{chance.choice(["CPU", "memory", ""]): chance.choice(amounts)} for _ in range(5)]
        world.ray.requested = parse_request(json.dumps([*bundles, chance.choice(amounts), {}]).encode())
        assert 1 <= size_after(world, 3) <= 4


# Pending work.


@pytest.mark.parametrize(
    ("work", "wanted"),
    [
        (Demand({"CPU": 1, "node:__internal_implicit_resource_app": 1}, 2), 3),  # Serve's one replica per node
        (Demand({f"CPU_group_{GROUP_ID}": 1}, 9), 1),
        (in_zone("moon"), 1),
        (in_zone("earth"), 2),
    ],
)
def test_nodes_are_added_only_for_work_that_a_new_node_could_take(work, wanted):
    world = running(4, 2, num_ray_nodes="1:4", autoscale=True)
    world.ray.resources_by_host[world.node(0).host] = {f"CPU_group_{GROUP_ID}": 2}
    world.ray.demand = [work]
    assert world.run(1.25).query.progress().wanted_nodes == wanted


# Work that can never run.


def submit(world, work):
    if isinstance(work, Demand):
        world.ray.demand = [work]
    else:
        world.ray.placement_groups = [work, work]


@pytest.mark.parametrize("autoscale", [False, True])
@pytest.mark.parametrize(
    ("work", "words"),
    [
        (Demand({"CPU": 3}, 5), "needs {CPU: 3}, which no node can give: the most CPU on one node is 2."),
        (Demand({"CPU": 1, "GPU": 0.5}, 1), "needs {CPU: 1, GPU: 0.5}, which no node can give: none has GPU."),
        (Demand({"node:elsewhere": 0.01}, 1), "none has node:elsewhere"),
        (in_zone("moon", "mars"), "where zone is moon or zone is mars, which no node can give: none has these labels"),
        (in_zone("earth", negated=True), "where zone is not earth"),
        (group({"CPU": 1}, {"CPU": 3}), "needs 1 x {CPU: 1} and 1 x {CPU: 3}, which the cluster cannot give: a bundle"),
        (group(*[{"CPU": 1.5}] * 4), "with at most 3 nodes it has room for 3 such bundles"),
        (group(*[{"CPU": 1}] * 4, spread=True), "each on a node of its own"),
        (group(*[{"CPU": 1}, {"CPU": 0.5}] * 2, spread=True), "it has at most 3 nodes"),
        (group(*[{"CPU": 2}] * 3, {"CPU": 1}), "its CPU is 6 in all"),
    ],
)
def test_work_that_can_never_run_is_reported_soon_and_once(work, words, autoscale):
    world = running(3, 2, num_ray_nodes="1:3", autoscale=autoscale)
    submit(world, work)
    (message,) = world.run(5).said("infeasible")
    assert words in message
    world.ray.demand = []
    world.ray.placement_groups = []
    submit(world.run(20), work)
    assert world.run(20).ray.told == []  # no driver would hear it
    world.ray.start_job("driver")
    assert world.run(5).said("infeasible") == world.ray.told == [message]


def test_a_large_cluster_too_reports_within_ten_seconds():
    world = running(110)
    world.ray.start_job("driver")
    world.run(20)
    world.ray.demand = cpus(1, each=2)
    assert len(world.run(9).ray.told) == 1


def test_a_requested_bundle_that_fits_no_node_is_reported_but_a_large_request_is_not():
    world = idle_world()
    world.ray.requested = [*cpus(1000), Demand({"GPU": 1}, 2)]
    world.run(10).ray.demand = [Demand({"GPU": 1}, 1)]
    (message,) = world.run(10).said("infeasible")
    assert message.startswith("A bundle of request_resources() needs {GPU: 1}")


def test_drivers_are_told_once_the_gcs_answers_again():
    world = running()
    world.ray.start_job("driver")
    world.ray.order_error = "the GCS timed out"
    world.ray.demand = cpus(1, each=9)
    world.run(10).ray.order_error = None
    assert len(world.run(5).ray.told) == 1


@pytest.mark.parametrize("autoscale", [False, True])
@pytest.mark.parametrize(
    "work",
    [
        Demand({"CPU": 2}, 1000),
        Demand({}, 1),
        Demand({f"CPU_group_0_{GROUP_ID}": 1, f"bundle_group_{GROUP_ID}": 0.001}, 1),
        Demand({"node:__internal_implicit_resource_app": 0.5}, 9),
        in_zone("moon", "earth"),
        in_zone("moon", negated=True),
        group(*[{"CPU": 0.1}] * 60),
        group(*[{"CPU": 2}] * 3, spread=True),
        group({"GPU": 1}, has_fallback=True),
    ],
)
def test_work_that_merely_waits_is_not_reported(work, autoscale):
    world = running(3, 2, num_ray_nodes="1:3", autoscale=autoscale)
    submit(world, work)
    assert world.run(60).said("infeasible") == []


@pytest.mark.parametrize("fault", ["raylet", "agent", "executor", "cut", "replace", "head"])
def test_work_is_not_reported_while_the_only_node_for_it_is_being_replaced(fault):
    world = running(3, num_ray_nodes=3)
    special = world.node(2)
    world.ray.resources_by_host[special.host] = {"licence": 1}
    world.ray.demand = [Demand({"licence": 1}, 5)]
    world.ray.placement_groups = [group(*[{"CPU": 1}] * 3, spread=True)]
    world.run(2)
    world.hanging_hosts.add(special.host)
    world.spark.replaces_executors = False
    if fault == "head":
        world.break_gcs("damaged store")
    else:
        world.inflict(fault, special)
    assert world.run(200).ranks() == [0, 1]
    assert world.said("infeasible") == []


def test_work_is_reported_once_the_only_node_for_it_has_gone_for_good():
    world = running(3, num_ray_nodes=3)
    world.ray.resources_by_host[world.node(2).host] = {"licence": 1}
    world.ray.demand = [Demand({"licence": 1}, 5)]
    assert world.run(10).said("infeasible") == []
    world.command.scale(Range(2, 2))
    assert "none has licence" in world.run(10).said("infeasible")[0]


@pytest.mark.parametrize("seed", range(4))
def test_no_storm_makes_waiting_work_look_infeasible(seed):
    world = running(4, 2, seed, num_ray_nodes="2:4", head=["executor", "driver"][seed % 2])
    world.ray.demand = cpus(9, each=2)
    world.ray.placement_groups = [group(*[{"CPU": 2}] * 4, spread=True)]
    world.storm(200, 1, 1)
    assert world.said("infeasible") == []
