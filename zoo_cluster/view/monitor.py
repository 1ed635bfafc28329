"""Shows the cluster's workers and clients, in the form of PARL's cluster monitor."""

from collections.abc import Callable
from typing import Any

from ..wire.snapshot import ClientStatus, NodeStatus, Snapshot
from ..wire.units import format_clock, format_time


class ClusterMonitor:
    """Reports on workers and clients. Each call reads one snapshot, so any thread may use it at any time."""

    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot

    @property
    def nodes(self) -> list[NodeStatus]:
        """The nodes, as in `status()` of the context."""
        return self._snapshot().nodes

    @property
    def clients(self) -> list[ClientStatus]:
        """The Ray jobs that run."""
        return self._snapshot().clients

    @property
    def status(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Gives `workers` and `clients`, each keyed by address. Memory is in bytes.

        A worker is a node. It has `hostname`, `used_cpus`, `vacant_cpus`, `used_memory`, `vacant_memory`, `rank`,
        `role`, `group`, `state`, `pgid`, `pids`, `restarts`, `gpus`, `used_gpus`, `object_store`, `used_object_store`,
        and the last ten samples of busy cores as `load_time` and `load_value`. A client has `client_address`,
        `hostname`, `file_path`, `actor_num` and `time`.
        """
        snapshot = self._snapshot()
        return {
            "workers": {node.address: _worker(node) for node in snapshot.nodes if node.address},
            "clients": {client.address: _client(client) for client in snapshot.clients},
        }

    def get_status(self) -> bytes:
        """Returns `status`, cloudpickled."""
        import cloudpickle

        return bytes(cloudpickle.dumps(self.status))

    def get_status_info(self) -> str:
        """Returns a sentence with the used and the vacant CPUs."""
        snapshot = self._snapshot()
        return f"has {snapshot.used_cpus:g} used cpus, {snapshot.vacant_cpus:g} vacant cpus."


def _worker(node: NodeStatus) -> dict[str, Any]:
    return {
        "hostname": node.host,
        "state": node.state.value,
        "rank": node.rank,
        "role": node.role,
        "group": node.group,
        "pgid": node.pgid,
        "pids": node.pids,
        "restarts": node.restarts,
        "gpus": node.gpus,
        "used_gpus": node.used_gpus,
        "object_store": node.object_store,
        "used_object_store": node.used_object_store,
        "used_cpus": node.used_cpus,
        "vacant_cpus": node.vacant_cpus,
        "used_memory": node.used_memory,
        "vacant_memory": node.vacant_memory,
        "load_time": [format_clock(timestamp) for timestamp, _ in node.load],
        "load_value": [busy_cores for _, busy_cores in node.load],
    }


def _client(client: ClientStatus) -> dict[str, Any]:
    return {
        "client_address": client.address,
        "hostname": client.host,
        "file_path": client.script,
        "actor_num": client.actors,
        "time": format_time(client.elapsed),
    }
