"""A handle on a controller in another process."""

import threading
from functools import partial
from types import TracebackType

from ..wire import codec, network
from ..wire.calls import Call, Reply
from ..wire.channel import Channel
from ..wire.codec import Plain, ProtocolError
from ..wire.connection import Connection
from ..wire.errors import ClusterError, ClusterGone
from ..wire.event_loop import EventLoop
from ..wire.messages.client import ClusterEnded, Notice
from .discovery import LOOPBACK, ClusterRecord
from .handle import ClusterHandle

DEFAULT_TIMEOUT_S = 10.0


class RemoteHandle(ClusterHandle):
    """Keeps one connection, on a thread of its own. Once that has ended, every request raises ClusterGone."""

    def __init__(self, record: ClusterRecord, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        super().__init__(timeout_s)
        self.record = record
        try:
            channel = Channel.connect(list(record.hosts), record.port, record.secret, timeout_s)
        except OSError as error:
            if record.hosts == LOOPBACK:
                raise self._gone() from None
            raise ClusterGone(f"Cluster {record.id} has ended, or cannot be reached from here: {error}.") from None
        self.local_ip: str = channel.socket.getsockname()[0]
        self.controller_ip: str = channel.socket.getpeername()[0]
        if record.lease_ttl is not None:
            network.keep_alive(channel.socket, record.lease_ttl)
        self._is_gone = False
        self._loop = EventLoop()
        self._connection = Connection(self._loop, channel)
        self._connection.on_message = self._on_message
        self._thread = threading.Thread(target=self._run, name="zoo_cluster-handle", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.post(self._connection.close)
        self._thread.join()

    def __enter__(self) -> "RemoteHandle":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _send(self, call: Call) -> None:
        if self._is_gone:
            raise self._gone()
        self._loop.post(partial(self._connection.send, call))

    def _no_answer(self) -> ClusterError:
        return ClusterError(f"Cluster {self.record.id} does not answer. Is its driver (pid {self.record.pid}) paused?")

    def _gone(self) -> ClusterGone:
        return ClusterGone(f"Cluster {self.record.id} has ended.")

    def _on_message(self, encoded: Plain) -> None:
        try:
            message = codec.decode(Reply | Notice, encoded)
        except ProtocolError:
            return  # a notice that only a later release knows
        self.deliver(message)

    def _run(self) -> None:
        try:
            while not self._connection.closed:
                self._loop.run_once(3600)
        finally:
            self._is_gone = True
            self._loop.close()
            for call_id in list(self._waiting):
                self.deliver(Reply.failure(call_id, self._gone()))
            reason = "its driver has died"
            if self.record.hosts != LOOPBACK:
                reason += ", or cannot be reached from here"
            self.deliver(ClusterEnded(reason, failed=True))  # dropped if the real one has come
