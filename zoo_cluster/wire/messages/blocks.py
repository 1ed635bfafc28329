"""What a client asks at the port of a node's block store. A stream carries one request, and any may fail instead."""

from ..codec import Message
from ..immutable import immutable


@immutable
class PutBlock(Message):
    """The block follows as a payload. `Done` says that it is stored."""

    name: str
    keep: bool = True  # False: only the speed of the link is of interest


@immutable
class GetBlock(Message):
    """The answer is the block, as a payload."""

    name: str


@immutable
class FetchBlock(Message):
    """Copy a block from the store at another address. The answer is `Done`."""

    name: str
    source: str


@immutable
class DropBlocks(Message):
    """Delete the blocks whose names begin so. The answer is `Done`."""

    prefix: str


@immutable
class OpenTunnel(Message):
    """Join this connection to a port on the node's loopback. After `Done` it carries that port's own protocol."""

    port: int
    ip: str | None = None  # another of the node's own addresses than the usual ones of loopback


BlockRequest = PutBlock | GetBlock | FetchBlock | DropBlocks | OpenTunnel
