"""The authenticated link that carries messages between any two of our processes.

Each side proves that it knows the secret over both sides' nonces, and the secret itself is never sent:

    caller: MAGIC, nonce  ->  callee: nonce, proof  ->  caller: proof

The callee proves itself first, so a caller tells nothing to a stranger who has taken the port. Then come frames: a
length, a MAC over the frame's number and body, and the body, which is JSON. Each direction has a key of its own. So a
frame cannot be replayed, reordered or reflected. In a cluster that encrypts, all this runs inside TLS (`tls.py`).

`Wire` is that protocol without I/O. `Channel` runs it on a socket that never blocks, for event loops, and `stream.py`
on one that does, with raw bytes between the messages.
"""

import hashlib
import hmac
import json
import os
import select
import socket
import time
from collections import deque
from contextlib import ExitStack
from typing import Any

from . import codec, tls
from .codec import Message, Plain, ProtocolError

MAGIC = b"zoo1"
MAX_FRAME = 16 * 2**20
NONCE_BYTES = 16
MAC_BYTES = 32
LENGTH_BYTES = 4
READ_BYTES = 120 * 2**10  # from 128 KiB on, malloc maps and unmaps pages for each read
STRANGER_READ_BYTES = 2**10  # before the peer has proved itself
_TO_JSON = json.JSONEncoder(separators=(",", ":")).encode  # `dumps` would make an encoder for each message


class PeerClosed(ConnectionError):
    """The peer closed the link in an orderly way, as the kernel does for a process that ends."""


class Wire:
    """The protocol without I/O: feed it what arrives, and send what gathers in `outgoing`."""

    def __init__(self, secret: str, *, caller: bool) -> None:
        self.outgoing = bytearray()
        self.authenticated = False
        self.max_frame = MAX_FRAME
        self.bytes_sent = 0
        self.bytes_received = 0
        self._secret = secret.encode()
        self._is_caller = caller
        self._own_nonce = os.urandom(NONCE_BYTES)
        self._both_nonces = b""  # the caller's first
        self._incoming = bytearray()
        self._held: list[Plain] = []  # sent before the peer proved itself
        self._frames_sent = 0
        self._frames_received = 0
        self._send_key = b""
        self._receive_key = b""
        if caller:
            self.outgoing += MAGIC + self._own_nonce

    @property
    def missing_handshake_bytes(self) -> int:
        """How many bytes the handshake's next step lacks. One who reads no more takes nothing that follows it."""
        if self.authenticated:
            return 0
        greeting_bytes = NONCE_BYTES if self._is_caller else len(MAGIC) + NONCE_BYTES
        return (MAC_BYTES if self._both_nonces else greeting_bytes) - len(self._incoming)

    def send(self, message: Plain) -> None:
        if not self.authenticated:
            self._held.append(message)
            return
        body = _TO_JSON(message).encode()
        if len(body) > self.max_frame:
            raise ValueError(f"a message of {len(body)} bytes is too large for the link")
        self.outgoing += len(body).to_bytes(LENGTH_BYTES, "big")
        self.outgoing += _sign(self._send_key, self._frames_sent, body)
        self.outgoing += body
        self._frames_sent += 1
        self.bytes_sent += len(body)

    def feed(self, data: bytes | bytearray) -> list[Plain]:
        """Returns the messages that `data` completes. Raises ProtocolError."""
        self._incoming += data
        if not self._both_nonces:
            self._read_greeting()
        if self._both_nonces and not self.authenticated:
            self._read_proof()
        messages = []
        while self.authenticated and self._incoming:
            body = self._read_frame()
            if body is None:
                break
            messages.append(_parse(body))
        return messages

    def _read_greeting(self) -> None:
        if self._is_caller:
            peer_nonce = self._take(NONCE_BYTES)
            if peer_nonce is not None:
                self._both_nonces = self._own_nonce + peer_nonce
            return
        if not MAGIC.startswith(self._incoming[: len(MAGIC)]):
            raise ProtocolError("the peer speaks another protocol")
        greeting = self._take(len(MAGIC) + NONCE_BYTES)
        if greeting is not None:
            self._both_nonces = greeting[len(MAGIC) :] + self._own_nonce
            self.outgoing += self._own_nonce + self._derive(b"proof of callee")

    def _read_proof(self) -> None:
        proof = self._take(MAC_BYTES)
        if proof is None:
            return
        if self._is_caller:
            own_role = b"caller"
            peer_role = b"callee"
        else:
            own_role = b"callee"
            peer_role = b"caller"
        if not hmac.compare_digest(proof, self._derive(b"proof of " + peer_role)):
            raise ProtocolError("the peer does not know this cluster's secret")
        self._send_key = self._derive(b"key of " + own_role)
        self._receive_key = self._derive(b"key of " + peer_role)
        self.authenticated = True
        if self._is_caller:
            self.outgoing += self._derive(b"proof of caller")
        for message in self._held:
            self.send(message)
        self._held.clear()

    def _read_frame(self) -> bytes | None:
        """Returns the body of the next frame, once that is whole."""
        if len(self._incoming) < LENGTH_BYTES:
            return None
        length = int.from_bytes(self._incoming[:LENGTH_BYTES], "big")
        if length > self.max_frame:
            raise ProtocolError("the frame is too large")
        header_bytes = LENGTH_BYTES + MAC_BYTES
        frame = self._take(header_bytes + length)
        if frame is None:
            return None
        mac = frame[LENGTH_BYTES:header_bytes]
        body = frame[header_bytes:]
        if not hmac.compare_digest(mac, _sign(self._receive_key, self._frames_received, body)):
            raise ProtocolError("the frame is forged, damaged or replayed")
        self._frames_received += 1
        self.bytes_received += length
        return body

    def _take(self, count: int) -> bytes | None:
        if len(self._incoming) < count:
            return None
        taken = bytes(self._incoming[:count])
        del self._incoming[:count]
        return taken

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._secret, purpose + self._both_nonces, "sha256")


