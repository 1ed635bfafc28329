"""A port on the driver's loopback that leads to a port elsewhere."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from ..node import block_store
from ..wire import network
from ..wire.acceptor import hang_up
from ..wire.calls import Requester
from ..wire.errors import ClusterError
from ..wire.events import EventKind
from ..wire.messages import client as api
from ..wire.relay import relay
from ..wire.threaded_server import ThreadedServer
from ..wire.views import NodeView

CONNECT_TIMEOUT_S = 10
LOOPBACK = "127.0.0.1"
Target = tuple[str, int]


def _connect_directly(target: Target) -> socket.socket:
    return socket.create_connection(target, CONNECT_TIMEOUT_S)


class Forwarder:
    """Asks `find_target` for each connection, so it follows a node that is replaced. None turns the caller away.

    A connection lasts for as long as its two ends want, however many others there are.
    """

    def __init__(
        self,
        find_target: Callable[[], Target | None],
        connect: Callable[[Target], socket.socket] = _connect_directly,
        listener: socket.socket | None = None,
    ) -> None:
        self._find_target = find_target
        self._connect = connect
        self._far_ends: dict[socket.socket, Target] = {}
        if listener is None:
            listener = socket.create_server((LOOPBACK, 0), backlog=network.LISTEN_BACKLOG)
        self._server = ThreadedServer(listener, self._forward, "zoo_cluster-forwarder")

    @property
    def address(self) -> str:
        return network.join(LOOPBACK, self._server.port)

    @property
    def url(self) -> str:
        """JupyterHub's proxy serves a notebook server's loopback ports under its own prefix."""
        prefix = os.environ.get("JUPYTERHUB_SERVICE_PREFIX")
        if prefix:
            return f"{prefix.rstrip('/')}/proxy/{self._server.port}/"
        return f"http://{self.address}/"

    def start(self) -> None:
        self._server.start()

    def close(self) -> None:
        self._server.close()
        for far in self._far_ends.copy():
            hang_up(far)

    def disconnect(self, target: Target) -> None:
        """Ends the connections to a target that is gone. A host that went silent would never end them itself."""
        for far, far_target in self._far_ends.copy().items():
            if far_target == target:
                hang_up(far)

    def _forward(self, near: socket.socket) -> None:
        self._server.trust(near)  # callers here have nothing to prove, and so none is ended to make room
        target = self._find_target()
        if target is None:
            return
        with self._connect(target) as far:
            self._far_ends[far] = target
            try:
                relay(near, far)
            finally:
                del self._far_ends[far]


# The ports that `forward()` has opened on the driver, each to a port on a node's loopback.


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
                connection = block_store.open_tunnel(tunnel_server, self._secret, self._port)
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
