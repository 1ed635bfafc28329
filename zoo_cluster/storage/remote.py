"""Serves granted paths to the nodes that know its secret, on threads of the process that holds the grants."""

import errno
import io
import os
import select
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from ..wire import network
from ..wire.channel import Channel
from ..wire.codec import Message, ProtocolError
from ..wire.messages.storage import (
    STEP_HEADER,
    Done,
    Download,
    Endpoint,
    Entries,
    Entry,
    Failed,
    Locate,
    Located,
    Operation,
    ReadRange,
    StorageReply,
    StorageRequest,
    Upload,
    UploadStep,
)
from ..wire.threaded_server import ThreadedServer
from . import disks
from .folder import Folder, StagedFile, entry_of

HANDSHAKE_TIMEOUT_S = 10.0
BUFFER_BYTES = 2**20  # all that an upload holds in memory
ENTRIES_PER_PAGE = 500  # fits a frame even with the longest paths


class StorageServer:
    def __init__(self, folder: Folder, listener: socket.socket, secret: str) -> None:
        self._folder = folder
        self._secret = secret
        self._server = ThreadedServer(listener, self._serve, "zoo_cluster-storage")
        self.port = self._server.port

    def start(self) -> None:
        self._server.start()

    def close(self) -> None:
        """Closes the port. Uploads that are under way are discarded."""
        self._server.close()

    def _serve(self, link: socket.socket) -> None:
        channel = Channel(link, self._secret, caller=False)
        channel.drain(HANDSHAKE_TIMEOUT_S)
        self._server.trust(link)
        connection = Connection(channel)
        try:
            match connection.receive(StorageRequest):
                case Download(path):
                    self._download(connection, path)
                case Upload(path, append):
                    self._upload(connection, path, append)
                case Locate(path, writable):
                    with self._folder.locating(path, writable) as located:
                        connection.send(located)
                        connection.receive(Done)
                    connection.send(Done())
                case operation:
                    _succeed(connection, self._folder.run(operation))
        except OSError as error:
            connection.send(Failed(error.errno or errno.EIO, error.strerror or str(error), error.filename))
            # Closing with unread bytes would reset the connection, and the node might lose the reason.
            while link.recv(BUFFER_BYTES):
                pass

    def _download(self, connection: Connection, path: str) -> None:
        with self._folder.open_reader(path) as file:
            _succeed(connection, [entry_of(path, os.fstat(file.fileno()))])
            # From here on the node expects raw bytes, so only hanging up can tell it of an error.
            with suppress(OSError):
                while True:
                    wanted = connection.receive(ReadRange)
                    file.seek(wanted.offset)
                    if connection.socket.sendfile(file, wanted.offset, wanted.size) < wanted.size:
                        return

    def _upload(self, connection: Connection, path: str, append: bool) -> None:
        staged = self._folder.open_writer(path, append)
        try:
            connection.send(Done())
            buffer = memoryview(bytearray(BUFFER_BYTES))
            while True:
                step, size = _receive_step(connection)
                if step == UploadStep.WRITE:
                    _receive_bytes(connection, size, buffer, staged)
                elif step == UploadStep.SYNC:
                    staged.sync()
                    connection.send(Done())
                elif step == UploadStep.COMMIT:
                    staged.commit()
                    connection.send(Done())
                    return
                else:
                    raise ProtocolError(f"an upload has no step {step}")
        finally:
            staged.discard()


def _succeed(connection: Connection, entries: list[Entry]) -> None:
    for start in range(0, len(entries), ENTRIES_PER_PAGE):
        connection.send(Entries(entries[start : start + ENTRIES_PER_PAGE]))
    connection.send(Done())


def _receive_step(connection: Connection) -> tuple[int, int]:
    header = memoryview(bytearray(STEP_HEADER.size))
    connection.receive_into(header)
    return STEP_HEADER.unpack(header)


def _receive_bytes(connection: Connection, size: int, buffer: memoryview, staged: StagedFile) -> None:
    for offset in range(0, size, len(buffer)):
        part = buffer[: size - offset]
        connection.receive_into(part)
        staged.write(part)


# A program's files as a node sees them: the calls of a Folder, each over a connection to their server.


CONNECT_TIMEOUT_S = 10.0
CONNECT_ATTEMPTS = 3  # in a crowd of new connections the server drops the oldest


