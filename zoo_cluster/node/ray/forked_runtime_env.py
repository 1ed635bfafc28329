"""Gives a forked worker its runtime_env, as a new interpreter would have got it."""

import hashlib
import os
import shlex
import sys
from contextlib import suppress
from typing import Any

from ..linux.node_dir import MARKER
from . import fork_safety, patches


def enter(context: dict[str, Any]) -> str | None:
    """Applies the variables, the working folder and the module path. Or it changes nothing, and returns why."""
    folder = _working_folder(context.get("command_prefix") or [])
    other_parts = [name for name, value in context.items() if value and name not in ("env_vars", "command_prefix")]
    if folder is None or other_parts:
        return "starts Python in a way of its own"
    if not patches.FORK_RUNTIME_ENV.available():
        return "cannot be applied by this release of zoo_cluster"
    from ray._private.runtime_env.context import update_envs

    before = dict(os.environ)
    old_path = _module_path(".")
    update_envs(context.get("env_vars") or {})
    new_path = _module_path(folder)
    changed = [name for name, value in os.environ.items() if before.get(name) != value]
    obstacle = fork_safety.obstacle_in_variables(changed) or fork_safety.obstacle_in_module_path(old_path, new_path)
    if obstacle:
        os.environ.clear()
        os.environ.update(before)
        return obstacle
    if folder != ".":
        os.chdir(folder)
        os.environ["PWD"] = folder
    _replace_module_path(old_path, new_path)
    return None


def say_once(obstacle: str) -> None:
    """Writes to the raylet's output, which Ray shows on the driver. A file in the node's folder remembers that."""
    name = f"said-{hashlib.sha256(os.fsencode(obstacle)).hexdigest()[:16]}"
    with suppress(OSError), open(os.path.join(os.environ[MARKER], name), "x"):
        print(f"zoo_cluster: some workers start slowly, because their runtime_env {obstacle}.", file=sys.stderr)


def _working_folder(command_prefix: list[str]) -> str | None:
    """Returns None for a prefix that does more than `working_dir` does."""
    match command_prefix:
        case []:
            return "."
        case ["cd", quoted_folder, "&&"]:
            folder = "".join(shlex.split(quoted_folder))
            return folder if os.path.isdir(folder) else None
    return None


def _module_path(folder: str) -> list[str]:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return list(dict.fromkeys(os.path.abspath(os.path.join(folder, entry)) for entry in entries))


def _replace_module_path(old: list[str], new: list[str]) -> None:
    if new != old:
        start = sys.path.index(old[0])
        sys.path[start:] = new + [entry for entry in sys.path[start:] if entry not in old]
