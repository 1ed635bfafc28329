"""A node's store for blocks of data on their way between Spark and Ray: a folder, served to those with the secret."""

import mmap
import os
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from ..wire import network
from ..wire.calls import Call, Reply, Request, Result, refuse
from ..wire.channel import Channel
from ..wire.messages.blocks import (
    MISSING_BLOCK,
    READY,
    BlockRequest,
    DropBlocks,
    FetchBlock,
    GetBlock,
    OpenTunnel,
    PutBlock,
)
from ..wire.relay import relay
from ..wire.threaded_server import ThreadedServer

CHUNK_BYTES = 2**20
CONNECT_TIMEOUT_S = 10.0
HANDSHAKE_TIMEOUT_S = 5.0
STALL_TIMEOUT_S = 120.0
SPEED_TEST_BYTES = 2**23
SPEED_TEST_ROUNDS = 3
_BLOCK_NAME = re.compile(r"[\w-]{1,200}", re.ASCII)


def folder_in(node_dir: str) -> str:
    return os.path.join(node_dir, "spill", "blocks")


def partial_path(path: str) -> str:
    return f"{path}-part"


@contextmanager
def storing(path: str) -> Iterator[BinaryIO]:
    """Opens a block for writing. It gets its name only when it is whole, so a reader never sees half of it."""
    partial = partial_path(path)
    try:
        with open(partial, "wb", buffering=CHUNK_BYTES) as file:
            yield file
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


def explain(path: str, error: OSError) -> str:
    """Says why a block was not written. It names the real folder, which a node's own only links to."""
    folder = os.path.realpath(os.path.dirname(path))
    return f"the block could not be stored whole in {folder} ({error.strerror or error})"


class BlockServer:
    """Serves the blocks in one folder, and lets tunnels in."""

    def __init__(self, listener: socket.socket, folder: str, secret: str) -> None:
        self._folder = folder
        self._secret = secret
        self._server = ThreadedServer(listener, self._handle, "zoo_cluster-block-store")

    def start(self) -> None:
        self._server.start()

    def close(self) -> None:
        self._server.close()

    def _handle(self, link: socket.socket) -> None:
        channel = Channel(link, self._secret, caller=False)
        call: Call = channel.receive(Call, HANDSHAKE_TIMEOUT_S)
        self._server.trust(link)
        link.settimeout(STALL_TIMEOUT_S)
        try:
            self._answer(channel, call.id, call.open(BlockRequest | OpenTunnel))
        except FileNotFoundError as error:
            channel.send(Reply(call.id, error=str(error), error_type=MISSING_BLOCK))
        except (OSError, ValueError) as error:
            channel.send(Reply.failure(call.id, error))

    def _answer(self, channel: Channel, call_id: int, request: BlockRequest | OpenTunnel) -> None:
        match request:
            case OpenTunnel():
                serve(channel, call_id, request)
                return
            case GetBlock():
                self._send_block(channel, call_id, request)
                return
            case PutBlock():
                self._receive_block(channel, call_id, request)
            case FetchBlock():
                self._fetch_block(request)
            case DropBlocks():
                self._drop(request.prefix)
            case _:
                refuse(request)
        channel.send(Reply.success(call_id))

    def _send_block(self, channel: Channel, call_id: int, request: GetBlock) -> None:
        with open(self._path(request.name), "rb") as file:
            channel.send(Reply.success(call_id, os.fstat(file.fileno()).st_size))
            channel.socket.recv(1)  # raw bytes may follow only once the frame has been read
            channel.socket.sendfile(file)

    def _receive_block(self, channel: Channel, call_id: int, request: PutBlock) -> None:
        path = self._path(request.name)
        if request.size < 0:
            raise OSError("not the size of a block")
        target = storing(path) if request.keep else open(os.devnull, "wb")
        try:
            with target as file:
                channel.send(Reply.success(call_id))
                _copy_to_file(channel.socket, file, request.size)
        except OSError as error:
            raise OSError(explain(path, error)) from error

    def _fetch_block(self, request: FetchBlock) -> None:
        path = self._path(request.name)
        data = BlockStore(request.source, self._secret).get(request.name)
        try:
            with storing(path) as file:
                file.write(data)
        except OSError as error:
            raise OSError(explain(path, error)) from error

    def _drop(self, prefix: str) -> None:
        _check_name(prefix)
        for name in os.listdir(self._folder):
            if name.startswith(prefix):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(self._folder, name))

    def _path(self, name: str) -> str:
        _check_name(name)
        return os.path.join(self._folder, name)


def _check_name(name: str) -> None:
    if not _BLOCK_NAME.fullmatch(name):
        raise OSError("not the name of a block")


def _copy_to_file(link: socket.socket, file: BinaryIO, size: int) -> None:
    chunks = _receive_chunks(link, size)
    try:
        file.writelines(chunks)
    finally:
        for _ in chunks:  # a sender that is cut off sees a reset, and never the reply with the reason
            pass


def _receive_chunks(link: socket.socket, size: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(CHUNK_BYTES))
    remaining = size
    while remaining:
        count = link.recv_into(buffer, min(remaining, CHUNK_BYTES), socket.MSG_WAITALL)
        if not count:
            raise ConnectionError("its sender went away")
        remaining -= count
        yield buffer[:count]


