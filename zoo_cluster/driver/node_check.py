"""Times a short test on every node."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import Any

from ..wire.calls import Requester
from ..wire.errors import ClusterError
from ..wire.messages.client import ListNodes, MeasureNode
from ..wire.views import NodeView
from .outliers import outliers

PEERS_PER_NODE = 2  # so that one slow host does not make its neighbour look slow
MAX_CONCURRENT_HOSTS = 256


def check_nodes(cluster: Requester) -> dict[str, Any]:
    """Returns each node's speeds under `nodes`, and what is slow or failed under `outliers`, both by rank."""
    nodes_by_host: dict[str, list[NodeView]] = defaultdict(list)
    store_by_host: dict[str, str] = {}
    for node in cluster.request(ListNodes()):
        if node.ray and node.rank is not None:
            nodes_by_host[node.host].append(node)
            store_by_host[node.host] = node.ray.block_store_address

    rows: dict[int, dict[str, Any]] = {}
    speeds: dict[int, dict[str, float]] = {}
    failures: dict[int, list[str]] = {}

    def measure(node: NodeView) -> None:
        assert node.rank is not None
        try:
            speeds[node.rank] = cluster.request(MeasureNode(node.id, _peers_of(node.host, store_by_host)))
            rows[node.rank] = {"host": node.host, **speeds[node.rank]}
        except ClusterError as error:
            failures[node.rank] = [str(error)]
            rows[node.rank] = {"host": node.host, "error": str(error)}

    with ThreadPoolExecutor(MAX_CONCURRENT_HOSTS, "zoo_cluster-check") as pool:
        # One node of each host at a time, because neighbours would slow each other.
        for turn in zip_longest(*nodes_by_host.values()):
            list(pool.map(measure, [node for node in turn if node]))
    return {"nodes": dict(sorted(rows.items())), "outliers": outliers(speeds) | failures}


def _peers_of(host: str, store_by_host: dict[str, str]) -> list[str]:
    """Returns the block stores of the next hosts in a ring, or this host's if it is alone."""
    ring = list(store_by_host)
    position = ring.index(host)
    others = ring[position + 1 :] + ring[:position]
    peers = others[:PEERS_PER_NODE] or [host]
    return [store_by_host[peer] for peer in peers]
