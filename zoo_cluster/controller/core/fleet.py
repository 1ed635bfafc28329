"""The facts that the controller keeps. Only its core writes them, and the policies read them.

Times are seconds on the controller's clock.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...wire.allocation import Allocation, Executor, Shape
from ...wire.groups import GroupSettings
from ...wire.reports import Demand, GcsState, RayNodeState
from ...wire.snapshot import Membership
from ...wire.specs import DEFAULT_GROUP
from ...wire.states import ClusterState
from ...wire.views import Hold, HoldKind, NodeView, RayletAddress
from .host_facts import HostRecord
from .node import SERVING, Departure, Node, SaveState

ENDING = (ClusterState.STOPPING, ClusterState.STOPPED, ClusterState.FAILED)


@dataclass
class NodeGroup:
    """Nodes of one shape, and how many of them there should be."""

    name: str = DEFAULT_GROUP
    settings: GroupSettings = field(default_factory=GroupSettings)
    min_nodes: int = 1
    max_nodes: int = 1
    wanted: int = 1
    follows_executors: bool = False  # MAX grows with the application
    max_at_start: int = 0
    shape: Shape = field(default_factory=Shape)

    def count(self, nodes: Iterable[Node]) -> int:
        return sum(node.group == self.name for node in nodes)


@dataclass(frozen=True)
class Offer:
    """A Spark task has started, and asks what to do."""

    request_id: str
    executor: Executor  # as far as the task can tell
    gpus: tuple[str, ...] = ()
    group: str | None = None  # that it was launched for; None: it is a plain task, which was not asked for


@dataclass(frozen=True)
class TaskRequest:
    group: str
    executor: str | None  # None is for anywhere


@dataclass
class Launches:
    """The Spark tasks that start nodes and hold their slots. All keys are request ids."""

    requests: dict[str, TaskRequest] = field(default_factory=dict)  # asked of Spark
    offers: dict[str, Offer] = field(default_factory=dict)  # started, and waiting for an answer
    assigned: dict[str, Node] = field(default_factory=dict)  # starting or holding this node
    parked: dict[str, float] = field(default_factory=dict)  # sitting on a useless slot since this time
    requested_at: float = 0
    not_before: float = 0
    refusals: int = 0  # offers in a row that were of no use, although tasks were needed


@dataclass
class Exclusions:
    """Where new nodes should not go."""

    avoided: dict[str, float] = field(default_factory=dict)  # executor to the time until which others go first
    evacuated: dict[str, float] = field(default_factory=dict)  # executor to the time until which it gets no node
    isolated: set[str] = field(default_factory=set)  # hosts, by the user
    failing: dict[str, HostRecord] = field(default_factory=dict)  # by host

    def bars(self, host: str) -> bool:
        """Returns whether the host gets no new node now."""
        return host in self.isolated or (host in self.failing and self.failing[host].is_barred)

    def hosts_out_of_use(self) -> set[str]:
        """Returns the hosts that the user has isolated, and those that are set aside."""
        return self.isolated | {host for host, record in self.failing.items() if record.is_set_aside}


@dataclass
class BootstrapFailures:
    """The nodes that never came up."""

    in_a_row: int = 0
    last_cause: str = ""
    last_was_driver: bool = False
    last_at: float | None = None
    by_host: Counter[str] = field(default_factory=Counter)  # each host's share of `in_a_row`
    head_hosts: set[str] = field(default_factory=set)  # where a head was among them

    def reset(self) -> None:
        self.in_a_row = 0
        self.by_host.clear()
        self.head_hosts.clear()

    def discount(self, host: str) -> None:
        """Takes out the failures of a host that has turned out to be their cause."""
        self.in_a_row -= self.by_host.pop(host, 0)


@dataclass
class Losses:
    """The trouble that the cluster has not yet recovered from."""

    first_cause: str | None = None
    last_at: float | None = None  # set while a lost node is neither replaced nor written off
    size_before: Counter[str] = field(default_factory=Counter)  # by group
    below_min_since: float | None = None
    unexplained: dict[str, NodeView] = field(default_factory=dict)  # by executor: a lost node, until Spark says why

    @property
    def awaits_replacement(self) -> bool:
        return self.last_at is not None


@dataclass
class MembershipState:
    """The membership, and who has been told of it."""

    current: Membership = field(default_factory=Membership)
    changed_at: float = 0
    published_version: int | None = None  # what tasks can read
    settled_version: int = 0
    announced: tuple[int, int] = (0, 0)  # the version and the raylet's generation that clients last heard of

    @property
    def is_published(self) -> bool:
        return self.published_version == self.current.version


@dataclass
class Orphan:
    """The raylet of a node that was declared lost. It may live on, and take work."""

    since: float
    ip: str | None = None
    announced: bool = False
    last_error: str | None = None


@dataclass
class LostHosts:
    """The addresses of nodes that were declared lost, and that Ray has marked dead."""

    dead_since: dict[str, float] = field(default_factory=dict)
    announced: list[str] = field(default_factory=list)  # those that agents are told of: no other node is there


@dataclass(frozen=True)
class StandingRequest:
    """What request_resources() last asked for."""

    bundles: list[Demand]
    jobs: frozenset[tuple[str, bool]]  # those that could have asked: the id, and whether only detached actors are left
    has_lapsed: bool = False


@dataclass(frozen=True)
class NodeKind:
    """Nodes that agree in this offer Ray the same."""

    host: str
    is_head: bool
    cores: int
    group: str


@dataclass
class GcsOutage:
    """The GCS is started again from its store, while the other raylets run on."""

    since: float
    address: str
    attempts: int = 0
    back_at: float | None = None  # set while a new GCS warms up


@dataclass
class GcsView:
    """What the GCS last said."""

    state: GcsState | None = None
    seen_at: float = 0
    busy_at: float = 0  # when the cluster last had work
    blindness: str | None = None  # what to tell the user, while every poll fails
    orphans: dict[str, Orphan] = field(default_factory=dict)  # by Ray's id, until Ray marks them dead
    request: StandingRequest | None = None
    known_nodes: dict[NodeKind, RayNodeState] = field(default_factory=dict)  # with those that are being replaced
    last_seen: dict[str, RayNodeState] = field(default_factory=dict)  # a node of each group that has ever had one
    outage: GcsOutage | None = None
    restarted_at: float | None = None  # when a GCS last came back
    rebuilds: int = 0  # counts the heads that were lost with their state
    request_is_lost: bool = False  # a new GCS has not been told of `request` yet

    @property
    def is_down(self) -> bool:
        return self.outage is not None and self.outage.back_at is None

    @property
    def requested(self) -> list[Demand]:
        """The bundles that the cluster should have room for."""
        if self.request is None or self.request.has_lapsed:
            return []
        return self.request.bundles

    def of(self, node: Node) -> RayNodeState | None:
        ray = node.ray
        if self.state is None or ray is None:
            return None
        return self.state.nodes.get(ray.node_id)


@dataclass
class DriverRaylet:
    """The raylet that clients were last told to connect to."""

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
            ip=node.agent.info.ip,
            temp_dir=f"{node.agent.info.node_dir}/ray",
            ray_node_id=node.ray.node_id,
        )
        return self.address


@dataclass(slots=True, eq=False)
class ClientNode(Node):
    """A node without CPUs that an attached client has started on its own host."""

    client_pid: int = 0
    raylet: DriverRaylet = field(default_factory=DriverRaylet)
    joined_after_rebuilds: int = 0  # tells which head it has joined

    @property
    def role(self) -> str:
        return "client"

    @property
    def label(self) -> str:
        return f"the node of a client on {self.host} (pid {self.client_pid})"


@dataclass
class ActiveHold:
    """A client's hold, and the times that limit it."""

    hold: Hold
    set_at: float
    node_ids: frozenset[str]
    raylet_lost_at: float | None = None


