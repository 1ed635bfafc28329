"""Why no Ray call hangs in a user's process: each session has a gate, and closing that ends the session's calls.

The gate closes when the raylet is lost, at a stop, and at `ray.shutdown()`. Ray is shut down only after the calls under
way have left, because it ends the process if one reaches it during the shutdown. Between two sessions there is no gate,
so a guard in front of Ray's public calls raises the reason. `call_gate.py` has the gate itself, and `gated_clients.py`
the way through it for each kind of call.
"""

import copy
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from ...node.ray import patches
from ...wire import network
from ...wire.errors import ClusterError, HeadLostError
from . import driver, gated_clients
from .call_gate import Call, Gate
from .driver import replaced
from .gated_clients import CoreWorkerGate, GatedAccessor, GatedGcsClient, with_attributes

POLL_INTERVAL_S = 0.01
# A call may be pickling large arguments. It would end the process if it went on after Ray's shutdown.
NATIVE_CALLS_TIMEOUT_S = 60.0
# The user may call ray.shutdown() in a signal handler, from inside a call that then cannot return.
USERS_SHUTDOWN_TIMEOUT_S = 1.0
LOSS_IS_DECLARED_WITHIN_S = 10.0
Reason = Callable[[], ClusterError]

_plain_auto_init: Callable[[], None] | None = None
_before_call: Callable[[], None]
_installed = ExitStack()


class SessionGates:
    """Gates Ray's native clients as `ray.init` builds them, whoever has called it.

    One thread at a time may install and close. The calls that pass the gates come from any.
    """

    def __init__(self) -> None:
        self._gate = Gate()
        self._gcs_client: GatedGcsClient | None = None
        self._core_worker_gate: CoreWorkerGate | None = None
        self._outage: Reason | None = None  # why there is no session, unless the user has ended it
        self._void_error: type[ClusterError] = ClusterError

    def install(self, undo: ExitStack) -> None:
        if not patches.GATE_CALLS.available():
            return
        global _installed
        undo = _installed = undo.enter_context(ExitStack())
        from ray import _raylet
        from ray._private import node, state

        for owner, name, build in (
            (node, "GcsClient", self._build_gcs_client),
            (state, "GlobalStateAccessor", self._build_accessor),
            (_raylet, "CoreWorker", self._build_core_worker),
        ):
            undo.enter_context(replaced(owner, name, partial(build, getattr(owner, name))))
        self._explain_outages(undo)

    def close(self, reason: Reason) -> None:
        """Makes the session's calls raise. It does not wait for them."""
        self._outage = reason
        error = reason()
        if isinstance(error, HeadLostError):
            self._void_error = HeadLostError
        self._close_gate(error)

    def end_calls(self, reason: Reason, timeout_s: float, spared_thread: int | None) -> None:
        """Closes the gate, and waits until the calls have left. `spared_thread` waits for this in a signal handler."""
        self.close(reason)
        native_timeout_s = timeout_s if spared_thread else NATIVE_CALLS_TIMEOUT_S
        with interrupting_waits(reason):
            _wait_until(lambda: not driver.threads_in_ray() - {spared_thread}, timeout_s)
            if spared_thread not in driver.threads_in_ray():
                _wait_until(self._gate.is_empty, native_timeout_s)

    def _close_gate(self, error: ClusterError) -> None:
        self._gate.close(error, self._close_core_worker)
        self._gcs_client = None

    def _close_core_worker(self) -> None:
        if self._core_worker_gate is not None:
            self._core_worker_gate.close()

    def _build_gcs_client(self, native_class: Call, /, *arguments: Any, **keywords: Any) -> GatedGcsClient:
        """This is the first client that `ray.init` builds, so it begins the session."""
        if self._gate.is_closed:
            self._gate = Gate()
        gate = self._gate
        client = self._gcs_client = GatedGcsClient(gate.call_on_helper(native_class, *arguments, **keywords), gate)
        return client

    def _await_gcs(self) -> None:
        client = self._gcs_client
        if client is not None:
            client.await_answer()

    def _build_accessor(self, native_class: Call, /, *arguments: Any, **keywords: Any) -> GatedAccessor:
        return GatedAccessor(native_class(*arguments, **keywords), self._gate, self._await_gcs)

    def _build_core_worker(self, native_class: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Ray's constructor ends the process if the raylet or the GCS is gone, so both are tried just before it."""
        gate = self._gate
        self._await_gcs()
        node = sys.modules["ray"]._private.worker.global_worker.node
        if not network.is_listening(node.node_ip_address, node.node_manager_port):
            _wait_until(lambda: gate.is_closed, LOSS_IS_DECLARED_WITHIN_S)  # or the failure would be blamed on Ray
            raise ConnectionError("its raylet does not answer")
        gate.check()
        core_worker = with_attributes(native_class)(*arguments, **keywords)
        self._core_worker_gate = CoreWorkerGate(core_worker, gate, self._void_error, self._before_shutdown)
        if gate.is_closed:
            self._close_core_worker()
        return core_worker

    def _before_shutdown(self) -> None:
        if not self._gate.is_closed:
            self._outage = None
            reason = partial(ClusterError, "ray.shutdown() has ended the driver's Ray session.")
            self._close_gate(reason())
            with interrupting_waits(reason):
                _wait_until(self._gate.is_empty, USERS_SHUTDOWN_TIMEOUT_S)
        self._gate.seal()
        if self._core_worker_gate is not None:
            gated_clients.note_ended_job(self._core_worker_gate.job_id)
            self._core_worker_gate = None

    def _explain_outages(self, undo: ExitStack) -> None:
        """Between two sessions, Ray would say that it has not been started, or fail for a missing attribute."""
        if not patches.EXPLAIN_OUTAGE.available():
            return
        from ray._private import state, worker

        for name in ("core_worker", "gcs_client"):
            setattr(worker.Worker, name, _MissingClient(name, lambda: self._outage))
            undo.callback(delattr, worker.Worker, name)
        for owner, name in ((worker.Worker, "check_connected"), (state.GlobalState, "_connect_and_get_accessor")):
            undo.enter_context(replaced(owner, name, self._naming_the_outage(getattr(owner, name))))

        reset_kv = worker._internal_kv_reset

        def keep_closed_client() -> None:
            if not self._gate.is_closed:
                reset_kv()

        undo.callback(lambda: driver.is_connected() or reset_kv())
        undo.enter_context(replaced(worker, "_internal_kv_reset", keep_closed_client))

    def _naming_the_outage(self, check: Call) -> Call:
        not_started = sys.modules["ray"].exceptions.RaySystemError

        def checked(owner: Any) -> Any:
            try:
                return check(owner)
            except not_started:
                if self._outage is None:
                    raise
                raise self._outage() from None

        return checked


def uninstall() -> None:
    """Takes the gates off Ray at once. Only while no session uses them."""
    _installed.close()


class _MissingClient:
    """Is found only while Ray's worker has no client of that name. Its error is also an AttributeError, for hasattr."""

    def __init__(self, name: str, outage: Callable[[], Reason | None]) -> None:
        self._name = name
        self._outage = outage

    def __get__(self, worker: object, owner: type | None = None) -> Any:
        reason = self._outage()
        if reason is None:
            raise AttributeError(f"'Worker' object has no attribute {self._name!r}")
        error = reason()
        error_class: type = type(error)
        raise _also_attribute_error(error_class)(*error.args)


@cache
def _also_attribute_error(error_class: type) -> type[Exception]:
    return type(error_class.__name__, (error_class, AttributeError), {"__module__": error_class.__module__})


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_S)


