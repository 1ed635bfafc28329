"""The facts that the controller keeps of one node. Times are seconds on the core's clock."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from ...wire.allocation import Executor
from ...wire.reports import AgentInfo, NodeReport, RayInfo
from ...wire.specs import DEFAULT_GROUP, DrainMode
from ...wire.states import NodeState
from ...wire.views import NodeView, RayletAddress

COMING = (NodeState.LAUNCHING, NodeState.WAITING, NodeState.STARTING, NodeState.RESTARTING)
SERVING = (NodeState.RUNNING, NodeState.SUSPECT)
DEPARTING = (NodeState.DRAINING, NodeState.STOPPING)
LOAD_SAMPLES = 10


class SaveState(Enum):
    """How far on_save has come before a planned loss."""

    NOT_NEEDED = auto()
    DUE = auto()
    RUNNING = auto()
    DONE = auto()


class DepartureKind(Enum):
    """How hard a node is pressed to leave."""

    NOTICE = auto()  # Spark will take its executor away, so it does not wait for its turn
    REQUIRED = auto()  # the node goes, with or without a successor
    ISOLATED = auto()  # the same, unless its host is readmitted first
    REQUESTED = auto()  # by replace(): it stays if no successor can start
    OPTIONAL = auto()  # it goes only once a successor has come up


@dataclass
class Departure:
    """A node is to be replaced while it still works."""

    reason: str
    kind: DepartureKind = DepartureKind.REQUIRED
    save: SaveState = SaveState.NOT_NEEDED
    began_at: float = 0  # when its turn came

    @property
    def is_optional(self) -> bool:
        return self.kind is DepartureKind.OPTIONAL

    @property
    def is_notice(self) -> bool:
        return self.kind is DepartureKind.NOTICE


@dataclass(slots=True)
class Slots:
    """The Spark task slots that a node reserves."""

    needed: int = 0
    holders: set[str] = field(default_factory=set)  # the request ids of the tasks that sit on them
    short_since: float | None = None

    @property
    def missing(self) -> int:
        return self.needed - len(self.holders)


@dataclass(slots=True)
class AgentState:
    """What is known of a node's agent and of its link."""

    heard_at: float
    info: AgentInfo | None = None  # None until it has said hello
    spawned_at: float | None = None  # when its process was known to exist
    link_closed_at: float | None = None
    exit_reason: str | None = None  # why it said that it was leaving
    executor_loss: str | None = None  # why Spark has given up its executor
    reachable: bool = False


@dataclass(slots=True)
class RayRun:
    """The current start of Ray on a node."""

    epoch: int = 0  # counts the starts
    gcs_address: str | None = None  # of the head that it joins
    up_since: float | None = None  # when Ray last came up, in any epoch
    report: NodeReport = NodeReport()
    failure: str | None = None
    resumes_gcs: bool = False  # it is a head that goes on from the store of its last epoch
    gcs_attempt: int = 0  # counts the restarts of the GCS alone

    @property
    def awaits_gcs(self) -> bool:
        """Whether a restart of the GCS has been ordered, and its outcome is not known yet."""
        return self.report.gcs.attempt != self.gcs_attempt

    @property
    def gcs_failure(self) -> str | None:
        return None if self.awaits_gcs else self.report.gcs.failure


@dataclass(slots=True)
class Restarts:
    """A node's restarts in place for faults of its own."""

    count: int = 0
    recent_times: list[float] = field(default_factory=list)
    not_before: float = 0


@dataclass(slots=True)
class DrainState:
    """A node's latest drain."""

    mode: DrainMode | None = None
    attempt: int = 0
    vacates: bool = False  # the node leaves by plan, and its replacement needs its place
    awaits_holds: bool = False  # Ray has not been told yet


@dataclass(slots=True)
class Activity:
    """How busy a node has been."""

    load: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=LOAD_SAMPLES))  # wall time, cores
    used_memory: int = 0
    held_at: float = 0  # when a WORK hold last named it


@dataclass(slots=True, eq=False)
class Node:
    """One Ray node, from its launch to its end. Only `ClusterStore.move` changes its state."""

    id: str
    host: str
    executor: str | None  # None on the driver's host, and on a client's
    cores: int
    since: float  # when it entered its state
    agent: AgentState
    group: str = DEFAULT_GROUP
    gpus: tuple[str, ...] = ()
    placed_on: Executor | None = None  # as it was known when the node was admitted
    state: NodeState = NodeState.LAUNCHING
    rank: int | None = None
    last_rank: int | None = None  # its rank, or the one that it had last
    is_head: bool = False
    slots: Slots = field(default_factory=Slots)
    run: RayRun = field(default_factory=RayRun)
    restarts: Restarts = field(default_factory=Restarts)
    departure: Departure | None = None
    drain: DrainState = field(default_factory=DrainState)
    activity: Activity = field(default_factory=Activity)

    @property
    def ray(self) -> RayInfo | None:
        return self.run.report.ray

    @property
    def on_executor(self) -> bool:
        return self.executor is not None

    @property
    def is_client(self) -> bool:
        return isinstance(self, ClientNode)

    @property
    def role(self) -> str:
        if self.is_head:
            return "head"
        if self.on_executor:
            return "worker"
        return "client" if self.is_client else "driver"

    @property
    def label(self) -> str:
        if not self.on_executor:
            return f"the driver's node on {self.host}"
        if self.last_rank is None:
            return f"a new node on {self.host}"
        return f"node {self.last_rank} on {self.host}"

    @property
    def lacks_slots(self) -> bool:
        return self.slots.missing > 0 and self.state not in DEPARTING

    def view(self) -> NodeView:
        return NodeView(
            id=self.id,
            host=self.host,
            executor=self.executor,
            state=self.state,
            label=self.label,
            rank=self.rank,
            last_rank=self.last_rank,
            is_head=self.is_head,
            cores=self.cores,
            group=self.group,
            epoch=self.run.epoch,
            agent=self.agent.info,
            ray=self.ray,
            is_client=self.is_client,
        )


@dataclass
class AnnouncedRaylet:
    """The raylet that clients were last told to connect to."""

    client_node_id: str | None = None  # whose news this is. None: of all clients that use the driver's node
    address: RayletAddress | None = None  # None once they were told that it is lost
    epoch: int = 0
    generation: int = 0

    def is_on(self, node: Node) -> bool:
        """Returns whether it is the current start of Ray on this node."""
        return self.address is not None and self.address.node_id == node.id and self.epoch == node.run.epoch

    def announce(self, node: Node) -> RayletAddress:
        """Takes the node's current start of Ray for the next generation."""
        assert node.ray and node.agent.info
        self.generation += 1
        self.epoch = node.run.epoch
        self.address = RayletAddress(
            node_id=node.id,
            generation=self.generation,
            gcs_address=node.ray.gcs_address,
            api_port=node.ray.api_port,
            ip=node.agent.info.ip,
            temp_dir=f"{node.agent.info.node_dir}/ray",
            ray_node_id=node.ray.node_id,
        )
        return self.address


@dataclass(slots=True, eq=False)
class ClientNode(Node):
    """A node without CPUs that an attached client has started on its own host."""

    client_pid: int = 0
    raylet: AnnouncedRaylet = field(default_factory=AnnouncedRaylet)

    @property
    def label(self) -> str:
        return f"the node of a client on {self.host} (pid {self.client_pid})"


def rank_order(node: Node) -> int:
    """Returns the key that sorts ranked nodes."""
    return node.rank or 0
