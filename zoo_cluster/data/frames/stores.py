"""The nodes' block stores as the user's process sees them, and the keeper of the blocks that it has put there.

A Dataset from Spark is Ray's objects, each loaded from a block by a task. If Ray loses one, it runs that task again. So
a block must last for as long as Ray may need it, and its query must never run again: that could give other rows.

The keeper sees to that, on a thread of its own. As nodes come and go it restores two copies of each block, and it holds
a draining node until its blocks are elsewhere. It deletes a transfer's blocks once this process's reference counts
list none of the objects that were loaded from them. `data/ray/datasets.py` has a finished run drop its references.
"""

import secrets
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ...driver.ray import driver as ray_driver
from ...node import block_store
from ...node.block_store import BlockStore, Store, folder_in
from ...wire.calls import Requester
from ...wire.errors import ClusterError, WaitTimeout
from ...wire.events import EventKind
from ...wire.messages.client import GetProgress, ListNodes, RecordEvent, ReleaseHold, SetHold
from ...wire.states import ClusterState, NodeState
from ...wire.views import Hold, HoldKind
from ...wire.worker import Worker

_SERVING = (NodeState.RUNNING, NodeState.DRAINING)
_LAUNCHES_NOTHING = (ClusterState.PAUSED, ClusterState.PROTECTED)
_GONE = (NodeState.STOPPING, NodeState.STOPPED, NodeState.LOST)
POLL_INTERVAL_S = 1.0
MAX_BUSY_SHARE = 0.01  # of the driver's time, for listing its references, which holds Python's lock
LATE_WRITE_S = 15.0  # Spark takes seconds to end a cancelled or speculative task, which writes on meanwhile


class Stores:
    """Asks the controller for the stores, and sets the holds that keep their nodes. It may raise ClusterError."""

    def __init__(self, cluster: Requester, secret: str, start_timeout_s: float = 0, key: bytes | None = None) -> None:
        self._cluster = cluster
        self._start_timeout_s = start_timeout_s
        self.secret = secret
        self.key = key  # with which this process's blocks are encrypted

    def all(self) -> list[Store]:
        """Returns every store that may have files, also those that do not answer now."""
        stores = []
        for node in self._cluster.request(ListNodes()):
            if node.state in _GONE or node.agent is None or node.agent.node_dir is None:
                continue
            ray = node.ray if node.state in _SERVING else None
            store = Store(
                node_id=node.id,
                host=node.host,
                executor=node.executor,
                folder=folder_in(node.agent.node_dir),
                address=ray.block_store_address if ray else None,
                ray_node_id=ray.node_id if ray else None,
                is_leaving=node.state is NodeState.DRAINING,
                cores=node.cores,
                object_store_bytes=node.agent.object_store,
            )
            stores.append(store)
        return stores

    @contextmanager
    def busy(self, node_ids: tuple[str, ...] = (), *, needs_a_node: bool = False) -> Iterator[None]:
        """Keeps the cluster from counting as idle, and these nodes from draining."""
        name = f"transfer-{secrets.token_hex(8)}"
        try:
            self._cluster.request(SetHold(Hold(name, HoldKind.WORK, node_ids, needs_a_node=needs_a_node)))
            yield
        finally:
            with suppress(ClusterError):  # the cluster has ended
                self._cluster.request(ReleaseHold(name))

    @contextmanager
    def in_use(self) -> Iterator[list[Store]]:
        """Gives the stores that take blocks, and keeps their nodes meanwhile."""
        with self.busy(needs_a_node=True):
            while True:
                node_ids = self._await_nodes()
                with self.busy(node_ids):
                    # Again, since a node may have begun to drain before the hold was set.
                    held = [store for store in self.all() if store.takes_blocks and store.node_id in node_ids]
                    if held:
                        yield held
                        return

    def _await_nodes(self) -> tuple[str, ...]:
        """Returns the nodes that take blocks. A cluster that has scaled to zero starts one meanwhile."""
        deadline = time.monotonic() + self._start_timeout_s
        progress = None
        while True:
            progress = self._cluster.request(GetProgress(known=progress))
            progress.require_running()
            node_ids = tuple(store.node_id for store in self.all() if store.takes_blocks)
            if node_ids and (progress.is_ready or progress.min_nodes):
                return node_ids
            if not progress.max_nodes:
                raise ClusterError("No node is running, and MAX is 0. Call scale() first.")
            if progress.min_nodes or progress.state in _LAUNCHES_NOTHING:
                raise ClusterError("No node is running. Call wait_for_nodes() first.")
            if time.monotonic() > deadline:
                raise WaitTimeout(f"No node started within {self._start_timeout_s:g} s: {progress.waiting_for}.")

    def hold_blocks(self, name: str, node_ids: Iterable[str]) -> None:
        """Has a drain of these nodes wait until they are left out of a later call."""
        self._cluster.request(SetHold(Hold(name, HoldKind.BLOCKS, tuple(sorted(node_ids)))))

    def has_free_task_slot(self) -> bool:
        """Tells whether the nodes leave the cluster's own application a slot for other jobs."""
        return self._cluster.request(GetProgress()).has_free_task_slot

    def warn(self, message: str, node_id: str) -> None:
        self._cluster.request(RecordEvent(EventKind.WARNING, message, node_id))


@dataclass
class BlockSet:
    """The blocks of one from_spark."""

    holders: dict[str, list[str]]  # by block: the ids of the nodes that have it
    object_ids: set[str] | None = None  # of Ray's objects that were read from them; None until then


@dataclass
class _Deletion:
    """The nodes that have yet to delete a transfer's blocks."""

    prefix: str
    node_ids: set[str]
    due_at: float


class BlockKeeper:
    """Keeps two copies of the blocks of each live Dataset, and deletes those of the others. Any thread may call it.

    It holds its lock while it copies, so `keep` may wait for that. `delete` and `wake` never block.
    """

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._lock = threading.Lock()
        self._sets: dict[str, BlockSet] = {}
        self._deletions: list[_Deletion] = []
        self._safe_with: list[Store] | None = None  # the stores for which no copy is missing
        self._hold_name = f"blocks-{secrets.token_hex(4)}"
        self._held: set[str] = set()
        self._warned: set[tuple[str, str]] = set()
        self._next_listing_at = 0.0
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
        return POLL_INTERVAL_S

    def _unused_prefixes(self) -> list[str]:
        """Ray knows an object for as long as it may need it to rebuild another, so derived Datasets count."""
        if not self._sets or time.monotonic() < self._next_listing_at:
            return []
        # First the sets, or one that is read meanwhile would be compared with an older list.
        read = {prefix: blocks.object_ids for prefix, blocks in self._sets.items() if blocks.object_ids is not None}
        started_at = time.monotonic()
        living = ray_driver.living_objects()
        self._next_listing_at = started_at + (time.monotonic() - started_at) / MAX_BUSY_SHARE
        if living is None:  # this Ray cannot tell
            return []
        return [prefix for prefix, object_ids in read.items() if object_ids.isdisjoint(living)]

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
            target = block_store.next_copy(holders, candidates, zlib.crc32(name.encode()))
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
