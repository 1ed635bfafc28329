"""The facts that the controller keeps of its cluster. Policies read them, and only actions and observations write.

What several topics write is declared here. What one topic keeps is declared in that topic's file, and is reached
through `Fleet.topic`. Times are seconds on the core's clock.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar, cast

from ...wire.allocation import Allocation, Executor, Shape
from ...wire.groups import GroupSettings
from ...wire.immutable import immutable
from ...wire.reports import GcsState, RayNodeState
from ...wire.settings import Settings
from ...wire.snapshot import Membership
from ...wire.specs import DEFAULT_GROUP
from ...wire.states import ClusterState, NodeState
from ...wire.views import Hold, HoldKind
from .node import COMING, SERVING, AnnouncedRaylet, ClientNode, Node, SaveState

ENDING = (ClusterState.STOPPING, ClusterState.STOPPED, ClusterState.FAILED)
UNSETTLED = (*COMING, NodeState.SUSPECT)
TopicState = TypeVar("TopicState")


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
        return [node.group for node in nodes].count(self.name)


@immutable
class Offer:
    """A Spark task has started, and asks what to do."""

    request_id: str
    executor: Executor  # as far as the task can tell
    gpus: tuple[str, ...] = ()
    group: str | None = None  # that it was launched for; None: it is a plain task, which was not asked for


@immutable
class TaskRequest:
    """A Spark task that was asked for, and has not been answered yet."""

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
    barred: dict[str, float] = field(default_factory=dict)  # host that keeps failing to the time of its next try
    isolated: set[str] = field(default_factory=set)  # hosts, by the user

    def bars(self, executor: Executor) -> bool:
        """Returns whether the executor gets no new node now."""
        return executor.id in self.evacuated or executor.host in self.isolated or executor.host in self.barred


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
    first_node_id: str | None = None  # the node that `first_cause` speaks of
    last_at: float | None = None  # set while a lost node is neither replaced nor written off
    size_before: Counter[str] = field(default_factory=Counter)  # by group
    below_min_since: float | None = None
    timeouts_rest: bool = False  # during a pause, and while a node makes room for its successor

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


class GcsPhase(Enum):
    """How far the GCS can be relied on. Only gcs.py changes it."""

    STEADY = auto()
    DOWN = auto()  # it is being started again, while the raylets run on
    WARMING_UP = auto()  # it listens, but knows of no load yet


@dataclass
class GcsView:
    """What the GCS last said."""

    phase: GcsPhase = GcsPhase.STEADY
    kept_address: str | None = None  # while it is not steady
    state: GcsState | None = None
    fresh_until: float = 0  # after that, `state` is too old to scale by
    seen_at: float = 0
    busy_at: float = 0  # when the cluster last had work
    blindness: str | None = None  # what to tell the user, while every poll fails
    orphans: dict[str, Orphan] = field(default_factory=dict)  # by Ray's id, until Ray marks them dead

    @property
    def is_steady(self) -> bool:
        return self.phase is GcsPhase.STEADY

    @property
    def is_down(self) -> bool:
        return self.phase is GcsPhase.DOWN

    def of(self, node: Node) -> RayNodeState | None:
        ray = node.ray
        if self.state is None or ray is None:
            return None
        return self.state.nodes.get(ray.node_id)


@dataclass
class ActiveHold:
    """A client's hold, and the times that limit it."""

    hold: Hold
    set_at: float
    node_ids: frozenset[str]
    raylet_lost_at: float | None = None


@dataclass
class Ending:
    """How the cluster ends."""

    save: SaveState = SaveState.NOT_NEEDED
    reason_after_save: str = ""
    began_at: float = 0
    excused_s: float = 0  # since then, in which the owner could not run
    failed: bool = False
    does_not_fit: bool = False
    unreached_hosts: tuple[str, ...] = ()


@dataclass
class Fleet:
    """All that the controller knows of its cluster. Methods that return nodes go over all of them."""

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

    report_interval_s: float = 1.0  # as every agent was told
    lost_hosts: list[str] = field(default_factory=list)  # likewise

    launches: Launches = field(default_factory=Launches)
    exclusions: Exclusions = field(default_factory=Exclusions)
    bootstrap_failures: BootstrapFailures = field(default_factory=BootstrapFailures)
    losses: Losses = field(default_factory=Losses)
    membership: MembershipState = field(default_factory=MembershipState)
    gcs: GcsView = field(default_factory=GcsView)
    raylet: AnnouncedRaylet = field(default_factory=AnnouncedRaylet)  # that of the driver's node
    holds: dict[str, ActiveHold] = field(default_factory=dict)
    ending: Ending = field(default_factory=Ending)
    _topics: dict[type, object] = field(default_factory=dict)

    def topic(self, kind: type[TopicState]) -> TopicState:
        """Returns the state that one topic keeps, empty at first. This file cannot name it: the topics import it."""
        if kind not in self._topics:
            self._topics[kind] = kind()
        return cast(TopicState, self._topics[kind])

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

    @property
    def gcs_address(self) -> str | None:
        if self.head and self.head.ray:
            return self.head.ray.gcs_address
        return self.gcs.kept_address

    @property
    def head_is_up(self) -> bool:
        """Whether another raylet could join it now."""
        head = self.head
        return head is not None and head.state is NodeState.RUNNING and not head.run.failure and not self.gcs.is_down

    @property
    def is_usable(self) -> bool:
        """Whether a client can connect to Ray."""
        if self.driver is None or self.gcs.is_down:
            return False
        return self.driver.state is NodeState.RUNNING and self.raylet.is_on(self.driver)

    @property
    def is_ready(self) -> bool:
        """Whether a client can submit work, and that work sees the current membership."""
        return self.is_usable and self.membership.is_published

    def is_settled(self) -> bool:
        """Returns whether the cluster is usable, and no node is on its way or in doubt."""
        if self.losses.awaits_replacement or self.head is None or not self.gcs.is_steady or not self.is_usable:
            return False
        return {node.state for node in self.nodes.values()}.isdisjoint(UNSETTLED)

    def may_launch(self, settings: Settings) -> bool:
        """Returns False for a PROTECTED cluster."""
        return self.bootstrap_failures.in_a_row < settings.protected_failure_count

    def all_nodes(self) -> list[Node]:
        """Returns the cluster's own nodes, and those of its clients."""
        return [*self.nodes.values(), *self.client_nodes.values()]

    def managed_nodes(self) -> list[Node]:
        """Returns the nodes to start and repair. A pause spares clients' nodes, so that one can attach and look."""
        return list(self.client_nodes.values()) if self.paused else self.all_nodes()

    def find_node(self, node_id: str) -> Node | None:
        return self.nodes.get(node_id) or self.client_nodes.get(node_id)

    def members(self) -> list[Node]:
        """Returns the nodes that have a rank."""
        return [node for node in self.nodes.values() if node.rank is not None]

    def serving(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.rank is not None and node.state in SERVING]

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
