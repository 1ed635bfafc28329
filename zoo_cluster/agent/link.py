"""The agent's link to the driver. The driver's kernel vouches for it, so a paused driver keeps its cluster."""

import errno
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from ..model.messages import Message, Plan
from ..system import network
from ..system.channel import Channel, ProtocolError
from ..system.loop import Loop

DOUBT = 2.2  # keep-alive probes go out every second
RETRY = 0.5
UNANSWERED = 48 * 2**10  # fits the driver's receive buffer, so that its kernel goes on answering


class Link:
    def __init__(self, loop: Loop, plan: Plan, hello: Callable[[], Message], on_message: Callable[[Message], None]):
        self._loop, self._plan, self._hello, self._on_message = loop, plan, hello, on_message
        self._channel: Channel | None = None
        self._attempt: Channel | None = None  # a second link, tried while the first is in doubt
        self._attempt_connected = False
        self._attempted, self._contact, self._answered = 0.0, time.monotonic(), 0
        self.verdict: str | None = None

    @property
    def has_room(self) -> bool:
        return self._channel is not None and self._channel.wire.bytes_sent - self._answered < UNANSWERED

    def send(self, message: Message) -> None:
        if self._channel:
            self._channel.send(message)
            self._watch(self._channel)

    def flush(self, timeout: float) -> None:
        if self._channel:
            with suppress(OSError):
                self._channel.drain(timeout)

    def tick(self, now: float) -> float:
        """Returns how soon it must be called again."""
        silence = network.silence(self._channel.socket) if self._channel else float("inf")
        self._contact = max(self._contact, now - silence)
        if silence < DOUBT:
            return min(1.0, self._plan["lease"] / 4)
        if self._attempt and self._attempt_connected:
            self._contact = max(self._contact, now - network.silence(self._attempt.socket))
        if self._attempt and now - (self._contact if self._attempt_connected else self._attempted) > DOUBT:
            self._close(self._attempt)
        if now - self._contact > self._plan["lease"] - 0.3:
            self.verdict = f"the driver was silent for the whole lease of {self._plan['lease']:g} s"
        elif self._attempt is None and now - self._attempted > 0.02:
            self._call(now)
        return 0.05 if self._attempt is None else 0.1

    def _call(self, now: float) -> None:
        self._attempted, self._attempt_connected = now, False
        try:
            link = network.begin_connect(self._plan["hosts"][0], self._plan["port"])
        except OSError as error:
            self._judge(error.errno)
            return
        network.keep_alive(link, self._plan["lease"])
        self._attempt = Channel(link, self._plan["secret"], caller=True)
        self._watch(self._attempt)

    def _judge(self, code: int | None) -> None:
        if code == errno.ECONNREFUSED:
            self.verdict = "the driver has ended"
        else:
            self._attempted += RETRY

    def _watch(self, channel: Channel) -> None:
        self._loop.watch(channel.socket, lambda: self._ready(channel), write=bool(channel.wire.outgoing))

    def _ready(self, channel: Channel) -> None:
        if channel is self._attempt and not self._attempt_connected:
            if code := channel.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._close(channel)
                self._judge(code)
                return
            self._attempt_connected = True
        try:
            channel.flush()
            messages = channel.read()
        except OSError as error:
            if isinstance(error, ProtocolError) and channel is self._attempt:
                self.verdict = "another program has the driver's port"
            self._close(channel)
            return
        self._watch(channel)
        if channel is self._attempt and channel.wire.authenticated:
            old, self._channel, self._attempt, self._answered = self._channel, channel, None, 0
            self.send(self._hello())
            if old:
                self._close(old)
        for message in messages:
            if message["type"] == "ack":
                self._answered = message["bytes"]
            else:
                self._on_message(message)

    def _close(self, channel: Channel) -> None:
        self._loop.forget(channel.socket)
        channel.close()
        if channel is self._attempt:
            self._attempt = None
        if channel is self._channel:
            self._channel = None
