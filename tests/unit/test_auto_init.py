"""The guard in front of Ray's calls. It stays for good, so each program has a process of its own. None starts Ray."""

import subprocess
import sys

import pytest

DRIVER = """
import sys, ray
from zoo_cluster.driver.ray import session_gates
session_gates.guard(lambda: None)
sys.stdout.buffer.write(ray.cloudpickle.dumps(ray.get))
"""
WORKER = """
import pickle, sys
sys.modules["zoo_cluster"] = None
get = pickle.load(sys.stdin.buffer)
print(get.__globals__["auto_init_ray"] is sys.modules["ray._private.auto_init_hook"].auto_init_ray)
"""


def run(program, given=b""):
    return subprocess.run([sys.executable, "-c", program], input=given, stdout=subprocess.PIPE, check=True).stdout


@pytest.mark.corner
def test_a_function_of_ray_that_is_sent_to_a_worker_leaves_the_guard_behind():
    assert run(WORKER, run(DRIVER)).strip() == b"True"
