"""The links of map_batches: to the dispatcher for messages, and between a Spark task and an actor for rows."""

import socket
import struct
from collections.abc import Callable
from enum import IntEnum

import pyarrow as pa

from ...wire import network
from ...wire.channel import Channel, PeerClosed
from ...wire.messages.streaming import DispatcherAddress

CONNECT_TIMEOUT_S = 10.0
SILENCE_CHECK_INTERVAL_S = 1.0
# Long, because the kernel also gives up on a live peer that reads nothing, as one does whose model holds the GIL.
BATCH_LINK_GIVE_UP_S = 900.0
_HEADER = struct.Struct("!BQ")  # the kind, and the payload's size


class FrameKind(IntEnum):
    TABLE = 1  # in Arrow's stream format
    ERROR = 2  # a traceback, in UTF-8


def connect_to_dispatcher(address: DispatcherAddress) -> Channel:
    handshake_s = max(address.lease_ttl, CONNECT_TIMEOUT_S)
    channel = Channel.connect(address.hosts, address.port, address.secret, CONNECT_TIMEOUT_S, handshake_s)
    network.keep_alive(channel.socket, address.lease_ttl)
    return channel


def serialize(table: pa.Table) -> pa.Buffer:
    # A buffer that grows while it is written would be copied several times.
    counter = pa.MockOutputStream()
    _write_table(table, counter)
    payload = pa.allocate_buffer(counter.size())
    _write_table(table, pa.FixedSizeBufferWriter(payload))
    return payload


def deserialize(payload: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(payload).read_all()


def _write_table(table: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


class BatchLink:
    """Sends and receives whole frames on a socket whose peer has proved itself.

    `on_silence` is called for each second without progress. It may raise to give up.
    """

    def __init__(self, connection: socket.socket, on_silence: Callable[[], None] = lambda: None) -> None:
        connection.settimeout(SILENCE_CHECK_INTERVAL_S)
        network.keep_alive(connection, BATCH_LINK_GIVE_UP_S)
        self._connection = connection
        self._on_silence = on_silence

    def send(self, kind: FrameKind, payload: pa.Buffer) -> None:
        self._transfer(self._connection.send, memoryview(_HEADER.pack(kind, payload.size)))
        self._transfer(self._connection.send, memoryview(payload))

    def receive(self) -> tuple[FrameKind, pa.Buffer]:
        header = bytearray(_HEADER.size)
        self._transfer(self._connection.recv_into, memoryview(header))
        kind, size = _HEADER.unpack(header)
        payload = pa.allocate_buffer(size)
        self._transfer(self._connection.recv_into, memoryview(payload))
        return FrameKind(kind), payload

    def close(self) -> None:
        self._connection.close()

    def _transfer(self, move: Callable[[memoryview], int], remaining: memoryview) -> None:
        while remaining:
            try:
                moved_bytes = move(remaining)
            except TimeoutError:
                self._on_silence()
                continue
            if not moved_bytes:
                raise PeerClosed("the peer closed the link")
            remaining = remaining[moved_bytes:]
