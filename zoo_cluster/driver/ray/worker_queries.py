"""Turns what a user has in hand, such as one of Ray's exceptions, into a question for the worker behind it.

The error that `ray.get` raises has lost its pid and address, and Data, Train and Tune keep only the text of a cause.
So the text is all that there is. The last worker that it names is the one where the trouble began.
"""

import re

from ...wire.errors import ConfigError
from ...wire.workers import WorkerQuery

_SIGNS = re.compile(
    r"\(pid=(?P<pid>\d+), ip=(?P<ip>[^,)]+)"  # a task or a method has raised
    r"|(?:actor_id: |The actor )(?P<actor>[0-9a-f]{32})"
    r"|The worker died unexpectedly|Task was killed due to|worker\(s\) were killed due to"
)


def of(task: object, actor: object) -> WorkerQuery:
    if task is not None:
        return WorkerQuery(task=_name_or_id("task", task))
    return WorkerQuery(actor=_name_or_id("actor", getattr(actor, "_actor_id", actor)))


def of_error(error: BaseException) -> WorkerQuery:
    causes: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__
    for cause in reversed(causes):
        if task_id := vars(cause).get("task_id"):  # see `driver.explain_deaths`
            return of(task_id, None)
        if signs := list(_SIGNS.finditer(str(cause))):
            sign = signs[-1]
            return WorkerQuery(actor=sign["actor"], process=(sign["ip"], int(sign["pid"])) if sign["pid"] else None)
    raise ConfigError(f"This {type(error).__name__} names no worker. Give logs a name: task=... or actor=...")


def _name_or_id(keyword: str, value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    if type(value).__module__.partition(".")[0] == "ray" and hasattr(value, "hex"):
        return str(value.hex())
    raise ConfigError(f"{keyword} must be a name or an id, not {type(value).__name__}.")
