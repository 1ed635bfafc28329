"""The controller's thread: it observes, lets the core decide, acts, and in the end takes the cluster down."""

import queue
import resource
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..node.linux import host
from ..wire.calls import Call, refuse
from ..wire.connection import Connection
from ..wire.errors import StartupError
from ..wire.event_loop import EventLoop
from ..wire.events import EventKind
from ..wire.messages import launcher as launcher_events
from ..wire.messages.agent import AgentHello
from ..wire.messages.client import ClusterEnded
from ..wire.messages.task import TaskOffer
from ..wire.settings import Settings
from ..wire.specs import NO_DRIVER_SHARE, ClusterSpec, DriverShare
from .clients import Client, Subscribers
from .control_server import ControlServer
from .core.core import Core
from .effects import Effects, Launcher
from .event_log import EventLog
from .links import AgentLinks, Probes, TaskLinks
from .listener import Greeting, Listener
from .log_folder import LogFolder
from .node_logs import NodeLogCache
from .presence import Presence
from .requests import RequestHandler
from .schedule import MAX_WAIT_S, Schedule
from .status import ClusterLabels, StatusSource

STOP_POLL_S = 0.02
AGENTS_CONFIRM_TIMEOUT_S = 2.5
AGENTS_CLEAN_UP_TIMEOUT_S = 30.0
ENOUGH_OPEN_FILES = 65536


