"""A program's files as a node sees them: the calls of a Folder, each over a connection to their server."""

import io
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from ..wire import network
from ..wire.channel import Channel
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
from .connection import SILENCE_LIMIT_S, Connection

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
