"""A snapshot in Prometheus's text format."""

from collections.abc import Callable, Iterable, Mapping

from ..model.snapshot import NodeStatus, Snapshot
from ..model.states import ClusterState

_OF_A_NODE: dict[str, tuple[str, Callable[[NodeStatus], float]]] = {
    "node_up": ("1 while the node is RUNNING.", lambda node: node.state == "RUNNING"),
    "node_cpus": ("CPUs of the node.", lambda node: node.cpus),
    "node_cpus_used": ("CPUs held by tasks and actors.", lambda node: node.used_cpus),
    "node_gpus": ("GPUs of the node.", lambda node: len(node.gpus)),
    "node_gpus_used": ("GPUs held by tasks and actors.", lambda node: node.used_gpus),
    "node_memory_bytes": ("Memory that the node may use.", lambda node: node.memory),
    "node_memory_used_bytes": ("Memory of the node's processes.", lambda node: node.used_memory),
    "node_object_store_bytes": ("Size of the object store.", lambda node: node.object_store),
    "node_object_store_used_bytes": ("Objects in the store.", lambda node: node.used_object_store),
    "node_load_cores": (
        "Cores that the node's processes keep busy.",
        lambda node: node.load[-1][1] if node.load else 0,
    ),
    "node_restarts_total": ("Restarts of Ray in place.", lambda node: node.restarts),
}
Sample = tuple[Mapping[str, object], float]


def metrics(snapshot: Snapshot) -> str:
    def family(name: str, about: str, samples: Iterable[Sample]) -> str:
        kind, name = "counter" if name.endswith("_total") else "gauge", f"zoo_cluster_{name}"
        lines = [
            f"{name}{{{_labels({'cluster': snapshot.id, **labels})}}} {float(value)!r}\n" for labels, value in samples
        ]
        return f"# HELP {name} {about}\n# TYPE {name} {kind}\n{''.join(lines)}"

    nodes = [
        ({"node": n.id, "rank": "" if n.rank is None else n.rank, "role": n.role, "host": n.host}, n)
        for n in snapshot.nodes
    ]
    clients = [({"ray_job": c.job_id, "host": c.host, "script": c.script}, c.actors) for c in snapshot.clients]
    return "".join(
        [
            family("state", "1 for the cluster's state.", [({"state": s}, s == snapshot.state) for s in ClusterState]),
            family("nodes", "Nodes in the membership.", [({}, snapshot.membership.size)]),
            family("min_nodes", "MIN of num_ray_nodes.", [({}, snapshot.min_nodes)]),
            family("max_nodes", "MAX of num_ray_nodes.", [({}, snapshot.max_nodes)]),
            family("membership_version", "Grows with each change of membership.", [({}, snapshot.membership.version)]),
            family("uptime_seconds", "Time since init().", [({}, snapshot.uptime)]),
            family("client_actors", "Live actors of a Ray job.", clients),
            *(
                family(name, about, [(labels, get(n)) for labels, n in nodes])
                for name, (about, get) in _OF_A_NODE.items()
            ),
        ]
    )


def _labels(labels: Mapping[str, object]) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    return ",".join(f'{name}="{str(value).translate(escapes)}"' for name, value in labels.items())
