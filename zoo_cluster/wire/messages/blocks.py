"""What a client asks a node's block store. A connection carries one Call, and a block's bytes travel raw beside it."""

from ..calls import Request
from ..immutable import immutable

MISSING_BLOCK = "FileNotFoundError"  # the error_type of a Reply for a block that is not there


@immutable
class PutBlock(Request[None]):
    """A first reply asks for the bytes, and a second says that they are stored."""

    name: str
    size: int
    keep: bool = True  # False: only the speed of the link is of interest


@immutable
class GetBlock(Request[int]):
    """Gives the block's size. Its bytes follow once the client has sent one byte to say that it is ready."""

    name: str


@immutable
class FetchBlock(Request[None]):
    """Copy a block from the store at another address."""

    name: str
    source: str


@immutable
class DropBlocks(Request[None]):
    prefix: str


BlockRequest = PutBlock | GetBlock | FetchBlock | DropBlocks


# How a client opens a tunnel through a node. Its connection carries one Call, and raw bytes from then on.


READY = b"!"  # the client has read the Reply, so raw bytes may follow it


@immutable
class OpenTunnel(Request[None]):
    """Join this connection to a port on the node's loopback."""

    port: int
