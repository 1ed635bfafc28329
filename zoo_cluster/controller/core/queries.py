"""Answers questions about the cluster, with values that never change afterwards."""

from ...wire.settings import Settings
from ...wire.snapshot import Snapshot
from ...wire.states import ClusterState, NodeState
from ...wire.views import GroupProgress, NodeView, Progress, RayletAddress, Replacement
from . import capacity, cluster_state
from .fleet import NodeGroup
from .node import Node
from .snapshots import Redact, take_snapshot
from .store import ClusterStore


class Queries:
    """The properties are cheap. Most methods go over all nodes."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store
        self._fleet = store.fleet

    @property
    def state(self) -> ClusterState:
        return self._fleet.state

    @property
    def is_ending(self) -> bool:
        return self._fleet.is_ending

    @property
    def settings(self) -> Settings:
        return self._store.settings

    @property
    def max_nodes(self) -> int:
        return self._fleet.max_nodes

    def snapshot(self, redact: Redact) -> Snapshot:
        return take_snapshot(self._store, redact)

    def progress(self) -> Progress:
        fleet = self._fleet
        members = fleet.members()
        healthy = [node for node in members if _is_healthy(node)]
        return Progress(
            state=fleet.state,
            reason=fleet.reason,
            failed=fleet.ending.failed,
            does_not_fit=fleet.ending.does_not_fit,
            waiting_for=cluster_state.waiting_for(fleet),
            min_nodes=fleet.min_nodes,
            max_nodes=fleet.max_nodes,
            wanted_nodes=fleet.wanted,
            follows_executors=fleet.default_group.follows_executors,
            ranked_nodes=len(members),
            serving_nodes=len(fleet.serving()),
            healthy_nodes=len(healthy),
            generation=fleet.raylet.generation,
            is_ready=cluster_state.is_ready(fleet),
            is_settled=cluster_state.is_settled(fleet),
            settled_version=fleet.membership.settled_version,
            has_free_task_slot=capacity.has_free_task_slot(fleet),
            last_bootstrap_failure=fleet.bootstrap_failures.last_cause,
            unreached_hosts=fleet.ending.unreached_hosts,
            groups={name: _progress_of(group, members, healthy) for name, group in fleet.groups.items()},
            advice=tuple(fleet.advice),
        )

    def nodes(self) -> list[NodeView]:
        return [node.view() for node in self._fleet.nodes.values()]

    def node(self, node_id: str) -> NodeView | None:
        node = self._fleet.find_node(node_id)
        return node.view() if node else None

    def has_nodes(self) -> bool:
        return bool(self._fleet.nodes or self._fleet.client_nodes)

    def driver_node_dir(self) -> str | None:
        driver = self._fleet.driver
        if driver is None or driver.agent.info is None:
            return None
        return driver.agent.info.node_dir

    def replacement(self, rank: int, old_node_id: str) -> Replacement:
        """Says how far a replace() has come."""
        fleet = self._fleet
        rank_runs = any(node.rank == rank and node.state is NodeState.RUNNING for node in fleet.nodes.values())
        if not rank_runs and fleet.state is ClusterState.PROTECTED:
            return Replacement.FAILED
        old = fleet.nodes.get(old_node_id)
        if old is not None and old.rank is not None:
            return Replacement.FAILED if old.departure is None else Replacement.PENDING
        # A cluster may also settle without the rank, if it has shrunk meanwhile.
        is_over = rank_runs or cluster_state.is_settled(fleet)
        if is_over and cluster_state.is_ready(fleet):
            return Replacement.DONE
        return Replacement.PENDING

    def raylet(self, client_node_id: str | None = None) -> RayletAddress | None:
        """Returns the raylet that a client can connect to now: that of its own node, or else the driver's."""
        if self._fleet.is_ending:
            return None
        if client_node_id is None:
            return self._fleet.raylet.address
        node = self._fleet.client_nodes.get(client_node_id)
        return node.raylet.address if node else None

    def stop_must_wait(self) -> bool:
        """Returns whether some hold's grace has not run out. That counts from the stop, or from a later setting."""
        stopped_at = self._fleet.ending.began_at
        for active in self._fleet.holds.values():
            if self._store.now < max(stopped_at, active.set_at) + active.hold.stop_grace_s:
                return True
        return False


def _progress_of(group: NodeGroup, members: list[Node], healthy: list[Node]) -> GroupProgress:
    return GroupProgress(
        min_nodes=group.min_nodes,
        max_nodes=group.max_nodes,
        follows_executors=group.follows_executors,
        ranked_nodes=group.count(members),
        healthy_nodes=group.count(healthy),
    )


def _is_healthy(node: Node) -> bool:
    return node.state is NodeState.RUNNING and node.run.failure is None and node.agent.link_closed_at is None
