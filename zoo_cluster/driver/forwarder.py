"""The ports of `forward()`, in the user's process. Each reaches a node's loopback through a tunnel.

A tunnel enters by the port of the node's block store.
"""

import socket
import threading
import warnings
from contextlib import suppress

from ..node.block_store import BlockStore
from ..wire import network
from ..wire.calls import Requester
from ..wire.errors import ClusterError
from ..wire.events import EventKind
from ..wire.forwarder import LOOPBACK, Forwarder, Target
from ..wire.messages import client as api
from ..wire.views import NodeView


class PortForwards:
    """Keeps one forward for each port and rank, until `close`. Any thread may call it."""

    def __init__(self, cluster: Requester, secret: str) -> None:
        self._cluster = cluster
        self._secret = secret
        self._forwards: dict[tuple[int, int | None, bool], _PortForward] = {}
        self._mirrors: list[_PortForward] = []
        self._lock = threading.RLock()  # a signal handler may stop the cluster during `open`
        self._is_closed = False

    def open(self, port: int, rank: int | None, shared: bool = False) -> str:
        """Returns the address on the driver. A `rank` of None stands for the head."""
        with self._lock:
            if self._is_closed:
                raise ClusterError("The cluster has stopped, so no port can be forwarded.")
            if (port, rank, shared) not in self._forwards:
                forward = _PortForward(self._cluster, self._secret, port, rank, shared)
                self._forwards[port, rank, shared] = forward
                forward.forwarder.start()
            return self._forwards[port, rank, shared].forwarder.address

    def mirror(self, ports: list[int]) -> None:
        """Has these ports of the head, and no earlier ones, under the same numbers on this host's loopback."""
        with self._lock:
            while self._mirrors:
                self._mirrors.pop().forwarder.close()
            if self._is_closed or not ports:
                return
            heads = [_tunnel_server_of(node) for node in self._cluster.request(api.ListNodes()) if node.is_head]
            if any(head and _is_this_host(head[0]) for head in heads):
                return
            for port in ports:
                if listener := _listen_beside_proxies(port):
                    self._mirrors.append(_PortForward(self._cluster, self._secret, port, None, False, listener))
                    self._mirrors[-1].forwarder.start()

    def node_ended(self, node: NodeView) -> None:
        target = _tunnel_server_of(node)
        if target is None:
            return
        for forward in [*self._forwards.copy().values(), *self._mirrors]:
            forward.forwarder.disconnect(target)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.mirror([])
            for forward in self._forwards.values():
                forward.forwarder.close()


class _PortForward:
    """Tunnels each connection to the node that has the rank at that moment."""

    def __init__(
        self,
        cluster: Requester,
        secret: str,
        port: int,
        rank: int | None,
        shared: bool,
        mirror: socket.socket | None = None,
    ) -> None:
        self._is_mirror = mirror is not None
        self._cluster = cluster
        self._secret = secret
        self._port = port
        self._rank = rank
        self._last_failure: str | None = None
        self.forwarder = Forwarder(
            self._find_tunnel_server, self._connect, mirror, on_stranger=None if shared else self._refuse
        )

    def _find_tunnel_server(self) -> Target | None:
        for node in self._cluster.request(api.ListNodes()):
            is_wanted = node.is_head if self._rank is None else node.rank == self._rank
            if is_wanted and node.ray:
                return _tunnel_server_of(node)
        self._report_failure("it does not run now")
        return None

    def _connect(self, tunnel_server: Target) -> socket.socket:
        if self._is_mirror and _is_this_host(tunnel_server[0]):  # a new head: the tunnel would lead back here
            raise ConnectionRefusedError
        try:
            connection = BlockStore(network.join(*tunnel_server), self._secret).open_tunnel(self._port)
        except OSError as error:
            self._report_failure(error.strerror or str(error))
            raise
        self._last_failure = None
        return connection

    def _refuse(self) -> None:
        self._report_failure("its caller is not known to be of this account. To admit all, use forward(shared=True)")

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


def _is_this_host(ip: str) -> bool:
    """Tells whether it has this process's loopback. Containers on one machine do not."""
    try:
        socket.create_server((ip, 0), family=network.family(ip)).close()
    except OSError:
        return False
    return True


def _listen_beside_proxies(port: int) -> socket.socket | None:
    """Takes a port only if it is free, but then shares it: a node on this host may yet start a proxy of Serve there."""
    try:
        socket.create_server((LOOPBACK, port)).close()
        return socket.create_server((LOOPBACK, port), backlog=network.LISTEN_BACKLOG, reuse_port=True)
    except OSError as error:
        warnings.warn(
            f"localhost:{port} may not lead to Serve, because this process cannot listen there ({error.strerror}). "
            f"ctx.forward({port}) returns an address that does.",
            stacklevel=2,
        )
        return None
