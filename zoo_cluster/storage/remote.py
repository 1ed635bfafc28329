"""A program's files over the network: their server, a node's client of it, and the choice whether to use it at all.

The server runs on threads of the process that holds the grants. Each operation is one stream, so a client keeps no
state, and any thread or process may use a copy of it. Once connected, a call waits for as long as the server's kernel
answers, because a disk or a paused process may take long. Only a large payload that stops moving makes it fail.

A node that mounts the same folder should not go through the server. A folder of the same name proves nothing, so the
server names a file that the node must see: a fresh probe in a folder to write, and the first file of a folder to read,
which is left untouched. Each process asks for itself at first use, so nodes that join later are checked as well.
"""

import io
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..wire import network
from ..wire.messages.storage import (
    Commit,
    Download,
    Endpoint,
    Entries,
    FileEntry,
    GetHadoopAccess,
    HadoopAccess,
    Locate,
    Located,
    Operation,
    ReadRange,
    StorageRequest,
    Sync,
    Upload,
)
from ..wire.stream import ENDLESS, Bytes, Done, Patience, Payload, Stream, StreamServer
from . import disks
from .folder import Folder, entry_of

GATHER_BYTES = 2**16
ENTRIES_PER_PAGE = 500  # fits a frame even with the longest paths
# The port of a task that has ended may have passed to a program that never answers.
_HANDSHAKE_PATIENCE = Patience(120.0)


class StorageServer(StreamServer):
    """Serves a Folder to those who know the secret. `close` discards the uploads that are under way."""

    def __init__(
        self,
        folder: Folder,
        listener: socket.socket,
        secret: str,
        hadoop_access: Callable[[str], HadoopAccess] | None = None,
    ) -> None:
        super().__init__(listener, secret, self._answer, "zoo_cluster-storage")
        self._folder = folder
        self._hadoop_access = hadoop_access

    def _answer(self, stream: Stream) -> None:
        match stream.receive(StorageRequest):
            case Download(path):
                self._download(stream, path)
            case Upload(path, append):
                self._upload(stream, path, append)
            case Locate(path, writable):
                with self._folder.locating(path, writable) as located:
                    stream.send(located)
                    stream.receive(Done)
                stream.send(Done())
            case GetHadoopAccess(root):
                assert self._hadoop_access
                stream.send(self._hadoop_access(root))
            case operation:
                _send_result(stream, self._folder.run(operation))

    def _download(self, stream: Stream, path: str) -> None:
        with self._folder.open_reader(path) as file:
            _send_result(stream, [entry_of(path, os.fstat(file.fileno()))])
            while True:
                wanted: ReadRange = stream.receive(ReadRange)
                stream.send_file(file, wanted.offset, wanted.size)

    def _upload(self, stream: Stream, path: str, append: bool) -> None:
        staged = self._folder.open_writer(path, append)
        try:
            stream.send(Done())
            while True:
                match stream.receive(Payload | Sync | Commit):
                    case Payload() as payload:
                        for chunk in stream.read_chunks(payload):
                            staged.write(chunk)
                    case Sync():
                        staged.sync()
                        stream.send(Done())
                    case Commit():
                        staged.commit()
                        stream.send(Done())
                        return
        finally:
            staged.discard()


def _send_result(stream: Stream, entries: list[FileEntry]) -> None:
    for start in range(0, len(entries), ENTRIES_PER_PAGE):
        stream.send(Entries(entries[start : start + ENTRIES_PER_PAGE]))
    stream.send(Done())


def _receive_result(stream: Stream) -> list[FileEntry]:
    entries = []
    while isinstance(page := stream.receive(Entries | Done), Entries):
        entries += page.entries
    return entries


