"""The Ray session of a process that does not own the cluster, and so may neither stop it nor restart its nodes."""

import os
import socket
from contextlib import suppress
from typing import Any

from ..wire.calls import Request, Requester
from ..wire.errors import ClusterError, ClusterGone
from ..wire.views import RayletAddress
from .ray_driver import RayDriver
from .ray_session import RaySession, describe_error

LEAVE_TIMEOUT_S = 15.0  # a client that is stopped or stuck must not hold up the others' recovery for long


class _OutlivingRequester:
    """The session still has to leave Ray when nobody is left to tell."""

    def __init__(self, cluster: Requester) -> None:
        self._cluster = cluster

    def request(self, request: Request[Any]) -> Any:
        with suppress(ClusterGone):
            return self._cluster.request(request)
        return None


class AttachedSession(RaySession):
    def __init__(self, cluster: Requester, ray: RayDriver) -> None:
        super().__init__(_OutlivingRequester(cluster), ray)
        self._hold_name = f"ray-session-{os.urandom(8).hex()}"  # pids repeat among hosts
        self._leave_timeout_s = LEAVE_TIMEOUT_S
        self._subject = f"a client on {socket.gethostname()} (pid {os.getpid()})"

    @property
    def is_usable(self) -> bool:
        return self._refusal() is None

    @property
    def is_on_own_thread(self) -> bool:
        return self._worker.is_current_thread

    @property
    def end_reason(self) -> str | None:
        return self._end_reason

    def end(self, reason: str, *, awaits_last_prints: bool = False) -> None:
        """Leaves Ray for good. The first reason stands."""
        if self._end_reason is None:
            self._end(reason, awaits_last_prints)

    def node_ended(self) -> None:
        what = "has ended" if self.generation else "cannot start"
        self.end(f"This client's node {what}: {self._loss_reason}")

    def await_generation(self, generation: int, timeout_s: float) -> bool:
        """Returns whether it is connected to the raylet that it was last offered. Its own has other generations."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_usable or self._end_reason, timeout_s)
        if self._end_reason is not None:
            raise ClusterError(self._end_reason)
        return self.is_usable

    def _report_failure(self, raylet: RayletAddress, error: Exception) -> None:
        if not self._is_obsolete(raylet):
            self.end(f"This client cannot connect to Ray: {describe_error(error)}")
