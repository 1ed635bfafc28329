"""Between a node and the process that serves a program's files. A stream carries one request, and any step may fail.

- An `Operation` is answered by pages of `Entries`, and then by `Done`.
- So is a `Download`. Then each `ReadRange` is answered by a payload.
- So is an `Upload`. Then come payloads, which have no answer, and `Sync` or `Commit`, which get `Done`.
- `Locate` is answered by `Located`. The node says `Done` when it has looked, and then gets `Done`.
- `GetHadoopAccess`, which only the driver's server takes, is answered by `HadoopAccess`.
"""

from dataclasses import field

from ..codec import Message
from ..immutable import immutable


@immutable
class Endpoint(Message):
    """How a node reaches a server of files."""

    hosts: list[str]  # best first
    port: int
    secret: str = field(repr=False)
    working_dir: str = "/"  # the driver's
    port_range: tuple[int, int] | None = None  # for a task or a client that serves files of its own
    is_in_cluster: bool = False  # the driver runs in a container of YARN or Kubernetes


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
class FileEntry:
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
class Sync(Message):
    """Asks that all of an upload so far be on disk."""


@immutable
class Commit(Message):
    """Ends an upload. Without it the file is discarded."""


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
    entries: list[FileEntry]


@immutable
class GetHadoopAccess(Message):
    root: str  # such as hdfs://name; empty if no file is to be used


@immutable
class HadoopAccess(Message):
    """What a gateway needs, to use a file system as Spark does. See `storage/hadoop/`."""

    properties: dict[str, str] = field(repr=False)
    user: str = ""
    tokens: str = field(default="", repr=False)
    problem: str = ""  # why the driver has no token of its own for the root
    source: str = field(default="", repr=False)  # of the gateway
    jars: list[str] = field(default_factory=list)  # that Spark expects on every host


@immutable
class FindGateway(Message):
    """Asks the owner, on its Unix socket, for the gateway in its JVM."""


@immutable
class GatewayAddress(Message):
    port: int
    callers_key: str = field(repr=False)
    own_key: str = field(repr=False)


Operation = Stat | ListDir | CreateDir | DeleteDir | EmptyDir | DeleteFile | Move | Copy
StorageRequest = Operation | Download | Upload | Locate | GetHadoopAccess
