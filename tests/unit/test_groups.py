"""Node groups: their settings, and in simulated time their sizes, their executors and their recovery."""

import random

import pytest
from support.simulated_spark import DynamicSpark
from support.simulation import World, running

from zoo_cluster import ConfigError
from zoo_cluster.controller import metrics
from zoo_cluster.view import card, text
from zoo_cluster.wire import settings
from zoo_cluster.wire.allocation import ExecutorProfile
from zoo_cluster.wire.groups import GROUP_LABEL, GroupSettings
from zoo_cluster.wire.parsers import Range
from zoo_cluster.wire.reports import Demand, LabelConstraint, PendingPlacementGroup
from zoo_cluster.wire.views import Hold, HoldKind

IDLE_S = 1000
GROUPS = {
    "gpu": {"num_ray_nodes": "0:2", "ray_node_cpu_cores": 8, "ray_node_gpus": 1, "labels": {"disk": "ssd"}},
    "large": {"num_ray_nodes": "0:1", "ray_node_cpu_cores": 4},
    "licensed": {"num_ray_nodes": "0:1", "ray_node_cpu_cores": 1, "resources": {"solver": 1}},
}


def parsed(**given):
    return settings.merge(settings.from_arguments(given))


def empty_world(**more):
    """No node and no executor. The default group may have three nodes of two cores."""
    given = {"num_ray_nodes": "0:3", "head": "driver", "autoscale": True, "idle_timeout": 5, "groups": GROUPS}
    world = running(5, 2, spark=DynamicSpark, **given | more)
    world.ray.idle_s = IDLE_S
    return world


def with_label(key, value):
    return Demand({"CPU": 1}, 1, [[LabelConstraint(key, [value])]])


# Settings


def test_arguments_properties_and_a_file_combine_key_by_key():
    conf = {"spark.zoo.groups.GPU.num_ray_nodes": "0:4", "spark.zoo.groups.gpu.labels.example.org/Zone": "a"}
    file = b'\xef\xbb\xbfGroups.gpu.Ray-Node-GPUs = "2" \r\nspark.zoo.groups.gpu.resources.Solver 3\r\n'
    arguments = {"groups": {"gpu": {"ray_node_gpus": 1, "labels": {"tier": 1}}}}
    layers = settings.from_spark_conf(conf), settings.from_file(file, "zoo.conf"), settings.from_arguments(arguments)
    assert settings.merge(*layers).node_groups()["gpu"] == GroupSettings(
        Range(0, 4), ray_node_gpus=1, resources={"Solver": 3}, labels={"example.org/Zone": "a", "tier": "1"}
    )


@pytest.mark.parametrize(
    ("groups", "error"),
    [
        ({"gpu": {"ray_node_gpu": 1}}, "gpu: a group has no setting 'ray_node_gpu'. Did you mean ray_node_gpus"),
        ({"gpu": {"num_ray_nodes": "4:0"}}, "gpu: num_ray_nodes: '4:0' runs backwards"),
        ({"gpu": {"ray_node_gpus": 1}}, "gpu needs num_ray_nodes"),
        ({"gpu": 3}, "gpu: it must be a dict"),
        ({"a b": {}}, "'a b' cannot name a group"),
        ({"driver": {}}, "'driver' cannot name a group"),
        ({"default": {"ray_node_gpus": 1}}, "give ray_node_gpus as a top-level setting"),
        ({"gpu": {"resources": {"GPU": 1}}}, "GPU is no custom resource. Set ray_node_gpus"),
        ({"gpu": {"resources": {"x": -1}}}, "resources: -1 is not a whole number"),
        ({"gpu": {"labels": {"x": "$(id)"}}}, "cannot be a label's value"),
        ({"gpu": {"labels": {GROUP_LABEL: "x"}}}, "always the group's name"),
        ({"gpu": {"ray_node_memory": "1g", "object_store_memory": "2g"}}, "gpu: object_store_memory must be less"),
        ({f"g{number}": {} for number in range(101)}, "at most 100 groups"),
    ],
)
def test_a_wrong_group_is_refused_by_name(groups, error):
    with pytest.raises(ConfigError, match=error):
        settings.check_complete(parsed(groups=groups))


def test_any_text_for_a_group_is_parsed_or_refused():
    chance = random.Random(3)
    words = ["gpu", "", " ", "labels", "resources", "num_ray_nodes", "0:2", "1", "{", "{}", "é", "default", None, 2.5]
    accepted = 0
    for _ in range(5000):
        path = ".".join(map(str, chance.choices(words, k=chance.randint(1, 3))))
        try:
            parsed(groups={path: chance.choice([*words, {}, {"labels": {"a": "b"}}])}).node_groups()
            accepted += 1
        except ConfigError as error:
            assert str(error).startswith("groups: ")
    assert accepted > 100


