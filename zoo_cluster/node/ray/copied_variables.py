"""Makes `env_vars=dict(os.environ)` work. It runs wherever tasks are submitted: in a client, and in a worker.

On a laptop such a copy changes nothing. Here it would give a worker on another host the submitter's raylet, folders and
GPUs, and would put Ray's token into a command line. So those variables are left out of a copy, unless the user has
given them another value.
"""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

MIN_COPIED_VARIABLES = 4
_OF_THIS_HOST = re.compile(
    r"PATH|HOME|(OLD)?PWD|TMPDIR|USER|LOGNAME|HOSTNAME|SHELL|_|JAVA_HOME|CLASSPATH|VIRTUAL_ENV|LOCAL_DIRS|CONTAINER_ID"
    r"|PYTHON(PATH|HOME|USERBASE|BREAKPOINT)|(CUDA|ROCR|HIP|NVIDIA)_VISIBLE_DEVICES|KRB5CCNAME"
    r"|(LD|XDG|CONDA|SPARK|PYSPARK|HADOOP|YARN|KUBERNETES)_.*"
    r"|RAY_(AUTH_.*|RAYLET_PID|JOB_ID|NODE_.*|OVERRIDE_.*|USE_TLS|TLS_.*|API_SERVER_ADDRESS|[a-z].*)"
    r"|ZOO_CLUSTER_(HOME|EXECUTOR|SPARK_FILES|STORAGE.*|GCS_.*)"
)


def without_this_host(env_vars: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """`own` is this process's environment. The copy may be older than that, so half of it is enough."""
    copied = {name for name, value in env_vars.items() if own.get(name) == value}
    if len(copied) < max(MIN_COPIED_VARIABLES, len([name for name in own if not name.startswith("RAY_")]) / 2):
        return dict(env_vars)
    return {name: value for name, value in env_vars.items() if not (name in copied and _OF_THIS_HOST.fullmatch(name))}


def filter_runtime_envs(undo: ExitStack) -> None:
    """Every runtime_env passes `serialize`, whether it is a job's, a task's or an actor's."""
    runtime_env_class = sys.modules["ray"].runtime_env.RuntimeEnv
    serialize = runtime_env_class.serialize

    def serialize_filtered(runtime_env: Any) -> Any:
        env_vars = runtime_env.get("env_vars")
        if env_vars and (kept := without_this_host(env_vars, os.environ)) != env_vars:
            runtime_env = runtime_env_class(_validate=False, **{**runtime_env, "env_vars": kept})
        return serialize(runtime_env)

    runtime_env_class.serialize = serialize_filtered
    undo.callback(setattr, runtime_env_class, "serialize", serialize)
