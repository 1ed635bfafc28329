"""The controller's links to Spark's tasks and to agents. They turn messages into observations, and effects back.

A task's link lasts until its agent is started, or for as long as it holds a slot. From then on Spark has no part: the
controller talks to each agent over a connection of its own, so stopping needs no Spark job. All of this runs on the
controller's thread, and never blocks.
"""

import itertools
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from ..wire import codec, network
from ..wire.calls import Call, Reply, Request, refuse
from ..wire.codec import Plain
from ..wire.connection import Connection
from ..wire.event_loop import EventLoop
from ..wire.immutable import immutable
from ..wire.messages.agent import (
    Acknowledge,
    AgentEvent,
    AgentHello,
    AgentLeaving,
    AgentReport,
    Certificate,
    FromAgent,
    HadoopTokens,
    Heartbeat,
    LogTail,
    SetDesiredState,
    StartStep,
    StopAgent,
    WorkerNews,
)
from ..wire.messages.client import TimelineStep
from ..wire.messages.task import AgentSpawned, StartAgent, TaskOffer
from ..wire.specs import NodeSpec
from ..wire.views import NodeView
from ..wire.workers import WorkerRecord
from .core.core import Core
from .core.effects import ProbeAgent
from .core.observations import Observations

ACKNOWLEDGE_EVERY_BYTES = 16 * 2**10
MAX_TIMELINE_STEPS = 200
FORGOTTEN_LINK_TIMEOUT_S = 10
PROBE_TIMEOUT_S = 5.0
OnReply = Callable[[Reply], None]


class TaskLinks:
    """Keeps one connection for each request whose task has called."""

    def __init__(self, observe: Observations) -> None:
        self._observe = observe
        self._connections: dict[str, Connection] = {}

    @property
    def request_ids(self) -> set[str]:
        return set(self._connections)

    def greet(self, connection: Connection, offer: TaskOffer) -> None:
        request_id = offer.request_id
        if request_id in self._connections:  # a speculative copy
            connection.close()
            return
        self._connections[request_id] = connection
        connection.on_message = partial(self._on_message, request_id)
        connection.on_close = partial(self._on_close, request_id)
        self._observe.task_offered(offer)

    def assign(self, request_id: str, node: NodeSpec) -> None:
        if connection := self._connections.get(request_id):
            connection.send(StartAgent(node))

    def release(self, request_id: str) -> None:
        if connection := self._connections.pop(request_id, None):
            connection.close()

    def _on_message(self, request_id: str, encoded: Plain) -> None:
        spawned: AgentSpawned = codec.decode(AgentSpawned, encoded)
        self._observe.agent_spawned(request_id, spawned.error)

    def _on_close(self, request_id: str) -> None:
        del self._connections[request_id]
        self._observe.task_left(request_id)


class LogSink(Protocol):
    """Where the output goes that agents send unasked."""

    def add(self, node: NodeView, files: dict[str, str], *, complete: bool) -> None: ...


OnWorkers = Callable[[NodeView, list[WorkerRecord]], None]


@dataclass(eq=False)
class _AgentLink:
    connection: Connection
    node: NodeView  # as last seen, for the logs that arrive after the core has forgotten it
    acknowledged_bytes: int = 0
    call_ids: set[int] = field(default_factory=set)


@immutable
class _PendingCall:
    link: _AgentLink
    deadline: float
    on_reply: OnReply


