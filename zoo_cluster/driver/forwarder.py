"""A port on the driver's loopback that leads to a port elsewhere."""

import os
import socket
from collections.abc import Callable

from ..wire import network
from ..wire.acceptor import hang_up
from ..wire.relay import relay
from ..wire.threaded_server import ThreadedServer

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
