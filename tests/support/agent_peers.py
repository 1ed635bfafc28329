"""The other ends of an agent's links, on real sockets, for tests that start neither Ray nor Spark."""

import socket
import time

from zoo_cluster.wire import codec
from zoo_cluster.wire.channel import Channel

TIMEOUT_S = 20


def run_until(loop, condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true"
        loop.run_once(0.005)


class Peer:
    """One end of a Channel. It keeps the loop running while it waits."""

    def __init__(self, loop, connection, secret, *, caller):
        self._loop = loop
        self._unread = []
        self.channel = Channel(connection, secret, caller=caller)
        self.send = self.channel.send
        self.close = self.channel.close

    def poll(self):
        self.channel.flush()
        self._unread += self.channel.read()
        return self._unread

    def receive(self, expected):
        run_until(self._loop, lambda: self._unread or self.poll())
        return codec.decode(expected, self._unread.pop(0))

    def is_closed(self):
        try:
            self.poll()
        except ConnectionError:
            return True
        return False


class FakeController:
    """Listens on the loopback interface."""

    SECRET = "the cluster's secret"

    def __init__(self, loop):
        self._loop = loop
        self._peers = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.listener.setblocking(False)
        self.port = self.listener.getsockname()[1]

    def accept(self, secret=SECRET):
        count = len(self._peers)

        def has_accepted():
            try:
                connection, _ = self.listener.accept()
            except BlockingIOError:
                return False
            self._peers.append(Peer(self._loop, connection, secret, caller=False))
            return True

        run_until(self._loop, has_accepted)
        return self._peers[count]

    def close(self):
        self.listener.close()
        for peer in self._peers:
            peer.close()