class ControllerService:
    """Owns the core and all links. Other threads may call only `start`, `submit`, `cancel_start` and `join`.

    Its thread never waits for a file, a log handler, a hook, Spark or Ray.
    """

    def __init__(
        self,
        cluster: ClusterSpec,
        settings: Settings,
        labels: ClusterLabels,
        port: socket.socket,
        launcher: Launcher,
        log_folder: str | None = None,
        driver_share: DriverShare = NO_DRIVER_SHARE,
    ) -> None:
        self._launcher = launcher
        self._loop = EventLoop()
        self._core = core = Core(settings, socket.gethostname(), driver_share)

        folder = LogFolder(log_folder) if log_folder else None
        secrets = [cluster.token, cluster.secret, cluster.block_secret, settings.redis_password]
        self._events = events = EventLog(folder, secrets, verbose=settings.verbose)
        self._presence = Presence(cluster, log_folder, settings.name)
        labels = replace(labels, cluster_name=settings.name)
        self._outputs = [output for output in (folder, events, self._presence) if output]
        self._status = status = StatusSource(labels, core.query, events, self._presence)
        node_logs = NodeLogCache(folder, events.redact)

        self._tasks = TaskLinks(core.observe)
        self._agents = agents = AgentLinks(core, node_logs)
        self._probes = Probes(self._loop, core.observe)
        self._subscribers = subscribers = Subscribers()
        self._effects = Effects(
            core, launcher, self._tasks, agents, self._probes, subscribers, status, events, node_logs
        )
        self._requests = RequestHandler(cluster, core, status, events, node_logs, agents, subscribers)
        self._control_server = ControlServer(self._requests, cluster.lease_ttl)
        self._listener = Listener(self._loop, port, cluster.secret, self._on_greeting)

        self._calls: queue.SimpleQueue[tuple[Client, Call]] = queue.SimpleQueue()
        self._schedule = Schedule(core, self._loop)
        self._last_error = ""
        self._run_claim = threading.Lock()
        self._answers_in_place = False
        self._has_ended = False
        self._thread = threading.Thread(target=self._run, name="zoo_cluster-controller", daemon=True)

    def start(self) -> None:
        host.raise_limit(resource.RLIMIT_NOFILE, ENOUGH_OPEN_FILES)
        self._thread.start()

    def submit(self, client: Client, call: Call) -> None:
        """Takes a call from a client in this process. It takes no lock, so a signal handler may use it."""
        self._calls.put((client, call))
        if self._answers_in_place:
            self._serve_calls()
        else:
            self._loop.post(self._serve_calls)

    def cancel_start(self, reason: str) -> None:
        """Ends a service whose thread has not begun, as after an interrupt. Otherwise it does nothing."""
        if self._run_claim.acquire(blocking=False):
            self._core.command.stop(reason)
            self._close()

    def join(self, timeout_s: float = float("inf")) -> None:
        # Not Thread.join alone: an interrupted one marks a living thread as ended.
        deadline = time.monotonic() + timeout_s
        while not self._has_ended:
            if time.monotonic() > deadline:
                return
            time.sleep(0.005)
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        if not self._run_claim.acquire(blocking=False):
            return
        try:
            for output in self._outputs:
                output.start()
            self._events.record(EventKind.CLUSTER_STATE, "the cluster is STARTING", state="STARTING")
            self._claim_name()
            self._launcher.start(lambda event: self._loop.post(partial(self._on_launcher_event, event)))
            while not self._core.query.is_ending:
                self._turn()
            with self._surviving_errors():
                self._take_down()
        finally:
            self._close()

    def _claim_name(self) -> None:
        try:
            self._presence.claim_name()
        except StartupError as taken:
            self._core.command.stop(str(taken), failed=True)

    def _turn(self, max_wait_s: float = MAX_WAIT_S) -> None:
        schedule = self._schedule
        with self._surviving_errors():
            schedule.wait(max_wait_s)
        schedule.advance_clock()
        self._carry_out_effects()
        if schedule.pass_is_due:
            self._run_pass()
        if schedule.take_periodic_turn():
            with self._surviving_errors():
                self._run_periodic_tasks()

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

    def _serve_calls(self) -> None:
        while True:
            try:
                client, call = self._calls.get_nowait()
            except queue.Empty:
                return
            with self._surviving_errors():
                self._requests.handle(client, call)

    def _on_greeting(self, connection: Connection, greeting: Greeting) -> None:
        match greeting:
            case TaskOffer():
                self._tasks.greet(connection, greeting)
            case AgentHello():
                self._agents.greet(connection, greeting)
                self._refresh_presence()
            case Call():
                self._control_server.greet(connection, greeting)
            case _:
                refuse(greeting)

    def _on_launcher_event(self, event: launcher_events.LauncherEvent) -> None:
        core = self._core
        match event:
            case launcher_events.AllocationChanged():
                core.observe.allocation_changed(event.allocation)
            case launcher_events.TasksEnded():
                core.observe.tasks_ended(event.request_ids, event.error, event.executor_id)
            case launcher_events.ExecutorLost():
                core.observe.executor_lost(event.executor_id, event.reason)
            case launcher_events.DriverAgentSpawned():
                core.observe.driver_agent_spawned(event.node_id, event.error)
            case launcher_events.LauncherError():
                core.command.log(EventKind.ERROR, event.text)
            case launcher_events.ApplicationEnded():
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
        self._turn_while(lambda: self._agents.any_cleaning_up, AGENTS_CLEAN_UP_TIMEOUT_S)
        self._core.command.abandon_nodes()

    def _turn_while(self, condition: Callable[[], bool], timeout_s: float) -> None:
        deadline = self._core.now + timeout_s
        while condition() and self._core.now < deadline:
            self._turn(STOP_POLL_S)

    def _close(self) -> None:
        try:
            self._reach_final_state()
            for output in self._outputs:
                output.close()
            progress = self._status.progress()
            self._subscribers.notify(ClusterEnded(progress.reason, progress.failed, progress.unreached_hosts))
        finally:
            self._listener.close()
            self._loop.close()
            self._has_ended = True

    def _reach_final_state(self) -> None:
        """Nothing changes after this, so callers in this process answer their own requests."""
        command = self._core.command
        stop_anyway = partial(command.stop, "its controller failed", failed=True)
        steps = (stop_anyway, self._agents.close, self._probes.close, self._launcher.close, command.finish)
        for step in steps:
            with self._surviving_errors():
                step()
        self._carry_out_effects()
        self._status.note_end()
        self._requests.close()
        self._answers_in_place = True
        self._serve_calls()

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
