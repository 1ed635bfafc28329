"""The controller's main thread: it observes, lets the core decide, acts, and in the end takes the cluster down.

    observe   messages from tasks, agents, clients and the owner's launcher become facts in the core
    decide    a pass of the core turns the facts into effects
    act       the effects become messages and records

It blocks only on its sockets. `log_dir` and the cluster's record are written on threads of their own, and the calls to
Ray's GCS are made by an agent. Spark, the user's hooks and their log handlers are the owner's business.
"""

import queue
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ..environment.source import Source
from ..wire import codec, network
from ..wire.calls import Call, refuse
from ..wire.connection import Connection
from ..wire.event_loop import EventLoop
from ..wire.events import EventKind
from ..wire.messages import owner as messages
from ..wire.messages.agent import AgentHello, Certificate
from ..wire.messages.client import ClusterEnded, WorkerDied
from ..wire.messages.task import TaskOffer
from ..wire.settings import Settings
from ..wire.snapshot import Snapshot
from ..wire.worker import get_within
from .clients import Client, Subscribers
from .core.core import Core
from .effects import Effects
from .event_log import EventLog, LogFolder
from .links import AgentLinks, Probes, TaskLinks
from .listener import Greeting, Listener
from .node_logs import NodeLogCache
from .owner_link import OwnerLink
from .requests import RequestHandler
from .schedule import MAX_WAIT_S, Schedule
from .status import Presence, StatusSource
from .worker_logs import WorkerLogCache

SNAPSHOT_TIMEOUT_S = 10.0
STOP_POLL_S = 0.02
AGENTS_CONFIRM_TIMEOUT_S = 2.5
AGENTS_CLEAN_UP_TIMEOUT_S = 30.0
SLOW_REMOVAL_BYTES_PER_S = 20e6  # a disk that discards what is deleted may take a minute for PyTorch
OWNER_HAS_DIED = "The cluster's driver has died."


