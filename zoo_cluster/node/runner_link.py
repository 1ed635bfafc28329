"""A runner's end of the link to its agent."""

import select
import socket
import threading
from collections import deque
from typing import Any

from ..wire import codec
from ..wire.channel import Channel

# A Channel needs a secret. What keeps others out here is the mode of the node's folder, where the socket lies.
LOCAL_SECRET = "local"


class RunnerLink:
    """Any thread may send, and one may receive. A runner receives its job before it sends anything."""

    def __init__(self, link: socket.socket) -> None:
        self._channel = Channel(link, LOCAL_SECRET, caller=True)  # the caller speaks first, as a ForkRequest needs
        self._channel.flush()
        self._lock = threading.Lock()
        self._unread: deque[codec.Plain] = deque()

    def send(self, message: codec.Message) -> None:
        """Blocks until the message is with the kernel. A dead agent shows in `receive`."""
        with self._lock:
            self._channel.send(message)
            while self._channel.wire.outgoing:
                self._wait_for(select.POLLOUT)
                self._channel.flush()

    def receive(self, expected: Any) -> Any:
        """Waits for a message of the expected type. Raises ConnectionError when the agent has closed the link."""
        while not self._unread:
            self._wait_for(select.POLLIN)
            with self._lock:
                self._unread.extend(self._channel.read())
        return codec.decode(expected, self._unread.popleft())

    def _wait_for(self, event: int) -> None:
        poller = select.poll()
        poller.register(self._channel.socket, event)
        poller.poll()
