"""Carries out clients' requests, on the controller's thread, and keeps what each client holds.

Nothing here waits: an answer that needs an agent or a pass is sent later. A request that steers the cluster goes to
the core as it is, so a new one needs no line in this file (see core/commands.py).
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from ..wire import settings
from ..wire.calls import Call, Reply, refuse
from ..wire.codec import ProtocolError
from ..wire.errors import ClusterError
from ..wire.immutable import immutable
from ..wire.messages import client as api
from ..wire.messages.agent import MeasureSpeed
from ..wire.specs import ClusterSpec
from ..wire.views import Progress
from .clients import Client, Subscribers, Subscription
from .core.core import Core
from .event_log import EventLog
from .links import AgentLinks
from .node_logs import LogReader, NodeLogCache, flush_output
from .status import StatusSource
from .worker_logs import WorkerLogCache

MEASURE_TIMEOUT_S = 30.0
MAX_PROGRESS_WAIT_S = 0.25  # a client that waits checks its own timeout between two answers


@immutable
class _Caller:
    """The client of one call, which gets exactly one reply."""

    client: Client
    call_id: int

    def respond(self, result: object = None) -> None:
        if isinstance(result, Exception):
            self.client.deliver(Reply.failure(self.call_id, result))
        else:
            self.client.deliver(Reply.success(self.call_id, result))

    def pass_on(self, reply: Reply) -> None:
        self.client.deliver(Reply(self.call_id, reply.result, reply.error, reply.error_type))


class RequestHandler:
    """Answers queries, and passes commands to the core. After `close` it changes nothing."""

    def __init__(
        self,
        cluster: ClusterSpec,
        core: Core,
        status: StatusSource,
        events: EventLog,
        node_logs: NodeLogCache,
        workers: WorkerLogCache,
        agents: AgentLinks,
        subscribers: Subscribers,
    ) -> None:
        self._cluster = cluster
        self._core = core
        self._status = status
        self._events = events
        self._node_logs = node_logs
        self._workers = workers
        self._agents = agents
        self._subscribers = subscribers
        self._log_reader = LogReader(core.query, agents, node_logs, events.redact)
        self._hold_names: dict[Client, set[str]] = defaultdict(set)
        self._own_node_ids: dict[Client, str] = {}
        self._awaiting_pass: list[tuple[_Caller, Callable[[], object]]] = []
        self._closed = False

    def handle(self, client: Client, call: Call) -> None:
        caller = _Caller(client, call.id)
        try:
            request = call.open(api.ClientRequest)
            if isinstance(request, api.Query):
                self._answer(caller, request)
            else:
                self._carry_out(caller, request)
        except ProtocolError as error:
            caller.respond(ClusterError(f"The cluster's zoo_cluster refuses the request: {error}."))
        except ClusterError as error:
            caller.respond(type(error)(self._events.redact(str(error))))
        except Exception as error:
            caller.respond(ClusterError(f"The controller met an error: {type(error).__name__}. See its events."))
            raise

    def forget(self, client: Client) -> None:
        """A client has gone, and its holds and its node go with it."""
        self._subscribers.discard(client)
        self._remove_node_of(client)
        self._own_node_ids.pop(client, None)
        for name in self._hold_names.pop(client, ()):
            self._core.command.release_hold(name)

    def after_pass(self) -> None:
        while self._awaiting_pass:
            caller, get_result = self._awaiting_pass.pop(0)
            caller.respond(get_result())

    def close(self) -> None:
        self._closed = True
        self.after_pass()

    def _answer(self, caller: _Caller, request: api.Query) -> None:
        query = self._core.query
        match request:
            case api.GetStatus(before_stop=True):
                caller.respond(self._status.snapshot_before_stop())
            case api.GetStatus():
                caller.respond(self._status.snapshot())
            case api.GetProgress():
                self._answer_progress(caller, request.known)
            case api.GetReplacement():
                self._respond_when_reconciled(caller, partial(query.replacement, request.rank, request.old_node_id))
            case api.ListNodes():
                caller.respond(query.nodes())
            case api.GetEvents():
                caller.respond(api.EventPage(self._events.since(request.since), self._events.count))
            case api.GetLogs():
                self._log_reader.read(request, caller.respond)
            case api.GetWorker():
                self._workers.find(request.query, query.nodes(), self._agents, caller.respond)
            case api.GetLastFailureLogs():
                caller.respond(self._node_logs.of_last_failed_node())
            case api.GetTimeline():
                caller.respond(self._agents.timeline)
            case api.GetSettings():
                caller.respond(settings.to_plain(query.settings))
            case api.GetClientSpec():
                caller.respond(self._cluster.for_clients())
            case api.FlushAllOutput():
                flush_output(query.nodes(), self._agents, request.mark, caller.respond)
            case api.MeasureNode():
                self._agents.call(request.node_id, MeasureSpeed(request.peers), MEASURE_TIMEOUT_S, caller.pass_on)
            case _:
                refuse(request)

    def _carry_out(self, caller: _Caller, request: api.Command) -> None:
        if isinstance(request, api.Steering):
            self._status.progress().require_running()
            result = self._core.command.steer(request)
            self._respond_when_reconciled(caller, lambda: result)
            return
        if isinstance(request, api.AddClientNode):
            caller.respond(self._add_node(caller.client, request))
            return
        if isinstance(request, api.Subscribe):
            self._subscribe(caller.client, request.block_prefix)
        elif not self._closed:
            self._take_note(caller.client, request)
        caller.respond()

    def _take_note(self, client: Client, request: api.Note) -> None:
        command = self._core.command
        match request:
            case api.Stop():
                command.stop(request.reason, failed=request.failed)
            case api.SetHold():
                command.set_hold(request.hold)
                self._hold_names[client].add(request.hold.name)
            case api.ReleaseHold():
                command.release_hold(request.name)
                self._hold_names[client].discard(request.name)
            case api.ReportRayletFailure():
                command.report_raylet_failure(request.generation, request.error)
            case api.FinishSave():
                command.finish_save(request.save_id)
            case api.RemoveClientNode():
                self._remove_node_of(client)
            case api.RecordEvent():
                command.log(request.kind, request.message, request.node_id)
            case _:
                refuse(request)

    def _add_node(self, client: Client, request: api.AddClientNode) -> str:
        if client in self._own_node_ids:
            raise ClusterError("This client has a node already.")
        node_id = self._own_node_ids[client] = self._core.command.add_client_node(request.host, request.pid)
        return node_id

    def _remove_node_of(self, client: Client) -> None:
        if node_id := self._own_node_ids.get(client):
            self._core.command.remove_client_node(node_id)

    def _subscribe(self, client: Client, block_prefix: str | None) -> None:
        """A late subscriber first gets the notices that still hold."""
        progress = self._status.progress()
        own_node_id = self._own_node_ids.get(client)
        raylet = self._core.query.raylet(own_node_id)
        if progress.is_ending:
            client.deliver(api.ClusterStopping(progress.reason, progress.failed))
        elif raylet:
            client.deliver(api.RayletReady(raylet))
        if self._closed:
            client.deliver(api.ClusterEnded(progress.reason, progress.failed, progress.unreached_hosts))
        else:
            self._subscribers.add(client, Subscription(own_node_id, block_prefix))

    def _answer_progress(self, caller: _Caller, known: Progress | None) -> None:
        is_unchanged = known is not None and known == self._status.progress()
        if is_unchanged and not self._closed:
            self._awaiting_pass.append((caller, self._status.progress))
            self._core.request_pass(within_s=MAX_PROGRESS_WAIT_S)
        else:
            self._respond_when_reconciled(caller, self._status.progress)

    def _respond_when_reconciled(self, caller: _Caller, get_result: Callable[[], object]) -> None:
        """Between an observation and the next pass, a node may run that the membership does not have yet."""
        if self._core.pass_is_due and not self._closed:
            self._awaiting_pass.append((caller, get_result))
        else:
            caller.respond(get_result())
