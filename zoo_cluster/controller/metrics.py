"""Prometheus's text format, for the status page: the cluster's own metrics, and those of Ray's nodes on one page."""

import http.client
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..wire import network
from ..wire.immutable import immutable
from ..wire.snapshot import NodeStatus, Snapshot
from ..wire.states import ClusterState, NodeState

_PREFIX = "zoo_cluster_"
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
SCRAPE_TIMEOUT_S = 5.0  # half of Prometheus's own default
MAX_PARALLEL_SCRAPES = 64
UP = "zoo_cluster_ray_scrape_up"
_SAMPLE = re.compile(r"([^{\s]+)(?:\{(.*)\})?( [^}]*)")  # name, labels, value


@immutable
class _Sample:
    labels: Mapping[str, object]
    value: float


@immutable
class _Family:
    name: str
    about: str
    samples: Iterable[_Sample]


@immutable
class _NodeMetric:
    name: str
    about: str
    read: Callable[[NodeStatus], float]


def _latest_load(node: NodeStatus) -> float:
    if not node.load:
        return 0
    _, busy_cores = node.load[-1]
    return busy_cores


_GROUP_METRICS = {
    "running_nodes": "Nodes of the group that are RUNNING.",
    "wanted_nodes": "Nodes that the group should have now.",
    "min_nodes": "MIN of the group.",
    "max_nodes": "MAX of the group.",
}
_NODE_METRICS = [
    _NodeMetric("node_up", "1 while the node is RUNNING.", lambda node: node.state == NodeState.RUNNING),
    _NodeMetric("node_cpus", "CPUs of the node.", lambda node: node.cpus),
    _NodeMetric("node_cpus_used", "CPUs held by tasks and actors.", lambda node: node.used_cpus),
    _NodeMetric("node_gpus", "GPUs of the node.", lambda node: len(node.gpus)),
    _NodeMetric("node_gpus_used", "GPUs held by tasks and actors.", lambda node: node.used_gpus),
    _NodeMetric("node_memory_bytes", "Memory that the node may use.", lambda node: node.memory),
    _NodeMetric("node_memory_used_bytes", "Memory of the node's processes.", lambda node: node.used_memory),
    _NodeMetric("node_object_store_bytes", "Size of the object store.", lambda node: node.object_store),
    _NodeMetric("node_object_store_used_bytes", "Objects in the store.", lambda node: node.used_object_store),
    _NodeMetric("node_load_cores", "Cores that the node's processes keep busy.", _latest_load),
    _NodeMetric("node_restarts_total", "Restarts of Ray in place.", lambda node: node.restarts),
]


def metrics(snapshot: Snapshot) -> str:
    families = [*_cluster_families(snapshot), *_group_families(snapshot), *_node_families(snapshot.nodes)]
    return "".join(_render(family, snapshot.id) for family in families)


def _cluster_families(snapshot: Snapshot) -> list[_Family]:
    state_samples = [_Sample({"state": state}, state == snapshot.state) for state in ClusterState]
    client_samples = [
        _Sample({"ray_job": client.job_id, "host": client.host, "script": client.script}, client.actors)
        for client in snapshot.clients
    ]
    return [
        _Family("state", "1 for the cluster's state.", state_samples),
        _single_value("nodes", "Nodes in the membership.", snapshot.membership.size),
        _single_value("min_nodes", "MIN of num_ray_nodes, over all groups.", snapshot.min_nodes),
        _single_value("max_nodes", "MAX of num_ray_nodes, over all groups.", snapshot.max_nodes),
        _single_value("membership_version", "Grows with each change of membership.", snapshot.membership.version),
        _single_value("uptime_seconds", "Time since init().", snapshot.uptime),
        _Family("client_actors", "Live actors of a Ray job.", client_samples),
    ]


