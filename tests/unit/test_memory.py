import random
from dataclasses import replace

import pytest

from zoo_cluster.controller.core import sizing
from zoo_cluster.node import memory
from zoo_cluster.wire.errors import StartupError
from zoo_cluster.wire.specs import ClusterSpec, Container, NodeSpec

MIB = 2**20
GIB = 2**30
HOST = memory.Host(cpus=16, total=64 * GIB, available=60 * GIB, shm_free=32 * GIB, cgroup_limit=None)
NODE = NodeSpec("node", cores=2, executor_cores=2)


def yarn_container(overhead, setting="spark.executor.memoryOverhead"):
    return Container(heap=GIB, overhead=overhead, pyspark_memory=0, overhead_setting=setting, counts_rss=True)


def cluster(overhead=None):
    container = yarn_container(overhead) if overhead else None
    return ClusterSpec("cluster", [], 0, "secret", jvm_heap=GIB, container=container)


def test_the_overhead_that_an_error_asks_for_is_enough():
    with pytest.raises(StartupError, match=r"memoryOverhead to at least \d+m") as raised:
        memory.budget(cluster(384 * MIB), NODE, HOST)
    asked = int(str(raised.value).split("at least ")[1].split("m")[0]) * MIB
    assert memory.budget(cluster(asked), NODE, HOST).total < asked
    assert memory.budget(cluster(384 * MIB), replace(NODE, memory=2 * GIB), HOST).total == 2 * GIB


def test_a_default_store_fits_the_allowance_and_dev_shm():
    chance = random.Random(5)
    for _ in range(2000):
        shm_free = chance.randrange(100 * MIB, 32 * GIB)
        host = replace(HOST, shm_free=shm_free, cgroup_limit=chance.choice([None, 4 * GIB]))
        overhead = chance.choice([None, chance.randrange(2 * GIB, 40 * GIB)])
        budget = memory.budget(cluster(overhead), NODE, host)
        assert memory.MIN_STORE <= budget.object_store <= min(shm_free, budget.total / 2)
        assert budget.total <= (overhead or (host.cgroup_limit or host.total) - GIB)


def test_a_store_that_does_not_fit_is_an_error_on_an_executor_and_is_shrunk_on_the_driver():
    node = replace(NODE, object_store=33 * GIB)
    with pytest.raises(StartupError, match="/dev/shm has 32768 MiB free"):
        memory.budget(cluster(), node, HOST)
    assert memory.budget(cluster(), replace(node, on_driver=True), HOST).object_store < HOST.shm_free


def test_executors_that_share_a_cgroup_share_its_limit():
    node = replace(NODE, executors_on_host=4)
    assert memory.budget(cluster(), node, replace(HOST, cgroup_limit=16 * GIB)).total < 3 * GIB


def test_a_tight_driver_container_names_its_setting():
    tight = yarn_container(384 * MIB, "spark.driver.memoryOverhead")
    assert "spark.driver.memoryOverhead to at least 1006m" in memory.driver_shortfall(tight)
    assert memory.driver_shortfall(replace(tight, overhead=1006 * MIB)) is None


def test_the_public_start_is_advised_a_larger_container_and_leaves_a_smaller_store():
    def public(overhead):
        return replace(cluster(overhead), fast_start=False)

    fast_store = memory.budget(cluster(3 * GIB), NODE, HOST).object_store
    assert memory.budget(public(3 * GIB), NODE, HOST).object_store < fast_store
    assert memory.budget(public(1280 * MIB), NODE, HOST).object_store == memory.MIN_STORE  # it started in 0.1.0
    with pytest.raises(StartupError, match="memoryOverhead to at least 1280m"):
        memory.budget(cluster(384 * MIB), NODE, HOST)
    with pytest.raises(StartupError, match="memoryOverhead to at least 1664m"):
        memory.budget(public(384 * MIB), NODE, HOST)
    assert memory.driver_shortfall(yarn_container(1006 * MIB), fast_start=False)


def pod(overhead=3 * GIB):
    return replace(cluster(), container=replace(yarn_container(overhead), counts_rss=False))


def test_with_a_pods_default_dev_shm_the_store_keeps_its_size_on_disk_and_the_lines_to_add_are_named():
    roomy = memory.budget(pod(), NODE, HOST)
    tight = memory.budget(pod(), NODE, replace(HOST, shm_free=64 * MIB))
    assert (roomy.store_is_on_disk, roomy.advice) == (False, None)
    assert (tight.store_is_on_disk, tight.object_store) == (True, roomy.object_store)
    assert "\nspark.kubernetes.executor.volumes.emptyDir.shm.options.medium Memory" in tight.advice


def test_a_dev_shm_that_halves_the_store_is_named():
    budget = memory.budget(pod(30 * GIB), NODE, replace(HOST, shm_free=GIB))
    assert (budget.store_is_on_disk, budget.object_store < GIB) == (False, True)
    assert "much smaller" in budget.advice


@pytest.mark.parametrize("on_driver", [False, True])
def test_the_drop_in_caps_a_store_that_does_not_fit(on_driver):
    spec = replace(cluster(), caps_object_store=True, head_options={"object-store-memory": 500 * GIB})
    budget = memory.budget(spec, replace(NODE, object_store=33 * GIB, on_driver=on_driver), HOST)
    assert GIB < budget.object_store < HOST.shm_free
    assert "made smaller" in budget.advice


def test_the_overhead_that_is_advised_for_yarns_virtual_memory_check_ends_the_warning():
    warning = sizing.virtual_memory_shortfall(yarn_container(3 * GIB), 2.1, cores=2)
    advised = int(warning.split("at least ")[1].split("m")[0]) * MIB
    assert sizing.virtual_memory_shortfall(yarn_container(advised), 2.1, cores=2) is None
    assert sizing.virtual_memory_shortfall(yarn_container(3 * GIB), None, cores=2) is None
