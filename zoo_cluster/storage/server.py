"""Serves granted paths to the nodes that know its secret, on threads of the process that holds the grants."""

import errno
import os
import socket
from contextlib import suppress

from ..wire.channel import Channel
from ..wire.codec import ProtocolError
from ..wire.messages.storage import (
    STEP_HEADER,
    Done,
    Download,
    Entries,
    Entry,
    Failed,
    Locate,
    ReadRange,
    StorageRequest,
    Upload,
    UploadStep,
)
from ..wire.threaded_server import ThreadedServer
from .connection import Connection
from .folder import Folder, entry_of
from .staged_file import StagedFile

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