class _FinalizingSys:
    """Stands in for `sys` in Ray's native module, which lets go of a blocked call when Python is exiting."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys, name)

    def is_finalizing(self) -> bool:
        return True


@contextmanager
def interrupting_waits(error: Callable[[], BaseException]) -> Iterator[None]:
    """Makes a `get` or `wait` that is blocked in Ray's native code raise `error()`, at its next look for signals."""
    if not patches.UNBLOCK_CALLS.available():
        yield
        return
    native = sys.modules["ray._raylet"]
    exit_function = "raise_sys_exit_with_custom_error_message"

    def raise_error(*_: object, **__: object) -> None:
        raise error()

    with replaced(native, exit_function, raise_error), replaced(native, "sys", _FinalizingSys()):
        yield


@contextmanager
def on_shutdown(after_shutdown: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, calls `after_shutdown` whenever the user has called `ray.shutdown()`."""
    if not patches.DETACH_AT_SHUTDOWN.available():
        yield
        return
    import ray

    plain_shutdown = ray.shutdown

    @functools.wraps(plain_shutdown)
    def shutdown(*arguments: Any, **keywords: Any) -> None:
        plain_shutdown(*arguments, **keywords)
        after_shutdown()

    with replaced(ray, "shutdown", shutdown):
        yield


# The guard. Without it, a Ray call that finds no session would start a local cluster, which nobody would stop.


def guard(before_call: Callable[[], None]) -> None:
    """Has `before_call` run at the start of Ray's calls, in place of Ray's own check and of any earlier guard."""
    global _plain_auto_init, _before_call
    _before_call = before_call
    if _plain_auto_init is not None or not patches.GUARD_CALLS.available():
        return
    _plain_auto_init = sys.modules["ray._private.auto_init_hook"].auto_init_ray
    # `ray.get` is pickled by value, with this function. Under Ray's name for it, a worker finds Ray's own.
    functools.update_wrapper(_guarded_auto_init, _plain_auto_init)
    for name, module in list(sys.modules.items()):  # several have imported it by name
        if name.startswith("ray.") and getattr(module, "__dict__", {}).get("auto_init_ray") is _plain_auto_init:
            vars(module)["auto_init_ray"] = _guarded_auto_init


def _guarded_auto_init(*_: object, **__: object) -> None:
    _before_call()


def give_back(owner: threading.Thread, error: Exception) -> None:
    """Ends the guard for `owner`. Other threads may still be using the cluster that has stopped, and get `error`."""
    plain_auto_init = _plain_auto_init
    if plain_auto_init is None:
        return

    def before_call() -> None:
        if threading.current_thread() is owner:
            plain_auto_init()
        elif not driver.is_connected():
            raise copy.copy(error)

    guard(before_call)
