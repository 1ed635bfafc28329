"""Between a client and the controller: requests with their results, and the notices that a subscriber gets.

controller/core/commands.py says how to add a request.
"""

from dataclasses import field
from typing import Any

from ..calls import Request
from ..codec import Message
from ..events import Event, EventKind
from ..immutable import immutable
from ..snapshot import Snapshot
from ..specs import DEFAULT_GROUP, ClusterSpec
from ..views import Hold, NodeView, Progress, RayletAddress, Replacement
from ..workers import WorkerQuery, WorkerRecord

# Requests that only read. They are also answered after the cluster's end.


@immutable
class GetStatus(Request[Snapshot]):
    before_stop: bool = False  # of a cluster that is ending: its last snapshot with nodes


@immutable
class GetProgress(Request[Progress]):
    """It is answered once the controller has acted on all that it knows."""

    known: Progress | None = None  # if nothing has changed since this, the answer waits a moment for news


@immutable
class ListNodes(Request[list[NodeView]]):
    pass


@immutable
class EventPage:
    events: list[Event]
    count: int  # of all events so far: the next `since`


@immutable
class GetEvents(Request[EventPage]):
    since: int = 0


LogCursors = dict[str, dict[str, int]]  # by node and epoch, and then by file: how much has been read


@immutable
class LogPage:
    files: dict[str, str]
    cursors: LogCursors


@immutable
class GetLogs(Request[LogPage]):
    node: int | str  # a rank, a node's id, or "driver"
    previous: bool = False
    cached: bool = False  # only what the controller has, without asking the agent
    cursors: LogCursors = field(default_factory=dict)


@immutable
class GetWorker(Request[WorkerRecord]):
    query: WorkerQuery


@immutable
class GetLastFailureLogs(Request[dict[str, str]]):
    """The last output of the node that failed last, by file."""


@immutable
class TimelineStep:
    time: float
    what: str


@immutable
class GetTimeline(Request[list[TimelineStep]]):
    """The steps of Ray's start that agents have reported."""


@immutable
class GetReplacement(Request[Replacement]):
    rank: int
    old_node_id: str


@immutable
class GetSettings(Request[dict[str, Any]]):
    """Gives those in force, as `settings.to_plain` has them."""


@immutable
class GetClientSpec(Request[ClusterSpec]):
    """The cluster as a client and its node need it. It has the secrets, so clients ask only over loopback."""


@immutable
class MeasureNode(Request[dict[str, float]]):
    node_id: str
    peers: list[str]


@immutable
class FlushAllOutput(Request[int | None]):
    """Gives how many nodes have sent the mark after their workers' output, or None if one cannot."""

    mark: str


# Requests that change something. Those that steer nodes are answered after the pass that acts on them.


@immutable
class Scale(Request[None]):
    min_nodes: int
    max_nodes: int
    group: str = DEFAULT_GROUP


@immutable
class Replace(Request[str]):
    """Gives the id of the node that will go."""

    rank: int
    force: bool = False


@immutable
class Isolate(Request[None]):
    host: str
    force: bool = False


@immutable
class Readmit(Request[None]):
    host: str


@immutable
class Pause(Request[None]):
    pass


@immutable
class Resume(Request[None]):
    pass


@immutable
class ChangeSettings(Request[None]):
    values: dict[str, Any]  # of settings that may change while the cluster runs


@immutable
class Stop(Request[None]):
    """Begins the cluster's end, unless that has begun."""

    reason: str
    failed: bool = False


@immutable
class SetHold(Request[None]):
    hold: Hold


@immutable
class ReleaseHold(Request[None]):
    name: str


@immutable
class ReportRayletFailure(Request[None]):
    """The client cannot connect to the raylet of this generation."""

    generation: int
    error: str


@immutable
class FinishSave(Request[None]):
    save_id: int


@immutable
class RecordEvent(Request[None]):
    kind: EventKind
    message: str
    node_id: str | None = None


@immutable
class AddClientNode(Request[str]):
    """Gives the id under which this client starts an agent. It must come before Subscribe."""

    host: str
    pid: int


@immutable
class RemoveClientNode(Request[None]):
    pass


@immutable
class Subscribe(Request[None]):
    """From now on the client gets notices."""

    block_prefix: str | None = None  # of the blocks that it may put on the nodes


Query = (
    GetStatus
    | GetProgress
    | ListNodes
    | GetEvents
    | GetLogs
    | GetWorker
    | GetLastFailureLogs
    | GetTimeline
    | GetReplacement
    | GetSettings
    | GetClientSpec
    | MeasureNode
    | FlushAllOutput
)
Steering = Scale | Replace | Isolate | Readmit | Pause | Resume | ChangeSettings
# These do no harm after the end.
Note = Stop | SetHold | ReleaseHold | ReportRayletFailure | FinishSave | RecordEvent | RemoveClientNode
Command = Steering | Note | AddClientNode | Subscribe
ClientRequest = Query | Command

# Notices.


@immutable
class RayletReady(Message):
    raylet: RayletAddress


@immutable
class RayletLost(Message):
    """Sessions on the last raylet have ended. Their clients must disconnect, and then release their holds."""

    reason: str


@immutable
class GcsRestarted(Message):
    """Ray sessions go on, with a new GCS."""


@immutable
class NodeDraining(Message):
    """A node with a BLOCKS hold waits for its release before it drains."""

    node: NodeView


@immutable
class NodeEnded(Message):
    node: NodeView


@immutable
class ClientLeft(Message):
    """The owner deletes what the client has left on the nodes, for the cluster may run for weeks."""

    block_prefix: str


@immutable
class WorkerKilled(Message):
    """An agent killed a worker to stay within its memory. Ray will say only that the worker died."""

    explanation: str


@immutable
class WorkerDied(Message):
    """The status has a new one among its `dead_workers`."""


@immutable
class Copying(Message):
    """Nodes have been fetching libraries or files for a while. Sizes are in bytes, for all nodes together."""

    label: str  # of the largest
    done: int
    total: int
    is_over: bool = False


@immutable
class SaveRequested(Message):
    """A planned loss waits for FinishSave, for as long as a hook may take."""

    save_id: int
    snapshot: Snapshot


@immutable
class MembershipSettled(Message):
    snapshot: Snapshot


@immutable
class ClusterStopping(Message):
    reason: str
    failed: bool


@immutable
class ClusterEnded(Message):
    """The last notice."""

    reason: str
    failed: bool
    unreached_hosts: tuple[str, ...] = ()


Notice = (
    RayletReady
    | RayletLost
    | GcsRestarted
    | NodeDraining
    | NodeEnded
    | ClientLeft
    | WorkerKilled
    | WorkerDied
    | Copying
    | SaveRequested
    | MembershipSettled
    | ClusterStopping
    | ClusterEnded
)
