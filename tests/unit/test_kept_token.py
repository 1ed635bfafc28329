"""Ray aborts the process if it retries a call that was left behind, and has no token for it."""

import os
import subprocess
import sys

PROGRAM = """
import os, sys, threading, ray
from zoo_cluster import ClusterError
from zoo_cluster.driver.ray import environment, call_gate

def has_token():
    return ray._raylet.AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True)

def wait_for_good():
    gate.close(ClusterError("lost"))
    threading.Event().wait()

os.environ["RAY_AUTH_TOKEN"] = "secret"
environment.reread()
assert has_token()
gate = call_gate.Gate()
try:
    gate.call_on_helper(wait_for_good)
except ClusterError:
    del os.environ["RAY_AUTH_TOKEN"]
environment.reread()
print(has_token())
ray._private.worker.ensure_token_if_auth_enabled(None, create_token_if_missing=False)  # as ray.init does
print(has_token())
"""


def test_the_token_outlives_the_cluster_until_the_next_init_if_a_call_is_left_behind(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    env |= {"HOME": str(tmp_path), "RAY_AUTH_MODE": "disabled"}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=env, text=True, timeout=60)
    assert printed.split() == ["True", "False"]
