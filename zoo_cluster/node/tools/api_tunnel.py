"""With encryption, every node's way to Ray's API server. It runs in the Ray runner.

That server speaks plain HTTP, and each call carries the token. Ray Train and Ray Data call it unasked. So it listens
only on the head's loopback. Callers get a port on their own in RAY_API_SERVER_ADDRESS, which leads there by a tunnel.

Ray still publishes the head's address, and a few callers use that. The head keeps that port closed, so that they are
refused before they have sent the token.
"""

import json
import socket

from ...wire import network
from ...wire.forwarder import LOOPBACK, Forwarder, Target
from ..block_store import BlockStore
from ..ray.gcs import NAMESPACE
from ..ray.options import HIDDEN_API_HOST

_KEY = b"api_server"
_GCS_TIMEOUT_S = 10


class ApiTunnel:
    def __init__(self, gcs_address: str, secret: str, port: int) -> None:
        import ray

        self._gcs = ray._raylet.GcsClient(address=gcs_address)
        self._secret = secret
        self._server_port = 0
        listener = socket.create_server((LOOPBACK, port), backlog=network.LISTEN_BACKLOG)
        Forwarder(self._find_head, self._connect, listener).start()

    def announce(self, block_store: Target, server_port: int) -> None:
        """The head calls it."""
        ip, _ = block_store
        self._closed_port = socket.socket(network.family(ip))
        self._closed_port.bind((ip, server_port))  # and no `listen`: no other account can take it
        published = json.dumps([*block_store, server_port]).encode()
        self._gcs.internal_kv_put(_KEY, published, True, NAMESPACE, _GCS_TIMEOUT_S)

    def _find_head(self) -> Target | None:
        try:
            ip, port, self._server_port = json.loads(self._gcs.internal_kv_get(_KEY, NAMESPACE, _GCS_TIMEOUT_S))
        except Exception:  # the GCS is away, or the head has not come this far
            return None
        return ip, port

    def _connect(self, block_store: Target) -> socket.socket:
        return BlockStore(network.join(*block_store), self._secret).open_tunnel(self._server_port, HIDDEN_API_HOST)
