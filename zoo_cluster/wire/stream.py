"""The one byte stream for bulk data: blocks, files, batches and tunnels. Clients, nodes, tasks and actors all use it.

A stream begins with the handshake of `channel.py`, in which both ends prove that they know the secret. From then on it
carries *items*, each behind a header with its kind and its size:

- a message, which is a signed frame of that same protocol;
- a payload, which is raw bytes. They go from a file or a buffer straight into the kernel, and from there straight into
  the receiver's buffer, so they are neither copied in Python nor signed. With encryption, TLS does both.

A stream never reads ahead, so the two kinds may follow each other in any order, without a round trip between them.
Calls block, with the kernel's own timeouts instead of Python's. So one system call moves a whole payload, and a thread
that holds the GIL cannot stall it at every packet.

There are two kinds of silence. If the peer's *kernel* stops answering, its host is gone, and the stream fails after
`give_up_s`. If only its *process* is silent, it may be paused or busy, and the stream's `Patience` decides. A sender
cannot tell the two apart once the peer's buffer is full, so it fails after `give_up_s` without any progress.
"""

import errno
import resource
import select
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any

from . import codec, network, tls
from .acceptor import hang_up
from .channel import LENGTH_BYTES, MAC_BYTES, MAX_FRAME, PeerClosed, Wire
from .codec import Message, ProtocolError
from .immutable import immutable
from .threaded_server import Server

CONNECT_TIMEOUT_S = 10.0
CONNECT_ATTEMPTS = 3  # in a crowd of new connections a server ends the oldest
GIVE_UP_S = 120.0
CHUNK_BYTES = 2**20
MAX_STRANGERS = 4096  # all tasks of a large stage may call at once
DESCRIPTORS_PER_STRANGER = 8  # so they get at most an eighth of what the process may open
_HEADER = struct.Struct("!?Q")  # whether the item is a payload, and its size
_TIMEVAL = struct.Struct("ll")
Bytes = bytes | bytearray | memoryview


@immutable
class Payload:
    """What `receive` returns for raw bytes. The caller must read exactly that many before it receives again."""

    size: int


@immutable
class Done(Message):
    """The answer to a request that has no other result."""


@immutable
class Failed(Message):
    """An OSError of the peer. `receive` raises it, whatever was expected."""

    errno: int
    reason: str
    path: str | None = None


def _time_out() -> None:
    raise TimeoutError("no answer")


@immutable
class Patience:
    """What to do about a silent process: `on_silence` is called after each `silence_s`, and raises to give up."""

    silence_s: float
    on_silence: Callable[[], None] = _time_out


ENDLESS = Patience(0)  # to the kernel, a timeout of 0 is none


