"""Between a node and the process that serves a program's files. A connection carries one request.

A request is answered by pages of `Entries`, and then by `Done` or `Failed`. After `Done`, a `Download` goes on with
`ReadRange` messages, each answered by exactly those raw bytes. An `Upload` goes on with raw steps, each a header
and as many bytes as that names. SYNC and COMMIT are answered by `Done`, and any step may be answered by `Failed`.
`Locate` is answered by `Located` or `Failed`. The node says `Done` when it has looked, and then gets `Done`.
"""

import struct
from dataclasses import field
from enum import IntEnum

from ..codec import Message
from ..immutable import immutable

STEP_HEADER = struct.Struct("!BQ")  # an UploadStep, and a count of bytes


class UploadStep(IntEnum):
    WRITE = 0
    SYNC = 1
    COMMIT = 2


@immutable
class Endpoint(Message):
    """How a node reaches a server of files."""

    hosts: list[str]  # best first
    port: int
    secret: str = field(repr=False)
    working_dir: str = "/"  # the driver's
    port_range: tuple[int, int] | None = None  # for a task or a client that serves files of its own


@immutable
class Stamp:
    """Tells a file from its copies on other hosts."""

    path: str
    boot_id: str
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


@immutable
class Entry:
    path: str
    is_dir: bool
    size: int
    mtime_ns: int


@immutable
class Stat(Message):
    """Gives an entry for each of the paths that exists."""

    paths: list[str]


@immutable
class ListDir(Message):
    path: str
    recursive: bool


@immutable
class CreateDir(Message):
    path: str
    recursive: bool


@immutable
class DeleteDir(Message):
    path: str


@immutable
class EmptyDir(Message):
    path: str


@immutable
class DeleteFile(Message):
    path: str


@immutable
class Move(Message):
    source: str
    target: str


@immutable
class Copy(Message):
    source: str
    target: str


@immutable
class Download(Message):
    """Gives the entry of the file as it was opened."""

    path: str


@immutable
class ReadRange(Message):
    offset: int
    size: int


@immutable
class Upload(Message):
    path: str
    append: bool


@immutable
class Locate(Message):
    """Asks which grant covers a path, and how to tell whether the node shares it."""

    path: str
    writable: bool


@immutable
class Located(Message):
    root: str
    is_dir: bool
    witness: Stamp | None  # a file in it; None if the root does not exist
    is_probe: bool  # the witness was made for this request


@immutable
class Grant(Message):
    """Lets the nodes reach these paths. It is accepted only on the server's Unix socket."""

    paths: list[str]
    writable: bool


@immutable
class Entries(Message):
    entries: list[Entry]


@immutable
class Done(Message):
    pass


@immutable
class Failed(Message):
    """An OSError that the driver met."""

    errno: int
    reason: str
    path: str | None = None


Operation = Stat | ListDir | CreateDir | DeleteDir | EmptyDir | DeleteFile | Move | Copy
StorageRequest = Operation | Download | Upload | Locate
StorageReply = Entries | Located | Done | Failed
