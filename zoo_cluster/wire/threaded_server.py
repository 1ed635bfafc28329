"""Servers whose idle callers cost no thread. One of them is behind each port that carries streams.

Anyone on the network can connect to a port and say nothing. So one thread for each port accepts, and watches the
callers that wait. A caller gets a thread of its own only when there is work for it: here at its first byte, and in
`stream.py` once it has proved that it knows the secret. `relay.py` needs no such thread at all.
"""

import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .acceptor import Acceptor, hang_up
from .event_loop import EventLoop
from .relay import Relay

CLOSE_TIMEOUT_S = 1.0
IDLE_TURN_S = 3600
Handler = Callable[[socket.socket], None]


class Server(ABC):
    """A port, and the thread that accepts on it. It owns every connection until `_drop`, and `close` ends them all.

    A *stranger* is a caller that has not been passed to `trust`. Beyond `max_strangers` a new one ends the oldest, so
    they cannot use up the process's descriptors. They have no deadline: one of ours may be paused for minutes.
    """

    def __init__(self, listener: socket.socket, name: str, max_strangers: int = 128) -> None:
        self.port: int = listener.getsockname()[1]
        self._name = name
        self._max_strangers = max_strangers
        self._connections: set[socket.socket] = set()
        self._strangers: dict[socket.socket, None] = {}  # oldest first
        self._watched: set[socket.socket] = set()  # those that have no thread yet
        self._relays: set[Relay] = set()
        self._is_closed = False
        self._closing = threading.Lock()
        self._loop = EventLoop()
        self._acceptor = Acceptor(self._loop, listener, self._accept, on_failure=self._end_oldest_stranger)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def trust(self, connection: socket.socket) -> None:
        """Says that this caller is never to be ended to make room. Any thread may call it."""
        self._strangers.pop(connection, None)

    def relay(self, near: socket.socket, far: socket.socket) -> None:
        """Takes two connections over, copies between them until both have ended, and closes them. For any thread."""
        with self._closing:
            if self._is_closed:
                self._drop(near)
                far.close()
            else:
                self._loop.post(partial(self._start_relay, near, far))

    def close(self) -> None:
        """Closes the port and ends every connection. Handlers that still run meet an OSError."""
        self._is_closed = True
        if self._thread.ident is None:
            self._acceptor.close()
            self._loop.close()
        else:
            self._loop.post(lambda: None)
            self._thread.join(CLOSE_TIMEOUT_S)

    @abstractmethod
    def _greet(self, connection: socket.socket) -> None:
        """Takes a new connection, on the server's thread. It must not block."""

    def _run(self) -> None:
        while not self._is_closed:
            self._loop.run_once(IDLE_TURN_S)
        self._release()

    def _release(self) -> None:
        self._acceptor.close()
        for connection in list(self._connections):
            hang_up(connection)
        for connection in list(self._watched):
            self._drop(connection)
        with self._closing:  # no relay is posted after this turn
            self._loop.run_once(0)
        for relay in list(self._relays):
            relay.close()
        self._loop.close()

    def _accept(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        if len(self._strangers) >= self._max_strangers:
            self._end_oldest_stranger()
        self._connections.add(connection)
        self._strangers[connection] = None
        self._greet(connection)

    def _end_oldest_stranger(self) -> None:
        """Only hangs up. Whoever reads the connection then finds it ended, and drops it."""
        for oldest in list(self._strangers)[:1]:
            self._strangers.pop(oldest, None)
            hang_up(oldest)

    def _watch(self, connection: socket.socket, on_ready: Callable[[], None]) -> None:
        """Calls `on_ready` whenever the caller has sent something, until it gets a thread or is dropped."""
        self._watched.add(connection)
        self._loop.watch(connection, on_ready)

    def _unwatch(self, connection: socket.socket) -> None:
        if connection in self._watched:
            self._watched.remove(connection)
            self._loop.forget(connection)

    def _start_relay(self, near: socket.socket, far: socket.socket) -> None:
        self._connections.discard(near)
        self._relays.add(Relay(self._loop, near, far, on_end=self._relays.discard))

    def _give_thread(self, connection: socket.socket, work: Callable[[], None]) -> None:
        """Runs `work` on a new thread, and then drops the connection. An OSError ends only that connection."""

        def serve() -> None:
            try:
                with suppress(OSError):
                    work()
            finally:
                self._drop(connection)

        self._unwatch(connection)
        try:
            threading.Thread(target=serve, name=self._name, daemon=True).start()
        except RuntimeError:  # no thread is left, for now
            self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        self._unwatch(connection)
        self._strangers.pop(connection, None)
        self._connections.discard(connection)
        connection.close()


class ThreadedServer(Server):
    """Calls `handle` on a thread with each connection that has sent something, and closes that afterwards.

    It is for protocols in which the caller speaks first, such as HTTP.
    """

    def __init__(self, listener: socket.socket, handle: Handler, name: str, max_strangers: int = 128) -> None:
        super().__init__(listener, name, max_strangers)
        self._handle = handle

    def _greet(self, connection: socket.socket) -> None:
        self._watch(connection, partial(self._hear, connection))

    def _hear(self, connection: socket.socket) -> None:
        with suppress(OSError):
            if connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                self._give_thread(connection, partial(self._handle, connection))
                return
        self._drop(connection)
