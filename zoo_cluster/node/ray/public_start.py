"""Starts a node with Ray's public `ray start`: slower and heavier than the fast start, but it relies on little.

The Ray runner calls `start`, and `ray start` then calls `hook` in its own process, for what it has no option for.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from .. import versions
from ..linux import procs
from . import patches, worker_setup
from .options import Options, arguments, gcs_environment

_HOOK_PARAMS_VARIABLE = "ZOO_CLUSTER_RAY_PARAMS"
_DASHBOARD_SCRIPT = "/dashboard/dashboard.py"
_OWN_SPILL_FOLDER_SINCE = (2, 61)  # the first release that is known to need no help


def start(options: Options) -> None:
    env = {
        "RAY_kill_child_processes_on_worker_exit_with_raylet_subreaper": "true",
        **os.environ,
        **hook_environment(options),
    }
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", *arguments(options)]
    exit_code = subprocess.call(command, env=env)
    if exit_code:
        raise RuntimeError(f"`ray start` exited with status {exit_code}")


def kill_idle_dashboard() -> None:
    """Ends the dashboard process that `ray start` runs only for usage statistics. A real one needs its port."""

    def select(table: list[procs.Proc]) -> list[procs.Proc]:
        children = [proc for proc in table if proc.parent == os.getpid()]
        return [proc for proc in children if _DASHBOARD_SCRIPT.encode() in procs.read(proc.pid, "cmdline")]

    procs.kill_all(select)


def hook_environment(options: Options) -> dict[str, str]:
    """Returns the variables that make `ray start` call `hook`."""
    patches.START_HOOK.available()  # only to warn: the variables do no harm
    params = {"temp_dir": options["temp-dir"], "ray_client_server_port": options.get("ray-client-server-port")}
    return {"RAY_START_HOOK": f"{__name__}.hook", _HOOK_PARAMS_VARIABLE: json.dumps(params)}


def hook(ray_params: Any, head: bool) -> None:
    """Runs inside `ray start`, which has no option for "no client server", and used to ignore a worker's --temp-dir."""
    del os.environ["RAY_START_HOOK"]
    params = json.loads(os.environ.pop(_HOOK_PARAMS_VARIABLE))
    vars(ray_params).update(params)
    node_dir = os.path.dirname(ray_params.temp_dir)
    adjust_daemon_environments(node_dir)
    if patches.WORKER_SETUP.available():
        ray_params.setup_worker_path = worker_setup.write_script(node_dir)
    if versions.minor(sys.modules["ray"].__version__) < _OWN_SPILL_FOLDER_SINCE and patches.SPILL_FOLDER.available():
        ray_params.worker_path = worker_setup.write_worker_script(node_dir)


def adjust_daemon_environments(node_dir: str) -> None:
    """Gives the GCS and the dashboard process variables of their own. Ray has no option for that.

    The dashboard process gets a HOME with a cluster config. Without one it calls cloud metadata addresses.
    """
    with open(os.path.join(node_dir, "ray_bootstrap_config.yaml"), "w") as file:
        file.write("provider: {type: spark}\n")
    original_init = subprocess.Popen.__init__

    def init_with_variables(self: Any, args: Any, *rest: Any, **keywords: Any) -> None:
        env = keywords.get("env") or os.environ
        if any(str(word).endswith(_DASHBOARD_SCRIPT) for word in args):
            keywords["env"] = dashboard_environment(node_dir, env)
        elif any(str(word).endswith("/gcs_server") for word in args):
            keywords["env"] = gcs_environment(env)
        original_init(self, args, *rest, **keywords)

    subprocess.Popen.__init__ = init_with_variables  # type: ignore[method-assign]


def dashboard_environment(node_dir: str, env: Mapping[str, str]) -> dict[str, str]:
    """Returns `env` with the HOME that `adjust_daemon_environments` has prepared."""
    user_base = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
    # Its multiprocessing makes a folder in TMPDIR, and cannot remove that when it is killed.
    return {**env, "HOME": node_dir, "PYTHONUSERBASE": user_base, "TMPDIR": node_dir}