@dataclass(frozen=True)
class RunningSave:
    """A call of on_save that is awaited."""

    deadline: float
    departures: tuple[Departure, ...]  # none: it is the last one, before the cluster fails


@dataclass
class Ending:
    """How the cluster ends."""

    save: SaveState = SaveState.NOT_NEEDED
    reason_after_save: str = ""
    began_at: float = 0
    failed: bool = False
    does_not_fit: bool = False
    unreached_hosts: tuple[str, ...] = ()


@dataclass
class Fleet:
    """All that the controller knows of its cluster."""

    state: ClusterState = ClusterState.STARTING
    reason: str = ""
    paused: bool = False
    allocation: Allocation = field(default_factory=Allocation)
    groups: dict[str, NodeGroup] = field(default_factory=lambda: {DEFAULT_GROUP: NodeGroup()})
    is_sized: bool = False  # the groups have been fitted to the application
    advice: list[str] = field(default_factory=list)  # from agents

    nodes: dict[str, Node] = field(default_factory=dict)
    client_nodes: dict[str, ClientNode] = field(default_factory=dict)  # not among `nodes`, so no policy counts them
    head: Node | None = None
    driver: Node | None = None
    switching: Node | None = None  # the one node whose departure is under way

    launches: Launches = field(default_factory=Launches)
    exclusions: Exclusions = field(default_factory=Exclusions)
    bootstrap_failures: BootstrapFailures = field(default_factory=BootstrapFailures)
    losses: Losses = field(default_factory=Losses)
    lost_hosts: LostHosts = field(default_factory=LostHosts)
    membership: MembershipState = field(default_factory=MembershipState)
    gcs: GcsView = field(default_factory=GcsView)
    raylet: DriverRaylet = field(default_factory=DriverRaylet)
    holds: dict[str, ActiveHold] = field(default_factory=dict)
    saves: dict[int, RunningSave] = field(default_factory=dict)
    ending: Ending = field(default_factory=Ending)

    @property
    def default_group(self) -> NodeGroup:
        return self.groups[DEFAULT_GROUP]

    @property
    def is_ending(self) -> bool:
        return self.state in ENDING

    @property
    def min_nodes(self) -> int:
        return sum(group.min_nodes for group in self.groups.values())

    @property
    def max_nodes(self) -> int:
        return sum(group.max_nodes for group in self.groups.values())

    @property
    def wanted(self) -> int:
        return sum(group.wanted for group in self.groups.values())

    def all_nodes(self) -> list[Node]:
        """Returns the cluster's own nodes, and those of its clients."""
        return [*self.nodes.values(), *self.client_nodes.values()]

    def find_node(self, node_id: str) -> Node | None:
        return self.nodes.get(node_id) or self.client_nodes.get(node_id)

    def members(self) -> list[Node]:
        """Returns the nodes that have a rank."""
        return [node for node in self.nodes.values() if node.rank is not None]

    def serving(self) -> list[Node]:
        return [node for node in self.members() if node.state in SERVING]

    def below_min(self, nodes: list[Node]) -> list[NodeGroup]:
        """Returns the groups that have fewer than their MIN among these nodes."""
        return [group for group in self.groups.values() if group.count(nodes) < group.min_nodes]

    def size_to_restore(self, group: NodeGroup) -> int:
        """Returns the size at which a loss is made good, even if more nodes are wanted than ever ran."""
        return min(group.wanted, self.losses.size_before[group.name])

    def not_restored(self) -> list[NodeGroup]:
        """Returns the groups that still miss a node that they had before the current losses."""
        members = self.members()
        return [group for group in self.groups.values() if group.count(members) < self.size_to_restore(group)]

    def nodes_of(self, group: NodeGroup) -> str:
        """Returns the word for a group's nodes in a message. It names the group only among several."""
        if len(self.groups) == 1:
            return "nodes"
        return f"nodes of group {group.name}"

    def holds_of(self, kind: HoldKind) -> list[ActiveHold]:
        return [active for active in self.holds.values() if active.hold.kind is kind]

    def holds_on_driver_raylet(self) -> list[ActiveHold]:
        """They may also be on a raylet that the driver's node has lost."""
        return [active for active in self.holds_of(HoldKind.RAYLET) if active.node_ids.isdisjoint(self.client_nodes)]

    def is_held(self, node: Node, kind: HoldKind) -> bool:
        return any(node.id in active.node_ids for active in self.holds_of(kind))
