"""JSON lines on a socket between two processes of one node."""

import json
import socket
import threading
from contextlib import suppress

from ..model.messages import Message


class Lines:
    def __init__(self, link: socket.socket) -> None:
        self.socket, self._partial, self._lock = link, b"", threading.Lock()

    def send(self, **message: object) -> None:
        with self._lock, suppress(OSError):  # a dead peer shows when the socket is next read
            self.socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def read(self) -> list[Message] | None:
        """What one read brings; None at the end."""
        try:
            data = self.socket.recv(2**18)
        except OSError:
            data = b""
        if not data:
            return None
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [json.loads(line) for line in lines]