def _sign(key: bytes, frame_number: int, body: bytes) -> bytes:
    return hashlib.blake2b(frame_number.to_bytes(8, "big") + body, key=key, digest_size=MAC_BYTES).digest()


def _parse(body: bytes) -> Plain:
    try:
        message = json.loads(body.decode())
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ProtocolError("the frame holds no message")
    return message


class Channel:
    """Carries typed messages over a Wire, on a non-blocking TCP or Unix socket, for one thread at a time.

    `send` never blocks or fails: what the socket does not take waits for `flush`. Failures show when the link is read.
    """

    def __init__(self, link: socket.socket, secret: str, *, caller: bool) -> None:
        link.setblocking(False)
        if link.family != socket.AF_UNIX:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = tls.protect(link, secret, caller=caller)
        self.wire = Wire(secret, caller=caller)
        self._unread: deque[Plain] = deque()

    @classmethod
    def connect(cls, hosts: list[str], port: int, secret: str, timeout: float, handshake: float = 0) -> "Channel":
        """Connects to the first of the hosts that answers. With `handshake` it must also prove itself in that time."""
        errors = []
        for host in hosts:
            try:
                with ExitStack() as on_failure:
                    link = on_failure.enter_context(socket.create_connection((host, port), timeout))
                    channel = cls(link, secret, caller=True)
                    if handshake:
                        channel.drain(handshake)
                    on_failure.pop_all()
                    return channel
            except OSError as error:
                errors.append(f"{host}:{port} ({error.strerror or error})")
        raise ConnectionError(", ".join(errors))

    def send(self, message: Message) -> None:
        self.wire.send(codec.encode(message))
        self.flush()

    def flush(self) -> None:
        """Writes what the socket takes. A broken link shows when it is next read."""
        outgoing = self.wire.outgoing
        try:
            while outgoing:
                sent_bytes = self.socket.send(outgoing, socket.MSG_NOSIGNAL)
                del outgoing[:sent_bytes]
        except (BlockingIOError, InterruptedError):
            pass
        except OSError:
            outgoing.clear()

    def read(self) -> list[Plain]:
        """Returns the messages that have arrived, still encoded. Raises OSError when the link has ended."""
        if not self._unread:
            self._read_socket()
        messages = list(self._unread)
        self._unread.clear()
        return messages

    def receive(self, expected: Any, timeout: float | None) -> Any:
        """Waits for the next message, which must be of the class or union that is expected."""
        deadline = None
        if timeout is not None:
            deadline = time.monotonic() + timeout
        while not self._unread:
            self._wait(deadline)
        return codec.decode(expected, self._unread.popleft())

    def drain(self, timeout: float) -> None:
        """Blocks until all that was sent is with the kernel."""
        deadline = time.monotonic() + timeout
        while self.wire.outgoing or not self.wire.authenticated:
            self._wait(deadline)

    def close(self) -> None:
        self.socket.close()

    def _read_socket(self) -> None:
        size = READ_BYTES if self.wire.authenticated else STRANGER_READ_BYTES
        try:
            data = self.socket.recv(size)
        except BlockingIOError:
            return
        if not data:
            raise PeerClosed("the peer closed the link")
        self._unread += self.wire.feed(data)
        self.flush()

    def _wait(self, deadline: float | None) -> None:
        events = select.POLLIN
        if self.wire.outgoing:
            events |= select.POLLOUT
        timeout_ms = None
        if deadline is not None:
            timeout_ms = max(0, deadline - time.monotonic()) * 1000
        poller = select.poll()
        poller.register(self.socket, events)
        if not poller.poll(timeout_ms):
            raise TimeoutError("no answer")
        self.flush()
        self._read_socket()
