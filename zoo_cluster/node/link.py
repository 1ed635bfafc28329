"""The agent's link to the controller, and its lease. The driver's kernel vouches for the controller.

A refused connection means that the controller is dead, and so does `lease_ttl` without any answer at the level of
TCP. No message of the controller's is needed, so one that is suspended keeps its cluster. For that its receive buffer
must never fill, so the agent limits the routine bytes that the controller has not acknowledged.
"""

import errno
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ..wire import codec, network
from ..wire.calls import Call
from ..wire.channel import Channel
from ..wire.event_loop import EventLoop
from ..wire.messages.agent import (
    Acknowledge,
    AgentHello,
    Certificate,
    HadoopTokens,
    SetDesiredState,
    StopAgent,
    ToAgent,
)
from ..wire.specs import ClusterSpec

DOUBT_AFTER_S = 2.2  # keep-alive probes go out every second
LEASE_MARGIN_S = 0.3  # the node is gone by the time that the controller gives it up
CHECK_INTERVAL_S = 0.25
CHECK_INTERVAL_IN_DOUBT_S = 0.05
MIN_ATTEMPT_INTERVAL_S = 0.02
RETRY_DELAY_S = 0.5
MAX_UNACKNOWLEDGED_BYTES = 48 * 2**10  # fits the driver's receive buffer, so that its kernel goes on answering

Instruction = SetDesiredState | StopAgent | Certificate | HadoopTokens | Call


@dataclass
class _Attempt:
    """A connection whose peer has not yet proved itself."""

    channel: Channel
    begun_at: float
    is_connected: bool = False


class Link:
    """Keeps a connection to the controller. While that is missing or silent, it tries another beside it.

    Each new connection begins with `make_hello()`. `on_lost` is called once, when the driver has ended or the lease
    has run out. What is sent without a connection is dropped.
    """

    def __init__(
        self,
        loop: EventLoop,
        cluster: ClusterSpec,
        make_hello: Callable[[], AgentHello],
        on_message: Callable[[Instruction], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._loop = loop
        self._cluster = cluster
        self._make_hello = make_hello
        self._on_message = on_message
        self._on_lost = on_lost
        self._channel: Channel | None = None
        self._attempt: _Attempt | None = None
        self._next_attempt_at = 0.0
        self._last_contact_at = 0.0
        self._acknowledged_bytes = 0
        self._is_started = False
        self.is_lost = False

    def start(self) -> None:
        """Begins to connect, and starts the lease. A second call does nothing."""
        if not self._is_started:
            self._is_started = True
            self._last_contact_at = time.monotonic()
            self._check_periodically()

    @property
    def has_room(self) -> bool:
        """Whether the controller keeps up. Routine messages are left out while it does not."""
        if self._channel is None:
            return False
        return self._channel.wire.bytes_sent - self._acknowledged_bytes < MAX_UNACKNOWLEDGED_BYTES

    def send(self, message: codec.Message) -> None:
        if self._channel:
            self._channel.send(message)
            self._watch(self._channel)

    def flush(self, timeout_s: float) -> None:
        """Blocks until all that was sent is with the kernel, unless nobody is left to read it."""
        if self._channel and not self.is_lost:
            with suppress(OSError):
                self._channel.drain(timeout_s)

    def _check_periodically(self) -> None:
        if self.is_lost:
            return
        now = time.monotonic()
        if self._channel and self._note_contact(self._channel, now) < DOUBT_AFTER_S:
            interval_s = min(CHECK_INTERVAL_S, self._cluster.lease_ttl / 4)
        else:
            self._reconnect(now)
            interval_s = CHECK_INTERVAL_IN_DOUBT_S
        self._loop.call_later(interval_s, self._check_periodically)

    def _note_contact(self, channel: Channel, now: float) -> float:
        """Renews the lease from the last answer of the peer's kernel. Returns the age of that answer."""
        silence_s = network.silence(channel.socket)
        self._last_contact_at = max(self._last_contact_at, now - silence_s)
        return silence_s

    def _reconnect(self, now: float) -> None:
        if self._attempt:
            self._drop_if_silent(self._attempt, now)
        lease_s = self._cluster.lease_ttl
        if now - self._last_contact_at > lease_s - LEASE_MARGIN_S:
            self._give_up(f"the driver was silent for the whole lease of {lease_s:g} s")
        elif self._attempt is None and now >= self._next_attempt_at:
            self._begin_attempt(now)

    def _drop_if_silent(self, attempt: _Attempt, now: float) -> None:
        silent_since = attempt.begun_at
        if attempt.is_connected:
            self._note_contact(attempt.channel, now)
            silent_since = self._last_contact_at
        if now - silent_since > DOUBT_AFTER_S:
            self._close(attempt.channel)

    def _begin_attempt(self, now: float) -> None:
        self._next_attempt_at = now + MIN_ATTEMPT_INTERVAL_S
        try:
            connection = network.begin_connect(self._cluster.driver_hosts[0], self._cluster.driver_port)
        except OSError as error:
            self._on_connect_error(error.errno, now)
            return
        network.keep_alive(connection, self._cluster.lease_ttl)
        self._attempt = _Attempt(Channel(connection, self._cluster.secret, caller=True), begun_at=now)
        self._watch(self._attempt.channel)

    def _on_connect_error(self, code: int | None, begun_at: float) -> None:
        if code == errno.ECONNREFUSED:
            self._give_up("the driver has ended")
        else:
            self._next_attempt_at = begun_at + RETRY_DELAY_S

    def _give_up(self, reason: str) -> None:
        if not self.is_lost:
            self.is_lost = True
            self._on_lost(reason)

    def _watch(self, channel: Channel) -> None:
        self._loop.watch(channel.socket, partial(self._on_ready, channel), write=bool(channel.wire.outgoing))

    def _on_ready(self, channel: Channel) -> None:
        if self._attempt and channel is self._attempt.channel:
            self._continue_attempt(self._attempt)
            return
        try:
            arrived = self._exchange(channel)
        except OSError:
            self._close(channel)
            self._reconnect(time.monotonic())  # at once: a refusal is how we learn that the driver has ended
            return
        self._deliver(arrived)

    def _continue_attempt(self, attempt: _Attempt) -> None:
        channel = attempt.channel
        if not attempt.is_connected:
            code = channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                self._close(channel)
                self._on_connect_error(code, attempt.begun_at)
                return
            attempt.is_connected = True
        try:
            arrived = self._exchange(channel)
        except OSError as error:
            self._close(channel)
            if isinstance(error, codec.ProtocolError):
                self._give_up("another program has the driver's port")
            return
        if channel.wire.authenticated:
            self._switch_to(channel)
            self._deliver(arrived)

    def _exchange(self, channel: Channel) -> list[codec.Plain]:
        channel.flush()
        arrived = channel.read()
        self._watch(channel)
        return arrived

    def _switch_to(self, channel: Channel) -> None:
        previous = self._channel
        self._channel = channel
        self._attempt = None
        self._acknowledged_bytes = 0
        self._note_contact(channel, time.monotonic())
        self.send(self._make_hello())
        if previous:
            self._close(previous)

    def _deliver(self, arrived: list[codec.Plain]) -> None:
        for encoded in arrived:
            message: ToAgent = codec.decode(ToAgent, encoded)
            if isinstance(message, Acknowledge):
                self._acknowledged_bytes = message.received_bytes
            else:
                self._on_message(message)

    def _close(self, channel: Channel) -> None:
        self._loop.forget(channel.socket)
        channel.close()
        if channel is self._channel:
            self._channel = None
        else:
            self._attempt = None
