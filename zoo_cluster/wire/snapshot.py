"""The cluster at one moment. Every view renders this."""

from dataclasses import asdict, field
from typing import Any

from .events import Event
from .immutable import immutable, known_fields
from .states import ClusterState, NodeState


@immutable
class Member:
    """A node that holds a rank."""

    rank: int
    host: str
    address: str
    node_id: str  # Ray's, in hex


@immutable
class Membership:
    """Who is in the cluster. `rank` is the caller's own: None on the driver's node and on a joining or draining one."""

    version: int = 0
    rank: int | None = None
    members: tuple[Member, ...] = ()

    @property
    def size(self) -> int:
        """The number of nodes that have a rank."""
        return len(self.members)

    @property
    def hosts(self) -> list[str]:
        """The host of each rank."""
        return [member.host for member in self.members]

    @property
    def addresses(self) -> list[str]:
        """The address of each rank's raylet."""
        return [member.address for member in self.members]

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values, ready for JSON."""
        members = [dict(vars(member)) for member in self.members]
        return {"version": self.version, "rank": self.rank, "members": members}

    @classmethod
    def from_dict(cls, stored: dict[str, Any], own_node_id: str | None = None) -> "Membership":
        """Reads the result of `to_dict()`, as seen from the node that has this id in Ray."""
        members = tuple(Member(**known_fields(Member, member)) for member in stored["members"])
        ranks = {member.node_id: member.rank for member in members}
        own_rank = None if own_node_id is None else ranks.get(own_node_id)
        return cls(stored["version"], own_rank, members)


@immutable
class NodeLibraries:
    """Whose libraries a node runs. The two dicts have versions, by name."""

    environment: str = "executor"  # whose come first; or "driver"
    copied: dict[str, str] = field(default_factory=dict)  # from the driver, so far
    differing: dict[str, str] = field(default_factory=dict)  # the executor's own, where the driver has another


@immutable
class NodeStatus:
    """One node, and what it uses. Memory is in bytes, and counted as its container does. CPUs are about a second old.

    `role` is "head", "worker", "driver", or "client" for an attached client's. `failure` is one that recovery has not
    handled yet. The pids are those on the node's own host.
    """

    id: str
    rank: int | None
    role: str
    host: str
    state: NodeState
    executor: str | None = None
    node_ip: str | None = None
    address: str | None = None
    ray_node_id: str | None = None
    agent_pid: int | None = None
    guard_pid: int | None = None
    pgid: int | None = None
    pids: list[int] = field(default_factory=list)
    restarts: int = 0
    failure: str | None = None  # known, and not yet acted on
    cpus: float = 0
    used_cpus: float = 0
    gpus: list[str] = field(default_factory=list)
    used_gpus: float = 0
    memory: int = 0
    used_memory: int = 0
    object_store: int = 0
    used_object_store: int = 0
    load: list[list[float]] = field(default_factory=list)  # [time, busy cores]
    metrics_addresses: list[str] = field(default_factory=list)  # of Ray's Prometheus exporters, with include_webui
    group: str | None = None  # None on the driver
    libraries: NodeLibraries | None = None  # None on the driver, and until the node has asked

    @property
    def vacant_cpus(self) -> float:
        """The CPUs that no task or actor holds. 0 unless the node is RUNNING."""
        if self.state != NodeState.RUNNING:
            return 0
        return max(0, self.cpus - self.used_cpus)

    @property
    def vacant_memory(self) -> int:
        """The bytes that the node may still use."""
        return max(0, self.memory - self.used_memory)

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values, ready for JSON."""
        return {**asdict(self), "state": self.state.value}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "NodeStatus":
        """Reads the result of `to_dict()`."""
        values = known_fields(cls, stored)
        values["state"] = NodeState.from_stored(stored["state"])
        if stored.get("libraries"):
            values["libraries"] = NodeLibraries(**known_fields(NodeLibraries, stored["libraries"]))
        return cls(**values)


@immutable
class GroupStatus:
    """One group of nodes. `cpus` and `gpus` are those of one node."""

    name: str
    min_nodes: int
    max_nodes: int
    wanted_nodes: int
    running_nodes: int
    cpus: int
    gpus: int


@immutable
class ClientStatus:
    """One Ray job."""

    job_id: str
    address: str
    host: str
    pid: int
    script: str
    actors: int
    elapsed: float


@immutable
class DeadWorker:
    """A worker that has crashed or was killed. `logs()` has more of its output."""

    time: float
    message: str
    last_lines: list[str]


@immutable
class Snapshot:
    """The cluster's state, nodes, clients and recent events."""

    id: str = ""
    name: str = ""  # the Spark application's
    state: ClusterState = ClusterState.STOPPED
    reason: str = ""
    address: str | None = None
    min_nodes: int = 0
    max_nodes: int = 0
    uptime: float = 0
    generation: int = 0  # grows each time that the driver needs a new Ray session
    slots: str | None = None
    dashboard_url: str | None = None
    heartbeat_file: str | None = None
    isolated: list[str] = field(default_factory=list)
    membership: Membership = Membership()
    nodes: list[NodeStatus] = field(default_factory=list)
    clients: list[ClientStatus] = field(default_factory=list)
    recent_events: list[Event] = field(default_factory=list)
    groups: list[GroupStatus] = field(default_factory=list)
    cluster_name: str | None = None  # the setting `name`
    dead_workers: list[DeadWorker] = field(default_factory=list)  # the last three

    @property
    def used_cpus(self) -> float:
        """The CPUs that tasks and actors hold, on all nodes."""
        return sum(node.used_cpus for node in self.nodes)

    @property
    def vacant_cpus(self) -> float:
        """The CPUs that are free on all RUNNING nodes."""
        return sum(node.vacant_cpus for node in self.nodes)

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values, ready for JSON."""
        return {
            **vars(self),
            "state": self.state.value,
            "membership": self.membership.to_dict(),
            "nodes": [node.to_dict() for node in self.nodes],
            "groups": [asdict(group) for group in self.groups],
            "clients": [asdict(client) for client in self.clients],
            "dead_workers": [asdict(worker) for worker in self.dead_workers],
            "recent_events": [event.to_dict() for event in self.recent_events],
        }
