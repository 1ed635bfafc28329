"""Ports on a client's loopback that lead into the cluster: to Ray's dashboard, and those of `forward()`.

They run in the user's process. Their callers prove nothing, and in some protocols the server speaks first. So the far
end is connected at once, by one of a few threads, and from then on the pair is relayed without any. Each connection
asks anew where to go, so a port keeps working when its node is replaced.

`forward()` reaches a node's loopback through a tunnel, which enters by the port of the node's block store.
"""

import os
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..node.block_store import BlockStore
from ..wire import network
from ..wire.acceptor import hang_up
from ..wire.calls import Requester
from ..wire.errors import ClusterError
from ..wire.events import EventKind
from ..wire.messages import client as api
from ..wire.threaded_server import Server
from ..wire.views import NodeView

CONNECT_TIMEOUT_S = 10
MAX_CONNECTING = 16  # threads; it also keeps a crowd here from looking like one of strangers to the node
LOOPBACK = "127.0.0.1"
Target = tuple[str, int]


def _connect_directly(target: Target) -> socket.socket:
    return socket.create_connection(target, CONNECT_TIMEOUT_S)


class Forwarder(Server):
    """Joins each caller to what `find_target` names at that moment. None, or an OSError, turns the caller away.

    A connection lasts for as long as its two ends want, however many others there are.
    """

    def __init__(
        self,
        find_target: Callable[[], Target | None],
        connect: Callable[[Target], socket.socket] = _connect_directly,
        listener: socket.socket | None = None,
    ) -> None:
        if listener is None:
            listener = socket.create_server((LOOPBACK, 0), backlog=network.LISTEN_BACKLOG)
        super().__init__(listener, "zoo_cluster-forwarder")
        self._find_target = find_target
        self._connect = connect
        self._far_ends: weakref.WeakKeyDictionary[socket.socket, Target] = weakref.WeakKeyDictionary()
        self._callers: deque[socket.socket] = deque()  # who wait for their far end
        self._connecting = 0  # threads
        self._lock = threading.Lock()  # for those three

    @property
    def address(self) -> str:
        return network.join(LOOPBACK, self.port)

    @property
    def url(self) -> str:
        """JupyterHub's proxy serves a notebook server's loopback ports under its own prefix."""
        prefix = os.environ.get("JUPYTERHUB_SERVICE_PREFIX")
        if prefix:
            return f"{prefix.rstrip('/')}/proxy/{self.port}/"
        return f"http://{self.address}/"

    def disconnect(self, target: Target) -> None:
        """Ends the connections to a target that is gone. A host that went silent would never end them itself."""
        with self._lock:
            for far, far_target in list(self._far_ends.items()):
                if far_target == target:
                    hang_up(far)

    def _greet(self, connection: socket.socket) -> None:
        self.trust(connection)  # callers here have nothing to prove, and so none is ended to make room
        with self._lock, suppress(RuntimeError):  # no thread is left, so this caller waits for the next one's
            self._callers.append(connection)
            if self._connecting < MAX_CONNECTING:
                threading.Thread(target=self._connect_callers, name=self._name, daemon=True).start()
                self._connecting += 1

    def _connect_callers(self) -> None:
        while near := self._next_caller():
            far = self._open_far_end()
            if far is None:
                self._drop(near)
            else:
                self.relay(near, far)

    def _next_caller(self) -> socket.socket | None:
        """None tells the thread to end."""
        with self._lock:
            if self._callers:
                return self._callers.popleft()
            self._connecting -= 1
            return None

    def _open_far_end(self) -> socket.socket | None:
        with suppress(OSError, ClusterError):
            if not self._is_closed and (target := self._find_target()):
                far = self._connect(target)
                with self._lock:
                    self._far_ends[far] = target
                return far
        return None


class PortForwards:
    """Keeps one forward for each port and rank, until `close`. Any thread may call it."""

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
        self._last_failure: str | None = None
        self.forwarder = Forwarder(self._find_tunnel_server, self._connect)

    def _find_tunnel_server(self) -> Target | None:
        for node in self._cluster.request(api.ListNodes()):
            is_wanted = node.is_head if self._rank is None else node.rank == self._rank
            if is_wanted and node.ray:
                return _tunnel_server_of(node)
        self._report_failure("it does not run now")
        return None

    def _connect(self, tunnel_server: Target) -> socket.socket:
        try:
            connection = BlockStore(network.join(*tunnel_server), self._secret).open_tunnel(self._port)
        except OSError as error:
            self._report_failure(error.strerror or str(error))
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
