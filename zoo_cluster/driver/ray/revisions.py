"""Has Ray pass a program's revision to its tasks and actors, and its broadcasts. See `environment/program.py`."""

import json
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, wraps
from types import ModuleType
from typing import Any

from ...environment.own_code import VARIABLE
from ...environment.program import Program
from ...environment.spark_habits import SharedValue
from ...node.ray import patches
from ...node.ray.import_hook import after_import
from ...wire.errors import ClusterError
from .driver import replaced

_ENV_IN_INFO = "serializedRuntimeEnv"


def mark_submissions(mark: Callable[[], str | None], undo: ExitStack) -> None:
    """`mark` gives the variable's value, or None while the job's own revision holds."""
    if not patches.MARK_REVISION.available():
        return
    from ray.actor import ActorClass
    from ray.remote_function import RemoteFunction
    from ray.runtime_env import RuntimeEnv

    submit_task = RemoteFunction._remote
    create_actor = ActorClass._remote

    @wraps(submit_task)
    def submit_marked(*arguments: Any, **keywords: Any) -> Any:
        if value := mark():
            keywords["serialized_runtime_env_info"] = _marked(keywords.get("serialized_runtime_env_info"), value)
        return submit_task(*arguments, **keywords)

    @wraps(create_actor)
    def create_marked(*arguments: Any, **keywords: Any) -> Any:
        if value := mark():
            keywords["runtime_env"] = RuntimeEnv(_validate=False, **_with_variable(keywords.get("runtime_env"), value))
        return create_actor(*arguments, **keywords)

    undo.enter_context(replaced(RemoteFunction, "_remote", submit_marked))
    undo.enter_context(replaced(ActorClass, "_remote", create_marked))


def mark_deployments(mark: Callable[[], str], undo: ExitStack) -> None:
    """Serve's replicas are made by its controller, which belongs to an earlier revision, or to another program."""

    def patch(build_app: ModuleType) -> None:
        if not patches.MARK_DEPLOYMENTS.available():
            return
        set_default = build_app._set_default_runtime_env

        def set_default_and_mark(*arguments: Any, **keywords: Any) -> Any:
            deployment = set_default(*arguments, **keywords)
            options = deployment.ray_actor_options or {}
            runtime_env = _with_variable(options.get("runtime_env"), mark())
            return deployment.options(ray_actor_options={**options, "runtime_env": runtime_env})

        undo.enter_context(replaced(build_app, "_set_default_runtime_env", set_default_and_mark))

    after_import("ray.serve._private.build_app", patch, undo)


@lru_cache(256)
def _marked(serialized_info: str | None, value: str) -> str:
    info = json.loads(serialized_info or "{}")
    runtime_env = _with_variable(json.loads(info.get(_ENV_IN_INFO) or "{}"), value)
    return json.dumps({**info, _ENV_IN_INFO: json.dumps(runtime_env, sort_keys=True)})


def _with_variable(runtime_env: Any, value: str) -> dict[str, Any]:
    runtime_env = runtime_env or {}
    return {**runtime_env, "env_vars": {**(runtime_env.get("env_vars") or {}), VARIABLE: value}}


def pass_broadcasts(program: Program, undo: ExitStack) -> None:
    """Spark pickles a broadcast as an id, which means something only in a Spark task. Ray has a pickler of its own."""
    shared: weakref.WeakKeyDictionary[Any, tuple[Any, ...]] = weakref.WeakKeyDictionary()

    def reduce(broadcast: Any) -> tuple[Any, ...]:
        if not os.path.exists(broadcast._path):
            raise ClusterError("This broadcast has been destroyed, or its SparkContext has stopped.")
        if broadcast not in shared:
            if broadcast._sc and broadcast._sc._encryption_enabled:  # only the JVM can read that file
                shared[broadcast] = None, pickle.dumps(broadcast.value)
            else:
                shared[broadcast] = (program.add_file(broadcast._path),)
        return SharedValue, shared[broadcast]

    def register(pyspark: ModuleType) -> None:
        reducers = sys.modules["ray.cloudpickle"].CloudPickler.dispatch
        if hasattr(pyspark, "Broadcast"):  # pyspark-client has none
            reducers[pyspark.Broadcast] = reduce
            undo.callback(reducers.pop, pyspark.Broadcast, None)

    after_import("pyspark", register, undo)
