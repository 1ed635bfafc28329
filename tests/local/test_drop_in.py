import inspect
import os
import shutil
import subprocess
import sys

import pytest
import ray
import ray.util.spark
from support import lab

from zoo_cluster import ClusterError, ConfigError, HeadLostError, RayContext
from zoo_cluster.spark import MAX_NUM_WORKER_NODES, setup_ray_cluster, shutdown_ray_cluster


def test_it_has_the_arguments_of_the_original():
    ours, theirs = (
        inspect.signature(each).parameters for each in (setup_ray_cluster, ray.util.spark.setup_ray_cluster)
    )
    assert list(ours) == list(theirs)
    assert all(ours[name].default == theirs[name].default for name in list(theirs)[1:])
    assert MAX_NUM_WORKER_NODES == ray.util.spark.MAX_NUM_WORKER_NODES


@pytest.mark.parametrize(
    "arguments",
    [
        {"autoscale_upscaling_speed": 2},
        {"min_worker_nodes": 3},
        {"colour": 1},
        {"head_node_options": {"colour": 1}},
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(sc, arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        setup_ray_cluster(max_worker_nodes=2, **arguments)


@pytest.mark.slow
@pytest.mark.corner
def test_a_plain_ray_init_and_the_client_address_connect(sc, baseline):
    options = {
        "worker_node_options": {"resources": {"w": 1}},
        "object_store_memory_head_node": 10**8,
        "object_store_memory_worker_node": 2 * 10**8,
        "gcs_restart": False,
    }
    address, remote = setup_ray_cluster(max_worker_nodes=MAX_NUM_WORKER_NODES, num_cpus_worker_node=2, **options)
    try:
        assert not ray.is_initialized()
        with pytest.raises(ClusterError, match="already set up"):
            setup_ray_cluster(max_worker_nodes=1)
        assert ray.init().address_info["gcs_address"] == address
        resources = ray.cluster_resources()
        assert (resources["CPU"], resources["w"], resources["object_store_memory"]) == (4, 2, 5 * 10**8)
        script = f"import ray; ray.init({remote!r}); print(ray.get(ray.remote(lambda: 42).remote()))"
        assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).endswith("42\n")
        endless = ray.remote(resources={"never": 1})(lambda: None).remote()
        lab.daemon(RayContext.get().status().nodes[-1], "gcs_server").kill()
        with pytest.raises(HeadLostError):
            ray.get(endless)
        assert RayContext.get().wait_for_nodes(2, 60).address == ray.init().address_info["gcs_address"]
    finally:
        shutdown_ray_cluster()
    assert (ray.is_initialized(), os.environ.get("RAY_ADDRESS"), baseline.left()) == (False, None, [])


@pytest.mark.slow
@pytest.mark.corner
def test_it_takes_no_nodes_at_first_a_gpu_on_the_head_and_a_store_that_is_too_large(sc):
    """The GPU is only declared."""
    with pytest.warns(UserWarning, match="does not fit /dev/shm"):
        setup_ray_cluster(
            min_worker_nodes=0,
            max_worker_nodes=2,
            num_gpus_head_node=1,
            object_store_memory_head_node=2**42,
            object_store_memory_worker_node=2**42,
            worker_node_options={"resources": {"w": 1}},
        )
    try:
        ray.init()
        assert (ray.cluster_resources().get("CPU"), ray.cluster_resources()["GPU"]) == (None, 1)
        devices = ray.remote(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
        assert ray.get(devices.options(num_cpus=0, num_gpus=1).remote(), timeout=60) == "0"
        assert ray.get(ray.remote(resources={"w": 1})(lambda: 42).remote(), timeout=60) == 42
        assert ray.cluster_resources()["object_store_memory"] < 2 * shutil.disk_usage("/dev/shm").total
    finally:
        shutdown_ray_cluster()


@pytest.mark.slow
def test_more_nodes_than_fit_give_a_warning_or_in_strict_mode_an_error(sc):
    with pytest.raises(ConfigError, match="can hold at most 2"):
        setup_ray_cluster(max_worker_nodes=3, num_cpus_worker_node=2, strict_mode=True)
    with pytest.warns(UserWarning, match="3 worker nodes are asked for, but the Spark application has room for 2"):
        setup_ray_cluster(max_worker_nodes=3, num_cpus_worker_node=2)
    try:
        assert RayContext.get().status().membership.size == 2
    finally:
        shutdown_ray_cluster()
