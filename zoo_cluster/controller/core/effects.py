"""All that a decision can do to the world. The core queues these, and the service or the simulator carries them out.

What comes of an effect returns to the core as an observation.
"""

from ...wire.events import EventKind
from ...wire.immutable import immutable
from ...wire.messages.agent import GcsRequest, SetDesiredState, StopAgent
from ...wire.messages.client import Notice
from ...wire.messages.owner import RequestTasks, StartDriverAgent
from ...wire.specs import NodeSpec
from ...wire.views import NodeView


@immutable
class LogEvent:
    """Record an event. The service adds the time, and takes the secrets out."""

    kind: EventKind
    message: str
    node: NodeView | None = None
    state: str | None = None
    host: str | None = None  # of an event that has no node


@immutable
class KeepFailureLogs:
    """Keep a failed node's last output, before a new start of Ray replaces it."""

    node: NodeView


@immutable
class ForgetNode:
    """The node has left the fleet, as STOPPED or LOST."""

    node: NodeView


@immutable
class SendToAgent:
    """Without a link nothing is lost: the core sends it again when the agent says hello."""

    node_id: str
    message: SetDesiredState | StopAgent


@immutable
class CallAgent:
    """Its result or its error goes to `Observations.call_ended`, always and within a deadline."""

    node_id: str
    epoch: int
    request: GcsRequest


@immutable
class ProbeAgent:
    """Connect to the agent's host, and tell `Observations.probe_ended`."""

    node_id: str
    ip: str
    port: int


@immutable
class CancelTasks:
    """Take back the tasks that still wait for a slot."""

    but: frozenset[str]  # the request ids that are still wanted


@immutable
class AssignTask:
    """Tell a task that has made an offer to start an agent."""

    request_id: str
    node: NodeSpec


@immutable
class ReleaseTask:
    """Close a task's link, so that it ends. The core has already forgotten it, and is not told again."""

    request_id: str


@immutable
class NotifyClients:
    """Send a notice to the clients that have subscribed."""

    notice: Notice
    client_node_id: str | None = None  # of a notice about a raylet: whose it is, if not the driver's


@immutable
class RequestSave:
    """Have clients call on_save. The service adds the status, which the core knows only in part."""

    save_id: int


@immutable
class AnnounceMembership:
    """Tell clients that the membership has settled, with the status."""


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
    | RequestSave
    | AnnounceMembership
)