def test_no_node_at_all_needs_the_head_on_the_driver():
    with pytest.raises(ConfigError, match="For 0, set head to driver"):
        settings.check_complete(parsed(num_ray_nodes="0:2"))
    with pytest.raises(ConfigError, match="For 0, set head to driver"):
        running().command.scale(Range(0, 2))


@pytest.mark.parametrize(
    ("group", "world", "error"),
    [
        ({"num_ray_nodes": "0:1", "ray_node_gpus": 1}, {}, "an executor has 0 GPUs"),
        ({"num_ray_nodes": "0:1", "ray_node_cpu_cores": 3}, {}, "an executor has 2 cores"),
        ({"num_ray_nodes": "0:1", "ray_node_cpu_cores": 2}, {}, "beside the MIN of the other groups"),
        ({"num_ray_nodes": 3}, {"spark": DynamicSpark}, "maxExecutors is 2"),
    ],
)
def test_a_group_that_can_never_be_held_is_refused_at_once(group, world, error):
    world = World(2, 2, num_ray_nodes=2, groups={"special": group}, **world).run(0.5)
    assert world.query.progress().does_not_fit
    assert world.fleet.reason.startswith("Group special does not fit: ")
    assert error in world.fleet.reason


# Autoscaling


def test_an_idle_cluster_holds_no_executor_and_has_a_membership():
    world = empty_world().run(120)
    assert (world.query.state, world.spark.launches, world.ray.published.size) == ("RUNNING", [], 0)


@pytest.mark.parametrize(
    ("demand", "sizes"),
    [
        ([Demand({"CPU": 1}, 1)], {"default": 1}),
        ([Demand({"CPU": 1}, 1000)], {"default": 3, "large": 1, "licensed": 1}),
        ([Demand({"CPU": 3}, 1000)], {"large": 1}),
        ([Demand({"CPU": 8}, 1)], {"gpu": 1}),
        ([Demand({"CPU": 1, "GPU": 1}, 5)], {"gpu": 2}),
        ([Demand({"GPU": 1, "accelerator_type:A10": 0.001}, 1)], {"gpu": 1}),
        ([Demand({"solver": 1}, 1)], {"licensed": 1}),
        ([with_label("disk", "ssd")], {"gpu": 1}),
        ([with_label(GROUP_LABEL, "large")], {"large": 1}),
        ([Demand({"GPU": 2}, 1), Demand({"other": 1}, 1)], {}),
    ],
)
def test_work_gets_the_cheapest_group_that_fits_and_the_executors_go_back(demand, sizes):
    world = empty_world()
    world.ray.resources_by_host["host0"] = {"accelerator_type:A10": 1}
    world.ray.demand = demand
    assert world.run(40).sizes() == sizes
    assert world.ranks() == list(range(sum(sizes.values())))
    world.ray.demand = []
    assert (world.run(60).sizes(), world.spark.executors) == ({}, {})


def test_each_group_gets_executors_of_its_shape():
    world = empty_world()
    world.ray.placement_groups = [PendingPlacementGroup([Demand({"CPU": 1}, 1), Demand({"GPU": 1}, 1)], spread=True)]
    assert world.run(40).sizes() == {"default": 1, "gpu": 1}
    assert {executor.profile for executor in world.spark.executors.values()} == {None, ExecutorProfile(8, 1)}


def test_gpus_go_back_while_cpu_work_goes_on():
    world = empty_world()
    world.ray.busy_groups = {"gpu"}
    world.ray.demand = [Demand({"GPU": 1}, 9)]
    world.run(30).ray.busy_groups |= {"default", "large", "licensed"}
    world.ray.demand = [Demand({"CPU": 2}, 1000)]
    assert world.run(40).sizes() == {"gpu": 2, "default": 3, "large": 1}
    world.ray.busy_groups.remove("gpu")
    world.ray.demand = []
    assert (world.run(40).sizes(), world.ranks()) == ({"default": 3, "large": 1}, [0, 1, 2, 3])
    world.ray.demand = [Demand({"CPU": 2}, 1000)]
    assert "gpu" not in world.run(60).sizes()