class Stream:
    """One end of an authenticated connection, for one thread at a time. Every failure is an OSError.

    After a failure, other than one that the peer has reported, its place among the items is unknown: close it.
    """

    def __init__(self, connection: socket.socket, secret: str, give_up_s: float, *, caller: bool) -> None:
        self._socket = tls.protect(connection, secret, caller=caller)
        self._wire = Wire(secret, caller=caller)
        self._patience = ENDLESS
        self._buffer = memoryview(b"")
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        network.keep_alive(connection, give_up_s)

    @classmethod
    def connect(
        cls, hosts: Sequence[str], port: int, secret: str, patience: Patience = ENDLESS, give_up_s: float = GIVE_UP_S
    ) -> "Stream":
        """Returns a stream to the first of the hosts that proves itself. Raises ConnectionError with each one's fault.

        A host that takes the call and says nothing may be our server while it is paused, or somebody else's. So the
        others get their turn, and that call stays open: new ones would fill the paused server's backlog.
        """
        turns = deque((host, CONNECT_ATTEMPTS) for host in dict.fromkeys(hosts))
        calls: dict[str, Stream] = {}
        errors = []
        try:
            while turns:
                host, attempts = turns.popleft()
                try:
                    if host not in calls:
                        calls[host] = cls._call(host, port, secret, give_up_s)
                    if calls[host]._await_proof(patience):
                        return calls.pop(host)
                    turns.append((host, attempts))
                except OSError as error:
                    if host in calls:
                        calls.pop(host).close()
                    if isinstance(error, (PeerClosed, ConnectionResetError, BrokenPipeError)) and attempts > 1:
                        turns.appendleft((host, attempts - 1))
                    else:
                        errors.append(f"{host}:{port} ({error.strerror or error})")
        finally:
            for unanswered in calls.values():
                unanswered.close()
        raise ConnectionError(", ".join(errors))

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def own_ip(self) -> str:
        return str(self._socket.getsockname()[0])

    def wait_with(self, patience: Patience) -> None:
        """Sets how later calls wait for a silent process."""
        self._patience = patience
        seconds, fraction = divmod(patience.silence_s, 1)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, _TIMEVAL.pack(int(seconds), int(fraction * 1e6)))

    def send(self, message: Message) -> None:
        self._wire.send(codec.encode(message))
        frame = self._take_outgoing()
        self._write(_HEADER.pack(False, len(frame)) + frame)

    def send_payload(self, data: Bytes) -> None:
        view = memoryview(data)
        self._announce(view.nbytes)
        if view.nbytes:
            self._write(view.cast("B"))

    def send_file(self, file: IO[bytes], offset: int, size: int) -> None:
        """Sends a part of a file as one payload."""
        self._announce(size)
        try:
            file.seek(offset)  # where `sendfile` has to read by itself, it skips an offset of 0
            if size and self._write_file(file, offset, size) < size:
                raise OSError(errno.EIO, "the file has become shorter")
        except BaseException:
            self.hang_up()  # the peer would take whatever is sent next for the rest of the file
            raise

    def receive(self, expected: Any) -> Any:
        """Returns the next item, which must be of the class or union that is expected. That may include Payload."""
        header = bytearray(_HEADER.size)
        self.read_into(header)
        is_payload, size = _HEADER.unpack(header)
        if is_payload:
            if not issubclass(Payload, expected):
                raise ProtocolError("raw bytes are not expected here")
            return Payload(size)
        message = codec.decode(expected | Failed, self._read_message(size))
        if isinstance(message, Failed):
            raise OSError(message.errno, message.reason, *filter(None, [message.path]))
        if isinstance(message, Payload):
            raise ProtocolError("a message is no payload")
        return message

    def read_into(self, buffer: bytearray | memoryview) -> None:
        """Fills the buffer with the next bytes of a payload."""
        remaining = memoryview(buffer)
        while remaining.nbytes:
            try:
                count = self._socket.recv_into(remaining, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                self._patience.on_silence()
                continue
            if not count:
                raise PeerClosed("the peer closed the link")
            remaining = remaining[count:]

    def read_chunks(self, payload: Payload) -> Iterator[memoryview]:
        """Yields a payload of any size through one buffer, so each chunk is valid only until the next."""
        if len(self._buffer) < min(payload.size, CHUNK_BYTES):
            self._buffer = memoryview(bytearray(min(payload.size, CHUNK_BYTES)))
        for offset in range(0, payload.size, CHUNK_BYTES):
            chunk = self._buffer[: payload.size - offset]
            self.read_into(chunk)
            yield chunk

    def has_news(self, wait_s: float = 0) -> bool:
        """Tells whether the peer has sent something, or is gone."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return tls.has_unread(self._socket) or bool(poller.poll(wait_s * 1000))

    def into_socket(self) -> socket.socket:
        """Ends the stream, and returns its connection for another protocol, whose own ends decide how long to wait."""
        self.wait_with(ENDLESS)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
        connection = self._socket.dup()
        self.close()
        return connection

    def hang_up(self) -> None:
        """Makes the calls of both ends fail. Any thread may call it."""
        hang_up(self._socket)

    def close(self) -> None:
        self._socket.close()

    @classmethod
    def _call(cls, host: str, port: int, secret: str, give_up_s: float) -> "Stream":
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.create_connection((host, port), CONNECT_TIMEOUT_S))
            stream = cls(connection, secret, give_up_s, caller=True)
            stream._write(stream._take_outgoing())
            on_failure.pop_all()
        return stream

    def _await_proof(self, patience: Patience) -> bool:
        """Returns False if the server has been silent for one turn, and may still be waited for."""
        self.wait_with(Patience(patience.silence_s or CONNECT_TIMEOUT_S))
        if self._shake_hands():
            self.wait_with(patience)
            return True
        if patience != ENDLESS:
            patience.on_silence()
        return False

    def _shake_hands(self, flags: int = 0) -> bool:
        """Goes on with the handshake until the peer is silent. Returns whether it has proved itself."""
        with suppress(BlockingIOError):
            while missing_bytes := self._wire.missing_handshake_bytes:
                data = bytearray(missing_bytes)
                count = self._socket.recv_into(data, 0, flags)
                if not count:
                    raise PeerClosed("the peer closed the link")
                self._wire.feed(data[:count])
                self._write(self._take_outgoing())  # a few bytes, which a new connection always takes
        return self._wire.authenticated

    def _report(self, error: OSError) -> None:
        self.send(Failed(error.errno or errno.EIO, error.strerror or str(error), error.filename))
        # Closing with unread bytes would reset the connection, and a peer that still sends would lose the reason.
        while self._socket.recv(CHUNK_BYTES):
            pass

    def _read_message(self, size: int) -> codec.Plain:
        if size > LENGTH_BYTES + MAC_BYTES + MAX_FRAME:
            raise ProtocolError("the frame is too large")
        frame = bytearray(size)
        self.read_into(frame)
        messages = self._wire.feed(frame)
        if len(messages) != 1:
            raise ProtocolError("the frame has another size than its header says")
        return messages[0]

    def _announce(self, size: int) -> None:
        self._write(_HEADER.pack(True, size), socket.MSG_MORE if size else 0)  # in one packet with the first bytes

    def _take_outgoing(self) -> bytes:
        outgoing = bytes(self._wire.outgoing)
        self._wire.outgoing.clear()
        return outgoing

    def _write_file(self, file: IO[bytes], offset: int, size: int) -> int:
        """Returns how many bytes the file had."""
        if not tls.is_encrypted(self._socket):
            return self._socket.sendfile(file, offset, size)
        sent_bytes = 0
        while chunk := file.read(min(tls.CHUNK_BYTES, size - sent_bytes)):
            self._write(chunk)
            sent_bytes += len(chunk)
        return sent_bytes

    def _write(self, data: Bytes, flags: int = 0) -> None:
        remaining = memoryview(data)
        while remaining.nbytes:
            try:
                remaining = remaining[self._socket.send(remaining, flags | socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                self._patience.on_silence()


class StreamServer(Server):
    """Calls `handle` on a thread with each stream whose caller has proved itself, and closes that afterwards.

    Until then a caller costs a descriptor and no thread, whatever it sends. An OSError that `handle` raises is raised
    in the caller too, at its next `receive`.
    """

    def __init__(
        self,
        listener: socket.socket,
        secret: str,
        handle: Callable[[Stream], None],
        name: str,
        give_up_s: float = GIVE_UP_S,
    ) -> None:
        max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        super().__init__(listener, name, min(MAX_STRANGERS, max_descriptors // DESCRIPTORS_PER_STRANGER))
        self._secret = secret
        self._handle = handle
        self._give_up_s = give_up_s

    def _greet(self, connection: socket.socket) -> None:
        try:
            stream = Stream(connection, self._secret, self._give_up_s, caller=False)
        except OSError:
            self._drop(connection)
            return
        self._watch(connection, partial(self._hear, connection, stream))

    def _hear(self, connection: socket.socket, stream: Stream) -> None:
        try:
            has_proved_itself = stream._shake_hands(socket.MSG_DONTWAIT)
        except OSError:
            self._drop(connection)
            return
        if has_proved_itself:
            self.trust(connection)
            self._give_thread(connection, partial(self._serve, stream))

    def _serve(self, stream: Stream) -> None:
        try:
            self._handle(stream)
        except OSError as error:
            stream._report(error)
