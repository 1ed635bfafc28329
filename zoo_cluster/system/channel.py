"""An authenticated stream of JSON messages.

Each side proves that it knows the secret over both sides' nonces before any frame is read. A frame is its
length, a MAC over its number and body, and the body. So a frame cannot be replayed, reordered or reflected.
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

from ..model.messages import Message

MAGIC = b"zoo1"
MAX_FRAME = 16 * 2**20
_NONCE, _MAC, _LENGTH = 16, 32, 4


class ProtocolError(OSError):
    """The peer is not who it must be, or does not speak the protocol."""


class PeerClosed(ConnectionError):
    """The peer closed the link in an orderly way, as the kernel does for a process that ends."""


class Wire:
    """The protocol without I/O: feed it what arrives, and send what gathers in `outgoing`."""

    def __init__(self, secret: str, *, caller: bool) -> None:
        self._secret, self._caller, self._nonce = secret.encode(), caller, os.urandom(_NONCE)
        self._incoming, self._nonces = bytearray(), b""
        self._held: list[Message] = []
        self._sent = self._received = 0
        self._keys = (b"", b"")
        self.outgoing = bytearray(MAGIC + self._nonce if caller else b"")
        self.authenticated = False
        self.bytes_sent = self.bytes_received = 0

    def send(self, message: Message) -> None:
        if not self.authenticated:
            self._held.append(message)
            return
        body = json.dumps(message, separators=(",", ":")).encode()
        if len(body) > MAX_FRAME:
            raise ValueError(f"a message of {len(body)} bytes is too large for the link")
        self.outgoing += len(body).to_bytes(_LENGTH, "big") + _sign(self._keys[0], self._sent, body) + body
        self._sent += 1
        self.bytes_sent += len(body)

    def feed(self, data: bytes) -> list[Message]:
        self._incoming += data
        if not self.authenticated:
            self._shake_hands()
        messages = []
        while self.authenticated and len(self._incoming) >= _LENGTH:
            length = int.from_bytes(self._incoming[:_LENGTH], "big")
            if length > MAX_FRAME:
                raise ProtocolError("the frame is too large")
            if (frame := self._take(_LENGTH + _MAC + length)) is None:
                break
            body = frame[_LENGTH + _MAC :]
            if not hmac.compare_digest(frame[_LENGTH : _LENGTH + _MAC], _sign(self._keys[1], self._received, body)):
                raise ProtocolError("the frame is forged, damaged or replayed")
            self._received += 1
            self.bytes_received += length
            messages.append(_parse(body))
        return messages

    def _take(self, count: int) -> bytes | None:
        if len(self._incoming) < count:
            return None
        taken = bytes(self._incoming[:count])
        del self._incoming[:count]
        return taken

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._secret, purpose + self._nonces, "sha256")

    def _shake_hands(self) -> None:
        if not self._nonces:
            if not self._caller and not MAGIC.startswith(self._incoming[: len(MAGIC)]):
                raise ProtocolError("the peer speaks another protocol")
            if (greeting := self._take(_NONCE if self._caller else len(MAGIC) + _NONCE)) is None:
                return
            self._nonces = self._nonce + greeting if self._caller else greeting[len(MAGIC) :] + self._nonce
            if not self._caller:
                self.outgoing += self._nonce + self._derive(b"proof of callee")
        if (proof := self._take(_MAC)) is None:
            return
        if not hmac.compare_digest(proof, self._derive(b"proof of callee" if self._caller else b"proof of caller")):
            raise ProtocolError("the peer does not know this cluster's secret")
        keys = self._derive(b"key of caller"), self._derive(b"key of callee")
        self._keys, self.authenticated = (keys if self._caller else (keys[1], keys[0])), True
        if self._caller:
            self.outgoing += self._derive(b"proof of caller")
        for message in self._held:
            self.send(message)
        self._held.clear()


def _sign(key: bytes, number: int, body: bytes) -> bytes:
    return hashlib.blake2b(number.to_bytes(8, "big") + body, key=key, digest_size=_MAC).digest()


def _parse(body: bytes) -> Message:
    try:
        message = json.loads(body)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ProtocolError("the frame holds no message")
    return message


class Channel:
    """A Wire on a non-blocking socket."""

    def __init__(self, link: socket.socket, secret: str, *, caller: bool) -> None:
        link.setblocking(False)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.wire = link, Wire(secret, caller=caller)
        self._unread: deque[Message] = deque()

    @classmethod
    def call(cls, hosts: list[str], port: int, secret: str, timeout: float, handshake: float = 0) -> "Channel":
        """Connect to the first of the hosts that answers. With `handshake` it must also prove itself in that time."""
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
        self.wire.send(message)
        self.flush()

    def flush(self) -> None:
        """Write what the socket takes. A broken link shows when it is next read."""
        try:
            while self.wire.outgoing:
                del self.wire.outgoing[: self.socket.send(self.wire.outgoing, socket.MSG_NOSIGNAL)]
        except (BlockingIOError, InterruptedError):
            pass
        except OSError:
            self.wire.outgoing.clear()

    def read(self) -> list[Message]:
        """The messages that have arrived. Raises OSError when the link has ended."""
        try:
            data = self.socket.recv(2**18 if self.wire.authenticated else 2**10)
        except BlockingIOError:
            return []
        if not data:
            raise PeerClosed("the peer closed the link")
        messages = self.wire.feed(data)
        self.flush()
        return messages

    def receive(self, timeout: float | None) -> Message:
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._unread:
            self._wait(deadline)
        return self._unread.popleft()

    def drain(self, timeout: float) -> None:
        """Block until all that was sent is with the kernel."""
        deadline = time.monotonic() + timeout
        while self.wire.outgoing or not self.wire.authenticated:
            self._wait(deadline)

    def _wait(self, deadline: float | None) -> None:
        poller = select.poll()
        poller.register(self.socket, select.POLLIN | (select.POLLOUT if self.wire.outgoing else 0))
        if not poller.poll(None if deadline is None else max(0, deadline - time.monotonic()) * 1000):
            raise TimeoutError("no answer")
        self.flush()
        self._unread += self.read()

    def close(self) -> None:
        self.socket.close()
