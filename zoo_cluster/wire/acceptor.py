"""Accepts connections on an event loop. Every server of this package uses it.

Our peers learn of this process's death from its sockets. A child that the user forks would keep those open, and its
kernel would go on answering for them, so the child closes its copies at once.
"""

import os
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress

from .event_loop import EventLoop

ACCEPTS_PER_TURN = 64
RETRY_DELAY_S = 0.05
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)


def close_in_forks(listener: socket.socket) -> None:
    _sockets.add(listener)


class Acceptor:
    """Hands each new connection to `on_connection`. Only `close` ends it: a failed accept is tried again.

    `on_failure` may make room, because the usual cause is that the process has no descriptor left.
    """

    def __init__(
        self,
        loop: EventLoop,
        listener: socket.socket,
        on_connection: Callable[[socket.socket], None],
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        self._loop = loop
        self._listener = listener
        self._on_connection = on_connection
        self._on_failure = on_failure
        listener.setblocking(False)
        close_in_forks(listener)
        self._listen()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.watch(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:
                # The listener stays readable, so watching it now would spin.
                self._loop.forget(self._listener)
                self._loop.call_later(RETRY_DELAY_S, self._listen)
                self._on_failure()
                return
            _sockets.add(connection)
            self._on_connection(connection)

    def close(self) -> None:
        self._loop.forget(self._listener)
        hang_up(self._listener)
        self._listener.close()


def hang_up(connection: socket.socket) -> None:
    """Ends a connection, even if another thread waits on it or a forked child holds a copy."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
