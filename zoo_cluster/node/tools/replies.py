"""Just enough HTTP and gRPC to answer on a port whose real server is not running."""

import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

MAX_HEAD_BYTES = 2**16
LINGER_S = 1.0

_GRPC_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct("!BHBBI")  # the length's high byte and low bytes, type, flags, stream
_HEADERS_FRAME = 1
_SETTINGS_FRAME = 4
_GOAWAY_FRAME = 7
_NO_ERROR = 0
_END_STREAM_AND_HEADERS = 5
_ACK = 1
_GRPC_UNAVAILABLE = "14"


@dataclass(frozen=True)
class RequestHead:
    """The start of an HTTP request. The preface of a gRPC connection reads as one whose method is PRI."""

    method: str
    target: str
    headers: dict[str, str]  # by lower-case name
    received: bytes  # all that was read, which may go beyond the head

    @property
    def is_grpc(self) -> bool:
        return self.method == "PRI"


def read_head(connection: socket.socket) -> RequestHead | None:
    """Returns None if the peer hangs up, or does not speak HTTP."""
    received = b""
    while b"\r\n\r\n" not in received:
        data = connection.recv(MAX_HEAD_BYTES)
        if not data or len(received) > MAX_HEAD_BYTES:
            return None
        received += data
    first_line, *lines = received.partition(b"\r\n\r\n")[0].decode("latin-1").split("\r\n")
    words = first_line.split(" ")
    if len(words) != 3 or not words[2].startswith("HTTP/"):
        return None
    headers = {}
    for line in lines:
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    return RequestHead(words[0], words[1], headers, received)


def send_json(connection: socket.socket, status: int, reason: str, body: str) -> None:
    """Answers an HTTP request, and ends the connection."""
    content = body.encode()
    head = (
        f"HTTP/1.1 {status:d} {' '.join(reason.split())}\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n"
        "Connection: close\r\n\r\n"
    )
    _send_last(connection, head.encode("ascii", "replace") + content)


def refuse_grpc(connection: socket.socket, head: RequestHead, message: str) -> None:
    """Fails the first call on a gRPC connection with UNAVAILABLE and `message`, and ends the connection."""
    connection.sendall(_frame(_SETTINGS_FRAME, 0, 0) + _frame(_SETTINGS_FRAME, _ACK, 0))
    stream = _first_call(connection, head.received)
    if stream is None:
        return
    headers = {
        ":status": "200",
        "content-type": "application/grpc",
        "grpc-status": _GRPC_UNAVAILABLE,
        "grpc-message": quote(message),
    }
    # GOAWAY comes first, so that the client's next call is made on a new connection.
    go_away = _frame(_GOAWAY_FRAME, 0, 0, struct.pack("!II", stream, _NO_ERROR))
    failure = _frame(_HEADERS_FRAME, _END_STREAM_AND_HEADERS, stream, _header_block(headers))
    _send_last(connection, go_away + failure)


def _send_last(connection: socket.socket, data: bytes) -> None:
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)
    # Closing with unread data would reset the connection, and the peer would lose the answer.
    connection.settimeout(LINGER_S)
    with suppress(TimeoutError):
        while connection.recv(MAX_HEAD_BYTES):
            pass


def _first_call(connection: socket.socket, received: bytes) -> int | None:
    """Reads HTTP/2 frames until one opens a stream, and returns that stream's number."""
    frame_start = len(_GRPC_PREFACE)
    while True:
        while len(received) >= frame_start + _FRAME.size:
            high, low, kind, _, stream = _FRAME.unpack_from(received, frame_start)
            if kind == _HEADERS_FRAME:
                return int(stream)
            frame_start += _FRAME.size + (high << 16) + low
        data = connection.recv(MAX_HEAD_BYTES)
        if not data or len(received) > MAX_HEAD_BYTES:
            return None
        received += data


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(0, len(payload), kind, flags, stream) + payload


def _header_block(headers: dict[str, str]) -> bytes:
    """Encodes headers as HPACK's plain literals, which need no table on either side."""
    return b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers.items())


def _literal(text: str) -> bytes:
    """Puts the length first, as HPACK's integer with a prefix of 7 bits."""
    if len(text) < 127:
        return bytes([len(text)]) + text.encode()
    length = [127]
    rest = len(text) - 127
    while rest >= 128:
        length.append(128 + rest % 128)
        rest //= 128
    return bytes([*length, rest]) + text.encode()
