"""Keeps two copies of the blocks of each live Dataset as nodes come and go, and deletes those of the others."""

import gc
import secrets
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field

from ..driver.ray import driver as ray_driver
from ..node.block_store import BlockStore
from ..wire.errors import ClusterError
from ..wire.worker import Worker
from . import placement
from .placement import Store
from .stores import Stores

POLL_INTERVAL_S = 1.0
COLLECT_INTERVAL_S = 20.0
MAX_BUSY_SHARE = 0.01  # of the driver's time, for each of the two checks that hold Python's lock
LATE_WRITE_S = 15.0  # Spark takes seconds to end a cancelled or speculative task, which writes on meanwhile


@dataclass
class BlockSet:
    """The blocks of one from_spark."""

    holders: dict[str, list[str]]  # by block: the ids of the nodes that have it
    object_ids: set[str] | None = None  # of Ray's objects that were read from them; None until then


@dataclass
class _Deletion:
    prefix: str
    node_ids: set[str]
    due_at: float


@dataclass
class _Periodic:
    """A check that runs less often if it is slow."""

    interval_s: float
    due_at: float = field(default_factory=time.monotonic)

    def is_due(self) -> bool:
        return time.monotonic() >= self.due_at

    def record(self, started_at: float) -> None:
        now = time.monotonic()
        self.due_at = now + max(self.interval_s, (now - started_at) / MAX_BUSY_SHARE)


class BlockKeeper:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._lock = threading.Lock()
        self._sets: dict[str, BlockSet] = {}
        self._deletions: list[_Deletion] = []
        self._safe_with: list[Store] | None = None  # the stores for which no copy is missing
        self._hold_name = f"blocks-{secrets.token_hex(4)}"
        self._held: set[str] = set()
        self._warned: set[tuple[str, str]] = set()
        self._reference_check = _Periodic(0)
        self._collection = _Periodic(COLLECT_INTERVAL_S, time.monotonic() + COLLECT_INTERVAL_S)
        self._closed = False
        self._worker = Worker("zoo_cluster-block-keeper", self._poll)

    def start(self) -> None:
        self._worker.start()

    def close(self) -> None:
        self._closed = True
        self._worker.stop()

    def keep(self, prefix: str, blocks: BlockSet) -> None:
        """Makes the copies that are missing, and returns when no planned drain can lose a block."""
        with self._lock:
            self._sets[prefix] = blocks
            self._safe_with = None
            self._protect(self._stores.all())

    def delete(self, prefix: str) -> None:
        """Deletes a transfer's blocks in the background, also those of Spark tasks that did not count."""

        def schedule() -> None:
            with self._lock, suppress(ClusterError):
                self._forget(prefix, self._stores.all())

        self._worker.submit(schedule)
        self.wake()

    def wake(self) -> None:
        self._worker.submit(self._poll)

    def _poll(self) -> float:
        with self._lock:
            if self._closed or not (self._sets or self._deletions or self._held):
                return POLL_INTERVAL_S
            with suppress(ClusterError):  # the cluster is ending, or its controller is slow
                stores = self._stores.all()
                for prefix in self._unused_prefixes():
                    self._forget(prefix, stores)
                self._protect(stores)
                self._run_deletions(stores)
        self._collect_cycles()
        return POLL_INTERVAL_S

    def _unused_prefixes(self) -> list[str]:
        """Ray knows an object for as long as it may need it to rebuild another, so derived Datasets count."""
        if not self._sets or not self._reference_check.is_due():
            return []
        # First the sets, or one that is read meanwhile would be compared with an older list.
        read = {prefix: blocks.object_ids for prefix, blocks in self._sets.items() if blocks.object_ids is not None}
        started_at = time.monotonic()
        living = ray_driver.living_objects()
        self._reference_check.record(started_at)
        if living is None:  # this Ray cannot tell
            return []
        return [prefix for prefix, object_ids in read.items() if object_ids.isdisjoint(living)]

    def _collect_cycles(self) -> None:
        """A Dataset that has run is part of a cycle, and a driver that only waits never collects those."""
        if self._sets and gc.isenabled() and self._collection.is_due():
            started_at = time.monotonic()
            gc.collect()
            self._collection.record(started_at)

    def _forget(self, prefix: str, stores: list[Store]) -> None:
        self._sets.pop(prefix, None)
        self._safe_with = None
        for delay_s in (0, LATE_WRITE_S):
            node_ids = {store.node_id for store in stores}
            self._deletions.append(_Deletion(prefix, node_ids, time.monotonic() + delay_s))

    def _run_deletions(self, stores: list[Store]) -> None:
        """A store that does not answer is asked again, until its node has ended."""
        addresses = {store.node_id: store.address for store in stores}
        for deletion in self._deletions:
            deletion.node_ids.intersection_update(addresses)
            if deletion.due_at > time.monotonic():
                continue
            for node_id in list(deletion.node_ids):
                address = addresses[node_id]
                if address is None or self._closed:
                    continue
                try:
                    BlockStore(address, self._stores.secret).drop(deletion.prefix)
                    deletion.node_ids.remove(node_id)
                except OSError:
                    addresses[node_id] = None
        self._deletions = [deletion for deletion in self._deletions if deletion.node_ids]

    def _protect(self, stores: list[Store]) -> None:
        """Makes missing copies, and then lets go of the leaving nodes whose blocks are all elsewhere."""
        if stores == self._safe_with:
            return
        by_id = {store.node_id: store for store in stores}
        failed: set[tuple[str, str]] = set()
        needed: set[str] = set()
        for blocks in self._sets.values():
            for name, node_ids in blocks.holders.items():
                holders = [by_id[node_id] for node_id in node_ids if node_id in by_id]
                self._copy_block(name, holders, stores, failed)
                blocks.holders[name] = [store.node_id for store in holders]
                staying = [store for store in holders if not store.is_leaving]
                if not any(store.address for store in staying):
                    staying = holders
                needed.update(store.node_id for store in staying)
        self._hold(needed | self._held)
        if self._stores.all() != stores:  # a node that got a copy may have begun to drain before it was held
            self._safe_with = None
            return
        self._hold(needed)
        self._safe_with = None if failed else stores

    def _copy_block(self, name: str, holders: list[Store], stores: list[Store], failed: set[tuple[str, str]]) -> None:
        """Adds to `holders`. `failed` has the sources and targets between which a copy has failed in this pass."""
        candidates = list(stores)
        while not self._closed and any(store.address for store in holders):
            target = placement.next_copy(holders, candidates, zlib.crc32(name.encode()))
            if target is None:
                return
            candidates.remove(target)
            if any(self._try_copy(name, source, target, failed) for source in holders):
                holders.append(target)

    def _try_copy(self, name: str, source: Store, target: Store, failed: set[tuple[str, str]]) -> bool:
        route = source.node_id, target.node_id
        if source.address is None or target.address is None or route in failed:
            return False
        try:
            BlockStore(target.address, self._stores.secret).fetch(name, source.address)
        except OSError as error:
            failed.add(route)
            if route not in self._warned:
                self._warned.add(route)
                message = f"rows from Spark could not be copied from {source.host} to {target.host}: {error}"
                self._stores.warn(message, target.node_id)
            return False
        return True

    def _hold(self, node_ids: set[str]) -> None:
        if node_ids != self._held:
            self._stores.hold_blocks(self._hold_name, node_ids)
            self._held = node_ids
