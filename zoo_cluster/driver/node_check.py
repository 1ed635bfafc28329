"""Times a short test on every node, and names those that are much slower than the rest. A client runs this."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from statistics import median
from typing import Any

from ..wire.calls import Requester
from ..wire.errors import ClusterError
from ..wire.messages.client import ListNodes, MeasureNode
from ..wire.views import NodeView

PEERS_PER_NODE = 2  # so that one slow host does not make its neighbour look slow
MAX_CONCURRENT_HOSTS = 256
SLOW_FRACTION = 0.4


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


def outliers(speeds: dict[int, dict[str, float]]) -> dict[int, list[str]]:
    """Returns, by rank, the tests in which a node reached less than SLOW_FRACTION of the typical speed."""
    found: dict[int, list[str]] = {}
    tests = {test for results in speeds.values() for test in results}
    for test in sorted(tests):
        by_rank = {rank: results[test] for rank, results in speeds.items() if test in results}
        typical = _typical(list(by_rank.values()))
        for rank, speed in by_rank.items():
            if speed < SLOW_FRACTION * typical:
                found.setdefault(rank, []).append(f"{test}: {speed:.0f} MB/s, against {typical:.0f} elsewhere")
    return found


def _typical(speeds: list[float]) -> float:
    """Returns the median without the slowest, which would drag down that of a small cluster."""
    if len(speeds) == 1:
        return speeds[0]
    return median(sorted(speeds)[1:])