class RemoteFolder:
    """Has the calls of a Folder, and raises the OSErrors that the server's has met.

    A server that cannot be reached is a ConnectionError.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def run(self, operation: Operation) -> list[FileEntry]:
        stream, entries = self._request(operation)
        stream.close()
        return entries

    def open_reader(self, path: str) -> "RemoteReader":
        stream, entries = self._request(Download(path))
        return RemoteReader(stream, entries[0].size)

    def open_writer(self, path: str, append: bool) -> "RemoteWriter":
        stream, _ = self._request(Upload(path, append))
        return RemoteWriter(stream)

    @contextmanager
    def locating(self, path: str, writable: bool) -> Iterator[Located]:
        with self._connect() as stream:
            stream.send(Locate(path, writable))
            yield stream.receive(Located)
            stream.send(Done())
            stream.receive(Done)  # the probe is gone, so the caller's next listing does not show it

    def hadoop_access(self, root: str) -> HadoopAccess:
        with self._connect() as stream:
            stream.send(GetHadoopAccess(root))
            access: HadoopAccess = stream.receive(HadoopAccess)
        return access

    def _request(self, request: StorageRequest) -> tuple[Stream, list[FileEntry]]:
        with ExitStack() as on_failure:
            stream = on_failure.enter_context(self._connect())
            stream.send(request)
            entries = _receive_result(stream)
            on_failure.pop_all()
        return stream, entries

    def _connect(self) -> Stream:
        endpoint = self._endpoint
        try:
            stream = Stream.connect(endpoint.hosts, endpoint.port, endpoint.secret, _HANDSHAKE_PATIENCE)
        except OSError as error:
            message = f"The process that serves this path cannot be reached: {error}. {network.FIREWALL}"
            raise ConnectionError(message) from None
        stream.wait_with(ENDLESS)
        return stream


class SeekableReader(io.RawIOBase):
    """A file of a known size, whose subclass fetches ranges of it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = origins[whence] + offset
        if position < 0:
            raise ValueError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        self._read_at(self._position, memoryview(buffer).cast("B")[:count])
        self._position += count
        return count

    def _read_at(self, offset: int, buffer: memoryview) -> None:
        raise NotImplementedError


class RemoteReader(SeekableReader):
    """Reads the version of a file that was there when it was opened."""

    def __init__(self, stream: Stream, size: int) -> None:
        super().__init__(size)
        self._stream = stream

    def _read_at(self, offset: int, buffer: memoryview) -> None:
        try:
            self._stream.send(ReadRange(offset, len(buffer)))
            self._stream.receive(Payload)
            self._stream.read_into(buffer)
        except BaseException:
            self._stream.close()  # the next read would get the rest of this one's bytes
            raise

    def close(self) -> None:
        self._stream.close()
        super().close()


class RemoteWriter:
    """Streams into a StagedFile on the server, which discards it if the stream ends before the commit.

    Small writes are gathered. Nobody can read the file yet, and a failure shows at `sync` or `commit` at the latest.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._gathered = bytearray()

    def write(self, data: bytes | memoryview) -> None:
        if len(self._gathered) + len(data) > GATHER_BYTES:
            self._send_gathered()
        if len(data) > GATHER_BYTES:
            self._send(data)
        else:
            self._gathered += data

    def sync(self) -> None:
        self._finish(Sync())

    def commit(self) -> None:
        with self._stream:
            self._finish(Commit())

    def discard(self) -> None:
        self._stream.close()

    def _finish(self, step: Sync | Commit) -> None:
        self._send_gathered()
        self._stream.send(step)
        self._stream.receive(Done)

    def _send_gathered(self) -> None:
        if self._gathered:
            self._send(self._gathered)
            self._gathered = bytearray()

    def _send(self, data: Bytes) -> None:
        if self._stream.has_news():  # the server speaks early only to report a failure
            self._stream.receive(Done)
        self._stream.send_payload(data)


class Route:
    """Remembers, for one file system, which granted paths this process shares with their server."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.remote = RemoteFolder(endpoint)
        self._trees: dict[str, bool] = {}
        self._folders_of_files: dict[str, bool] = {}  # one answer serves a list of a million images

    def is_shared(self, path: str, writable: bool) -> bool:
        """Whether this process may use the path directly. What the server would refuse is left to it to refuse."""
        path = os.path.normpath(path)
        known = self._known(path)
        if known is not None:
            return known
        try:
            with self.remote.locating(path, writable) as located:
                is_shared = _sees_witness(located)
        except PermissionError:
            return False
        if located.witness is None:  # nothing is there yet
            return False
        if located.is_dir:
            self._trees[located.root] = is_shared
        else:
            self._folders_of_files[os.path.dirname(located.root)] = is_shared
        return is_shared

    def _known(self, path: str) -> bool | None:
        for root in disks.path_and_parents(path):
            if root in self._trees:
                return self._trees[root]
        siblings_are_shared = self._folders_of_files.get(os.path.dirname(path))
        if siblings_are_shared and not os.path.isfile(path):  # a folder may be a mount, and a link may lead anywhere
            return None
        return siblings_are_shared


def _sees_witness(located: Located) -> bool:
    if located.witness is None:
        return False
    if located.is_probe:  # its name is new, so no cache of NFS can answer for it
        return os.path.exists(located.witness.path) and os.access(located.root, os.W_OK)
    return disks.has_same_file(located.witness) and os.access(located.witness.path, os.R_OK)
