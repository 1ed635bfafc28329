"""The caller's side of a gateway. Each call, and each open file, has a connection of its own.

The caller sends one key, and the gateway answers with another. So no other account can use the gateway, or pose as one
that has died. Java 8 has no Unix sockets. Then come frames, each with a kind and a length:

    WORDS     a command or its answer, as UTF-8 with a null after each word
    DATA      bytes of the open file; those of a read come before its answer, and those of a write get none
    FAILURE   an answer with the class and the message of a Java exception, and of each of its causes
"""

import errno
import hmac
import socket
import struct
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing

from ...wire.messages.storage import GatewayAddress
from ...wire.stream import Bytes

LOOPBACK = "127.0.0.1"
DATA, WORDS, FAILURE = range(3)
NO_CREDENTIALS = errno.EKEYEXPIRED
_HEADER = struct.Struct("!bi")
_ERRNOS = {
    "InvalidToken": NO_CREDENTIALS,
    "FileNotFoundException": errno.ENOENT,
    "UnknownStoreException": errno.ENOENT,
    "AccessControlException": errno.EACCES,
    "AccessDeniedException": errno.EACCES,
    "FileAlreadyExistsException": errno.EEXIST,
    "ParentNotDirectoryException": errno.ENOTDIR,
    "PathIsNotEmptyDirectoryException": errno.ENOTEMPTY,
    "DSQuotaExceededException": errno.EDQUOT,
    "NSQuotaExceededException": errno.EDQUOT,
    "UnsupportedOperationException": errno.ENOTSUP,
    "UnsupportedFileSystemException": errno.EPROTONOSUPPORT,
    "ClassNotFoundException": errno.EPROTONOSUPPORT,
}
_NOT_AUTHENTICATED = "Client cannot authenticate via"  # Hadoop has no class for it
Dial = Callable[[int], socket.socket]


def parse_address(text: str) -> GatewayAddress:
    port, callers_key, own_key = text.split()
    return GatewayAddress(int(port), callers_key, own_key)


def frame_of(words: Iterable[object]) -> bytes:
    texts = [str(word) for word in words]
    if any("\0" in text for text in texts):
        raise OSError(errno.EINVAL, "A path cannot hold a null byte")
    body = "\0".join(texts).encode()
    return _HEADER.pack(WORDS, len(body)) + body


def on_loopback(port: int) -> socket.socket:
    return socket.create_connection((LOOPBACK, port))


def call(address: GatewayAddress, *words: object) -> list[str]:
    with closing(Session(address)) as session:
        return session.call(*words)


class Session:
    """For one thread at a time. A gateway that has died is a ConnectionError, and Java's errors are other OSErrors."""

    def __init__(self, address: GatewayAddress, dial: Dial = on_loopback) -> None:
        with ExitStack() as on_failure:
            self._socket = on_failure.enter_context(dial(address.port))
            self._socket.settimeout(None)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._send(address.callers_key.encode())
            if not hmac.compare_digest(self._receive(len(address.own_key)), address.own_key.encode()):
                raise ConnectionRefusedError("another program has the port of Hadoop's gateway")
            on_failure.pop_all()

    def call(self, *words: object, into: memoryview | None = None) -> list[str]:
        """Returns the answer's words. The data of a read goes `into` the buffer."""
        self._send(frame_of(words))
        while True:
            kind, size = _HEADER.unpack(self._receive(_HEADER.size))
            if kind != DATA:
                break
            assert into is not None
            self._fill(into[:size])
            into = into[size:]
        answer = self._receive(size).decode().split("\0")[:-1]
        if kind == FAILURE:
            raise _error_of(classes=answer[::2], messages=answer[1::2])
        return answer

    def write(self, data: Bytes) -> None:
        self._send(_HEADER.pack(DATA, len(data)), socket.MSG_MORE)
        self._send(data)

    def close(self) -> None:
        self._socket.close()

    def _send(self, data: Bytes, flags: int = 0) -> None:
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[self._socket.send(remaining, flags | socket.MSG_NOSIGNAL) :]

    def _receive(self, size: int) -> bytearray:
        buffer = bytearray(size)
        self._fill(memoryview(buffer))
        return buffer

    def _fill(self, buffer: memoryview) -> None:
        while buffer:
            count = self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError(errno.ECONNRESET, "The JVM of Hadoop's gateway has ended")
            buffer = buffer[count:]


def _error_of(classes: list[str], messages: list[str]) -> OSError:
    names = [name.replace("$", ".").rpartition(".")[2] for name in classes]
    code = next((_ERRNOS[name] for name in names if name in _ERRNOS), errno.EIO)
    if code == NO_CREDENTIALS or _NOT_AUTHENTICATED in messages[-1]:  # Hadoop's own message describes the token
        return OSError(NO_CREDENTIALS, "Hadoop's token has expired, or there is none")
    first_line = messages[0].partition("\n")[0]  # a server adds its stack
    return OSError(code, first_line if code != errno.EIO else f"{names[0]}: {first_line}")
