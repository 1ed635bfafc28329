"""One authenticated connection to a server of files, which carries messages and raw bytes in turn."""

import select
import socket
from typing import Any

from ..wire import network
from ..wire.channel import Channel
from ..wire.codec import Message

SILENCE_LIMIT_S = 120.0


class Connection:
    """Its calls block for as long as the peer's kernel answers, because a disk or a paused driver may take long.

    A side sends raw bytes only when the other has read every message, since a Channel reads ahead.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.socket = channel.socket
        self.socket.setblocking(True)
        network.keep_alive(self.socket, SILENCE_LIMIT_S)

    def send(self, message: Message) -> None:
        self._channel.send(message)

    def receive(self, expected: Any) -> Any:
        return self._channel.receive(expected, None)

    def has_news(self) -> bool:
        """Whether the peer has sent something, or has hung up."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(0))

    def receive_into(self, buffer: memoryview) -> None:
        """Fills the buffer. It asks for all at once, so that a busy Python thread seldom holds it up."""
        while len(buffer):
            count = self.socket.recv_into(buffer, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionError("the connection ended in the middle of a file")
            buffer = buffer[count:]

    def close(self) -> None:
        self._channel.close()
