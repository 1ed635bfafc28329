"""This process's session with Ray. It follows the controller's notices from one raylet to the next.

The cluster runs whether or not a client is connected. A session connects on RayletReady and disconnects on RayletLost,
and in between Ray's calls raise the reason. It has a *hold* on its raylet from before it connects until it has
disconnected, because Ray may end a process whose raylet goes first.
"""

import os
import queue
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from ..wire.calls import Requester
from ..wire.errors import ClusterError, HeadLostError
from ..wire.events import EventKind
from ..wire.messages.client import FlushAllOutput, RecordEvent, ReleaseHold, ReportRayletFailure, SetHold, Stop
from ..wire.views import Hold, HoldKind, RayletAddress
from ..wire.worker import Worker
from .ray.call_gate import FORKED_CHILD
from .ray_driver import MAX_FLUSH_S, RayDriver

UNBLOCK_AFTER_LOSS_S = 5.0
UNBLOCK_AT_STOP_S = 0.5
CONNECTING_GRACE_S = 60.0  # ray.init must not lose its GCS
CONNECTED_GRACE_S = MAX_FLUSH_S + 2.0
GUEST_LEAVE_TIMEOUT_S = 15.0  # a client that is stopped or stuck must not hold up the others' recovery for long


class Role(Enum):
    """Only the owner's failure to connect says something of the cluster. A guest's ends that guest's session."""

    OWNER = auto()
    GUEST = auto()  # it uses the driver's raylet
    GUEST_WITH_NODE = auto()


