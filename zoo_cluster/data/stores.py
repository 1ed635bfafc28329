"""The nodes' block stores, as the controller reports them, and the holds that keep their nodes."""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ..node.block_store import folder_in
from ..wire.calls import Requester
from ..wire.errors import ClusterError, WaitTimeout
from ..wire.events import EventKind
from ..wire.messages.client import GetProgress, ListNodes, RecordEvent, ReleaseHold, SetHold
from ..wire.states import ClusterState, NodeState
from ..wire.views import Hold, HoldKind
from .placement import Store

_SERVING = (NodeState.RUNNING, NodeState.DRAINING)
_LAUNCHES_NOTHING = (ClusterState.PAUSED, ClusterState.PROTECTED)
_GONE = (NodeState.STOPPING, NodeState.STOPPED, NodeState.LOST)


class Stores:
    def __init__(self, cluster: Requester, secret: str, start_timeout_s: float = 0) -> None:
        self._cluster = cluster
        self._start_timeout_s = start_timeout_s
        self.secret = secret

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
                        self.require_task_slot()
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

    def require_task_slot(self) -> None:
        if not self._cluster.request(GetProgress()).has_free_task_slot:
            raise ClusterError(
                "Ray's nodes reserve every task slot, so Spark cannot run the job that moves the rows. "
                "Use slots='share', or leave Spark a core: lower ray_node_cpu_cores or num_ray_nodes."
            )

    def warn(self, message: str, node_id: str) -> None:
        self._cluster.request(RecordEvent(EventKind.WARNING, message, node_id))
