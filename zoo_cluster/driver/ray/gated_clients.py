"""Leads each call of Ray's three native clients through the session's gate, in a user's process.

Every call of Ray's Python API ends in the core worker, the GCS client or the state accessor. How it passes the gate
depends on how it can be ended:

- One that returns at once, as in submitting a task, is counted, and Ray's shutdown waits for it.
- `get` and `wait` are counted too, and raise the next time that Ray looks for signals.
- One that waits for the GCS runs on a thread of its own. Its caller raises, and that thread is left behind.
- One that takes a callback, as `await` does, has the callback called with the error.
"""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from ...wire.errors import ClusterError
from .call_gate import Call, Gate

# Methods of the core worker, by kind. All others return at once, or can be interrupted, as `get` and `wait` can.
_WAIT_FOR_THE_GCS = {
    "create_placement_group",
    "get_object_locations",
    "kill_actor",
    "list_named_actors",
    "remove_placement_group",
    "wait_placement_group_ready",
}
_REFERENCE_COUNTING = ("add_object_ref_reference", "remove_object_ref_reference")
_CALLED_BY_FINALIZERS = {
    *_REFERENCE_COUNTING,
    "async_delete_object_ref_stream",
    "cancel_wait_async",
    "remove_actor_handle_reference",
}
_CONSTANT = ("get_current_job_id", "get_job_config")
# Among the arguments of create_actor.
_ACTOR_ARGUMENTS_POSITION = 2
_ACTOR_NAME_POSITION = 9

# Methods of the core worker that must not get a reference of an earlier session.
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


class GatedGcsClient:
    """Stands in for the GCS client. Any of its calls may wait for the GCS."""

    def __init__(self, native: Any, gate: Gate) -> None:
        self._native = native
        self._gate = gate

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._native, name)
        if not callable(found) or name == "disconnect":
            return found
        if name.startswith("async_"):  # it needs the caller's event loop
            self._gate.check()
            return found
        return partial(self._call, found)

    def await_answer(self) -> None:
        """Returns when the GCS answers, and raises if the gate closes first."""
        self.internal_kv_exists(b"zoo_cluster", None)

    def _call(self, method: Call, /, *arguments: Any, **keywords: Any) -> Any:
        return self._gate.call_on_helper(method, *arguments, **keywords)


class GatedAccessor(GatedGcsClient):
    """Stands in for the state accessor, and waits for the GCS before it enters that.

    A call that is left behind in the accessor ends the process if it reaches a new head on the same address.
    """

    def __init__(self, native: Any, gate: Gate, await_gcs: Callable[[], None]) -> None:
        super().__init__(native, gate)
        self._await_gcs = await_gcs

    def _call(self, method: Call, /, *arguments: Any, **keywords: Any) -> Any:
        self._await_gcs()
        return super()._call(method, *arguments, **keywords)


@cache
def with_attributes(core_worker_class: type) -> type:
    """Returns a subclass whose instances can have their methods replaced."""
    return type(core_worker_class.__name__, (core_worker_class,), {})