def _group_families(snapshot: Snapshot) -> Iterator[_Family]:
    for name, about in _GROUP_METRICS.items():
        samples = [_Sample({"group": group.name}, getattr(group, name)) for group in snapshot.groups]
        yield _Family(f"group_{name}", about, samples)
    # A family of its own, so that the series of the nodes keep their labels.
    in_groups = [_Sample({"node": node.id, "group": node.group}, 1) for node in snapshot.nodes if node.group]
    yield _Family("node_group", "1 for the node's group.", in_groups)


def _single_value(name: str, about: str, value: float) -> _Family:
    return _Family(name, about, [_Sample({}, value)])


def _node_families(nodes: list[NodeStatus]) -> Iterator[_Family]:
    for metric in _NODE_METRICS:
        samples = [_Sample(_node_labels(node), metric.read(node)) for node in nodes]
        yield _Family(metric.name, metric.about, samples)


def _node_labels(node: NodeStatus) -> dict[str, object]:
    rank = "" if node.rank is None else node.rank
    return {"node": node.id, "rank": rank, "role": node.role, "host": node.host}


def _render(family: _Family, cluster_id: str) -> str:
    name = _PREFIX + family.name
    metric_type = "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP {name} {family.about}\n", f"# TYPE {name} {metric_type}\n"]
    for sample in family.samples:
        labels = _render_labels({"cluster": cluster_id, **sample.labels})
        lines.append(f"{name}{{{labels}}} {float(sample.value)!r}\n")
    return "".join(lines)


def _render_labels(labels: Mapping[str, object]) -> str:
    return ",".join(f'{name}="{str(value).translate(_LABEL_ESCAPES)}"' for name, value in labels.items())


@immutable
class Exporter:
    """One of Ray's metrics ports."""

    node_id: str
    address: str


def exporters_of(snapshot: Snapshot) -> list[Exporter]:
    return [Exporter(node.id, address) for node in snapshot.nodes for address in node.metrics_addresses]


def ray_metrics(exporters: Sequence[Exporter], token: str | None) -> str:
    """Asks all exporters at once. One that does not answer costs only its own series."""
    with ThreadPoolExecutor(MAX_PARALLEL_SCRAPES, "zoo_cluster-scrape") as pool:
        pages = pool.map(lambda exporter: _scrape(exporter.address, token), exporters)
        return merge(zip(exporters, pages, strict=True))


def merge(pages: Iterable[tuple[Exporter, str | None]]) -> str:
    """Joins pages in Prometheus's text format, which allows each family once and each series once.

    Nodes on one host report equal labels, so each series gets two more that name its exporter.
    """
    comments = {UP: {"HELP": f"# HELP {UP} 1 if the exporter answered.", "TYPE": f"# TYPE {UP} gauge"}}
    samples: dict[str, list[str]] = {UP: []}
    for exporter, page in pages:
        origin = f'zoo_node="{exporter.node_id}",zoo_exporter="{exporter.address}"'
        samples[UP].append(f"{UP}{{{origin}}} {int(page is not None)}")
        family = ""
        for line in (page or "").split("\n"):
            if line.startswith(("# HELP ", "# TYPE ")):
                _, keyword, family, *_ = line.split(" ", 3)
                comments.setdefault(family, {}).setdefault(keyword, line)
            elif not line.startswith("#") and (sample := _SAMPLE.fullmatch(line)):
                name, labels, value = sample.groups()
                all_labels = f"{origin},{labels}" if labels else origin
                samples.setdefault(family, []).append(f"{name}{{{all_labels}}}{value}")
    lines: list[str] = []
    for family, family_samples in samples.items():
        lines += comments.get(family, {}).values()
        lines += family_samples
    return "\n".join(lines) + "\n"


def _scrape(address: str, token: str | None) -> str | None:
    """Uses http.client, which ignores the proxy in the environment."""
    connection = http.client.HTTPConnection(*network.split(address), timeout=SCRAPE_TIMEOUT_S)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        connection.request("GET", "/metrics", headers=headers)
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            return None
        return response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
