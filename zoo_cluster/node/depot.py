"""A node's *depot*: the folder with the parcels that it has fetched, and the way to get one more.

Whichever process of the node first needs a parcel fetches it, under a lock that the others wait for. The folder gets
its name only when the parcel is whole and verified. The source says whom to ask (`environment/tracker.py`), and that is
mostly another depot, so the agent serves this one to the others. It lies in the node's folder, and goes with it.
"""

import encodings.idna  # noqa: F401  # a connect would import it under our lock, while another importer waits for that
import errno
import fcntl
import json
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..wire import codec, network
from ..wire.codec import Message
from ..wire.errors import SupplyError
from ..wire.immutable import immutable
from ..wire.messages.environment import GetParcel, Holder, Received, Spoiled, Turn, Want
from ..wire.messages.storage import Endpoint
from ..wire.specs import ClusterSpec, NodeSpec
from ..wire.stream import Done, Patience, Stream, StreamServer
from ..wire.units import format_size
from . import parcels
from .linux import host, procs
from .linux.node_dir import NodeDir, remove_tree, write_private

FOLDER = "depot"
RECORD = "depot.json"
FREE_RESERVE_BYTES = 16 * 2**20  # Ray cannot run on a disk that is quite full
MAX_SPOILED_TURNS = 10
PROGRESS_INTERVAL_S = 0.25
_HOLDER_PATIENCE = Patience(10.0)  # the source has another to offer
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_KEY = re.compile(r"[0-9a-f]+")
Address = tuple[str, int]


@immutable
class DepotRecord:
    """What the agent leaves for the node's processes."""

    source: Endpoint  # the controller's
    holder: Holder
    environment: str  # the setting, or "executor" beside a client, which has its libraries
    follows_code: bool
    ray_version: str
    prefix: str  # of the node's Python. One from elsewhere that a task starts is left alone


