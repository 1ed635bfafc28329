"""Gives the driver a new Ray session with other keywords for `ray.init`, while the nodes stay up."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..wire.errors import ClusterError
from ..wire.events import EventKind
from ..wire.messages.client import RecordEvent
from .handle import ClusterHandle
from .ray import driver
from .ray_session import RaySession
from .startup import run_a_task_on_every_node


def renew_session(
    handle: ClusterHandle, session: RaySession, old: Mapping[str, Any], new: Mapping[str, Any], timeout_s: float
) -> None:
    """Returns when a task has run on every node with the `new` keywords. If it raises, the `old` ones hold."""
    driver.check_keywords(new)
    changed = ", ".join(name for name in {**old, **new} if old.get(name) != new.get(name))
    text = f"init() got another {changed}, so the driver connects again. Its earlier objects and actors end"
    handle.request(RecordEvent(EventKind.DRIVER, text))
    try:
        session.renew(new)
        run_a_task_on_every_node(handle, timeout_s)
    except BaseException as error:
        with suppress(ClusterError):  # the next Ray call tries again, and says why it cannot
            session.renew(old)
        if not isinstance(error, Exception):
            raise
        raise ClusterError(f"The new {changed} does not work, so the earlier arguments stay: {error}") from error
