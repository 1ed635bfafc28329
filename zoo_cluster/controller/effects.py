"""Carries out the core's effects, on the controller's thread. None of them blocks."""

from dataclasses import replace
from functools import partial

from ..wire.calls import Reply, refuse
from ..wire.messages.client import ClusterStopping, MembershipSettled, Notice, RayletLost, SaveRequested
from ..wire.messages.owner import RequestTasks, StartDriverAgent, TaskReleased, WithdrawTasks
from .clients import Subscribers
from .core import effects
from .core.core import Core
from .event_log import EventLog
from .links import AgentLinks, Probes, TaskLinks
from .node_logs import NodeLogCache
from .owner_link import OwnerLink
from .status import StatusSource
from .worker_logs import WorkerLogCache

AGENT_REPLY_TIMEOUT_S = 6.0


class Effects:
    """Turns each effect into a message, a request to the launcher, or a record."""

    def __init__(
        self,
        core: Core,
        owner: OwnerLink,
        tasks: TaskLinks,
        agents: AgentLinks,
        probes: Probes,
        subscribers: Subscribers,
        status: StatusSource,
        events: EventLog,
        node_logs: NodeLogCache,
        workers: WorkerLogCache,
    ) -> None:
        self._core = core
        self._owner = owner
        self._tasks = tasks
        self._agents = agents
        self._probes = probes
        self._subscribers = subscribers
        self._status = status
        self._events = events
        self._node_logs = node_logs
        self._workers = workers

    def carry_out(self, effect: effects.Effect) -> None:
        match effect:
            case effects.LogEvent():
                self._events.record(effect.kind, effect.message, effect.node, effect.state, effect.host)
            case effects.KeepFailureLogs():
                self._node_logs.note_failure(effect.node)
            case effects.ForgetNode():
                self._node_logs.note_end(effect.node)
                self._workers.note_end(effect.node)
                self._agents.forget(effect.node)
            case effects.SendToAgent():
                self._agents.send(effect.node_id, effect.message)
            case effects.CallAgent():
                on_reply = partial(self._on_agent_reply, effect)
                self._agents.call(effect.node_id, effect.request, AGENT_REPLY_TIMEOUT_S, on_reply)
            case effects.ProbeAgent():
                self._probes.start(effect, self._core.now)
            case RequestTasks() | StartDriverAgent():
                self._owner.order(effect)
            case effects.CancelTasks():
                self._owner.order(WithdrawTasks(sorted(self._tasks.request_ids | effect.but)))
            case effects.AssignTask():
                self._tasks.assign(effect.request_id, effect.node)
            case effects.ReleaseTask():
                self._tasks.release(effect.request_id)
                self._owner.order(TaskReleased(effect.request_id))
            case effects.NotifyClients():
                self._subscribers.notify(self._redacted(effect.notice), effect.client_node_id)
            case effects.RequestSave():
                self._subscribers.notify(SaveRequested(effect.save_id, self._status.snapshot()))
            case effects.AnnounceMembership():
                self._subscribers.notify(MembershipSettled(self._status.snapshot()))
            case _:
                refuse(effect)

    def _on_agent_reply(self, call: effects.CallAgent, reply: Reply) -> None:
        result = None
        if reply.error is None:
            result = call.request.decode_result(reply.result)
        self._core.observe.call_ended(call, result, reply.error)

    def _redacted(self, notice: Notice) -> Notice:
        """The core does not know the secrets."""
        if isinstance(notice, (RayletLost, ClusterStopping)):
            return replace(notice, reason=self._events.redact(notice.reason))
        return notice
