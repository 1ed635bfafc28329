"""Tries the driver's patches on a Ray that is newer than the tested ones, before the user's process relies on them.

That the private names exist does not prove that they work as before, and a patch that no longer fits Ray's native code
can end its process. So a throwaway driver on this host goes first. The patches of a check that fails are ruled out:
the user's process warns once of what that costs, and does without them, as it does for a missing name.

The patches of a node have their own trial, in `node/ray/fast_start.py`.
"""

import json
import os
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...node import versions
from ...node.linux import command, procs
from ...node.ray import patches
from ...node.ray.options import TRIAL_NAMESPACE
from ...wire import codec
from ...wire.errors import ClusterError, HeadLostError
from ...wire.views import RayletAddress
from . import driver, session_gates

TIMEOUT_S = 45.0  # for all checks together
RELEASE_TIMEOUT_S = 10.0
_PASSED = "zoo_cluster: a check has passed\n"
_RUN_MAIN = f"import sys;del sys.path[0];from {__name__} import main;main()"

_is_done = False


def run(raylet: RayletAddress, is_obsolete: Callable[[], bool]) -> None:
    """Call it before each connect, with the cluster's variables set. It does nothing on a tested Ray, or once done."""
    global _is_done
    if _is_done or not versions.is_newer_than_tested("Ray", sys.modules["ray"].__version__):
        return
    failed: list[int] = []  # positions in _CHECKS
    position = 0
    while position < len(_CHECKS):
        output, error = _run_throwaway_driver(raylet, position, failed)
        position += output.count(_PASSED)
        if is_obsolete():  # the raylet's fault, and not a patch's
            return
        if position == 0:  # no patch is to blame
            warnings.warn(
                f"zoo_cluster could not try its patches on this Ray, and uses them untried: {error}", stacklevel=2
            )
            break
        if position < len(_CHECKS):
            _rule_out(position, error)
            failed.append(position)
            position += 1
    _is_done = True


def _run_throwaway_driver(raylet: RayletAddress, first: int, failed: list[int]) -> tuple[str, str]:
    """Returns its output, and why it has ended."""
    job = json.dumps([os.getpid(), codec.to_plain(raylet), first, failed]).encode()
    env = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    try:
        result = command.run([sys.executable, "-c", _RUN_MAIN], env, TIMEOUT_S, job)
    except subprocess.TimeoutExpired as timeout:
        return timeout.output, f"it took over {TIMEOUT_S:g} s"
    command.kill(result.origin)
    if result.code == 1:
        return result.out, result.err.strip().rpartition("\n")[2]
    return result.out, f"its process {procs.describe_exit(result.code)}"


def _rule_out(position: int, error: str) -> None:
    _, tried = _CHECKS[position]
    for patch in tried:
        patch.rule_out(error)
    if patches.GATE_CALLS in tried:
        session_gates.uninstall()


# In the throwaway driver.


def main() -> None:
    parent_pid, plain_raylet, first, failed = json.load(sys.stdin)
    procs.signal_on_parent_death(parent_pid)
    raylet = codec.from_plain(RayletAddress, plain_raylet)
    for position in failed:
        _rule_out(position, "see above")
    try:
        for check, tried in _CHECKS[first:]:
            if not tried or any(patch.available() for patch in tried):
                check(raylet)
            os.write(1, _PASSED.encode())
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # Ray's own exit sleeps


def _connect(raylet: RayletAddress) -> None:
    if not driver.is_connected():
        driver.connect(raylet, {"namespace": TRIAL_NAMESPACE, "log_to_driver": False})


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ClusterError(problem)


def _remote(raylet: RayletAddress, function_or_class: Any) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(raylet.ray_node_id, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=here)(function_or_class)


def _check_without_patches(raylet: RayletAddress) -> None:
    import ray

    ray.init(raylet.gcs_address, namespace=TRIAL_NAMESPACE, log_to_driver=False)
    ray.get(_remote(raylet, lambda: None).remote())
    ray.shutdown()


def _check_connect(raylet: RayletAddress) -> None:
    import ray

    _connect(raylet)
    is_pinned = ray.get_runtime_context().get_node_id() == raylet.ray_node_id
    _require(is_pinned or not patches.PIN_RAYLET.available(), "Ray chose another raylet")
    _require(driver.connected_to() == raylet.gcs_address, "the session has another address")


def _check_guard(raylet: RayletAddress) -> None:
    import ray

    _connect(raylet)
    calls: list[None] = []
    session_gates.guard(lambda: calls.append(None))
    ray.put(None)
    _require(calls, "ray.put went past the guard")


def _check_living_objects(raylet: RayletAddress) -> None:
    import ray

    _connect(raylet)
    ref = ray.put(None)
    _require(ref.hex() in (driver.living_objects() or ()), "an object in use is not listed")


def _check_fork(raylet: RayletAddress) -> None:
    import ray

    _connect(raylet)
    child = os.fork()
    if child == 0:
        sys.exit(int(driver.is_connected()))  # through Ray's exit handlers
    _require(os.waitpid(child, 0)[1] == 0, "a forked child kept the session")
    ray.get(_remote(raylet, lambda: None).remote())


def _check_unblocking(raylet: RayletAddress) -> None:
    import ray

    _connect(raylet)
    endless = _remote(raylet, lambda: time.sleep(3600)).remote()
    waiting = ThreadPoolExecutor().submit(ray.get, endless)
    with session_gates.interrupting_waits(HeadLostError):
        _require(isinstance(waiting.exception(RELEASE_TIMEOUT_S), HeadLostError), "ray.get was not interrupted")


def _check_gates(raylet: RayletAddress) -> None:
    """Makes a call of each kind, loses the session, and uses its reference in the next."""
    import ray

    class Sleeper:
        def sleep(self, seconds: float, ballast: bytes = b"") -> None:
            time.sleep(seconds)

    driver.disconnect()
    gates = session_gates.SessionGates()
    gates.install(ExitStack())
    _connect(raylet)
    actor = _remote(raylet, Sleeper).options(name=os.urandom(8).hex()).remote()
    ray.get(actor.sleep.remote(0, bytes(2**20)))  # Ray passes a large argument in another way
    ray.nodes()
    endless = actor.sleep.remote(3600)
    awaited = endless.future()
    gates.end_calls(partial(HeadLostError, "a trial"), RELEASE_TIMEOUT_S, None)
    _require(isinstance(awaited.exception(RELEASE_TIMEOUT_S), HeadLostError), "a call outlived its session")
    driver.disconnect()
    _connect(raylet)
    refused = ThreadPoolExecutor().submit(ray.get, endless)
    _require(isinstance(refused.exception(RELEASE_TIMEOUT_S), HeadLostError), "an old reference was not refused")


_CHECKS: list[tuple[Callable[[RayletAddress], None], list[patches.Patch]]] = [
    (_check_without_patches, []),
    (_check_connect, [patches.PIN_RAYLET, patches.NODE_KEYWORDS, patches.FRESH_JOB_ID, patches.SESSION_ADDRESS]),
    (_check_guard, [patches.GUARD_CALLS]),
    (_check_living_objects, [patches.LIVING_OBJECTS]),
    (_check_fork, [patches.DISOWN_IN_CHILD]),
    (_check_unblocking, [patches.UNBLOCK_CALLS]),
    (_check_gates, [patches.GATE_CALLS, patches.EXPLAIN_OUTAGE]),
]
