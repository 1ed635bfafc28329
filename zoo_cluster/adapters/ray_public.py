"""Start a node with Ray's public `ray start`: slower and heavier, but it relies on little."""

import os
import subprocess
import sys
from typing import Any

from . import ray_options

HOOK = f"{__name__}.hook"
TEMP_DIR = "ZOO_CLUSTER_RAY_DIR"


def start(options: ray_options.Options) -> None:
    env = {
        "RAY_kill_child_processes_on_worker_exit_with_raylet_subreaper": "true",
        **os.environ,
        "RAY_START_HOOK": HOOK,
        TEMP_DIR: options["temp-dir"],
    }
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
    if code := subprocess.call([*command, *ray_options.arguments(options)], env=env):
        raise RuntimeError(f"`ray start` exited with status {code}")


def hook(ray_params: Any, head: bool) -> None:
    """Runs inside `ray start`, whose older releases ignore --temp-dir on a worker."""
    del os.environ["RAY_START_HOOK"]
    ray_params.temp_dir = os.environ.pop(TEMP_DIR)
    keep_dashboard_at_home(os.path.dirname(ray_params.temp_dir))


def keep_dashboard_at_home(home: str) -> None:
    """Ray's dashboard process asks cloud metadata addresses where it is, unless it finds this file in its HOME."""
    with open(os.path.join(home, "ray_bootstrap_config.yaml"), "w") as file:
        file.write("provider: {type: spark}\n")
    construct = subprocess.Popen.__init__

    def construct_at_home(self: Any, args: Any, *rest: Any, **keywords: Any) -> None:
        if any(str(word).endswith("/dashboard/dashboard.py") for word in args):
            user_base = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
            keywords["env"] = {**(keywords.get("env") or os.environ), "HOME": home, "PYTHONUSERBASE": user_base}
        construct(self, args, *rest, **keywords)

    subprocess.Popen.__init__ = construct_at_home  # type: ignore[method-assign]
