"""A node's store for blocks of rows on their way between Spark and Ray: a folder, served to those with the secret.

The node's Ray runner serves it. Its clients are Spark's and Ray's tasks, other stores, and the process that called
`from_spark`. A task that can see the folder uses the files directly. To the store a block is only bytes with a name.

Each block has two copies, placed so that the loss of one node, executor or host leaves one. `next_copy` is that rule.

The store's port also lets in the tunnels of `forward()`, so that those take no further port of `port_range`.
"""

import ipaddress
import mmap
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

from ..wire import network
from ..wire.calls import refuse
from ..wire.immutable import immutable
from ..wire.messages.blocks import BlockRequest, DropBlocks, FetchBlock, GetBlock, OpenTunnel, PutBlock
from ..wire.stream import CHUNK_BYTES, CONNECT_TIMEOUT_S, Bytes, Done, Patience, Payload, Stream, StreamServer

COPIES = 2
SPEED_TEST_BYTES = 2**23
SPEED_TEST_ROUNDS = 3
LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")
# A frozen node's kernel answers for ever, and its caller has another copy or another store to turn to.
_BLOCK_PATIENCE = Patience(120.0)
_TUNNEL_PATIENCE = Patience(30.0)
_BLOCK_NAME = re.compile(r"[\w-]{1,200}", re.ASCII)


@immutable
class Store:
    """The block store of one node, as the controller has reported it."""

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
    """Serves the blocks in one folder, and lets tunnels in. A name can never lead out of the folder."""

    def __init__(self, listener: socket.socket, folder: str, secret: str) -> None:
        self._folder = folder
        self._secret = secret
        self._server = StreamServer(listener, secret, self._answer, "zoo_cluster-block-store")

    def start(self) -> None:
        self._server.start()

    def close(self) -> None:
        self._server.close()

    def _answer(self, stream: Stream) -> None:
        stream.wait_with(_BLOCK_PATIENCE)
        request: BlockRequest = stream.receive(BlockRequest)
        match request:
            case GetBlock(name):
                with open(self._path(name), "rb") as file:
                    stream.send_file(file, 0, os.fstat(file.fileno()).st_size)
            case PutBlock(name, keep):
                path = self._path(name)
                _store(path if keep else None, stream.read_chunks(stream.receive(Payload)))
                stream.send(Done())
            case FetchBlock(name, source):
                path = self._path(name)
                _store(path, [BlockStore(source, self._secret).get(name)])
                stream.send(Done())
            case DropBlocks(prefix):
                self._drop(prefix)
                stream.send(Done())
            case OpenTunnel(port, ip):
                with _connect_to_loopback(port, ip, stream.own_ip) as local:
                    stream.send(Done())
                    self._server.relay(stream.into_socket(), local.dup())
            case _:
                refuse(request)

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


def _store(path: str | None, chunks: Iterable[memoryview]) -> None:
    """Without a path the bytes are only read."""
    try:
        with storing(path) if path else open(os.devnull, "wb") as file:
            file.writelines(chunks)
    except OSError as error:
        raise OSError(explain(path or os.devnull, error)) from error


def _connect_to_loopback(port: int, ip: str | None, own_ip: str) -> socket.socket:
    """A tunnel leads nowhere else, so the secret opens no other host of the executors' network."""
    if ip and not (ip == own_ip or ipaddress.ip_address(ip).is_loopback):
        raise PermissionError(f"{ip} is not an address of this node")
    errors = []
    for address in [ip] if ip else LOOPBACK_ADDRESSES:
        try:
            return socket.create_connection((address, port), CONNECT_TIMEOUT_S)
        except OSError as error:
            errors.append(error.strerror or str(error))
    raise ConnectionError(f"nothing answers at port {port} of its loopback ({errors[0]})")


class BlockStore:
    """A client of one node's block store. Every failure is an OSError, and a missing block a FileNotFoundError."""

    def __init__(self, address: str, secret: str) -> None:
        self.address = address
        self._secret = secret

    def put(self, name: str, data: Bytes, *, keep: bool = True) -> None:
        with self._request(PutBlock(name, keep)) as stream:
            stream.send_payload(data)
            stream.receive(Done)

    def get(self, name: str) -> memoryview:
        with self._request(GetBlock(name)) as stream:
            size = stream.receive(Payload).size
            data = memoryview(mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE))[:size]  # aligned, as Arrow likes it
            stream.read_into(data)
            return data

    def fetch(self, name: str, source: str) -> None:
        """Has this store copy a block from another."""
        with self._request(FetchBlock(name, source)) as stream:
            stream.receive(Done)

    def drop(self, prefix: str) -> None:
        """Deletes the blocks whose names begin with `prefix`."""
        with self._request(DropBlocks(prefix)) as stream:
            stream.receive(Done)

    def speed(self) -> float:
        """Returns the MB/s towards this store."""
        data = bytes(SPEED_TEST_BYTES)
        durations_s = []
        for _ in range(SPEED_TEST_ROUNDS):
            started_at = time.perf_counter()
            self.put("speed", data, keep=False)
            durations_s.append(time.perf_counter() - started_at)
        return len(data) / min(durations_s) / 1e6

    def open_tunnel(self, port: int, ip: str | None = None) -> socket.socket:
        """Returns a connection to that port on the node's loopback."""
        with self._connect(_TUNNEL_PATIENCE) as stream:
            stream.send(OpenTunnel(port, ip))
            stream.receive(Done)
            return stream.into_socket()

    @contextmanager
    def _request(self, request: BlockRequest) -> Iterator[Stream]:
        """Puts this store's address into every error, since a fetch involves two."""
        with self._connect(_BLOCK_PATIENCE) as stream:
            try:
                stream.send(request)
                yield stream
            except OSError as error:
                place = f": {error.filename}" if error.filename else ""
                named = type(error)(f"{self.address}: {error.strerror or error}{place}")
                named.errno = error.errno
                raise named from None

    def _connect(self, patience: Patience) -> Stream:
        try:
            ip, port = network.split(self.address)
        except ValueError:
            raise OSError(f"{self.address!r} is not the address of a block store") from None
        return Stream.connect([ip], port, self._secret, patience)
