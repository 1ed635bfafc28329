"""`zoo-cluster run`: starts a cluster, and runs a script on it until that succeeds or has failed too often."""

import json
import os
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..driver import exit_hooks
from ..driver.spark import borrowing
from ..driver.startup import say
from ..owner import OwnedCluster, serving_others
from ..wire import parsers
from ..wire.errors import ConfigError, WaitTimeout
from ..wire.settings import from_arguments
from ..wire.snapshot import Snapshot
from ..wire.views import Progress
from .launching import settings_in, spark

_START = "import sys;sys.path[0]=sys.argv[1];from zoo_cluster.cli.script import main;main(*sys.argv[2:])"
PAUSE_AFTER_FAILURE_S = 1.0  # a fault that ended the script shows in the controller a moment later
SCRIPT_POLL_S = 0.1
MAX_VARIABLE_CHARS = 100_000  # Linux limits one environment variable to 128 KiB


def run(options: Namespace) -> int:
    settings = from_arguments(settings_in(options))
    wait_for_max_s = parsers.seconds(0)(options.wait_for_max)
    stop_timeout_s = parsers.seconds(0)(options.stop_timeout)
    if not os.path.isfile(options.script):
        raise ConfigError(f"there is no script {options.script}")
    if options.restarts is not None and options.restarts < 0:
        raise ConfigError("--restarts cannot be negative")
    with spark(options, os.path.basename(options.script)) as context, serving_others(context, settings) as cluster:
        return _run_until_done(cluster, options, wait_for_max_s, stop_timeout_s)


def _run_until_done(cluster: OwnedCluster, options: Namespace, wait_for_max_s: float, stop_timeout_s: float) -> int:
    run_number = 0
    failures = 0
    while True:
        if run_number:
            cluster.require_running()
            borrowing.take_back(cluster.app.context)
        _await_max_nodes(cluster, wait_for_max_s)
        status = _run_once(cluster, options, run_number, stop_timeout_s)
        run_number += 1
        if status is None:
            say("the membership has changed, so the script runs again")
            continue
        if status == 0 or failures == (options.restarts or 0):
            return status
        failures += 1
        say(f"the script exited with status {status}, and runs again ({failures} of {options.restarts})")
        time.sleep(PAUSE_AFTER_FAILURE_S)


def _await_max_nodes(cluster: OwnedCluster, timeout_s: float) -> None:
    def is_complete(progress: Progress) -> bool:
        return progress.is_settled and progress.serving_nodes >= progress.wanted_nodes

    cluster.wait.for_nodes(None, None)
    with suppress(WaitTimeout):
        cluster.wait.until(is_complete, timeout_s, "MAX was not reached")
    cluster.wait.for_nodes(None, None)


def _run_once(cluster: OwnedCluster, options: Namespace, run_number: int, stop_timeout_s: float) -> int | None:
    """Returns the script's exit status, or None if it was ended for a change of membership."""
    snapshot = cluster.snapshot()
    package_parent = Path(__file__).parents[2]
    command = [sys.executable, "-c", _START, str(package_parent), str(os.getpid()), str(stop_timeout_s)]
    command += [options.script, *options.arguments]
    variables = _script_environment(snapshot, run_number) | borrowing.lend(cluster.app.context)
    script = subprocess.Popen(command, env=os.environ | variables)
    stop_script = partial(_stop_script, script)
    exit_hooks.add(stop_script)  # ahead of the cluster's stop, so that the script can still use Ray to save
    try:
        while script.poll() is None:
            progress = cluster.handle.progress()
            progress.require_running()
            if options.restarts is not None and progress.settled_version > snapshot.membership.version:
                return None
            time.sleep(SCRIPT_POLL_S)
    finally:
        stop_script()
        exit_hooks.remove(stop_script)
        script.wait()
    if script.returncode < 0:
        return 128 - script.returncode  # as a shell reports a signal
    return script.returncode


def _stop_script(script: "subprocess.Popen[bytes]") -> None:
    """Sends SIGTERM and waits. In a signal handler `script.wait()` could wait for a lock that its own thread holds."""
    script.terminate()
    if script.returncode is None:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, script.pid, os.WEXITED | os.WNOWAIT)


def _script_environment(snapshot: Snapshot, run_number: int) -> dict[str, str]:
    membership = snapshot.membership
    variables = {
        "RAY_ADDRESS": str(snapshot.address),
        "ZOO_CLUSTER_ID": snapshot.id,
        "ZOO_CLUSTER_RUN": str(run_number),
        "ZOO_CLUSTER_SIZE": str(membership.size),
        "ZOO_CLUSTER_HOSTS": ",".join(membership.hosts),
    }
    membership_json = json.dumps(membership.to_dict())
    if len(membership_json) <= MAX_VARIABLE_CHARS:
        variables["ZOO_CLUSTER_MEMBERSHIP"] = membership_json
    return variables