class Depot:
    """Any process of the node may have one, and use it on any thread."""

    def __init__(self, node_dir: str) -> None:
        self.node_dir = node_dir
        self.folder = os.path.join(node_dir, FOLDER)
        with open(os.path.join(node_dir, RECORD), "rb") as file:
            self.record: DepotRecord = codec.from_plain(DepotRecord, json.load(file))

    @classmethod
    def create(cls, node_dir: NodeDir, cluster: ClusterSpec, node: NodeSpec, port: int) -> "Depot":
        folder = node_dir.make_folder(FOLDER, _parent_for_programs(node.local_dir, cluster.temp_dir))
        record = DepotRecord(
            source=Endpoint(cluster.driver_hosts, cluster.source_port, cluster.block_secret),
            holder=Holder(node.node_id, procs.host_id(), node.ip, port, folder),
            environment="executor" if node.on_driver else cluster.environment,
            follows_code=cluster.environment != "executor",
            ray_version=cluster.ray_version,
            prefix=sys.prefix,
        )
        write_private(node_dir.file(RECORD), json.dumps(codec.to_plain(record)).encode())
        return cls(node_dir.path)

    def serve(self, listener: socket.socket) -> None:
        """Lets other depots copy from this one, for as long as this process lives."""
        StreamServer(listener, self.record.source.secret, self._answer, "zoo_cluster-depot").start()

    def close(self) -> None:
        """Makes every write fail. It is for a depot whose users are not ended before it is removed."""
        folder = os.path.realpath(self.folder)
        os.rename(folder, f"{folder}-closed")

    def connect(self, address: Address | None = None) -> Stream:
        """Calls the controller's source, or the one at this address."""
        source = self.record.source
        if address:
            source = replace(source, hosts=[address[0]], port=address[1])
        return Stream.connect(source.hosts, source.port, source.secret)

    def ask(self, request: Message, expected: Any, address: Address | None = None) -> Any:
        with self.connect(address) as stream:
            stream.send(request)
            return stream.receive(expected)

    def fetch(self, key: str, what: str, address: Address | None = None, root: str | None = None) -> str:
        """Returns the folder with the parcel's files, which is `root` if this call fetches it. `what` is for errors."""
        try:
            folder = self.make_once(key, partial(self._fetch_into, key, address, root))
        except OSError as error:
            raise self.explain(what, error) from None
        return os.path.join(folder, parcels.FILES)

    def make_once(self, name: str, make: Callable[[str], None]) -> str:
        """Returns the path of that name, which `make` has made under another. Other callers wait for the first."""
        path = os.path.join(self.folder, name)
        if os.path.lexists(path):
            return path
        partial_path = f"{path}.part"
        with locked(f"{path}.lock"):
            if not os.path.lexists(path):
                _remove(partial_path)  # of a process that was killed
                try:
                    make(partial_path)
                    if not os.path.lexists(path):
                        os.rename(partial_path, path)
                finally:
                    _remove(partial_path)
        return path

    def explain(self, what: str, error: OSError) -> SupplyError:
        failure = f"{what} cannot be copied to {network.host_name()}"
        if error.errno not in _NO_ROOM:
            return SupplyError(f"{failure}: {error}")
        return SupplyError(
            f"{failure}, because the disk of {os.path.realpath(self.folder)} is full ({error.strerror}). "
            "Free some space there, or give the executors a larger spark.local.dir."
        )

    def _fetch_into(self, key: str, address: Address | None, root: str | None, folder: str) -> None:
        for _ in range(MAX_SPOILED_TURNS):
            with self.connect(address) as tracker:
                tracker.send(Want(key, self.record.holder))
                turn: Turn = tracker.receive(Turn)
                try:
                    self._take_turn(turn, key, address, folder, _reporter(tracker))
                except OSError as error:
                    if turn.holder is None or error.errno in _NO_ROOM:
                        raise
                    tracker.send(Spoiled())
                    _remove(folder)
                    continue
                if root:
                    parcels.move_files(folder, root)
                # Before the source hears of it, because it may send others here at once.
                os.rename(folder, os.path.join(self.folder, key))
                with suppress(OSError):  # it has given up on us meanwhile
                    tracker.send(Done())
                return
        raise OSError(f"{MAX_SPOILED_TURNS} nodes that have it did not deliver it")

    def _take_turn(
        self, turn: Turn, key: str, address: Address | None, folder: str, on_progress: Callable[[int], None]
    ) -> None:
        holder = turn.holder
        if holder and holder.host_id == self.record.holder.host_id:
            with suppress(OSError):  # it is on another disk, or of another account
                parcels.clone(os.path.join(holder.folder, key), folder)
                return
            _remove(folder)
        free = host.free_space(self.folder)
        if free < turn.size + FREE_RESERVE_BYTES:
            raise OSError(errno.ENOSPC, f"{format_size(turn.size)} are needed, and {format_size(free)} are free")
        if holder:
            stream = Stream.connect([holder.ip], holder.port, self.record.source.secret, _HOLDER_PATIENCE)
        else:
            stream = self.connect(address)
        with stream:
            stream.send(GetParcel(key))
            parcels.receive(stream, folder, on_progress)

    def _answer(self, stream: Stream) -> None:
        request: GetParcel = stream.receive(GetParcel)
        if not _KEY.fullmatch(request.key):
            raise FileNotFoundError(errno.ENOENT, "There is no such parcel")
        parcels.send_stored(stream, os.path.join(self.folder, request.key))


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Excludes other processes and other threads. `path` is a folder, or a file that is made if need be."""
    descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep the lock
        os.close(descriptor)


def is_in_a_depot(path: str) -> bool:
    return bool(re.search(rf"/zoo-[0-9a-f]{{10}}/{FOLDER}/", path))


def _parent_for_programs(*candidates: str | None) -> str | None:
    """Returns the first folder in which programs can be written and run. None is the node's own."""
    for folder in filter(None, candidates):
        if os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return folder
    return None


def _remove(path: str) -> None:
    remove_tree(path)
    with suppress(OSError):
        os.unlink(path)


def _reporter(tracker: Stream) -> Callable[[int], None]:
    """A source that has given up on us must not fail a copy that goes well."""
    reported_at = time.monotonic()

    def report(size: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > PROGRESS_INTERVAL_S:
            reported_at = time.monotonic()
            with suppress(OSError):
                tracker.send(Received(size))

    return report
