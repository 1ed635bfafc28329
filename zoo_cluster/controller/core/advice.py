"""What a policy can advise. The controller's core carries it out."""

from dataclasses import dataclass

from ...wire.specs import DrainMode
from ...wire.states import NodeState
from .node import Departure, Node


@dataclass(frozen=True)
class Mark:
    """Change the node's state, and nothing else."""

    node: Node
    state: NodeState
    reason: str = ""


@dataclass(frozen=True)
class Start:
    """Start Ray on the node, in a new epoch."""

    node: Node


@dataclass(frozen=True)
class Restart:
    """End Ray on the node, to start it again in place."""

    node: Node
    reason: str
    delay_s: float = 0
    own_fault: bool = True


@dataclass(frozen=True)
class Remove:
    """End the node."""

    node: Node
    reason: str
    fault: bool = False  # its rank waits for a replacement, and its executor is avoided
    unreachable: bool = False  # its agent will not confirm
    bootstrap: bool = False  # it counts towards PROTECTED


@dataclass(frozen=True)
class SetHostAside:
    """Start no node on a host that keeps failing. Those that run there stay."""

    host: str
    delay_s: float


@dataclass(frozen=True)
class RetryHost:
    """Let nodes start on a host that is set aside."""

    host: str
    reason: str


@dataclass(frozen=True)
class RestartGcs:
    """Start the head's GCS again from its store, and touch no raylet."""

    head: Node
    reason: str


@dataclass(frozen=True)
class KeepGcsState:
    """Have the head's next start go on from the store of its GCS, so that the other raylets can stay."""

    head: Node
    reason: str


@dataclass(frozen=True)
class AnnounceGcs:
    """Tell clients and draining nodes that a new GCS listens."""


@dataclass(frozen=True)
class EndGcsOutage:
    """Believe the GCS again."""


@dataclass(frozen=True)
class LoseHead:
    """Rebuild the cluster around a new GCS."""

    reason: str


@dataclass(frozen=True)
class Promote:
    """Make a worker the head."""

    node: Node


@dataclass(frozen=True)
class SetRank:
    node: Node
    rank: int


@dataclass(frozen=True)
class PlanDeparture:
    node: Node
    departure: Departure


@dataclass(frozen=True)
class CancelDeparture:
    node: Node


@dataclass(frozen=True)
class BeginSwitch:
    """It is this departing node's turn to get a successor."""

    node: Node


@dataclass(frozen=True)
class Drain:
    """Let the node finish its work. Ray is told once no hold keeps the node."""

    node: Node
    reason: str
    mode: DrainMode = DrainMode.FORCE
    successor: Node | None = None
    vacates: bool = False  # its rank waits for a replacement


@dataclass(frozen=True)
class ContinueDrain:
    """Tell Ray of a drain that has waited for holds."""

    node: Node


@dataclass(frozen=True)
class SaveBeforeDeparture:
    """Call on_save once for all these nodes."""

    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class SaveBeforeFailure:
    """Call on_save. The cluster then fails for this reason."""

    reason: str


@dataclass(frozen=True)
class Want:
    """Change the number of nodes that a group should have."""

    group: str
    count: int
    reason: str


@dataclass(frozen=True)
class WriteOff:
    """Stop waiting for replacements, and carry on with the nodes that are there."""


@dataclass(frozen=True)
class Launch:
    """Ask Spark for one task on each of these executors. None is for anywhere."""

    group: str
    executors: list[str | None]


@dataclass(frozen=True)
class Withdraw:
    """Take back a group's tasks that still wait for a slot."""

    group: str


@dataclass(frozen=True)
class Unpark:
    """Let a parked task end."""

    request_id: str


@dataclass(frozen=True)
class LaunchDriverNode:
    pass


@dataclass(frozen=True)
class AnnounceRaylet:
    """Tell clients to connect to the raylet of this node."""

    node: Node


@dataclass(frozen=True)
class RevokeRaylet:
    """Tell clients that their Ray sessions have ended."""

    reason: str


@dataclass(frozen=True)
class End:
    """Begin the cluster's end."""

    reason: str
    failed: bool


Action = (
    Mark
    | Start
    | Restart
    | Remove
    | SetHostAside
    | RetryHost
    | RestartGcs
    | KeepGcsState
    | AnnounceGcs
    | EndGcsOutage
    | LoseHead
    | Promote
    | SetRank
    | PlanDeparture
    | CancelDeparture
    | BeginSwitch
    | Drain
    | ContinueDrain
    | SaveBeforeDeparture
    | SaveBeforeFailure
    | Want
    | WriteOff
    | Launch
    | Withdraw
    | Unpark
    | LaunchDriverNode
    | AnnounceRaylet
    | RevokeRaylet
    | End
)
