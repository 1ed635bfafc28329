"""Refuses object references, generators, actor handles and placement groups of an earlier session.

Given one of those, Ray ends the process, waits for good, or raises an error that does not name the cause.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ...wire.errors import ClusterError
from .call_gate import Call

# Methods of the core worker that must not get one.
_CHECK_FIRST = {
    "async_wait_placement_group_ready",
    "cancel_task",
    "is_object_ref_stream_finished",
    "kill_actor",
    "peek_next_object_id_binary",
    "peek_object_ref_stream",
    "peek_object_ref_stream_n",
    "serialize_actor_handle",
    "set_get_async_callback",
    "set_wait_async_callback",
    "try_read_next_object_ref_stream",
    "try_read_next_object_ref_stream_n",
    "wait_placement_group_ready",
}
# These raise by themselves, so only a failed call pays for the search.
_CHECK_AFTER_AN_ERROR = {"get_object_locations", "get_objects", "serialize_object_ref", "submit_actor_task", "wait"}
# These raise for a reference, but would wait for a placement group.
_TAKE_A_PLACEMENT_GROUP = {"create_actor", "submit_task"}

_earlier_jobs: set[bytes] = set()  # of this process, with whichever cluster


def note_ended_job(job_id: Any) -> None:
    _earlier_jobs.add(job_id.binary())


class VoidReferences:
    """Tells what a session's core worker does not know. The first session of a process needs no checks."""

    def __init__(self, core_worker: Any, error_class: type[ClusterError]) -> None:
        self._ray = sys.modules["ray"]
        self._core_worker = core_worker
        self._error_class = error_class
        self._known_groups: set[Any] = set()
        self._group_strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy

    def checking(self, name: str, method: Call) -> Call:
        """Returns the core worker's method of that name, with the check that it needs."""
        if not _earlier_jobs:
            return method
        if name in _CHECK_FIRST:
            return partial(self._check_first, method)
        if name in _CHECK_AFTER_AN_ERROR:
            return partial(self._check_after_an_error, method)
        if name in _TAKE_A_PLACEMENT_GROUP:
            return partial(self._check_placement_group, method)
        if name == "async_delete_object_ref_stream":
            return partial(self._skip_if_void, method)
        return method

    def _check_first(self, method: Call, /, *arguments: Any, **keywords: Any) -> Any:
        self._refuse_void(arguments)
        return method(*arguments, **keywords)

    def _check_after_an_error(self, method: Call, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except (ClusterError, TimeoutError):
            raise
        except Exception:
            self._refuse_void(_flattened(arguments))
            raise

    def _check_placement_group(self, method: Call, /, *arguments: Any, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values())
        if self._group_strategy in map(type, values):
            strategy = next(value for value in values if type(value) is self._group_strategy)
            self._refuse_void([strategy.placement_group.id])
        return self._check_after_an_error(method, *arguments, **keywords)

    def _skip_if_void(self, method: Call, ref: Any) -> None:
        if self._knows_object(ref):
            method(ref)

    def _refuse_void(self, values: Iterable[Any]) -> None:
        for value in values:
            if kind := self._kind_if_void(value):
                raise self._error_class(
                    f"This {kind} is invalid: it is from a Ray session that has ended. Create it again, and all that "
                    "was made from it."
                ) from None

    def _kind_if_void(self, value: Any) -> str | None:
        if isinstance(value, self._ray.ObjectRef) and not self._knows_object(value):
            return "object reference"
        if isinstance(value, self._ray.ActorID) and self._core_worker.get_local_actor_state(value) is None:
            return "actor handle"
        if isinstance(value, self._ray.PlacementGroupID) and not self._knows_group(value):
            return "placement group"
        return None

    def _knows_object(self, ref: Any) -> bool:
        """The job in its id does not tell, because a thread's `put` goes on using the first job that it saw."""
        with suppress(ValueError):
            self._core_worker.get_owner_address(ref)
            return True
        return False

    def _knows_group(self, group_id: Any) -> bool:
        """One of an earlier job lives on if it is detached, and the head is still the same."""
        job_id = group_id.binary()[-self._ray.JobID.size() :]
        if job_id not in _earlier_jobs or group_id in self._known_groups:
            return True
        table = self._ray._private.state.state.placement_group_table(group_id)
        if not table or table["state"] == "REMOVED":
            return False
        self._known_groups.add(group_id)
        return True


def _flattened(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from argument
        else:
            yield argument
