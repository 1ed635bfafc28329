"""Finds out whether the driver can reach an agent's host. Ray needs links both ways, and would only hang without."""

import os
import socket
from typing import NamedTuple

from ..wire import network
from ..wire.event_loop import EventLoop
from .core.effects import ProbeAgent
from .core.observations import Observations

PROBE_TIMEOUT_S = 5.0


class _Probe(NamedTuple):
    target: ProbeAgent
    deadline: float


class Probes:
    """Connects without blocking, and tells the core the outcome."""

    def __init__(self, loop: EventLoop, observe: Observations) -> None:
        self._loop = loop
        self._observe = observe
        self._pending: dict[socket.socket, _Probe] = {}

    def start(self, target: ProbeAgent, now: float) -> None:
        try:
            attempt = network.begin_connect(target.ip, target.port)
        except OSError as error:
            self._report_failure(target, str(error.strerror))
            return
        self._pending[attempt] = _Probe(target, now + PROBE_TIMEOUT_S)
        self._loop.watch(attempt, lambda: self._on_ready(attempt), write=True)

    def tick(self, now: float) -> None:
        overdue = [attempt for attempt, probe in self._pending.items() if now > probe.deadline]
        for attempt in overdue:
            self._report_failure(self._finish(attempt), "no answer")

    def close(self) -> None:
        for attempt in list(self._pending):
            self._finish(attempt)

    def _on_ready(self, attempt: socket.socket) -> None:
        error_code = attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        target = self._finish(attempt)
        if error_code:
            self._report_failure(target, os.strerror(error_code))
        else:
            self._observe.probe_ended(target.node_id, None)

    def _finish(self, attempt: socket.socket) -> ProbeAgent:
        self._loop.forget(attempt)
        attempt.close()
        return self._pending.pop(attempt).target

    def _report_failure(self, target: ProbeAgent, cause: str) -> None:
        address = network.join(target.ip, target.port)
        error = f"the driver cannot reach it at {address} ({cause}). {network.FIREWALL}"
        self._observe.probe_ended(target.node_id, error)
