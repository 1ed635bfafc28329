"""The link between the agent and a runner: a child of the fork server, for work that can hang or crash.

It is the socket on which the fork was requested. So the runner needs no address, and the link's end tells of its death.
"""

import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ..wire import codec
from ..wire.channel import Channel
from ..wire.event_loop import EventLoop

# A Channel needs a secret. What keeps others out here is the mode of the node's folder, where the socket lies.
LOCAL_SECRET = "local"


class RunnerHandle:
    """The agent's end, which never blocks. After `close` neither callback is called."""

    def __init__(
        self,
        loop: EventLoop,
        link: socket.socket,
        expected: Any,
        on_message: Callable[[Any], None],
        on_exit: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._channel = Channel(link, LOCAL_SECRET, caller=False)
        self._expected = expected
        self._on_message = on_message
        self._on_exit = on_exit
        self._closed = False
        self._watch()

    def send(self, message: codec.Message) -> None:
        self._channel.send(message)
        self._watch()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.forget(self._channel.socket)
            self._channel.close()

    def _watch(self) -> None:
        self._loop.watch(self._channel.socket, self._on_ready, write=bool(self._channel.wire.outgoing))

    def _on_ready(self) -> None:
        try:
            self._channel.flush()
            messages = [codec.decode(self._expected, encoded) for encoded in self._channel.read()]
        except OSError:  # a runner that breaks the protocol is as good as dead
            self.close()
            self._on_exit()
            return
        self._watch()
        for message in messages:
            if not self._closed:
                self._on_message(message)


class RunnerLink:
    """The runner's end, which blocks. Any thread may send, and one may receive. The job comes before any `send`."""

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