class AgentLinks:
    """Keeps the newest link of each agent. Every call gets a reply: its agent's, or one that says why there is none."""

    def __init__(
        self, core: Core, node_logs: LogSink, on_workers: OnWorkers, certify: Callable[[str], Certificate] | None
    ) -> None:
        self._core = core
        self._certify = certify  # for an address
        self._tokens: HadoopTokens | None = None
        self._node_logs = node_logs
        self._on_workers = on_workers
        self._links: dict[str, _AgentLink] = {}
        self._call_ids = itertools.count()
        self._calls: dict[int, _PendingCall] = {}
        self._cleaning_up: set[Connection] = set()
        self.timeline: list[TimelineStep] = []

    @property
    def any_cleaning_up(self) -> bool:
        """Whether an agent is still ending its node. The end of its link will say that it is done."""
        return bool(self._cleaning_up)

    def greet(self, connection: Connection, hello: AgentHello) -> None:
        """An agent that doubts its link calls again, so an earlier one may still seem open."""
        if earlier := self._links.pop(hello.node_id, None):
            self._hang_up(earlier)
        is_ours = self._core.observe.agent_greeted(hello)
        node = self._core.query.node(hello.node_id)
        if not is_ours or node is None:
            self._stop_orphan(connection)
            return
        link = _AgentLink(connection, node)
        self._links[node.id] = link
        connection.on_message = partial(self._on_message, link)
        connection.on_close = partial(self._on_close, link)
        if self._certify:
            connection.send(self._certify(hello.info.ip))
        if self._tokens:
            connection.send(self._tokens)

    def share_tokens(self, tokens: str) -> None:
        self._tokens = HadoopTokens(tokens)
        for link in self._links.values():
            link.connection.send(self._tokens)

    def send(self, node_id: str, message: SetDesiredState | StopAgent) -> None:
        if link := self._links.get(node_id):
            link.connection.send(message)

    def call(self, node_id: str, request: Request[Any], timeout_s: float, on_reply: OnReply) -> None:
        call_id = next(self._call_ids)
        link = self._links.get(node_id)
        if link is None:
            on_reply(Reply.failure(call_id, "its agent has no link"))
            return
        self._calls[call_id] = _PendingCall(link, self._core.now + timeout_s, on_reply)
        link.call_ids.add(call_id)
        link.connection.send(Call.of(call_id, request))

    def call_each(
        self,
        node_ids: list[str],
        request: Request[Any],
        timeout_s: float,
        on_replies: Callable[[dict[str, Reply]], None],
    ) -> None:
        """Hands over the replies by node, once every call has ended."""
        replies: dict[str, Reply] = {}

        def on_reply(node_id: str, reply: Reply) -> None:
            replies[node_id] = reply
            if len(replies) == len(node_ids):
                on_replies(replies)

        if not node_ids:
            on_replies(replies)
        for node_id in node_ids:
            self.call(node_id, request, timeout_s, partial(on_reply, node_id))

    def forget(self, node: NodeView) -> None:
        """The core has given the node up. Its link stays until it ends, which the kernel ensures for a dead host."""
        if link := self._links.get(node.id):
            link.node = node
            network.keep_alive(link.connection.channel.socket, FORGOTTEN_LINK_TIMEOUT_S)

    def tick(self, now: float) -> None:
        overdue = [call_id for call_id, call in self._calls.items() if now > call.deadline]
        for call_id in overdue:
            self._on_reply(Reply.failure(call_id, "its agent did not answer in time"))

    def close(self) -> None:
        for call_id in list(self._calls):
            self._on_reply(Reply.failure(call_id, "the cluster has ended"))
        self._links.clear()

    def _stop_orphan(self, connection: Connection) -> None:
        self._cleaning_up.add(connection)
        connection.on_message = lambda encoded: None
        connection.on_close = partial(self._cleaning_up.discard, connection)
        connection.send(StopAgent())

    def _on_message(self, link: _AgentLink, encoded: Plain) -> None:
        observe = self._core.observe
        node_id = link.node.id
        message: FromAgent = codec.decode(FromAgent, encoded)
        match message:
            case Heartbeat():
                observe.agent_beat(node_id, message, time.time())
            case AgentReport():
                observe.agent_reported(node_id, message.report, time.time())
                self._extend_timeline(link, message.start_steps)
            case LogTail():
                self._node_logs.add(self._node_of(link), message.files, complete=message.complete)
            case WorkerNews():
                self._on_workers(self._node_of(link), message.records)
            case AgentEvent():
                observe.agent_event(node_id, message)
            case AgentLeaving():
                self._cleaning_up.add(link.connection)
                observe.agent_leaving(node_id, message.reason)
            case Reply():
                self._on_reply(message)
            case _:
                refuse(message)
        self._acknowledge(link)

    def _node_of(self, link: _AgentLink) -> NodeView:
        link.node = self._core.query.node(link.node.id) or link.node
        return link.node

    def _extend_timeline(self, link: _AgentLink, steps: list[StartStep]) -> None:
        if len(self.timeline) >= MAX_TIMELINE_STEPS:
            return
        for step in steps:
            label = self._node_of(link).label
            self.timeline.append(TimelineStep(time.time() - step.age_s, f"{label}: {step.name}"))

    def _acknowledge(self, link: _AgentLink) -> None:
        """An agent sends only so much ahead, so that a suspended controller's kernel can go on answering it."""
        received_bytes = link.connection.channel.wire.bytes_received
        if received_bytes - link.acknowledged_bytes > ACKNOWLEDGE_EVERY_BYTES:
            link.acknowledged_bytes = received_bytes
            link.connection.send(Acknowledge(received_bytes))

    def _on_reply(self, reply: Reply) -> None:
        if call := self._calls.pop(reply.id, None):
            call.link.call_ids.discard(reply.id)
            call.on_reply(reply)

    def _on_close(self, link: _AgentLink) -> None:
        del self._links[link.node.id]
        self._hang_up(link)
        self._core.observe.link_closed(link.node.id)

    def _hang_up(self, link: _AgentLink) -> None:
        link.connection.close()
        self._cleaning_up.discard(link.connection)
        for call_id in list(link.call_ids):
            self._on_reply(Reply.failure(call_id, "its agent's link ended"))


@immutable
class _Probe:
    target: ProbeAgent
    deadline: float


class Probes:
    """Finds out whether the driver can reach an agent's host. Ray needs links both ways, and would hang without."""

    def __init__(self, loop: EventLoop, observe: Observations) -> None:
        self._loop = loop
        self._observe = observe
        self._pending: dict[socket.socket, _Probe] = {}

    def start(self, target: ProbeAgent, now: float) -> None:
        try:
            attempt = network.begin_connect(target.ip, target.port)
        except OSError as error:
            self._report_failure(target, str(error.strerror))
            return
        self._pending[attempt] = _Probe(target, now + PROBE_TIMEOUT_S)
        self._loop.watch(attempt, lambda: self._on_ready(attempt), write=True)

    def tick(self, now: float) -> None:
        overdue = [attempt for attempt, probe in self._pending.items() if now > probe.deadline]
        for attempt in overdue:
            self._report_failure(self._finish(attempt), "no answer")

    def close(self) -> None:
        for attempt in list(self._pending):
            self._finish(attempt)

    def _on_ready(self, attempt: socket.socket) -> None:
        error_code = attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        target = self._finish(attempt)
        if error_code:
            self._report_failure(target, os.strerror(error_code))
        else:
            self._observe.probe_ended(target.node_id, None)

    def _finish(self, attempt: socket.socket) -> ProbeAgent:
        self._loop.forget(attempt)
        attempt.close()
        return self._pending.pop(attempt).target

    def _report_failure(self, target: ProbeAgent, cause: str) -> None:
        address = network.join(target.ip, target.port)
        error = f"the driver cannot reach it at {address} ({cause}). {network.FIREWALL}"
        self._observe.probe_ended(target.node_id, error)
