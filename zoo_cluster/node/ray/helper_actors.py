"""The detached actors that Ray's libraries leave behind for their own books. They are not the users' work."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_NAMESPACES = {
    "_dataset_stats_actor",
    "_dataset_stats_summary_actor",
    "_train_state_actor",
    "ActorLocationTracker",
    "AutoscalingCoordinator",
    "AutoscalingRequester",
    "DataUsageCollectionActor",
    "llm_batch_telemetry",
    "llm_serve_telemetry",
}


@dataclass
class NodeActors:
    """The living actors of one node."""

    helpers: int = 0
    others: int = 0
    held_by_helpers: Counter[str] = field(default_factory=Counter)  # resources


def is_helper(actor: Any) -> bool:
    """`actor` is a row of the GCS's table."""
    return bool(actor.is_detached) and actor.ray_namespace in _NAMESPACES


def by_node(actors: Iterable[Any]) -> dict[bytes, NodeActors]:
    nodes: dict[bytes, NodeActors] = defaultdict(NodeActors)
    for actor in actors:
        node = nodes[actor.node_id]
        if is_helper(actor):
            node.helpers += 1
            node.held_by_helpers.update(dict(actor.required_resources))
        else:
            node.others += 1
    return nodes
