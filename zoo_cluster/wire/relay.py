"""Copies bytes both ways between two connections, for the driver's forwarders and for a node's tunnels and tools.

A relay lives on an event loop, so one that is idle costs two descriptors and no thread. Each direction holds at most
one chunk: while that cannot be sent, its source is not read, and TCP slows the sender down.
"""

import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from . import tls
from .acceptor import hang_up
from .event_loop import EventLoop

CHUNK_BYTES = 2**18
CHUNKS_PER_TURN = 8  # then the loop's other connections get theirs
IDLE_TURN_S = 3600


@dataclass
class _Direction:
    source: socket.socket
    target: socket.socket
    unsent: bytes | memoryview = b""
    is_over: bool = False

    def copy(self) -> None:
        """Copies what it can without waiting. Raises OSError if the source has failed."""
        with suppress(BlockingIOError):
            for _ in range(CHUNKS_PER_TURN):
                if self.is_over:
                    return
                self.unsent = self.unsent or memoryview(self.source.recv(CHUNK_BYTES))
                self._pass_on()

    def _pass_on(self) -> None:
        try:
            if self.unsent:
                self.unsent = self.unsent[self.target.send(self.unsent, socket.MSG_NOSIGNAL) :] or b""
            else:
                self.is_over = True
                self.target.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            raise
        except OSError:
            # The other direction sees that failure too, once it has passed on the target's last bytes.
            self.unsent = b""
            self.is_over = True


class Relay:
    """Joins two connections until both have ended their side, or one has failed. It then closes them.

    One that has finished sending still gets all that the other sends, however long that takes.
    All its methods belong to the loop's thread. To end it from another, hang up either connection.
    """

    def __init__(
        self, loop: EventLoop, near: socket.socket, far: socket.socket, on_end: Callable[["Relay"], object]
    ) -> None:
        self._loop = loop
        self._on_end = on_end
        self._outward = _Direction(near, far)
        self._inward = _Direction(far, near)
        for connection in (near, far):
            connection.setblocking(False)
            if connection.family != socket.AF_UNIX:  # the two ends have decided already what is worth a packet
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for direction in (self._outward, self._inward):
            if tls.has_unread(direction.source):  # it came with the end of a tunnel's handshake
                with suppress(OSError):
                    direction.unsent = memoryview(direction.source.recv(CHUNK_BYTES))
        self._watch()

    def close(self) -> None:
        for connection in (self._outward.source, self._inward.source):
            self._loop.forget(connection)
            hang_up(connection)
            connection.close()
        self._on_end(self)

    def _watch(self) -> None:
        for reading, writing in ((self._outward, self._inward), (self._inward, self._outward)):
            wants_bytes = not (reading.is_over or reading.unsent)
            if wants_bytes or writing.unsent:
                self._loop.watch(reading.source, self._copy, read=wants_bytes, write=bool(writing.unsent))
            else:  # epoll reports a connection that has ended even when it is asked for nothing
                self._loop.forget(reading.source)

    def _copy(self) -> None:
        try:
            self._outward.copy()
            self._inward.copy()
        except OSError:
            self.close()
            return
        if self._outward.is_over and self._inward.is_over:
            self.close()
        else:
            self._watch()


def relay(near: socket.socket, far: socket.socket) -> None:
    """Runs one Relay to its end on this thread. The caller then closes both connections."""
    ended: list[Relay] = []
    with closing(EventLoop()) as loop:
        Relay(loop, near.dup(), far.dup(), ended.append)
        while not ended:
            loop.run_once(IDLE_TURN_S)
