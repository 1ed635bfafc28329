"""How the cluster is fitted to its application and its hosts."""

import random

import pytest

from zoo_cluster import StartupError
from zoo_cluster.controller.core import capacity, sizing
from zoo_cluster.driver import node_check
from zoo_cluster.driver.spark import conf as spark_conf
from zoo_cluster.node import executor as spark_executor
from zoo_cluster.node import versions
from zoo_cluster.node.linux import host
from zoo_cluster.wire import settings
from zoo_cluster.wire.allocation import Allocation
from zoo_cluster.wire.units import GIB, MIB

HALF = {"ray_node_cpu_cores": 4, "ray_node_gpus": 1}


def fit(allocation, **given):
    return sizing.fit(allocation, settings.merge(settings.from_arguments(given)))


def nodes_that_fit(shape, allocation):
    return capacity.nodes_that_fit(shape, allocation, capacity.largest_executor(shape, allocation))


def test_a_size_that_is_accepted_has_room():
    chance = random.Random(6)
    accepted = 0
    for _ in range(2000):
        executors = chance.randint(1, 6)
        cores = chance.randint(1, 8)
        nodes = chance.randint(1, 30)
        allocation = Allocation(expected_executors=executors, max_executors=executors, executor_cores=cores)
        try:
            shape = fit(allocation, num_ray_nodes=nodes)["default"].shape
        except StartupError:
            assert nodes > executors * cores
        else:
            accepted += 1
            assert executors * nodes_that_fit(shape, allocation) >= nodes
    assert accepted > 500


@pytest.mark.parametrize(("least", "nodes"), [(0, 1), (3, 3)])
def test_dynamic_allocation_gives_its_minimum_and_reserves(least, nodes):
    size = fit(Allocation(dynamic=True, expected_executors=least))["default"]
    assert (size.shape.reserves_slots, size.nodes) == (True, (nodes, nodes))


@pytest.mark.parametrize(
    ("conf", "nodes"),
    [
        ({"executor.instances": 20}, (1, 20)),
        ({"executor.instances": 20, "dynamicAllocation.maxExecutors": 20}, (1, 19)),
        ({"dynamicAllocation.initialExecutors": 5, "dynamicAllocation.minExecutors": 2}, (2, 5)),
        ({"dynamicAllocation.minExecutors": 3, "dynamicAllocation.maxExecutors": 3}, (3, 3)),
        ({"executor.instances": 1, "dynamicAllocation.maxExecutors": 1}, (1, 1)),
    ],
)
def test_under_dynamic_allocation_max_is_the_first_executors_but_one_that_spark_needs(conf, nodes):
    allocation = Allocation(
        dynamic=True,
        expected_executors=conf.get("dynamicAllocation.minExecutors", 0),
        initial_executors=spark_conf.initial_executors({f"spark.{name}": str(value) for name, value in conf.items()}),
        max_executors=conf.get("dynamicAllocation.maxExecutors"),
    )
    assert fit(allocation)["default"].nodes == nodes


@pytest.mark.parametrize(("task_gpus", "node", "slots"), [(1, {}, 2), (0.25, {}, 8), (0, {}, 8), (1, HALF, 1)])
def test_under_dynamic_allocation_plain_tasks_hold_the_slots_that_gpus_allow(task_gpus, node, slots):
    allocation = Allocation(dynamic=True, expected_executors=0, executor_cores=8, executor_gpus=2, task_gpus=task_gpus)
    shape = fit(allocation, **node)["default"].shape
    assert (shape.uses_profile, capacity.usual_node(shape, allocation).slots) == (False, slots)


@pytest.mark.parametrize(
    ("master", "conf", "overhead_mib"),
    [
        ("yarn", {}, 819),
        ("yarn", {"spark.yarn.executor.memoryOverheadFactor": "0.1875"}, 1536),
        ("yarn", {"spark.yarn.executor.memoryOverheadFactor": "0.1875", "spark.executor.memoryOverhead": "3g"}, 3072),
        ("k8s://x", {"spark.yarn.executor.memoryOverheadFactor": "0.1875"}, 819),
    ],
)
def test_emrs_overhead_factor_counts_on_yarn(master, conf, overhead_mib):
    container = spark_conf.container({"spark.executor.memory": "8g", **conf}, master, "executor")
    assert container.overhead == overhead_mib * MIB


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 1000, "memory.current": 990, "memory.stat": "shmem 500\nactive_file 100\ninactive_file 200"},
        {
            "memory.limit_in_bytes": 1000,
            "memory.usage_in_bytes": 990,
            "memory.stat": "total_shmem 500\ntotal_active_file 100\ntotal_inactive_file 200",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_in_a_cgroup_file_cache_is_free_and_shared_memory_is_not(tmp_path, files):
    for name, text in {**files, "own": "0::/"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert host.cgroup_memory_left(1000, str(tmp_path), str(tmp_path / "own")) == 310


def test_the_tightest_cgroup_limit_counts(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/memory.max").write_text(f"{GIB // 2}\n")
    (tmp_path / "a/b/memory.max").write_text("max\n")
    (tmp_path / "own").write_text("0::/a/b\n")
    assert host.cgroup_memory_limit(str(tmp_path), str(tmp_path / "own")) == GIB // 2


@pytest.mark.parametrize(
    ("shown", "addresses", "visible"), [("", ["1"], "1"), ("4,6", ["1"], "6"), ("4,6", ["6"], "6"), ("4,6", [], "")]
)
def test_gpu_addresses_become_visible_devices(monkeypatch, shown, addresses, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", shown)
    assert spark_executor.visible_devices(addresses) == visible


def test_versions_outside_the_range_get_a_message():
    with pytest.raises(StartupError, match="Spark 3.4.1 is too old: zoo_cluster supports Spark 3.5 to"):
        versions.check("Spark", "3.4.1")
    with pytest.warns(UserWarning, match="Ray 3.0.0 is untested"):
        versions.check("Ray", "3.0.0")


def test_only_much_slower_nodes_are_outliers():
    assert list(node_check.outliers({0: {"cpu": 100}, 1: {"cpu": 70}, 2: {"cpu": 20}, 3: {"cpu": 110}})) == [2]
