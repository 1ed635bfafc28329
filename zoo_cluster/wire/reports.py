"""What agents tell the controller about their nodes, and about Ray's GCS. Only facts: the controller judges them."""

from dataclasses import field

from .immutable import immutable

Resources = dict[str, float]
GCS = "GCS"  # its name among a node's daemons


@immutable
class AgentInfo:
    """What does not change during an agent's life. An agent that failed its checks has only the first three."""

    ip: str
    agent_pid: int = 0
    guard_pid: int = 0
    node_dir: str | None = None
    probe_port: int | None = None  # its depot's, at which the controller finds out whether it can reach this host
    memory: int = 0
    object_store: int = 0
    advice: str | None = None  # what the user should change, although the node can run


@immutable
class RayInfo:
    """One start of Ray on a node, once its raylet has registered."""

    node_id: str  # Ray's, in hex
    gcs_address: str
    raylet_address: str
    block_store_address: str = ""
    dashboard_port: int | None = None
    metrics_addresses: list[str] = field(default_factory=list)  # of Ray's Prometheus exporters
    client_port: int | None = None
    api_port: int | None = None  # with encryption: leads from its loopback to the API server
    fast_start: bool = True
    object_store: int = 0  # less than the agent first said, if it has fallen back to `ray start`
    gcs_is_stored: bool = False  # it is a head whose GCS can be started again


@immutable
class GcsReport:
    """How a head's GCS fares, if it has a store."""

    attempt: int = 0  # the last restart of this epoch that has succeeded or failed
    failure: str | None = None


@immutable
class Usage:
    """A sample of a node's processes."""

    pgid: int | None = None
    pids: list[int] = field(default_factory=list)
    load: float = 0  # busy cores
    used_memory: int = 0
    frozen_daemon: str | None = None
    frozen_s: float = 0


@immutable
class HealthResult:
    """What the user's health_check has said lately."""

    failures_in_a_row: int = 0
    error: str | None = None
    evacuate: str | None = None  # its reason for raising Evacuate


@immutable
class NodeReport:
    """All that the controller must know of one epoch. A later report replaces an earlier one."""

    epoch: int = 0
    ray: RayInfo | None = None
    failure: str | None = None
    fallback: str | None = None  # why it gave up the fast start in this epoch
    usage: Usage | None = None
    health: HealthResult = HealthResult()
    accepted_drain: int | None = None  # the attempt that Ray accepted
    refused_drain: int | None = None
    gcs: GcsReport = GcsReport()


@immutable
class RayNodeState:
    """One node as the GCS sees it."""

    dead: bool = False
    idle_s: float = 0
    working: bool = False
    total: Resources = field(default_factory=dict)
    free: Resources = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


@immutable
class LabelConstraint:
    """A node's label must have one of these values, or with `negated` none of them."""

    key: str
    values: list[str]
    negated: bool = False


@immutable
class Demand:
    """Tasks, actors or bundles of one shape."""

    resources: Resources
    count: int
    selectors: list[list[LabelConstraint]] = field(default_factory=list)  # a node must satisfy one of them


@immutable
class PendingPlacementGroup:
    """A placement group that Ray has not found room for."""

    bundles: list[Demand]  # each with a count of 1
    spread: bool  # each bundle needs a node of its own
    has_fallback: bool = False  # it can also do with other bundles


@immutable
class RayJob:
    """A driver that is connected to Ray, or whose detached actors live."""

    id: str
    ip: str
    address: str
    pid: int
    script: str
    actors: int
    elapsed_s: float
    ended: bool  # its detached actors may live on


@immutable
class GcsState:
    """What the GCS knows of nodes, pending work and jobs."""

    nodes: dict[str, RayNodeState] = field(default_factory=dict)  # by Ray's id
    demand: list[Demand] = field(default_factory=list)
    placement_groups: list[PendingPlacementGroup] = field(default_factory=list)
    jobs: list[RayJob] = field(default_factory=list)
    ended_jobs: int = 0  # how many of the users' jobs have ended so far
    requested: list[Demand] = field(default_factory=list)  # by the last call of request_resources()
    # Of any driver. Nothing else shows a task or an actor that asks for no resources, while it waits for its worker.
    has_unfinished_tasks: bool = False