class RaySession:
    """Ray's connect and shutdown can block for long, so they run on a thread of their own, in the order asked for."""

    def __init__(self, cluster: Requester, ray: RayDriver, role: Role = Role.OWNER) -> None:
        self._cluster = cluster
        self._ray = ray
        self._role = role
        self._pid = os.getpid()
        self._hold_name = f"ray-session-{os.urandom(8).hex()}"  # pids repeat among hosts
        self._worker = Worker("zoo_cluster-ray")
        self._changed = threading.Condition()

        # What the controller has said.
        self._offered: RayletAddress | None = None
        self._loss_reason: str | None = None
        self._end_reason: str | None = None

        # What the worker has done.
        self._is_set_up = False
        self._raylet: RayletAddress | None = None
        self.generation = 0  # of the last raylet that it connected to
        self.address_info: dict[str, Any] = {}
        self.last_error: Exception | None = None

        # What the user has asked for.
        self.is_unused = False  # it was connected for a program that has not called Ray yet
        self._is_handed_over = False
        self._is_renewing = False
        self._spared_thread: int | None = None

    @property
    def has_own_node(self) -> bool:
        return self._role is Role.GUEST_WITH_NODE

    @property
    def is_usable(self) -> bool:
        return self._refusal() is None

    @property
    def is_on_own_thread(self) -> bool:
        return self._worker.is_current_thread or self._ray.is_connecting_thread()

    @property
    def end_reason(self) -> str | None:
        return self._end_reason

    def start(self) -> None:
        """Starts the thread now, because Python starts none while it exits."""
        self._worker.start()

    def prepare(self) -> None:
        """Imports Ray in the background, while the nodes start."""
        if not self._is_set_up:
            self._worker.submit(self._set_up)

    def raylet_ready(self, raylet: RayletAddress) -> None:
        self._offered = raylet
        self._worker.submit(partial(self._follow, raylet))

    def raylet_lost(self, reason: str) -> None:
        self._loss_reason = reason
        self._offered = None
        self._worker.submit(partial(self._leave, UNBLOCK_AFTER_LOSS_S))

    def node_ended(self) -> None:
        what = "has ended" if self.generation else "cannot start"
        self.end(f"This client's node {what}: {self._loss_reason}")

    def end(self, reason: str, *, awaits_last_prints: bool = False) -> None:
        """Leaves Ray for good. The first reason stands."""
        if self._end_reason is not None:
            return
        self._end_reason = reason
        if awaits_last_prints:
            self._worker.submit(self._await_last_prints)
        self._worker.submit(partial(self._leave, UNBLOCK_AT_STOP_S))
        self._announce_change()  # last: a thread that waits in a signal handler may hold the lock

    def has_followed(self, generation: int) -> bool:
        """Whether it has connected to this generation's raylet or a later one. A client's own node counts its own."""
        return self.is_usable if self.has_own_node else self.generation >= generation

    def await_generation(self, generation: int, timeout_s: float) -> bool:
        """Returns `has_followed`, as soon as that is true or the session has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self.has_followed(generation) or self._end_reason, timeout_s)
        return self.has_followed(generation)

    def await_left(self, timeout_s: float) -> None:
        """Waits for the disconnect that `end` has begun."""
        has_left = threading.Event()
        self._worker.submit(has_left.set)
        has_left.wait(timeout_s)

    def hand_over(self) -> None:
        """Disconnects, and leaves connecting to the user's own ray.init(). A lost head still ends that session."""
        self._is_handed_over = True
        if self._raylet is not None:
            self._run_and_wait(self._disconnect)

    def reconnect(self) -> None:
        """Connects again after the user's own ray.shutdown()."""
        raylet = self._raylet
        if raylet is None or self._refusal() or self._ray.is_connected_to(raylet):
            return
        error = self._run_and_wait(partial(self._connect, raylet))
        if error:
            raise ClusterError(f"The driver cannot connect to Ray again: {describe_error(error)}")

    def renew(self, init_keywords: Mapping[str, Any]) -> None:
        """Ends the session, and connects with other keywords for `ray.init`. Later connects use them too."""
        error = self._run_and_wait(partial(self._renew, init_keywords))
        if error:
            raise ClusterError(f"The driver cannot connect to Ray again: {describe_error(error)}") from error

    def spare_current_thread(self) -> None:
        """The caller is about to wait for the session's end in a signal handler, perhaps from inside a Ray call."""
        self._spared_thread = threading.get_ident()

    def close(self) -> None:
        """Gives Ray back to the user. Until then, Ray calls tell why the cluster has ended."""
        self._worker.submit(partial(self._ray.tear_down, self._error_to_raise, threading.current_thread()))
        self._worker.stop()

    def join(self, timeout_s: float) -> bool:
        return self._worker.join(timeout_s)

    def _refusal(self) -> ClusterError | None:
        """Returns the error for a Ray call that is made now, if it must not go ahead."""
        if self._end_reason is not None:
            return ClusterError(self._end_reason)
        if self._is_renewing:
            return ClusterError("init() has ended the driver's Ray session, to connect with other arguments.")
        if self._raylet is not None and self._raylet is self._offered:
            return None
        if self._loss_reason is None:
            return ClusterError("The cluster is still starting.")
        return HeadLostError(
            f"The driver lost its Ray session ({self._loss_reason}). References and actor handles from before are "
            "invalid. Call wait_for_nodes(), then submit the work again."
        )

    def _before_ray_call(self) -> None:
        if self.is_on_own_thread:
            return
        self.is_unused = False
        if os.getpid() != self._pid:
            if self._ray.is_connected():  # by a ray.init() of its own: the inherited session is dropped at the fork
                return
            raise ClusterError(FORKED_CHILD)
        refusal = self._refusal()
        if refusal is None:
            if not self._ray.is_connected():
                self.reconnect()
            return
        user_connected_elsewhere = self._raylet is None and self._ray.is_connected()
        if not user_connected_elsewhere:
            raise refusal

    def _run_and_wait(self, work: Callable[[], None]) -> Exception | None:
        if self._end_reason is not None:  # its thread may be gone
            return ClusterError(self._end_reason)
        outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._worker.submit(lambda: outcome.put(self._attempt(work)))
        return outcome.get()

    def _announce_change(self) -> None:
        with self._changed:
            self._changed.notify_all()

    # The rest runs on the worker's thread.

    def _attempt(self, work: Callable[[], None]) -> Exception | None:
        try:
            work()
        except Exception as error:
            self.last_error = error
            return error
        return None

    def _set_up(self) -> None:
        if not self._is_set_up:
            self._is_set_up = True
            self._attempt(partial(self._ray.set_up, self._before_ray_call))
            if not self._is_handed_over:  # a script may yet set OMP_NUM_THREADS
                self._ray.import_ahead()

    def _is_obsolete(self, raylet: RayletAddress) -> bool:
        return self._offered is not raylet or self._end_reason is not None

    def _follow(self, raylet: RayletAddress) -> None:
        self._set_up()
        if self._is_obsolete(raylet) or not self._hold(raylet, CONNECTING_GRACE_S):
            return
        error = None
        if not self._is_handed_over:
            error = self._attempt(partial(self._connect, raylet))
        if error:
            self._report_failure(raylet, error)
            self._cluster.request(ReleaseHold(self._hold_name))
            return
        self._ray.advertise(raylet)
        self._raylet = raylet
        self._hold(raylet, CONNECTED_GRACE_S)
        if not self._is_handed_over:
            self._record_connect()
        self.generation = raylet.generation
        self._announce_change()

    def _record_connect(self) -> None:
        who = "the driver" if self._role is Role.OWNER else f"a client on {socket.gethostname()} (pid {self._pid})"
        self._cluster.request(RecordEvent(EventKind.DRIVER, f"{who} is connected to Ray"))

    def _hold(self, raylet: RayletAddress, stop_grace_s: float) -> bool:
        """Returns False if the raylet has been lost meanwhile."""
        leave_timeout_s = None if self._role is Role.OWNER else GUEST_LEAVE_TIMEOUT_S
        hold = Hold(
            self._hold_name, HoldKind.RAYLET, (raylet.node_id,), raylet.generation, stop_grace_s, leave_timeout_s
        )
        with suppress(ClusterError):
            self._cluster.request(SetHold(hold))
            return True
        return False

    def _connect(self, raylet: RayletAddress) -> None:
        if self._end_reason is not None:
            raise ClusterError("the cluster is stopping")
        if not self._ray.is_connected_to(raylet):
            self.address_info = self._ray.connect(raylet, partial(self._is_obsolete, raylet), self._error_to_raise)

    def _renew(self, init_keywords: Mapping[str, Any]) -> None:
        earlier, self._ray.init_keywords = self._ray.init_keywords, init_keywords
        raylet = self._raylet
        if raylet is None or self._is_obsolete(raylet) or not self._hold(raylet, CONNECTING_GRACE_S):
            raise ClusterError("its node went away meanwhile")
        self._is_renewing = True
        self._is_handed_over = False
        try:
            if self._is_on_our_raylet():
                self._ray.unblock_calls(self._error_to_raise, UNBLOCK_AFTER_LOSS_S, None)
            self._disconnect()
            self._connect(raylet)
        except Exception:
            self._ray.init_keywords = earlier  # or every later connect would fail too
            raise
        finally:
            self._is_renewing = False
            self._hold(raylet, CONNECTED_GRACE_S)

    def _report_failure(self, raylet: RayletAddress, error: Exception) -> None:
        if self._is_obsolete(raylet):
            return
        if self._role is not Role.OWNER:
            self.end(f"This client cannot connect to Ray: {describe_error(error)}")
        elif self.generation == 0:
            self._cluster.request(Stop(f"The driver cannot connect to Ray: {describe_error(error)}", failed=True))
        else:
            self._cluster.request(ReportRayletFailure(raylet.generation, describe_error(error)))

    def _await_last_prints(self) -> None:
        if self._raylet is not None:
            with suppress(ClusterError):
                self._ray.await_last_prints(lambda mark: self._cluster.request(FlushAllOutput(mark)))

    def _leave(self, unblock_timeout_s: float) -> None:
        if self._is_on_our_raylet():
            self._attempt(
                partial(self._ray.unblock_calls, self._error_to_raise, unblock_timeout_s, self._spared_thread)
            )
        self._attempt(self._disconnect)
        if not self._is_on_our_raylet():
            self._raylet = None
        self._cluster.request(ReleaseHold(self._hold_name))

    def _error_to_raise(self) -> ClusterError:
        return self._refusal() or ClusterError("The driver's Ray session has ended.")

    def _disconnect(self) -> None:
        if self._is_on_our_raylet():
            self._ray.disconnect(self._spared_thread)

    def _is_on_our_raylet(self) -> bool:
        return self._raylet is not None and self._ray.is_connected_to(self._raylet)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
