"""Immutable views of the fleet, for all code outside the controller's core."""

from collections.abc import Iterable
from dataclasses import field

from .errors import ClusterError, ConfigError
from .immutable import immutable
from .parsers import suggestion
from .reports import AgentInfo, RayInfo
from .specs import DEFAULT_GROUP
from .states import ClusterState, NodeState, Word


@immutable
class NodeView:
    """One node at one moment."""

    id: str
    host: str
    executor: str | None  # None on the driver
    state: NodeState
    label: str = ""  # for people: "node 2 on host7"
    rank: int | None = None
    last_rank: int | None = None  # its rank, or the one that it had last
    is_head: bool = False
    cores: int = 0
    group: str = DEFAULT_GROUP
    epoch: int = 0
    agent: AgentInfo | None = None
    ray: RayInfo | None = None
    is_client: bool = False  # an attached client has brought it


@immutable
class RayletAddress:
    """The raylet that a driver connects to: that of the driver's node, or of a client's own."""

    node_id: str  # ours
    generation: int  # grows each time that drivers need a new Ray session
    gcs_address: str
    ip: str
    temp_dir: str
    ray_node_id: str
    api_port: int | None = None


@immutable
class GroupProgress:
    """One group's share of the counts in Progress."""

    min_nodes: int
    max_nodes: int
    follows_executors: bool
    ranked_nodes: int
    healthy_nodes: int


def no_such_group(name: str, known: Iterable[str]) -> ConfigError:
    advice = suggestion(name, known) or f" The groups are {', '.join(known)}."
    return ConfigError(f"The cluster has no group {name!r}.{advice}")


@immutable
class Progress:
    """How far the cluster is from what is wanted. Clients wait on this. The counts are sums over all groups."""

    state: ClusterState
    reason: str
    failed: bool  # it is ending, or has ended, for a fault
    does_not_fit: bool = False  # that fault is that the settings ask for more than the application can get
    waiting_for: str = ""
    min_nodes: int = 0
    max_nodes: int = 0
    wanted_nodes: int = 0
    follows_executors: bool = False  # MAX grows with the application
    ranked_nodes: int = 0
    serving_nodes: int = 0  # ranked, and RUNNING or SUSPECT
    healthy_nodes: int = 0  # ranked and RUNNING, with an open link and no known failure
    generation: int = 0
    is_ready: bool = False  # a driver can connect, and its tasks see the current membership
    is_settled: bool = False  # no node is on its way or in doubt
    settled_version: int = 0  # the last version of the membership that has settled
    has_free_task_slot: bool = False  # False: nodes reserve every slot that Spark has or can get
    unplaced_work: int = 0  # tasks and actors that wait for resources, and not just for their workers
    last_bootstrap_failure: str = ""
    unreached_hosts: tuple[str, ...] = ()  # those that did not confirm the cluster's end
    groups: dict[str, GroupProgress] = field(default_factory=dict)
    advice: tuple[str, ...] = ()  # what the user should change, although the nodes run

    @property
    def is_ending(self) -> bool:
        return self.state in (ClusterState.STOPPING, ClusterState.STOPPED, ClusterState.FAILED)

    @property
    def has_ended(self) -> bool:
        return self.state in (ClusterState.STOPPED, ClusterState.FAILED)

    def require_running(self) -> None:
        if self.is_ending:
            raise ClusterError(describe_end(self.reason, self.failed))


def describe_end(reason: str, failed: bool) -> str:
    """Returns what a call is told when the cluster has ended."""
    if failed:
        return reason
    return f"The cluster has stopped: {reason}."


class Replacement(Word):
    """How far a replace() has come."""

    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"


class HoldKind(Word):
    """Why a client needs nodes to stay, although Ray cannot see that."""

    RAYLET = "raylet"  # the client is connected to the raylet, and may crash if that goes first
    BLOCKS = "blocks"  # the nodes store rows, which the client moves away before they drain
    WORK = "work"  # the nodes are in use: they do not count as idle, and do not drain


@immutable
class Hold:
    """A client's claim on nodes. It never keeps a node that has failed."""

    name: str  # chosen by the client; setting it again replaces the hold
    kind: HoldKind
    node_ids: tuple[str, ...]
    generation: int | None = None  # of a RAYLET hold: it is refused unless that raylet is still current
    stop_grace_s: float = 0  # how long the cluster's stop waits for its release
    leave_timeout_s: float | None = None  # of a RAYLET hold: less than the usual time to leave a lost raylet
    needs_a_node: bool = False  # of a WORK hold: autoscale starts one in a cluster that has none
