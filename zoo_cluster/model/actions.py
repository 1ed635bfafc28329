"""What a policy can advise. The reconciler carries it out."""

from dataclasses import dataclass

from .fleet import Departure, Node
from .states import NodeState


@dataclass(frozen=True)
class Mark:
    node: Node
    state: NodeState
    reason: str = ""


@dataclass(frozen=True)
class Start:
    node: Node


@dataclass(frozen=True)
class Restart:
    node: Node
    reason: str
    delay: float = 0
    own_fault: bool = True


@dataclass(frozen=True)
class Remove:
    """End the node. With `fault`, its rank waits for a replacement and its executor is avoided."""

    node: Node
    reason: str
    fault: bool = False
    unreachable: bool = False
    bootstrap: bool = False


@dataclass(frozen=True)
class LoseHead:
    reason: str


@dataclass(frozen=True)
class Promote:
    node: Node


@dataclass(frozen=True)
class SetRank:
    node: Node
    rank: int


@dataclass(frozen=True)
class Depart:
    node: Node
    departure: Departure | None  # None calls it off


@dataclass(frozen=True)
class BeginSwitch:
    node: Node


@dataclass(frozen=True)
class Drain:
    node: Node
    reason: str
    only_if_idle: bool = False
    successor: Node | None = None
    vacates: bool = False  # its rank waits for a replacement


@dataclass(frozen=True)
class Save:
    """Call on_save for these departing nodes, or with none for the cluster's end."""

    nodes: tuple[Node, ...] = ()
    reason: str = ""


@dataclass(frozen=True)
class Want:
    count: int
    reason: str


@dataclass(frozen=True)
class WriteOff:
    """Carry on without the lost nodes."""


@dataclass(frozen=True)
class Launch:
    executors: list[str | None]  # one Spark task each; None is for anywhere


@dataclass(frozen=True)
class Withdraw:
    """Take back the tasks that still wait for a slot."""


@dataclass(frozen=True)
class Release:
    ticket: str


@dataclass(frozen=True)
class LaunchDriverNode:
    pass


@dataclass(frozen=True)
class Connect:
    pass


@dataclass(frozen=True)
class Disconnect:
    reason: str = ""


@dataclass(frozen=True)
class End:
    reason: str
    failed: bool


Action = (
    Mark
    | Start
    | Restart
    | Remove
    | LoseHead
    | Promote
    | SetRank
    | Depart
    | BeginSwitch
    | Drain
    | Save
    | Want
    | WriteOff
    | Launch
    | Withdraw
    | Release
    | LaunchDriverNode
    | Connect
    | Disconnect
    | End
)