class ControllerService:
    """Owns the core and all links. Other threads and signal handlers may call the methods that post to it."""

    def __init__(
        self,
        orders: messages.ControllerOrders,
        settings: Settings,
        owner_link: socket.socket,
        port: socket.socket,
    ) -> None:
        self._cluster = cluster = orders.cluster
        self._python = orders.python
        self._source: Source | None = None
        self._loop = loop = EventLoop()
        self._core = core = Core(settings, socket.gethostname(), orders.driver_share)

        folder = LogFolder(orders.log_folder) if orders.log_folder else None
        self._events = events = EventLog(folder, [cluster.token, cluster.secret, cluster.block_secret])
        self._presence = Presence(orders, settings.name)
        self._outputs = [output for output in (folder, self._presence) if output]
        self._subscribers = subscribers = Subscribers()
        self._workers = workers = WorkerLogCache(folder, events.redact)
        self._status = status = StatusSource(orders, core.query, events, workers, self._presence)
        self._node_logs = node_logs = NodeLogCache(folder, events.redact)

        self._tasks = TaskLinks(core.observe)
        self._agents = agents = AgentLinks(core, node_logs, workers.add, _certifier(orders))
        self._probes = Probes(loop, core.observe)
        self._requests = RequestHandler(cluster, core, status, events, node_logs, workers, agents, subscribers)
        owner_pid, _ = orders.owner
        self._owner = OwnerLink(loop, owner_link, owner_pid, self._requests, self._on_launcher_event)
        self._effects = Effects(
            core, self._owner, self._tasks, agents, self._probes, subscribers, status, events, node_logs, workers
        )
        self._listener = Listener(loop, port, cluster.secret, self._on_greeting)

        self._schedule = Schedule(core, loop)
        self._last_error = ""

    def open_source(self, listener: socket.socket) -> Source:
        """The caller starts and closes it."""
        source = self._source = Source(
            listener,
            self._cluster.block_secret,
            on_progress=lambda copying: self._loop.post(partial(self._subscribers.notify, copying)),
            python=self._python,
            on_advice=lambda text: self._loop.post(partial(self._core.observe.advised, text)),
        )
        self._status.libraries_of = source.libraries_of
        self._subscribers.on_notice = source.hear
        return source

    def run(self) -> None:
        """Returns when the cluster has ended, and its records are written. Only `say_goodbye` is left then."""
        for output in self._outputs:
            output.start()
        self._events.record(EventKind.CLUSTER_STATE, "the cluster is STARTING", state="STARTING")
        while not self._core.query.is_ending:
            self._turn()
        with self._surviving_errors():
            self._take_down()
        self._reach_final_state()
        self._workers.store_the_rest()
        for output in self._outputs:
            output.close()

    def say_goodbye(self) -> None:
        """Tells the clients, and leaves the owner all that it may be asked for later. The owner's link ends last."""
        status = self._status
        owner = self._owner
        progress = status.progress()
        self._subscribers.notify(ClusterEnded(progress.reason, progress.failed, progress.unreached_hosts))
        self._listener.close()
        owner.await_sent()
        owner.send_new_events(self._events)
        for logs in self._node_logs.keepsakes():
            owner.send_patiently(logs)
        for record in self._workers.all():
            owner.send_patiently(messages.KeptWorker(record))
        failure_logs = self._node_logs.of_last_failed_node()
        final = messages.FinalState(progress, status.snapshot(), status.snapshot_before_stop(), failure_logs)
        owner.send_patiently(final)

    def snapshot_for_thread(self) -> Snapshot:
        snapshots: queue.SimpleQueue[Snapshot] = queue.SimpleQueue()
        self._loop.post(lambda: snapshots.put(self._status.snapshot()))
        try:
            return get_within(snapshots, SNAPSHOT_TIMEOUT_S)
        except queue.Empty:
            raise TimeoutError("the controller is busy, or has ended") from None

    def share_tokens(self, tokens: str) -> None:
        self._loop.post(partial(self._agents.share_tokens, tokens))

    def stop_soon(self, reason: str) -> None:
        self._loop.post(partial(self._core.command.stop, reason))

    def _turn(self, max_wait_s: float = MAX_WAIT_S) -> None:
        schedule = self._schedule
        with self._surviving_errors():
            schedule.wait(max_wait_s)
        schedule.advance_clock()
        self._stop_without_owner()
        self._carry_out_effects()
        if schedule.pass_is_due:
            self._run_pass()
        if schedule.take_periodic_turn():
            with self._surviving_errors():
                self._run_periodic_tasks()
        with self._surviving_errors():
            self._owner.send_new_events(self._events)

    def _stop_without_owner(self) -> None:
        """This is an orderly stop, so attached clients leave Ray in time and `log_dir` gets the last logs."""
        if self._owner.is_gone:
            self._owner.forget()
            self._core.command.stop(OWNER_HAS_DIED, failed=True)

    def _run_pass(self) -> None:
        with self._schedule.timing_pass():
            with self._surviving_errors():
                self._core.run_pass()
            self._carry_out_effects()
        self._listener.expect(2 * self._core.query.max_nodes)  # a task and an agent each
        with self._surviving_errors():
            self._requests.after_pass()

    def _run_periodic_tasks(self) -> None:
        for part in (self._listener, self._agents, self._probes):
            part.tick(self._core.now)
        if absence_s := self._owner.measure_absence(self._core.now):
            self._core.observe.owner_was_away(absence_s)
        if self._workers.take_new_deaths():
            self._subscribers.notify(WorkerDied())
        self._events.record_folder_error()
        self._refresh_presence()

    def _refresh_presence(self) -> None:
        if not self._core.query.is_ending:
            self._presence.refresh(self._core.query.driver_node_dir())

    def _carry_out_effects(self) -> None:
        while effects := self._core.take_effects():
            for effect in effects:
                with self._surviving_errors():
                    self._effects.carry_out(effect)

    def _on_greeting(self, connection: Connection, greeting: Greeting) -> None:
        match greeting:
            case TaskOffer():
                self._tasks.greet(connection, greeting)
            case AgentHello():
                self._agents.greet(connection, greeting)
                self._refresh_presence()
            case Call():
                self._greet_client(connection, greeting)
            case _:
                refuse(greeting)

    def _greet_client(self, connection: Connection, first_call: Call) -> None:
        client = Client(connection)
        link = connection.channel.socket
        if not network.is_loopback(link.getsockname()[0].removeprefix("::ffff:")):
            network.keep_alive(link, self._cluster.lease_ttl)  # its host may vanish without a word
        connection.on_message = lambda encoded: self._requests.handle(client, codec.decode(Call, encoded))
        connection.on_close = partial(self._requests.forget, client)
        self._requests.handle(client, first_call)

    def _on_launcher_event(self, event: messages.LauncherEvent) -> None:
        core = self._core
        match event:
            case messages.AllocationChanged():
                core.observe.allocation_changed(event.allocation)
            case messages.TasksEnded():
                core.observe.tasks_ended(event.request_ids, event.error, event.executor_id)
            case messages.ExecutorLost():
                core.observe.executor_lost(event.executor_id, event.reason)
            case messages.DriverAgentSpawned():
                core.observe.driver_agent_spawned(event.node_id, event.error)
            case messages.LauncherError():
                core.command.log(EventKind.ERROR, event.text)
            case messages.ApplicationEnded():
                core.command.stop(event.reason, failed=event.failed)
            case _:
                refuse(event)

    def _take_down(self) -> None:
        query = self._core.query
        self._status.note_stop()
        self._turn_while(query.stop_must_wait, float("inf"))  # each hold has a deadline of its own
        self._core.command.retire_nodes()
        self._carry_out_effects()
        self._turn_while(query.has_nodes, AGENTS_CONFIRM_TIMEOUT_S)
        removal_s = self._source.fullest_depot_bytes / SLOW_REMOVAL_BYTES_PER_S if self._source else 0
        self._turn_while(lambda: self._agents.any_cleaning_up, AGENTS_CLEAN_UP_TIMEOUT_S + removal_s)
        self._core.command.abandon_nodes()

    def _turn_while(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = self._core.now + timeout_s
        while condition() and self._core.now < deadline:
            self._turn(STOP_POLL_S)

    def _reach_final_state(self) -> None:
        for step in (self._agents.close, self._probes.close, self._core.command.finish):
            with self._surviving_errors():
                step()
        self._carry_out_effects()
        self._status.note_end()
        self._requests.close()

    @contextmanager
    def _surviving_errors(self) -> Iterator[None]:
        """A bug in one step must not end the healing of the whole cluster."""
        try:
            yield
        except Exception:
            text = traceback.format_exc(limit=-4)
            if text != self._last_error:
                self._last_error = text
                self._events.record(EventKind.ERROR, f"the controller met an error, and goes on: {text}")


def _certifier(orders: messages.ControllerOrders) -> Callable[[str], Certificate] | None:
    key = orders.authority
    if key is None:
        return None
    sys.path.extend(orders.python.library_folders)  # for `cryptography`
    from . import authority

    return lambda ip: authority.issue(key, [ip])
