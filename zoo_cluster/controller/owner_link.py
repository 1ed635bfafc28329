"""The controller's link to the process that owns the cluster.

The owner may not read for any length of time, because its user holds the GIL or has suspended it. So events and logs
are sent only while nothing else waits to be sent, and what it has missed stays in the controller's bounded logs.
"""

import fcntl
import os
import socket
import termios
from collections.abc import Callable

from ..wire import codec
from ..wire.calls import Call
from ..wire.channel import Channel
from ..wire.codec import Plain
from ..wire.connection import Connection
from ..wire.event_loop import EventLoop
from ..wire.messages import owner as messages
from .clients import Client
from .event_log import EventLog
from .requests import RequestHandler

EVENTS_PER_MESSAGE = 100
ALIVE_CHECK_INTERVAL_S = 1.0


class OwnerLink:
    """Carries orders to the owner's launcher, and passes its calls on as those of any client. Nothing blocks."""

    def __init__(
        self,
        loop: EventLoop,
        link: socket.socket,
        owner_pid: int,
        requests: RequestHandler,
        on_launcher_event: Callable[[messages.LauncherEvent], None],
    ) -> None:
        self._loop = loop
        self._owner_pid = owner_pid
        self._requests = requests
        self._on_launcher_event = on_launcher_event
        self._connection = Connection(loop, Channel(link, messages.LINK_SECRET, caller=False))
        self._connection.channel.wire.max_frame = messages.MAX_MESSAGE_BYTES
        self._connection.on_message = self._on_message
        self._client = Client(self._connection)
        self._sent_events = 0
        self._unread_at: float | None = None

    @property
    def is_gone(self) -> bool:
        """Also asks for the parent: native code may have forked a child that keeps the owner's socket open."""
        return self._connection.closed or os.getppid() != self._owner_pid

    def measure_absence(self, now: float) -> float:
        """Returns the seconds since the last call if the owner had something to read at both, and otherwise 0."""
        earlier = self._unread_at
        self._unread_at = now if self._has_unread_bytes else None
        return 0 if earlier is None or self._unread_at is None else now - earlier

    def forget(self) -> None:
        """Lets go of the holds of an owner that is gone."""
        self._requests.forget(self._client)

    def order(self, order: messages.LauncherOrder) -> None:
        self._connection.send(order)

    def send_new_events(self, events: EventLog) -> None:
        if self._sent_events == events.count or self._is_behind:
            return
        new = events.since(self._sent_events)
        self._sent_events = events.count
        for start in range(0, len(new), EVENTS_PER_MESSAGE):
            self._connection.send(messages.NewEvents(new[start : start + EVENTS_PER_MESSAGE], events.count))

    def send_patiently(self, keepsake: messages.Keepsake) -> None:
        """For the end, when there is nothing left to manage: it waits for as long as the owner lives."""
        self._connection.send(keepsake)
        self.await_sent()

    def await_sent(self) -> None:
        while self._is_behind and not self.is_gone:
            self._loop.run_once(ALIVE_CHECK_INTERVAL_S)

    @property
    def _is_behind(self) -> bool:
        wire = self._connection.channel.wire
        return bool(wire.outgoing) or not wire.authenticated

    @property
    def _has_unread_bytes(self) -> bool:
        """A Unix socket counts them against their sender."""
        if self._connection.closed:
            return False
        return any(fcntl.ioctl(self._connection.channel.socket, termios.TIOCOUTQ, bytes(4)))

    def _on_message(self, encoded: Plain) -> None:
        message: Call | messages.LauncherEvent = codec.decode(Call | messages.LauncherEvent, encoded)
        if isinstance(message, Call):
            self._requests.handle(self._client, message)
        else:
            self._on_launcher_event(message)
