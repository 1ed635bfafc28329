"""Proves that a node which was started the fast way can run tasks.

On an untested Ray a raylet may come up although its forked workers, or its runtime-env agent, cannot.
"""

import os
import subprocess
import sys

from ...driver.ray import driver
from ...wire.views import RayletAddress
from .options import Options

TIMEOUT_S = 25  # for connecting too: a raylet keeps a driver waiting until its first workers are up
NAMESPACE = "_ray_internal_zoo_cluster_trial"  # lists of jobs leave out Ray's internal ones
_RUN_MAIN = f"import sys;del sys.path[0];from {__name__} import main;main(*sys.argv[1:])"


def run(options: Options, gcs_address: str, ray_node_id: str) -> None:
    """Runs the tasks from a driver of its own, which leaves with them. Raises if one fails."""
    arguments = [gcs_address, options["node-ip-address"], options["temp-dir"], ray_node_id]
    try:
        command = [sys.executable, "-c", _RUN_MAIN, *arguments]
        finished = subprocess.run(command, stderr=subprocess.PIPE, timeout=TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"a trial task did not run within {TIMEOUT_S} s") from None
    if finished.returncode:
        output = finished.stderr.decode(errors="replace").strip()
        print(output, file=sys.stderr, flush=True)
        last_line = output.rpartition("\n")[2]
        raise RuntimeError(f"a trial task did not run ({last_line})")


def main(gcs_address: str, ip: str, temp_dir: str, ray_node_id: str) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    raylet = RayletAddress("", 0, gcs_address, ip, temp_dir, ray_node_id)
    driver.connect(raylet, {"namespace": NAMESPACE, "log_to_driver": False})
    here = NodeAffinitySchedulingStrategy(ray_node_id, soft=False)
    task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=here)(lambda: None)
    with_runtime_env = task.options(runtime_env={"env_vars": {"ZOO_CLUSTER_TRIAL": "1"}})
    ray.get([task.remote(), with_runtime_env.remote()])
    os._exit(0)  # Ray's own exit sleeps