class RemoteFolder:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def run(self, operation: Operation) -> list[Entry]:
        connection, entries = self._request(operation)
        connection.close()
        return entries

    def open_reader(self, path: str) -> "RemoteReader":
        connection, entries = self._request(Download(path))
        return RemoteReader(connection, entries[0].size)

    def open_writer(self, path: str, append: bool) -> "RemoteWriter":
        connection, _ = self._request(Upload(path, append))
        return RemoteWriter(connection)

    @contextmanager
    def locating(self, path: str, writable: bool) -> Iterator[Located]:
        with closing(self._connect()) as connection:
            connection.send(Locate(path, writable))
            reply = connection.receive(Located | Failed)
            if isinstance(reply, Failed):
                raise OSError(reply.errno, reply.reason, reply.path)
            yield reply
            connection.send(Done())
            _receive_result(connection)

    def _request(self, request: StorageRequest) -> tuple[Connection, list[Entry]]:
        connection = self._connect()
        try:
            connection.send(request)
            return connection, _receive_result(connection)
        except BaseException:
            connection.close()
            raise

    def _connect(self) -> Connection:
        for _ in range(CONNECT_ATTEMPTS - 1):
            with suppress(ConnectionError):
                return self._connect_once()
        return self._connect_once()

    def _connect_once(self) -> Connection:
        endpoint = self._endpoint
        try:
            channel = Channel.connect(
                endpoint.hosts, endpoint.port, endpoint.secret, CONNECT_TIMEOUT_S, SILENCE_LIMIT_S
            )
        except OSError as error:
            message = f"The process that serves this path cannot be reached: {error}. {network.FIREWALL}"
            raise ConnectionError(message) from None
        return Connection(channel)


class RemoteReader(io.RawIOBase):
    """Reads the version of a file that was there when it was opened."""

    def __init__(self, connection: Connection, size: int) -> None:
        self._connection = connection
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
        try:
            self._connection.send(ReadRange(self._position, count))
            self._connection.receive_into(memoryview(buffer)[:count])
        except BaseException:
            self._connection.close()  # the next read would get the rest of this one's bytes
            raise
        self._position += count
        return count

    def close(self) -> None:
        self._connection.close()
        super().close()


class RemoteWriter:
    """Streams into a StagedFile on the driver, which discards it if the connection ends before the commit."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def write(self, data: bytes | memoryview) -> None:
        if self._connection.has_news():  # the driver speaks early only to report a failure
            _receive_result(self._connection)
        self._connection.socket.sendall(STEP_HEADER.pack(UploadStep.WRITE, len(data)))
        self._connection.socket.sendall(data)

    def sync(self) -> None:
        self._connection.socket.sendall(STEP_HEADER.pack(UploadStep.SYNC, 0))
        _receive_result(self._connection)

    def commit(self) -> None:
        with closing(self._connection):
            self._connection.socket.sendall(STEP_HEADER.pack(UploadStep.COMMIT, 0))
            _receive_result(self._connection)

    def discard(self) -> None:
        self._connection.close()


def _receive_result(connection: Connection) -> list[Entry]:
    """Raises the OSError that the driver met."""
    entries = []
    while True:
        match connection.receive(StorageReply):
            case Entries(page):
                entries += page
            case Failed(code, reason, path):
                raise OSError(code, reason, path)
            case Done():
                return entries


# On a node, chooses between its own view of a path and the server of the program that named the path.
#
# A folder of the same name proves nothing, so the server names a file that the node must see: a fresh probe in a folder
# to write, and the first file of a folder to read, which is left untouched. Each process asks for itself at first use,
# so nodes that join later are checked like the others.


class Route:
    """The answers for one file system, by granted path."""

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


# One authenticated connection to a server of files, which carries messages and raw bytes in turn.


SILENCE_LIMIT_S = 120.0


class Connection:
    """Its calls block for as long as the peer's kernel answers, because a disk or a paused driver may take long.

    A side sends raw bytes only when the other has read every message, since a Channel reads ahead.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.socket = channel.socket
        self.socket.setblocking(True)
        network.keep_alive(self.socket, SILENCE_LIMIT_S)

    def send(self, message: Message) -> None:
        self._channel.send(message)

    def receive(self, expected: Any) -> Any:
        return self._channel.receive(expected, None)

    def has_news(self) -> bool:
        """Whether the peer has sent something, or has hung up."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(0))

    def receive_into(self, buffer: memoryview) -> None:
        """Fills the buffer. It asks for all at once, so that a busy Python thread seldom holds it up."""
        while len(buffer):
            count = self.socket.recv_into(buffer, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionError("the connection ended in the middle of a file")
            buffer = buffer[count:]

    def close(self) -> None:
        self._channel.close()
