"""Corrects the command that a raylet gives a new worker. It runs in that worker, forked or not.

`worker_preload` stays importable when a runtime_env replaces PYTHONPATH, and objects spill into the node's own folder.
"""

import json
import os
import re
import runpy
import sys
from base64 import b64decode, b64encode
from typing import Any

from ..linux.node_dir import MARKER
from . import worker_output

ARCHIVE = __file__.rpartition("/zoo_cluster/")[0]
CONTEXT_FLAG = "--serialized-runtime-env-context="
SCRIPT_NAME = "setup_worker.py"
_RAYS_SETUP = "ray._private.workers.setup_worker"
_SPILLING_FLAG = "--object-spilling-config="
_ANY_SPILL_FOLDER = rb'"[^"]*/zoo-[0-9a-f]{10}/spill'


def keep_archive_on_path(context: dict[str, Any]) -> None:
    """Changes a runtime_env's context, as the raylet passes it to a new worker."""
    env_vars = context.get("env_vars") or {}
    if "PYTHONPATH" in env_vars:
        env_vars["PYTHONPATH"] = os.pathsep.join(filter(None, [env_vars["PYTHONPATH"], ARCHIVE]))


def with_own_spill_folder(word: str) -> str:
    """Some releases hand every node the head's folder, which on another host nobody would remove."""
    if not word.startswith(_SPILLING_FLAG):
        return word
    config = b64decode(word.removeprefix(_SPILLING_FLAG))
    own_folder = os.fsencode(f'"{os.environ[MARKER]}/spill')
    return _SPILLING_FLAG + b64encode(re.sub(_ANY_SPILL_FOLDER, own_folder, config)).decode()


def write_script(node_dir: str) -> str:
    """Returns the path of a script that a raylet without our fork server can run in place of Ray's setup_worker.py."""
    return _write_caller(os.path.join(node_dir, SCRIPT_NAME), "main")


def write_worker_script(node_dir: str) -> str:
    """The same for Ray's default_worker.py. A raylet skips the first script for a worker without a runtime_env."""
    return _write_caller(os.path.join(node_dir, "default_worker.py"), "run_worker")


def _write_caller(path: str, function: str) -> str:
    with open(path, "w") as file:
        file.write(f"from {__name__} import {function}\n{function}()\n")
    return path


def run_worker() -> None:
    worker_output.leave_out_rays_rotation()
    sys.argv = [with_own_spill_folder(word) for word in sys.argv]
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__", alter_sys=True)


def main() -> None:
    for index, word in enumerate(sys.argv):
        if word.startswith(CONTEXT_FLAG):
            context = json.loads(word.removeprefix(CONTEXT_FLAG) or "{}")
            keep_archive_on_path(context)
            sys.argv[index] = CONTEXT_FLAG + json.dumps(context)
    runpy.run_module(_RAYS_SETUP, run_name="__main__")
