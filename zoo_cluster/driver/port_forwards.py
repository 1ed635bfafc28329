"""The ports that `forward()` has opened on the driver, each to a port on a node's loopback."""

import socket
import threading
from contextlib import suppress

from ..wire import network, tunnel
from ..wire.calls import Requester
from ..wire.errors import ClusterError
from ..wire.events import EventKind
from ..wire.messages import client as api
from ..wire.views import NodeView
from .forwarder import Forwarder, Target

MAX_HANDSHAKES = 16  # a node ends the oldest connections when too many have not yet proved themselves


class PortForwards:
    """Keeps one forward for each port and rank, until `close`."""

    def __init__(self, cluster: Requester, secret: str) -> None:
        self._cluster = cluster
        self._secret = secret
        self._forwards: dict[tuple[int, int | None], _PortForward] = {}
        self._lock = threading.RLock()  # a signal handler may stop the cluster during `open`
        self._is_closed = False

    def open(self, port: int, rank: int | None) -> str:
        """Returns the address on the driver. A `rank` of None stands for the head."""
        with self._lock:
            if self._is_closed:
                raise ClusterError("The cluster has stopped, so no port can be forwarded.")
            if (port, rank) not in self._forwards:
                forward = _PortForward(self._cluster, self._secret, port, rank)
                self._forwards[port, rank] = forward
                forward.forwarder.start()
            return self._forwards[port, rank].forwarder.address

    def node_ended(self, node: NodeView) -> None:
        target = _tunnel_server_of(node)
        if target is None:
            return
        for forward in self._forwards.copy().values():
            forward.forwarder.disconnect(target)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for forward in self._forwards.values():
                forward.forwarder.close()


class _PortForward:
    """Tunnels each connection to the node that has the rank at that moment."""

    def __init__(self, cluster: Requester, secret: str, port: int, rank: int | None) -> None:
        self._cluster = cluster
        self._secret = secret
        self._port = port
        self._rank = rank
        self._handshakes = threading.Semaphore(MAX_HANDSHAKES)
        self._last_failure: str | None = None
        self.forwarder = Forwarder(self._find_tunnel_server, self._connect)

    def _find_tunnel_server(self) -> Target | None:
        try:
            nodes = self._cluster.request(api.ListNodes())
        except ClusterError:
            return None
        for node in nodes:
            is_wanted = node.is_head if self._rank is None else node.rank == self._rank
            if is_wanted and node.ray:
                return _tunnel_server_of(node)
        self._report_failure("it does not run now")
        return None

    def _connect(self, tunnel_server: Target) -> socket.socket:
        try:
            with self._handshakes:
                connection = tunnel.open_tunnel(tunnel_server, self._secret, self._port)
        except OSError as error:
            self._report_failure(str(error))
            raise
        self._last_failure = None
        return connection

    def _report_failure(self, cause: str) -> None:
        """The caller sees only that its connection ends. One that keeps trying makes one event."""
        if cause == self._last_failure:
            return
        self._last_failure = cause
        node = "the head" if self._rank is None else f"node {self._rank}"
        message = f"a connection to {self.forwarder.address} was not forwarded to {node}: {cause}"
        with suppress(ClusterError):
            self._cluster.request(api.RecordEvent(EventKind.WARNING, message))


def _tunnel_server_of(node: NodeView) -> Target | None:
    if node.ray is None:
        return None
    return network.split(node.ray.block_store_address)
