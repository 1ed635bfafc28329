"""Between an agent and the controller.

Both sides send whole states, never changes: the controller a DesiredState, and the agent a NodeReport. Each is sent
when it changes, and again on every new link, so nothing depends on a message that a broken link has swallowed.
"""

from dataclasses import field, replace

from ..calls import Call, Reply, Request
from ..codec import Message
from ..events import EventKind
from ..immutable import immutable
from ..reports import AgentInfo, Demand, GcsState, NodeReport
from ..snapshot import Membership
from ..specs import DesiredState
from ..workers import WorkerQuery, WorkerRecord

# From the agent.


@immutable
class AgentHello(Message):
    """The first message on each link."""

    node_id: str
    info: AgentInfo
    report: NodeReport


@immutable
class StartStep:
    """A step of Ray's start, for the timeline that `verbose` prints."""

    name: str
    age_s: float


@immutable
class AgentReport(Message):
    """The node's report has changed."""

    report: NodeReport
    start_steps: list[StartStep] = field(default_factory=list)


@immutable
class Heartbeat(Message):
    """The agent's loop runs, and the last report still holds, but for the two figures that never stand still."""

    load: float = 0
    used_memory: int = 0


class Reporter:
    """Chooses between a report and a heartbeat, for one agent. All that it returns must be sent."""

    def __init__(self) -> None:
        self._known: NodeReport | None = None

    def hello(self, node_id: str, info: AgentInfo, report: NodeReport) -> AgentHello:
        self._known = _without_figures(report)
        return AgentHello(node_id, info, report)

    def update(self, report: NodeReport, start_steps: list[StartStep]) -> AgentReport | Heartbeat:
        earlier = self._known
        self._known = _without_figures(report)
        if start_steps or self._known != earlier:
            return AgentReport(report, start_steps)
        return Heartbeat(report.usage.load, report.usage.used_memory) if report.usage else Heartbeat()


def _without_figures(report: NodeReport) -> NodeReport:
    if report.usage is None:
        return report
    return replace(report, usage=replace(report.usage, load=0, used_memory=0))


@immutable
class LogTail(Message):
    """The ends of log files, by name."""

    files: dict[str, str]
    complete: bool  # False: only what is new since the last one


@immutable
class WorkerNews(Message):
    records: list[WorkerRecord]


@immutable
class AgentEvent(Message):
    """For the cluster's event log. The controller adds which node it is from."""

    kind: EventKind
    text: str
    tell_drivers: bool = False  # also print it, once however many nodes send it


@immutable
class AgentLeaving(Message):
    """The agent is cleaning up. The end of its link then says that nothing is left."""

    reason: str


FromAgent = Heartbeat | AgentReport | LogTail | WorkerNews | AgentEvent | AgentLeaving | Reply

# From the controller.


@immutable
class SetDesiredState(Message):
    """It replaces the last one."""

    desired: DesiredState


@immutable
class StopAgent(Message):
    """Remove the node, and then close the link."""


@immutable
class Acknowledge(Message):
    """The controller has read this much of the link, so the agent may send more."""

    received_bytes: int


@immutable
class Certificate(Message):
    """What a node's Ray needs for TLS, as PEM text. It comes before the first DesiredState of a link."""

    key: str = field(repr=False)
    certificate: str
    authority: str


@immutable
class HadoopTokens(Message):
    """All of the driver's, as Hadoop stores them, in base64. They are sent on every new link, and when they change."""

    tokens: str = field(repr=False)


ToAgent = SetDesiredState | StopAgent | Acknowledge | Certificate | HadoopTokens | Call

# What the controller asks an agent in a Call.


@immutable
class LogChunk:
    files: dict[str, str]
    offsets: dict[str, int]


@immutable
class ReadLogs(Request[LogChunk]):
    offsets: dict[str, int] = field(default_factory=dict)  # how much of each file the caller has read


@immutable
class FindWorker(Request[list[WorkerRecord]]):
    """Gives the node's best match, if it has any."""

    query: WorkerQuery


@immutable
class PollGcs(Request[GcsState]):
    """Its answer lists every node, so a large cluster is polled less often."""

    asks_drivers: bool = False  # for `has_unfinished_tasks`. The GCS waits a second for a driver that is silent


@immutable
class PublishMembership(Request[None]):
    """Store the membership in the GCS, where tasks read it."""

    membership: Membership
    block_stores: list[str]


@immutable
class EndRayNodes(Request[None]):
    """Have the GCS mark these raylets dead. One that still lives then exits."""

    ray_node_ids: list[str]


@immutable
class WithdrawRequest(Request[None]):
    """Take back what request_resources() has asked for, unless that has changed from these bundles."""

    bundles: list[Demand]


@immutable
class RestoreRequest(Request[None]):
    """Tell a new GCS what request_resources() had asked of the last one, unless it has been called again."""

    bundles: list[Demand]


@immutable
class TellDrivers(Request[None]):
    """Have Ray print these on the output of every driver."""

    messages: list[str]


@immutable
class MeasureSpeed(Request[dict[str, float]]):
    """Gives MB/s for cpu, memory, disk and network. The last is towards the best of these block stores."""

    peers: list[str]


@immutable
class FlushOutput(Request[bool]):
    """Sends the drivers all that workers have printed, and then the mark. Gives False if this node cannot."""

    mark: str


GcsRequest = PollGcs | PublishMembership | EndRayNodes | WithdrawRequest | RestoreRequest | TellDrivers
AgentRequest = ReadLogs | FindWorker | GcsRequest | MeasureSpeed | FlushOutput