class BlockStore:
    """A client of one node's block store. Every failure is an OSError, and a missing block a FileNotFoundError."""

    def __init__(self, address: str, secret: str) -> None:
        self.address = address
        self._secret = secret

    def put(self, name: str, data: bytes | memoryview, *, keep: bool = True) -> None:
        request = PutBlock(name, len(data), keep)
        with self._call(request) as channel:
            self._await_reply(channel, request)
            channel.socket.sendall(data)
            self._await_reply(channel, request)

    def get(self, name: str) -> memoryview:
        request = GetBlock(name)
        with self._call(request) as channel:
            size = self._await_reply(channel, request)
            pages = mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE)
            data = memoryview(pages)[:size]
            channel.socket.sendall(b"!")
            received = 0
            while received < size:
                count = channel.socket.recv_into(data[received:])
                if not count:
                    raise ConnectionError(f"{self.address} went away in the middle of a block")
                received += count
            return data

    def fetch(self, name: str, source: str) -> None:
        """Has this store copy a block from another."""
        request = FetchBlock(name, source)
        with self._call(request) as channel:
            self._await_reply(channel, request)

    def drop(self, prefix: str) -> None:
        """Deletes the blocks whose names begin with `prefix`."""
        request = DropBlocks(prefix)
        with self._call(request) as channel:
            self._await_reply(channel, request)

    def speed(self) -> float:
        """Returns the MB/s towards this store."""
        data = bytes(SPEED_TEST_BYTES)
        durations_s = []
        for _ in range(SPEED_TEST_ROUNDS):
            started_at = time.perf_counter()
            self.put("speed", data, keep=False)
            durations_s.append(time.perf_counter() - started_at)
        return len(data) / min(durations_s) / 1e6

    def _call(self, request: BlockRequest) -> closing[Channel]:
        ip, port = network.split(self.address)
        channel = Channel.connect([ip], port, self._secret, CONNECT_TIMEOUT_S)
        channel.send(Call.of(0, request))
        return closing(channel)

    def _await_reply(self, channel: Channel, request: Request[Result]) -> Result:
        reply: Reply = channel.receive(Reply, STALL_TIMEOUT_S)
        if reply.error is not None:
            error_class = FileNotFoundError if reply.error_type == MISSING_BLOCK else OSError
            raise error_class(f"{self.address}: {reply.error}")
        channel.socket.settimeout(STALL_TIMEOUT_S)  # for the raw bytes that may follow
        return request.decode_result(reply.result)


# Where the copies of a block go, so that the loss of one node, executor or host leaves one.


COPIES = 2


@dataclass(frozen=True)
class Store:
    """The block store of one node."""

    node_id: str
    host: str
    executor: str | None  # None on the driver
    folder: str = ""
    address: str | None = None  # None while it does not answer. Its files outlast a restart of Ray
    ray_node_id: str | None = None
    is_leaving: bool = False
    cores: int = 1
    object_store_bytes: int = 0

    @property
    def is_lasting(self) -> bool:
        """Tells whether a copy here counts. The driver's node is only a last resort."""
        return self.executor is not None and not self.is_leaving

    @property
    def takes_blocks(self) -> bool:
        return self.is_lasting and self.address is not None


def _spread(holders: Sequence[Store]) -> tuple[int, int, int]:
    """Ranks a set of copies: two hosts are better than two executors, and those than two nodes."""
    hosts = {store.host for store in holders}
    executors = {store.executor for store in holders}
    return min(len(hosts), COPIES), min(len(executors), COPIES), min(len(holders), COPIES)


def next_copy(holders: Sequence[Store], stores: Sequence[Store], turn: int) -> Store | None:
    """Returns the store that should get one more copy, if that makes the block safer. `turn` rotates among equals."""
    lasting = [store for store in holders if store.is_lasting]
    spreads = {store: _spread([*lasting, store]) for store in stores if store.takes_blocks and store not in holders}
    best = max(spreads.values(), default=_spread([]))
    if best > _spread(lasting):
        equals = [store for store, spread in spreads.items() if spread == best]
        return equals[turn % len(equals)]
    if all(store.is_leaving for store in holders):
        on_driver = [store for store in stores if store.executor is None and store.address and not store.is_leaving]
        return on_driver[0] if on_driver else None
    return None


# Carries connections to the ports on a node's loopback, for those with the secret.
#
# A tunnel enters by the port of the node's block store, so that it takes no further port of `port_range`.


CONNECT_TIMEOUT_S = 10.0
REPLY_TIMEOUT_S = 30.0
LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")


def serve(channel: Channel, call_id: int, request: OpenTunnel) -> None:
    """The node's end, for a caller that has proved itself. It connects to nothing but its own loopback."""
    with _connect_to_loopback(request.port) as local:
        channel.send(Reply.success(call_id))
        if channel.socket.recv(len(READY)) == READY:
            relay(channel.socket, local)


def _connect_to_loopback(port: int) -> socket.socket:
    errors = []
    for address in LOOPBACK_ADDRESSES:
        try:
            return socket.create_connection((address, port), CONNECT_TIMEOUT_S)
        except OSError as error:
            errors.append(error.strerror or str(error))
    raise ConnectionError(f"nothing answers at port {port} of its loopback ({errors[0]})")


def open_tunnel(server: tuple[str, int], secret: str, port: int) -> socket.socket:
    """Returns a connection to that port on the server's loopback. Every failure is an OSError."""
    server_ip, server_port = server
    channel = Channel.connect([server_ip], server_port, secret, CONNECT_TIMEOUT_S)
    with ExitStack() as on_failure:
        on_failure.callback(channel.close)
        channel.send(Call.of(0, OpenTunnel(port)))
        reply: Reply = channel.receive(Reply, REPLY_TIMEOUT_S)
        if reply.error is not None:
            raise ConnectionError(reply.error)
        channel.socket.setblocking(True)
        channel.socket.sendall(READY)
        on_failure.pop_all()
    return channel.socket
