import random

import pytest

from zoo_cluster import StartupError
from zoo_cluster.adapters import spark_executor, versions
from zoo_cluster.model import settings
from zoo_cluster.model.fleet import Allocation, Fleet
from zoo_cluster.policy import memory, outliers, sizing
from zoo_cluster.policy.placement import Room
from zoo_cluster.system import host

MIB, GIB = 2**20, 2**30
HOST = memory.Host(cpus=16, total=64 * GIB, available=60 * GIB, shm_free=32 * GIB, cgroup_limit=None)
SEAT = {"cores": 2, "executor_cores": 2, "on_driver": False}


def plan(overhead=None, **more):
    container = overhead and {
        "heap": GIB,
        "overhead": overhead,
        "extra": 0,
        "setting": "spark.executor.memoryOverhead",
        "counts_rss": True,
    }
    return {"container": container, "memory": None, "object_store": None, "heap": GIB, "extra_params": {}, **more}


def test_the_overhead_that_an_error_asks_for_is_enough():
    with pytest.raises(StartupError, match=r"memoryOverhead to at least \d+m") as raised:
        memory.budget(plan(384 * MIB), SEAT, HOST)
    asked = int(str(raised.value).split("at least ")[1].split("m")[0]) * MIB
    assert memory.budget(plan(asked), SEAT, HOST).total < asked
    assert memory.budget(plan(384 * MIB, memory=2 * GIB), SEAT, HOST).total == 2 * GIB


def test_a_default_store_fits_the_allowance_and_dev_shm():
    chance = random.Random(5)
    for _ in range(2000):
        facts = HOST._replace(
            shm_free=chance.randrange(100 * MIB, 32 * GIB), cgroup_limit=chance.choice([None, 4 * GIB])
        )
        overhead = chance.choice([None, chance.randrange(2 * GIB, 40 * GIB)])
        total, store, _ = memory.budget(plan(overhead), SEAT, facts)
        assert memory.MIN_STORE <= store <= min(facts.shm_free, total / 2)
        assert total <= (overhead or (facts.cgroup_limit or facts.total) - GIB)


def test_a_size_that_is_accepted_has_room():
    chance, accepted = random.Random(6), 0
    for _ in range(2000):
        executors, cores, nodes = chance.randint(1, 6), chance.randint(1, 8), chance.randint(1, 30)
        allocation = Allocation(expected=executors, most=executors, executor_cores=cores)
        try:
            shape, _ = sizing.fit(allocation, settings.merge(settings.from_arguments({"num_ray_nodes": nodes})))
        except StartupError:
            assert nodes > executors * cores
        else:
            accepted += 1
            assert executors * Room(Fleet(allocation=allocation, shape=shape)).capacity(cores, 0) >= nodes
    assert accepted > 500


@pytest.mark.parametrize(("least", "nodes"), [(0, 1), (3, 3)])
def test_dynamic_allocation_gives_its_minimum_and_reserves(least, nodes):
    shape, count = sizing.fit(Allocation(dynamic=True, expected=least), settings.Settings())
    assert (shape.reserve, count) == (True, (nodes, nodes))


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
    assert list(outliers.outliers({0: {"cpu": 100}, 1: {"cpu": 70}, 2: {"cpu": 20}, 3: {"cpu": 110}})) == [2]


def test_executors_that_share_a_cgroup_share_its_limit():
    assert memory.budget(plan(), SEAT | {"neighbours": 4}, HOST._replace(cgroup_limit=16 * GIB)).total < 3 * GIB


def test_a_tight_driver_container_names_its_setting():
    tight = plan(384 * MIB)["container"] | {"setting": "spark.driver.memoryOverhead"}
    assert "spark.driver.memoryOverhead to at least 1006m" in memory.driver_shortfall(tight)
    assert memory.driver_shortfall(tight | {"overhead": 1006 * MIB}) is None
