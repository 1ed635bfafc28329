"""A TCP server with a thread for each connection, for handlers that block."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from .acceptor import Acceptor, hang_up
from .event_loop import EventLoop

CLOSE_TIMEOUT_S = 1.0
Handler = Callable[[socket.socket], None]


class ThreadedServer:
    """Calls `handle` with each connection, and closes that afterwards. An OSError ends only its own connection.

    With `max_strangers` connections that have not been passed to `trust`, a new one ends the oldest of those.
    """

    def __init__(self, listener: socket.socket, handle: Handler, name: str, max_strangers: int = 128) -> None:
        self.port: int = listener.getsockname()[1]
        self._handle = handle
        self._name = name
        self._max_strangers = max_strangers
        self._connections: set[socket.socket] = set()
        self._strangers: dict[socket.socket, None] = {}  # oldest first
        self._closed = False
        self._loop = EventLoop()
        self._acceptor = Acceptor(self._loop, listener, self._start_handler)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def trust(self, connection: socket.socket) -> None:
        """A handler calls this once its peer has proved itself."""
        self._strangers.pop(connection, None)

    def close(self) -> None:
        """Closes the port and ends every connection."""
        self._closed = True
        if self._thread.ident is None:
            self._release()
        else:
            self._loop.post(lambda: None)
            self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while not self._closed:
            self._loop.run_once(3600)
        self._release()

    def _release(self) -> None:
        self._acceptor.close()
        self._loop.close()
        for connection in list(self._connections):
            hang_up(connection)

    def _start_handler(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connections.add(connection)
        self._strangers[connection] = None
        for oldest in list(self._strangers)[: -self._max_strangers]:
            hang_up(oldest)
        try:
            threading.Thread(target=self._serve, args=[connection], name=self._name, daemon=True).start()
        except RuntimeError:  # no thread is left, for now
            self._drop(connection)

    def _serve(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError):
                self._handle(connection)
        finally:
            self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        self._strangers.pop(connection, None)
        self._connections.discard(connection)
        connection.close()
