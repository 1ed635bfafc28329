"""All that a decision can do to the world. The core queues these, and the service or the simulator carries them out.

What comes of an effect returns to the core as an observation.
"""

from dataclasses import dataclass

from ...wire.allocation import Shape
from ...wire.events import EventKind
from ...wire.messages.agent import GcsRequest, SetDesiredState, StopAgent
from ...wire.messages.client import Notice
from ...wire.specs import NodeSpec
from ...wire.views import NodeView


@dataclass(frozen=True)
class LogEvent:
    kind: EventKind
    message: str
    node: NodeView | None = None
    state: str | None = None
    host: str | None = None  # of an event that has no node


@dataclass(frozen=True)
class KeepFailureLogs:
    """Keep a failed node's last output, before a new start of Ray replaces it."""

    node: NodeView


@dataclass(frozen=True)
class ForgetNode:
    """The node has left the fleet, as STOPPED or LOST."""

    node: NodeView


@dataclass(frozen=True)
class SendToAgent:
    """Without a link nothing is lost: the core sends it again when the agent says hello."""

    node_id: str
    message: SetDesiredState | StopAgent


@dataclass(frozen=True)
class CallAgent:
    """Its result or its error goes to `Observations.call_ended`, always and within a deadline."""

    node_id: str
    epoch: int
    request: GcsRequest


@dataclass(frozen=True)
class ProbeAgent:
    """Connect to the agent's host, and tell `Observations.probe_ended`."""

    node_id: str
    ip: str
    port: int


@dataclass(frozen=True)
class RequestTasks:
    tasks: dict[str, str | None]  # request id to executor; None is for anywhere
    group: str
    shape: Shape


@dataclass(frozen=True)
class CancelTasks:
    """Take back the tasks that still wait for a slot."""

    but: frozenset[str]  # the request ids that are still wanted


@dataclass(frozen=True)
class AssignTask:
    """Tell a task that has made an offer to start an agent."""

    request_id: str
    node: NodeSpec


@dataclass(frozen=True)
class ReleaseTask:
    """Close a task's link, so that it ends. The core has already forgotten it, and is not told again."""

    request_id: str


@dataclass(frozen=True)
class StartDriverAgent:
    node: NodeSpec


@dataclass(frozen=True)
class NotifyClients:
    notice: Notice
    client_node_id: str | None = None  # of a notice about a raylet: whose it is, if not the driver's


Effect = (
    LogEvent
    | KeepFailureLogs
    | ForgetNode
    | SendToAgent
    | CallAgent
    | ProbeAgent
    | RequestTasks
    | CancelTasks
    | AssignTask
    | ReleaseTask
    | StartDriverAgent
    | NotifyClients
)
