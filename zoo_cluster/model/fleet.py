"""The facts that the controller keeps and the policies read. Times are on the controller's clock."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from .messages import Message
from .snapshot import Membership
from .states import ClusterState, NodeState, Word

SERVING = (NodeState.RUNNING, NodeState.SUSPECT)
DEPARTING = (NodeState.DRAINING, NodeState.STOPPING)


@dataclass(frozen=True)
class Executor:
    id: str
    host: str
    cores: int
    gpus: tuple[str, ...] = ()
    decommissioning: bool = False


@dataclass(frozen=True)
class Allocation:
    """What the Spark application has, and what it can get."""

    executors: dict[str, Executor] = field(default_factory=dict)
    local: bool = False
    dynamic: bool = False
    expected: int | None = None  # the executors that it should have without further work
    most: int | None = None  # the executors that it can ever have
    executor_cores: int | None = None  # of the largest one that it can get
    executor_gpus: int = 0
    task_cpus: int = 1
    whole_gpus: bool = True  # False: a task that asks for a GPU gets only a part of one

    @cached_property
    def per_host(self) -> Counter[str]:
        return Counter(executor.host for executor in self.executors.values())


@dataclass(frozen=True)
class Shape:
    """How executors are cut into nodes."""

    cores: int | None = None
    gpus: int | None = None
    per_executor: int = 1
    reserve: bool = False
    profile: bool = False  # one task with a resource profile holds a node; else as many plain tasks as it has slots


@dataclass(frozen=True)
class Offer:
    """A Spark task has started and asks what to do."""

    ticket: str
    executor: Executor
    gpus: tuple[str, ...] = ()


ISOLATED = "its host is isolated"


@dataclass
class Departure:
    """A node is to be replaced while it still works."""

    reason: str
    saved: bool | None = True  # False: on_save is due; None: it is running
    optional: bool = False  # only worth it when a successor has come up
    requested: bool = False  # by replace(): not worth it if no successor can start
    since: float | None = None  # when its turn came


@dataclass(slots=True, eq=False)
class Node:
    id: str
    host: str
    executor: str | None  # None on the driver
    cores: int
    since: float
    heard: float
    state: NodeState = NodeState.LAUNCHING
    rank: int | None = None
    last_rank: int | None = None
    is_head: bool = False
    gpus: tuple[str, ...] = ()
    slots: int = 0
    holders: set[str] = field(default_factory=set)
    unheld_since: float | None = None
    spawned: float | None = None  # when its agent's process was known to exist
    link_closed: float | None = None
    gone: str | None = None  # why its agent is known to be dead
    reachable: bool = False
    epoch: int = 0  # counts the orders to start Ray
    joins: str | None = None  # the head's address in this epoch
    up_since: float = 0
    info: Message = field(default_factory=dict)  # what the agent said of itself
    report: Message = field(default_factory=dict)  # the newest report on this epoch
    load: list[list[float]] = field(default_factory=list)
    failure: str | None = None
    restarts: int = 0
    restart_times: list[float] = field(default_factory=list)
    start_after: float = 0
    departure: Departure | None = None
    drain: str | None = None  # "idle" may be refused by Ray; "force" may not
    drain_count: int = 0
    vacated: bool = False  # it leaves by plan, and its replacement needs its room
    moving_data: bool = False

    @property
    def role(self) -> str:
        return "head" if self.is_head else "worker" if self.executor else "driver"

    @property
    def ray_id(self) -> str | None:
        return self.report.get("ray_id")

    @property
    def known_rank(self) -> int | None:
        """Its rank, or the one that it had last."""
        return self.last_rank if self.rank is None else self.rank

    @property
    def label(self) -> str:
        if self.executor is None:
            return f"the driver's node on {self.host}"
        rank = self.known_rank
        return f"a new node on {self.host}" if rank is None else f"node {rank} on {self.host}"


@dataclass(frozen=True)
class RayView:
    """What Ray's control store says. Nodes are keyed by Ray's id."""

    at: float
    nodes: dict[str, Message]
    demand: list[tuple[dict[str, float], int]] = field(default_factory=list)
    groups: list[Message] = field(default_factory=list)  # pending placement groups: bundles, and whether to spread
    jobs: list[Message] = field(default_factory=list)


class Session(Word):
    """The driver process's connection to Ray."""

    CLOSED = "closed"
    OPENING = "opening"
    OPEN = "open"
    CLOSING = "closing"


@dataclass
class Fleet:
    low: int = 1
    high: int = 1
    wanted: int = 1
    follows_executors: bool = False
    state: ClusterState = ClusterState.STARTING
    reason: str = ""
    allocation: Allocation = field(default_factory=Allocation)
    shape: Shape | None = None
    nodes: dict[str, Node] = field(default_factory=dict)
    head: Node | None = None
    driver: Node | None = None
    switching: Node | None = None
    membership: Membership = field(default_factory=Membership)
    published: int = 0  # the version of the membership that tasks can read
    settled: int = 0  # the last version of it that has settled
    ray: RayView | None = None
    disowned: set[str] = field(default_factory=set)  # Ray's ids of lost nodes, until Ray too calls them dead

    session: Session = Session.CLOSED
    session_key: tuple[str, int] | None = None  # the driver's node and epoch that it belongs to
    generation: int = 0

    requests: dict[str, str | None] = field(default_factory=dict)  # tasks asked of Spark: ticket to executor
    requested_at: float = 0
    parked: dict[str, float] = field(default_factory=dict)
    launch_after: float = 0
    refusals: int = 0
    avoided: dict[str, float] = field(default_factory=dict)  # executor to the time until which others go first
    evacuated: dict[str, float] = field(default_factory=dict)  # executor to the time until which it gets no node
    isolated: set[str] = field(default_factory=set)

    paused: bool = False
    bootstrap_failures: int = 0
    driver_failed_last: bool = False
    last_bootstrap_failure: str = ""
    first_cause: str | None = None
    last_loss: float | None = None  # set while a lost node is neither replaced nor written off
    size_before_loss: int = 0
    below_min_since: float | None = None
    busy_at: float = 0
    final_save: bool | None = False  # False: not begun; None: running; True: done
    final_reason: str = ""

    def members(self) -> list[Node]:
        """The nodes that have a rank."""
        return [node for node in self.nodes.values() if node.rank is not None]

    def session_is_on(self, node: Node) -> bool:
        """Whether the driver's latest session was opened on this start of this node."""
        return self.session_key == (node.id, node.epoch)

    def size_to_restore(self) -> int:
        """A loss is made good at this many nodes, even if more are wanted than ever ran."""
        return min(self.wanted, self.size_before_loss)

    def serving(self) -> int:
        return sum(node.rank is not None and node.state in SERVING for node in self.nodes.values())