class CoreWorkerGate:
    """Replaces the methods of a core worker that was built from `with_attributes`.

    A stand-in would crash the process: for a large argument, Ray's native code casts the core worker without a check.
    """

    def __init__(
        self, core_worker: Any, gate: Gate, void_error: type[ClusterError], before_shutdown: Callable[[], None]
    ) -> None:
        self._core_worker = core_worker
        self._native: Any = super(type(core_worker), core_worker)  # has Ray's own methods
        self._gate = gate
        self._before_shutdown = before_shutdown
        self.job_id = core_worker.get_current_job_id()
        void = VoidReferences(self._native, void_error)
        public_names = {name for name in dir(core_worker) if not name.startswith("_")}
        self._methods: dict[str, Call] = {}
        for name in public_names - {"shutdown_driver", *_CONSTANT}:
            self._methods[name] = gate.counted(void.checking(name, self._adapt(name)))
            setattr(core_worker, name, self._dispatcher(name))
        for name in _CONSTANT:
            setattr(core_worker, name, partial(_identity, getattr(self._native, name)()))
        core_worker.shutdown_driver = self._shutdown_driver
        self._bind_reference_counting()

    def close(self) -> None:
        for name in self._methods:
            if name in _CALLED_BY_FINALIZERS:
                self._methods[name] = id  # does nothing, without a Python frame
            else:
                self._methods[name] = partial(self._call_if_allowed, name)
        self._bind_reference_counting()

    def _dispatcher(self, name: str) -> Call:
        """Looks the method up at each call, because Ray Data keeps what it got here."""
        methods = self._methods
        return lambda *arguments, **keywords: methods[name](*arguments, **keywords)

    def _bind_reference_counting(self) -> None:
        """A Python frame in the finalizer of each reference would cost time, and could swallow a Ctrl-C."""
        for name in _REFERENCE_COUNTING:
            setattr(self._core_worker, name, self._methods[name])

    def _shutdown_driver(self) -> None:
        self._before_shutdown()
        self._native.shutdown_driver()

    def _call_if_allowed(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        self._gate.check()
        return getattr(self._native, name)(*arguments, **keywords)

    def _adapt(self, name: str) -> Call:
        method: Call = getattr(self._native, name)
        if name in _WAIT_FOR_THE_GCS:
            return partial(self._gate.call_on_helper, method)
        special: dict[str, Call] = {
            "create_actor": self._create_actor,
            "get_named_actor_handle": self._call_that_pickles,
            "set_get_async_callback": partial(self._call_back, _abort_get),
            "set_wait_async_callback": partial(self._call_back, _abort_wait),
        }
        if name in special:
            return partial(special[name], method)
        return method

    def _create_actor(self, method: Call, /, *arguments: Any, **keywords: Any) -> Any:
        """Only an actor with a name waits for the GCS."""
        has_no_name = len(arguments) > _ACTOR_NAME_POSITION and arguments[_ACTOR_NAME_POSITION] == ""
        if has_no_name:
            return method(*arguments, **keywords)
        has_arguments = len(arguments) > _ACTOR_ARGUMENTS_POSITION and arguments[_ACTOR_ARGUMENTS_POSITION]
        if has_arguments:  # pickling them may need this thread's locks or its local state
            return _call_once_the_gcs_answers(method, *arguments, **keywords)
        return self._call_that_pickles(method, *arguments, **keywords)

    def _call_that_pickles(self, method: Call, /, *arguments: Any, **keywords: Any) -> Any:
        """Uses no helper if that could wait for this thread's locks."""
        if _holds_a_lock_of_pickling():
            return _call_once_the_gcs_answers(method, *arguments, **keywords)
        return self._gate.call_on_helper(method, *arguments, **keywords)

    def _call_back(self, abort: Call, method: Call, ref: Any, callback: Callable[[Any], None]) -> Any:
        """Sees to it that `callback` is called once: by Ray, or else when the gate closes."""
        withdraw = self._gate.expect(partial(abort, callback))

        def on_result(result: Any) -> None:
            if withdraw():
                callback(result)

        try:
            return method(ref, on_result)
        except BaseException:
            withdraw()
            raise


def _global_worker() -> Any:
    return sys.modules["ray"]._private.worker.global_worker


def _call_once_the_gcs_answers(method: Call, /, *arguments: Any, **keywords: Any) -> Any:
    _global_worker().gcs_client.await_answer()
    return method(*arguments, **keywords)


def _holds_a_lock_of_pickling() -> bool:
    """Returns whether this thread is in an import, or Ray is unpickling on it."""
    if _global_worker().function_actor_manager.lock._is_owned():
        return True
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(sys._getframe()))


def _abort_get(callback: Callable[[Any], None], error: ClusterError) -> None:
    """Ray's callbacks take anything but one of Ray's own errors for the object's value."""
    future = getattr(callback, "keywords", {}).get("py_future")
    if future is not None:
        future.set_exception(error)
    else:
        callback(sys.modules["ray"].exceptions.RaySystemError(error))


def _abort_wait(callback: Callable[[Any], None], error: ClusterError) -> None:
    callback(error)


def _identity(value: Any) -> Any:
    return value


# References, generators, actor handles and placement groups of an earlier session. Given one of those, Ray ends the
# process, waits for good, or raises an error that does not name the cause.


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
