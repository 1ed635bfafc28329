"""The controller's port: it lets in those who know the secret, and bounds what anyone else can cost."""

import socket
import weakref
from collections.abc import Callable
from functools import partial

from ..wire import codec
from ..wire.acceptor import Acceptor
from ..wire.calls import Call
from ..wire.channel import Channel
from ..wire.codec import Plain
from ..wire.connection import Connection
from ..wire.event_loop import EventLoop
from ..wire.messages.agent import AgentHello
from ..wire.messages.task import TaskOffer

MAX_STRANGERS = 512
HANDSHAKE_TIMEOUT_S = 10.0
Greeting = TaskOffer | AgentHello | Call


class Listener:
    """Hands each connection to `on_greeting` with its first message. Until then its peer is a stranger."""

    def __init__(
        self,
        loop: EventLoop,
        port: socket.socket,
        secret: str,
        on_greeting: Callable[[Connection, Greeting], None],
    ) -> None:
        self._loop = loop
        self._secret = secret
        self._on_greeting = on_greeting
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._strangers: dict[Connection, float] = {}  # when each one connected, oldest first
        self._max_strangers = MAX_STRANGERS
        self._now = 0.0
        self._acceptor = Acceptor(loop, port, self._accept, on_failure=self._drop_oldest_stranger)

    def expect(self, callers: int) -> None:
        """Makes room for this many of our own tasks and agents to connect at once."""
        self._max_strangers = max(MAX_STRANGERS, callers)

    def tick(self, now: float) -> None:
        self._now = now
        while self._strangers and now - next(iter(self._strangers.values())) > HANDSHAKE_TIMEOUT_S:
            self._drop_oldest_stranger()

    def close(self) -> None:
        self._acceptor.close()
        for connection in list(self._connections):
            connection.close()

    def _accept(self, accepted: socket.socket) -> None:
        if len(self._strangers) >= self._max_strangers:
            self._drop_oldest_stranger()
        try:
            connection = Connection(self._loop, Channel(accepted, self._secret, caller=False))
        except OSError:
            accepted.close()
            return
        connection.on_message = partial(self._greet, connection)
        connection.on_close = partial(self._forget_stranger, connection)
        self._connections.add(connection)
        self._strangers[connection] = self._now

    def _greet(self, connection: Connection, encoded: Plain) -> None:
        self._forget_stranger(connection)
        self._on_greeting(connection, codec.decode(Greeting, encoded))

    def _forget_stranger(self, connection: Connection) -> None:
        self._strangers.pop(connection, None)

    def _drop_oldest_stranger(self) -> None:
        if self._strangers:
            oldest = next(iter(self._strangers))
            self._forget_stranger(oldest)
            oldest.close()
