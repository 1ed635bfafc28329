"""How a client opens a tunnel through a node. Its connection carries one Call, and raw bytes from then on."""

from ..calls import Request
from ..immutable import immutable

READY = b"!"  # the client has read the Reply, so raw bytes may follow it


@immutable
class OpenTunnel(Request[None]):
    """Join this connection to a port on the node's loopback."""

    port: int
