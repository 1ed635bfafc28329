"""Gives Spark's reason for a lost executor to the nodes that were on it. It may come before or after their loss."""

from ...wire.events import EventKind
from ...wire.states import ClusterState
from . import virtual_memory
from .effects import LogEvent
from .node import Node
from .store import ClusterStore

MAX_UNEXPLAINED = 1000


def await_reason(store: ClusterStore, node: Node) -> None:
    """Notes a node that is removed for a fault, in case that its executor has gone too."""
    unexplained = store.fleet.losses.unexplained
    if node.executor is None or node.agent.executor_loss:
        return
    unexplained[node.executor] = node.view()
    if len(unexplained) > MAX_UNEXPLAINED:
        del unexplained[next(iter(unexplained))]


def explain(store: ClusterStore, executor_id: str, sparks_reason: str) -> None:
    fleet = store.fleet
    reason = f"Spark lost its executor {executor_id}: {sparks_reason}"
    was_too_large = virtual_memory.is_cause_of(sparks_reason)
    if was_too_large:
        reason += f" {virtual_memory.REMEDY}"
    nodes = []
    for node in fleet.nodes.values():
        if node.executor == executor_id:
            node.agent.executor_loss = reason
            nodes.append(node.view())
    if lost := fleet.losses.unexplained.pop(executor_id, None):
        nodes.append(lost)

    for view in nodes:
        cause = f"{view.label}: {reason}"
        store.emit(LogEvent(EventKind.EXECUTOR_LOST, cause, view))
        if (fleet.losses.first_cause or "").startswith(f"{view.label}: "):
            fleet.losses.first_cause = cause
        if was_too_large and fleet.state is ClusterState.STARTING:  # every other executor would go the same way
            store.end(f"{view.label} cannot start: {reason}", failed=True)
    store.request_pass()
