"""The gate that each call into Ray's native clients passes. Closing it ends all calls of one session.

Ray's own calls wait for a lost GCS for good, and Ray ends the process if one arrives while the session is shut down.

Ray cannot cancel a call that waits for a lost GCS. So that leaves an idle thread behind, and Ray then keeps the
cluster's token in memory until the next `ray.init()`.
"""

import contextvars
import copy
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from ...wire.errors import ClusterError

Call = Callable[..., Any]
Abort = Callable[[ClusterError], object]
SETTLE_S = 0.1  # for a call that was given up to return, or else to reach its wait for the GCS
FORKED_CHILD = "Ray cannot be used in a forked child. Start a new process, and call attach() there."
_HELPER_THREAD = "zoo_cluster-ray-call"


class Gate:
    """Knows the calls that are under way. It takes no lock, because finalizers and signal handlers call Ray too."""

    def __init__(self) -> None:
        self._error: ClusterError | None = None
        self._pid = os.getpid()
        self._closed_at = 0.0
        self._closing_thread: int | None = None
        self._counted: list[weakref.ref[Call]] = []
        self._waiters: dict[object, Abort] = {}
        self._callbacks: dict[object, Abort] = {}
        self._helpers: set[int] = set()

    @property
    def is_closed(self) -> bool:
        return self._error is not None

    def check(self) -> None:
        """Raises the reason if the gate is closed, except on the thread that closed it to shut Ray down."""
        if os.getpid() != self._pid:  # the native clients' threads are not there, and their sockets are the parent's
            raise ClusterError(FORKED_CHILD)
        if self._error is not None and threading.get_ident() != self._closing_thread:
            raise copy.copy(self._error)

    def counted(self, call: Call) -> Call:
        """Returns `call` in a form that counts as under way for as long as anything refers to it.

        Python's own reference count does the counting, so a task pays for no lock. The owner
        drops its reference when the gate closes, which leaves those of the threads that are in the call.
        """
        token = partial(call)
        self._counted.append(weakref.ref(token))
        return token

    def call_on_helper(self, call: Call, *arguments: Any, **keywords: Any) -> Any:
        """Makes a call that nothing can interrupt on a thread of its own, which is left behind if the gate closes."""
        outcome: Future[Any] = Future()
        self._waiters[outcome] = outcome.set_exception
        try:
            self.check()
            bound = partial(contextvars.copy_context().run, call, *arguments, **keywords)
            if not _start_thread(_HELPER_THREAD, partial(self._help, bound, outcome)):
                return bound()
            return outcome.result()
        finally:
            self._waiters.pop(outcome, None)
            del outcome  # or a raised error would form a cycle, which keeps the caller's references alive

    def _help(self, call: Call, outcome: Future[Any]) -> None:
        self._helpers.add(threading.get_ident())
        try:
            self.check()
            result = call()
            with suppress(InvalidStateError):
                outcome.set_result(result)
        except BaseException as error:
            with suppress(InvalidStateError):
                outcome.set_exception(error)
        finally:
            self._helpers.discard(threading.get_ident())
            del outcome  # as above: this frame is in the error's traceback too

    def expect(self, abort: Abort) -> Callable[[], bool]:
        """Has `abort` called if the gate closes. Returns a function that withdraws it, and says if that was in time."""
        key = object()
        self._callbacks[key] = abort
        self.check()
        return lambda: self._callbacks.pop(key, None) is not None

    def close(self, error: ClusterError, drop_counted: Callable[[], None] = lambda: None) -> None:
        """Refuses new calls, and gives the error to all that wait. Only the first reason counts.

        `drop_counted` runs before any of those wakes up, because a generator's next step is another call.
        """
        self._closing_thread = threading.get_ident()
        if self._error is not None:
            return
        self._error = error
        self._closed_at = time.monotonic()
        drop_counted()
        _abort_all(self._waiters, error)
        abort_callbacks = partial(_abort_all, self._callbacks, error)  # they run the user's code, which may block
        if self._callbacks and not _start_thread("zoo_cluster-ray-callbacks", abort_callbacks):
            abort_callbacks()

    def seal(self) -> None:
        """Refuses the closing thread too."""
        self._closing_thread = None

    def is_empty(self) -> bool:
        """Returns whether the native clients can be shut down: no call is in them, but those that wait for good."""
        if any(token() is not None for token in self._counted):
            return False
        if not self._helpers:
            return True
        frames = sys._current_frames()
        innermost = [frames[thread].f_code for thread in list(self._helpers) if thread in frames]
        all_are_in_native_code = all(code is Gate._help.__code__ for code in innermost)
        return all_are_in_native_code and time.monotonic() - self._closed_at >= SETTLE_S


def has_calls_left_behind() -> bool:
    """Between sessions, returns whether a call of an earlier one still waits for its GCS."""
    return any(thread.name == _HELPER_THREAD for thread in threading.enumerate())


def _abort_all(waiting: dict[object, Abort], error: ClusterError) -> None:
    while waiting:
        with suppress(Exception):  # it has had its answer meanwhile, or its event loop is closed
            _, abort = waiting.popitem()
            abort(copy.copy(error))


def _start_thread(name: str, work: Callable[[], None]) -> bool:
    """Returns False if Python starts no thread, as while it exits."""
    if sys.is_finalizing():
        return False
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True
