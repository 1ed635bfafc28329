"""TLS below the channel and the stream, for a cluster that encrypts.

Such a cluster's secrets each carry an *identity*: a key, its certificate, and the certificate of the cluster's
authority. So whoever can prove that it belongs can also encrypt, and no link can be left out by mistake. TLS proves the
server. The caller then proves itself inside it, as on a plain link.

`ssl.SSLSocket` would not do. It takes no flags, and after another thread's `shutdown` it goes on in plain text.
"""

import functools
import socket
import tempfile
import threading
from contextlib import suppress
from typing import Any, cast

from .codec import ProtocolError

CHUNK_BYTES = 2**18
_SEPARATOR = "\n"


def with_identity(secret: str, identity: str | None) -> str:
    return f"{secret}{_SEPARATOR}{identity}" if identity else secret


def identity_of(secret: str) -> str | None:
    """Returns it as PEM text."""
    return secret.partition(_SEPARATOR)[2] or None


def protect(connection: socket.socket, secret: str, *, caller: bool) -> socket.socket:
    """Returns what to use in place of a new connection. One that cannot leave its host stays as it is."""
    identity = identity_of(secret)
    if identity is None or connection.family == socket.AF_UNIX:
        return connection
    return cast(socket.socket, TlsSocket(connection, _Session(identity, caller)))


def is_encrypted(connection: socket.socket) -> bool:
    return isinstance(connection, TlsSocket)


def has_unread(connection: socket.socket) -> bool:
    """Whether bytes have been taken from the kernel ahead of their use, so that polling would not show them."""
    return isinstance(connection, TlsSocket) and connection.session.has_unread


@functools.cache
def _context(identity: str, caller: bool) -> Any:
    import ssl  # it would add to the start of every node

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if caller else ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if caller:
        context.check_hostname = False  # the authority is this cluster's alone
        context.load_verify_locations(cadata=identity[identity.rindex("-----BEGIN CERTIFICATE-----") :])
        return context
    context.num_tickets = 0  # a caller would take one for news
    with tempfile.TemporaryFile("w") as nameless:
        nameless.write(identity)
        nameless.flush()
        context.load_cert_chain(f"/proc/self/fd/{nameless.fileno()}")
    return context


class _Session:
    """One end's TLS without I/O: feed it what arrives, and send what gathers in `outgoing`."""

    def __init__(self, identity: str, caller: bool) -> None:
        import ssl

        self.outgoing = bytearray()
        self._ssl = ssl
        self._arrived = ssl.MemoryBIO()
        self._written = ssl.MemoryBIO()
        self._tls = _context(identity, caller).wrap_bio(self._arrived, self._written, server_side=not caller)
        self._held: bytearray | None = bytearray()  # what is written during the handshake
        self._lock = threading.Lock()  # OpenSSL runs without the GIL
        self.feed(b"")

    @property
    def has_unread(self) -> bool:
        return bool(self._arrived.pending or self._tls.pending())

    def feed(self, data: bytes) -> None:
        with self._lock:
            self._arrived.write(data)
            if self._held is None:
                return
            try:
                self._tls.do_handshake()
                self._tls.write(self._held)
                self._held = None
            except self._ssl.SSLWantReadError:
                pass
            except self._ssl.SSLError as error:
                raise ProtocolError(f"the peer is not of this encrypted cluster ({error.reason})") from None
            self.outgoing += self._written.read()

    def write(self, data: Any) -> None:
        with self._lock:
            if self._held is None:
                self._tls.write(data)
                self.outgoing += self._written.read()
            else:
                self._held += data

    def read_into(self, buffer: memoryview) -> int:
        """Returns how many bytes the whole records that have arrived could give."""
        filled = 0
        with self._lock:
            try:
                while self._held is None and filled < len(buffer):
                    count = self._tls.read(len(buffer) - filled, buffer[filled:])
                    if not count:
                        raise ProtocolError("the peer has ended TLS")
                    filled += count
            except self._ssl.SSLWantReadError:
                pass
            except self._ssl.SSLError as error:
                raise ProtocolError(f"the link's bytes are forged or damaged ({error.reason})") from None
        return filled


class TlsSocket:
    """Stands in for a socket, blocking or not. All but sending and receiving goes to the plain one.

    After a BlockingIOError, `send` must be given data with the same beginning again.
    """

    def __init__(self, plain: socket.socket, session: _Session) -> None:
        self._plain = plain
        self.session = session
        self._taken_bytes = 0  # encrypted, and not yet reported as sent

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("send", "recv", "makefile")):
            raise AttributeError(f"{name} would bypass TLS")
        return getattr(self._plain, name)

    def __enter__(self) -> "TlsSocket":
        return self

    def __exit__(self, *_: object) -> None:
        self._plain.close()

    def dup(self) -> "TlsSocket":
        return TlsSocket(self._plain.dup(), self.session)

    def send(self, data: Any, flags: int = 0) -> int:
        if not self._taken_bytes:
            with memoryview(data) as view, view[:CHUNK_BYTES] as chunk:  # released, so that a bytearray can shrink
                self.session.write(chunk)
                self._taken_bytes = len(chunk)
        self._flush(flags)
        sent_bytes = self._taken_bytes
        self._taken_bytes = 0
        return sent_bytes

    def recv_into(self, buffer: Any, _size: int = 0, flags: int = 0) -> int:
        while not (count := self.session.read_into(memoryview(buffer).cast("B"))):
            if not self._fetch(flags):
                return 0
        return count

    def recv(self, size: int, flags: int = 0) -> bytes:
        """Returns all that has arrived, even beyond `size`, because a poll would not show the rest."""
        buffer = memoryview(bytearray(size))
        parts = [bytes(buffer[: self.recv_into(buffer, 0, flags)])]
        while count := self.session.read_into(buffer):
            parts.append(bytes(buffer[:count]))
        return b"".join(parts)

    def _fetch(self, flags: int) -> bool:
        """Returns False at the connection's end."""
        data = self._plain.recv(CHUNK_BYTES, flags & ~socket.MSG_WAITALL)
        self.session.feed(data)
        if not self._taken_bytes:
            with suppress(BlockingIOError):  # the handshake's few bytes, which a new connection always takes
                self._flush(0)
        return bool(data)

    def _flush(self, flags: int) -> None:
        outgoing = self.session.outgoing
        while outgoing:
            del outgoing[: self._plain.send(outgoing, flags | socket.MSG_NOSIGNAL)]