def test_only_work_that_no_group_can_run_is_reported():
    world = empty_world()
    world.ray.demand = [Demand({"GPU": 1}, 1), Demand({"GPU": 2}, 1)]
    (message,) = world.run(30).said("infeasible")
    assert "the most GPU on one node is 1" in message


def test_a_data_call_starts_a_node_and_its_rows_keep_the_cheapest():
    world = empty_world()
    world.command.set_hold(Hold("transfer", HoldKind.WORK, (), needs_a_node=True))
    assert world.run(60).sizes() == {"default": 1}
    world.command.set_hold(Hold("rows", HoldKind.BLOCKS, (world.node(0).id,)))
    world.command.release_hold("transfer")
    world.ray.demand = [Demand({"GPU": 1}, 1)]
    world.run(20).ray.demand = []
    assert world.run(120).sizes() == {"default": 1}
    world.command.release_hold("rows")
    assert world.run(60).spark.executors == {}


def test_a_new_head_on_the_driver_gets_the_membership_of_an_empty_cluster():
    world = empty_world(gcs_restart=False)
    world.ray.published = None
    world.break_gcs()
    assert world.run(20).ray.published.size == 0


# Steering and recovery


def two_groups(**more):
    given = {"num_ray_nodes": 2, "groups": {"gpu": {"num_ray_nodes": 2, "ray_node_gpus": 1}}}
    return running(4, 2, **{"spark": DynamicSpark} | given | more)


def test_fixed_executors_are_shared_and_only_the_gpu_group_gets_gpus():
    world = running(2, 4, gpus=1, groups={"gpu": {"num_ray_nodes": 2, "ray_node_gpus": 1}})
    nodes = sorted((node.host, node.group, node.cores, node.gpus) for node in world.fleet.members())
    assert nodes == [(f"host{n}", *rest) for n in "01" for rest in [("default", 2, ()), ("gpu", 2, ("0",))]]


def test_scaling_one_group_leaves_the_other_and_keeps_ranks_dense():
    world = two_groups()
    others = [node for node in world.fleet.members() if node.group == "default"]
    world.command.scale(Range(0, 0), "gpu")
    assert (world.run(30).fleet.members(), world.ranks()) == (others, [0, 1])
    with pytest.raises(ConfigError, match="no group 'gpus'. Did you mean gpu"):
        world.command.scale(Range(1, 1), "gpus")


@pytest.mark.parametrize("fault", ["executor", "agent", "replace", "decommission"])
@pytest.mark.parametrize("rank", range(4))
def test_a_node_is_replaced_within_its_group_and_the_head_stays_in_the_default_one(fault, rank):
    world = two_groups()
    old = world.node(rank)
    assert world.inflict(fault, old)
    assert (world.run(90).query.state, world.sizes()) == ("RUNNING", {"default": 2, "gpu": 2})
    assert (old.id in world.fleet.nodes, world.fleet.head.group, world.ranks()) == (False, "default", [0, 1, 2, 3])


def test_a_group_below_its_min_degrades_the_cluster_by_name():
    world = running(2, 2, gpus=1, num_ray_nodes="1:2", groups={"gpu": {"num_ray_nodes": 2, "ray_node_gpus": 1}})
    world.spark.replaces_executors = False
    world.spark.lose_executor(next(each for each in "01" if each != world.fleet.head.executor))
    assert world.run(60).query.state == "DEGRADED"
    assert world.fleet.reason.startswith("1 of at least 2 nodes of group gpu run")


@pytest.mark.parametrize("head", ["executor", "driver"])
@pytest.mark.parametrize("seed", range(4))
def test_every_group_is_whole_after_a_storm(seed, head):
    world = two_groups(seed=seed, head=head)
    world.storm(150, at_a_time=1, step=1, steering=True)
    assert (world.run(400, step=1).query.state, world.sizes()) == ("RUNNING", {"default": 2, "gpu": 2})
    assert (world.ranks(), len(world.spark.executors)) == ([0, 1, 2, 3], 4)


def test_every_view_shows_the_groups():
    snapshot = two_groups().query.snapshot(str)
    assert ["gpu", "2", "2", "2", "2", "2", "1"] in [line.split() for line in text.status_text(snapshot).splitlines()]
    assert text.status_text(snapshot).count("worker  gpu") == card.card(snapshot).count("<td>worker</td><td>gpu") == 2
    assert 'zoo_cluster_group_running_nodes{cluster="",group="gpu"} 2.0' in metrics.metrics(snapshot)
    assert snapshot.to_dict()["groups"] == [vars(group) for group in snapshot.groups]
    assert "GROUP" not in text.status_text(running().query.snapshot(str))
