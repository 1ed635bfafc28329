"""`zoo-cluster run`."""

import json
import os
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from ..context import RayContext
from ..driver.cluster import Cluster
from ..model import parsers
from ..model.errors import ConfigError, WaitTimeout
from ..policy import standing
from ..view.progress import say
from .launching import settings_in, spark

_START = "import sys;sys.path[0]=sys.argv[1];from zoo_cluster.commands.script import main;main(*sys.argv[2:])"
QUIET = 1.0  # a fault that ended the script shows in the controller a moment later


def run(options: Namespace) -> int:
    settings, patience = settings_in(options), parsers.seconds(0)(options.wait_for_max)
    if not os.path.isfile(options.script):
        raise ConfigError(f"there is no script {options.script}")
    if options.restarts is not None and options.restarts < 0:
        raise ConfigError("--restarts cannot be negative")
    with spark(options, os.path.basename(options.script)) as context, RayContext(context, **settings) as ctx:
        cluster, failures, runs = ctx._live(), 0, 0
        cluster.session.hand_over()
        while True:
            _await_full_house(cluster, patience)
            status = _run_once(cluster, options, runs)
            runs, failures = runs + 1, failures + bool(status)
            if status is not None and (status == 0 or failures > (options.restarts or 0)):
                return status
            if status is None:
                say("the membership has changed, so the script runs again")
            else:
                say(f"the script exited with status {status}, and runs again ({failures} of {options.restarts})")
                time.sleep(QUIET)


def _await_full_house(cluster: Cluster, patience: float) -> None:
    fleet = cluster.controller.fleet
    cluster.wait_for_nodes(None, None)
    with suppress(WaitTimeout):
        cluster.wait(lambda: standing.is_settled(fleet) and fleet.serving() >= fleet.wanted, patience, "No MAX")
    cluster.wait_for_nodes(None, None)


def _run_once(cluster: Cluster, options: Namespace, runs: int) -> int | None:
    """The script's exit status. None if it was ended for a change of membership."""
    snapshot, fleet = cluster.snapshot(), cluster.controller.fleet
    membership = snapshot.membership
    env = {
        "RAY_ADDRESS": str(snapshot.address),
        "ZOO_CLUSTER_ID": snapshot.id,
        "ZOO_CLUSTER_RUN": str(runs),
        "ZOO_CLUSTER_SIZE": str(membership.size),
        "ZOO_CLUSTER_HOSTS": ",".join(membership.hosts),
        "ZOO_CLUSTER_MEMBERSHIP": json.dumps(membership.to_dict()),
    }
    if len(env["ZOO_CLUSTER_MEMBERSHIP"]) > 100_000:  # Linux limits one variable to 128 KiB
        del env["ZOO_CLUSTER_MEMBERSHIP"]
    arguments = Path(__file__).parents[2], os.getpid(), options.script, *options.arguments
    command = [sys.executable, "-c", _START, *map(str, arguments)]
    script = subprocess.Popen(command, env=os.environ | env)
    try:
        while script.poll() is None:
            with suppress(WaitTimeout):  # any other error means that the cluster has ended
                cluster.wait(lambda: options.restarts is not None and fleet.settled > membership.version, 0.1, "")
                return None
        return script.returncode if script.returncode >= 0 else 128 - script.returncode
    finally:
        script.terminate()
        script.wait()
