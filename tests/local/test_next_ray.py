"""A Ray that is newer than the tested ones. It is simulated by editing a copy of the installed one."""

import json
import re

import pytest
from support import drivers
from support.next_ray import VERSION, NextRay

from zoo_cluster.node.ray import patches

pytestmark = pytest.mark.slow
JOB = """
import json
import ray
from support import lab, work
sc.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
with RayContext(sc, num_ray_nodes=1, ray_node_cpu_cores=1, ray_node_memory="2g", start_timeout=120) as ctx:
    (head,) = work.members(ctx)
    (in_ray,) = (node for node in ray.nodes() if node["NodeID"] == head.ray_node_id)
    seen = {
        "versions": work.on_every_node(ctx, lambda: ray.__version__),
        "is_public": any("log_monitor.py" in " ".join(each.cmdline()) for each in lab.tree(head) if lab.is_alive(each)),
        "warnings": work.messages(ctx, "warning"),
        "store": head.object_store,
        "store_in_ray": in_ray["Resources"]["object_store_memory"],
    }
say(json.dumps(seen))
"""
FAST_STORE_BYTES = 400 * 10**6  # a node of 2 GB has a larger store only after a fast start


@pytest.fixture
def next_ray(tmp_path):
    return NextRay(tmp_path)


def run_job(sc, next_ray):
    """Returns what the job saw, and its output."""
    python_path = f"{next_ray.folder}:{drivers.environment(sc)['PYTHONPATH']}"
    with drivers.driver(sc, JOB, PYTHONPATH=python_path) as program:
        seen = json.loads(program.expect("SAY", 150))
        assert program.wait() == 0
    assert seen["versions"] == [VERSION]
    assert seen["store"] == seen["store_in_ray"]
    assert (seen["store"] < FAST_STORE_BYTES) == seen["is_public"]
    return seen, program.output


def test_it_starts_the_fast_way_and_names_that_the_driver_misses_cost_only_warnings(sc, next_ray):
    renamed = ["next_job_id", "auto_init_ray", "find_node_ids", "get_node_to_connect_for_driver"]
    for name in renamed:
        next_ray.rename(name)
    seen, output = run_job(sc, next_ray)
    assert not seen["is_public"]
    assert seen["warnings"] == []
    assert f"Ray {VERSION} is untested" in output
    assert "failed a trial" not in output
    for name in renamed:
        lost_features = 2 if name == "auto_init_ray" else 1  # the driver's guard, and that of Spark's tasks
        assert sum(name in line and " has no " in line for line in output.splitlines()) == lost_features


def test_a_fast_start_and_a_drivers_patch_that_fail_despite_their_checks_are_left_out(sc, next_ray):
    next_ray.rename("all_processes")
    # This Ray has all the names that the driver's gates need, but ends a process that has them.
    crash = r"\1\n    if type(worker.core_worker).__base__ is not object: os.abort()"
    next_ray.edit("_private/worker.py", r"(?ms)(^    worker.core_worker = ray._raylet.CoreWorker\(.*?^    \))", crash)
    seen, output = run_job(sc, next_ray)
    assert seen["is_public"]
    (event,) = seen["warnings"]
    assert "falls back to the slower `ray start`" in event
    assert "all_processes" in event
    assert event in output
    costs = re.findall(
        r"failed a trial of zoo_cluster's patches \(its process was killed by SIGABRT\), so (.*)\.", output
    )
    assert (costs, output.count("failed a trial")) == ([patches.GATE_CALLS.without, patches.EXPLAIN_OUTAGE.without], 2)


@pytest.mark.long
def test_a_node_whose_forked_workers_cannot_run_falls_back(sc, next_ray):
    next_ray.edit("__init__.py", r"\Z", "\nimported_by = __import__('os').getpid()\n")
    refusal = "\n    assert ray.imported_by == __import__('os').getpid()"
    next_ray.edit("_private/workers/default_worker.py", r'(if __name__ == "__main__":)', rf"\1{refusal}")
    seen, _ = run_job(sc, next_ray)
    assert seen["is_public"]
    assert ["a trial task did not run" in event for event in seen["warnings"]] == [True, True]  # the driver's node too
