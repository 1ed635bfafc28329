"""Turns what a user has in hand, such as one of Ray's exceptions, into a question for the worker behind it.

The error that `ray.get` raises has lost its pid and address, and Data, Train and Tune keep only the text of a cause.
So the text is all that there is. The last worker that it names is the one where the trouble began.
"""

import re
import sys
from typing import Any

from ...wire.errors import ConfigError
from ...wire.workers import TRAIN_WORKER, WorkerQuery

_CONSTRUCTOR_RAISED = "raised in its creation task"
_SIGNS = re.compile(
    r"\(pid=(?P<pid>\d+), ip=(?P<ip>[^,)]+)"  # a task or a method has raised
    r"|(?:actor_id: |The actor )(?P<actor>[0-9a-f]{32})"
    r"|The worker died unexpectedly|Task was killed due to|worker\(s\) were killed due to"
)


def of(task: object, actor: object) -> WorkerQuery:
    if task is not None:
        return WorkerQuery(task=_name_or_id("task", task))
    return WorkerQuery(actor=_name_or_id("actor", actor))


def of_error(error: BaseException) -> WorkerQuery:
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__
    for cause in reversed(causes):
        if task_id := vars(cause).get("task_id"):  # see `driver.explain_deaths`
            return WorkerQuery(task=_name_or_id("task", task_id), has_ended=True)
        if signs := list(_SIGNS.finditer(str(cause))):
            sign = signs[-1]
            if sign["pid"]:
                return WorkerQuery(process=(sign["ip"], int(sign["pid"])), has_ended=_CONSTRUCTOR_RAISED in str(cause))
            return WorkerQuery(actor=sign["actor"], has_ended=True)
    for cause in causes:
        if ranks := vars(cause).get("worker_failures"):  # Ray Train's function has raised
            return WorkerQuery(actor=TRAIN_WORKER.format(rank=min(ranks)), has_ended=False)
    raise ConfigError(f"This {type(error).__name__} names no worker. Give logs a name: task=... or actor=...")


def _name_or_id(keyword: str, value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if ray := sys.modules.get("ray"):
        if isinstance(value, ray.actor.ActorHandle):
            value = value._actor_id
        if isinstance(value, ray.ObjectRef | ray.TaskID | ray.ActorID):
            return str(value.hex())
        if isinstance(value, ray.actor.ActorClass):
            return str(value.__ray_metadata__.class_name).rpartition(".")[2]
    if callable(value) and (name := getattr(getattr(value, "remote", value), "__name__", None)):
        return str(name)
    raise ConfigError(f"{keyword} must be a name, an id, or what `.remote` takes or gives, not {type(value).__name__}.")
