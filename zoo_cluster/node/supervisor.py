"""The agent: it owns one Ray node, reports on it, and ends it when told, or when nobody is left to tell it.

It runs on each executor, on the driver's host, and beside a client that brings a node. It decides nothing about the
cluster: it follows the last DesiredState. Its one loop never waits for a disk or for Ray, so a heartbeat from that
loop proves that the node is looked after.
"""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..wire import network
from ..wire.calls import Call, Reply, refuse
from ..wire.codec import ProtocolError
from ..wire.errors import StartupError
from ..wire.event_loop import EventLoop
from ..wire.immutable import immutable
from ..wire.messages.agent import (
    AgentHello,
    AgentLeaving,
    AgentRequest,
    Certificate,
    FindWorker,
    HadoopTokens,
    LogChunk,
    ReadLogs,
    Reporter,
    SetDesiredState,
    StopAgent,
)
from ..wire.reports import AgentInfo, NodeReport
from ..wire.specs import ClusterSpec, DesiredState, NodeSpec
from . import credentials, lost_hosts, preflight, session_folder
from .children import ForkServer, node_environment
from .depot import Depot
from .disk import Disk
from .link import Instruction, Link
from .linux import procs
from .linux.guard import STOP_SIGNALS
from .linux.node_dir import NodeDir, sweep
from .log_sender import LogSender
from .node import NOT_RUNNING, RayNode
from .usage import DiskWatchdog, MemoryWatchdog, UsageMeter

PARENT_CHECK_INTERVAL_S = 0.25
LOG_STREAM_INTERVAL_S = 3.0
FIRST_PERIODIC_DELAY_S = 0.5
MAX_WAIT_FOR_SWEEP_S = 2.0
MAX_WAIT_FOR_LAST_OUTPUT_S = 2.0
MAX_WAIT_FOR_CLEANER_S = 5.0
MAX_WAIT_FOR_GUARD_S = 1.0
FLUSH_TIMEOUT_S = 0.3
FLUSH_TIMEOUT_WITH_LOGS_S = 2.0


@immutable
class _Prepared:
    """What an agent has once its host has passed the checks."""

    node: RayNode
    node_dir: NodeDir
    server: ForkServer


class Supervisor:
    """Runs the agent's loop. Without a folder, or after a failed check, it runs only to report that failure."""

    def __init__(
        self,
        archive: bytes,
        cluster: ClusterSpec,
        spec: NodeSpec,
        node_dir: NodeDir | None,
        failure: str | None,
        guard_process: tuple[int, int],
    ) -> None:
        self._archive = archive
        self._cluster = cluster
        self._spec = spec
        self._node_dir = node_dir
        self._setup_failure = failure
        self._guard_process = guard_process
        self._loop = EventLoop()
        self._disk = Disk(self._loop)
        self._link = Link(self._loop, cluster, self._make_hello, self._on_instruction, on_lost=self._end)
        self._meter = UsageMeter(counts_rss=bool(cluster.container and cluster.container.counts_rss))
        self._log_sender: LogSender | None = None
        if node_dir:
            self._log_sender = LogSender(node_dir, self._link, self._disk.files, cluster.keep_logs)
        self._info = AgentInfo(spec.ip, agent_pid=os.getpid(), guard_pid=guard_process[0])
        self._prepared: _Prepared | None = None
        self._reporter = Reporter()
        self._report_interval_s = 1.0
        self._lost_hosts: lost_hosts.LostHosts = {}
        self._explained_epoch: int | None = None  # the last one whose failure had its logs read
        self._awaits_last_output = False
        self._end_reason: str | None = None

    def run(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        try:
            self._begin()
            while self._end_reason is None:
                self._loop.run_once(PARENT_CHECK_INTERVAL_S)
                self._check_parents()
        except BaseException as error:
            self._end_reason = f"its agent failed with {error!r}"
            raise
        finally:
            self._finish()

    # The start.

    def _begin(self) -> None:
        if self._node_dir:
            try:
                self._prepared = self._prepare(self._node_dir)
            except (StartupError, OSError) as error:
                self._setup_failure = str(error)
        if self._prepared:
            self._prepared.node.prepare()
        # A dead node's processes may hold a port that Ray needs, so the sweep gets a head start.
        self._disk.cleaner.submit(sweep)
        self._disk.cleaner.submit(partial(self._loop.post, self._link.start))
        self._loop.call_later(MAX_WAIT_FOR_SWEEP_S, self._link.start)
        self._loop.call_later(FIRST_PERIODIC_DELAY_S, self._report_periodically)
        self._repeat(LOG_STREAM_INTERVAL_S, self._stream_logs)

    def _prepare(self, node_dir: NodeDir) -> _Prepared:
        cluster = self._cluster
        spec = self._spec
        node_dir.add_owner()
        session_folder.leave(node_dir)
        budget = preflight.check(cluster, spec, node_dir)
        listener = network.Ports(cluster.port_range, cluster.named_ports).listen(spec.ip)
        port = listener.getsockname()[1]
        Depot.create(node_dir, cluster, spec, port).serve(listener)
        if cluster.has_hadoop_tokens:
            credentials.store_first_tokens(node_dir.path)
        env = node_environment(cluster, spec) | credentials.variables(cluster, node_dir.path)
        server = ForkServer(node_dir, self._archive, env, spec.cores)
        server.ensure_running()
        self._info = replace(
            self._info,
            node_dir=node_dir.path,
            probe_port=port,
            memory=budget.total,
            object_store=budget.object_store,
            advice=budget.advice,
        )
        self._repeat(DiskWatchdog.INTERVAL_S, DiskWatchdog(node_dir, self._link, self._disk).check)
        node = RayNode(
            self._loop, cluster, spec, node_dir, budget, server, self._disk, self._send_report, self._link.send
        )
        has_memory_limit = cluster.container is not None or bool(spec.memory)
        if has_memory_limit and not spec.on_driver:
            watchdog = MemoryWatchdog(cluster, spec, node_dir.path, budget.total, self._meter, self._link, self._disk)
            self._repeat(MemoryWatchdog.INTERVAL_S, lambda: watchdog.check(node.api_server, node.give_up_preloading))
        return _Prepared(node, node_dir, server)

    def _repeat(self, interval_s: float, task: Callable[[], None]) -> None:
        def run_task() -> None:
            self._loop.call_later(interval_s, run_task)
            task()

        self._loop.call_later(FIRST_PERIODIC_DELAY_S, run_task)

    # What the controller asks.

    def _on_instruction(self, message: Instruction) -> None:
        match message:
            case SetDesiredState():
                self._set_desired_state(message.desired)
            case StopAgent():
                self._end("the driver stopped it")
            case Certificate() | HadoopTokens():
                if self._node_dir:  # a start of Ray waits for the same thread, so it finds the files
                    self._disk.files.call(partial(credentials.store, self._node_dir.path, message), lambda _: None)
            case Call():
                self._on_call(message)
            case _:
                refuse(message)

    def _set_desired_state(self, desired: DesiredState) -> None:
        if self._prepared is None:
            return
        self._report_interval_s = desired.report_interval_s
        self._note_lost_hosts(self._prepared.node_dir, desired.lost_hosts)
        self._prepared.node.set_desired_state(desired)

    def _note_lost_hosts(self, node_dir: NodeDir, ips: list[str]) -> None:
        hosts = {ip: self._lost_hosts.get(ip, time.monotonic()) for ip in ips}
        if hosts != self._lost_hosts:
            self._lost_hosts = hosts
            self._disk.files.submit(partial(lost_hosts.write, node_dir.path, hosts))

    def _on_call(self, call: Call) -> None:
        try:
            request: AgentRequest = call.open(AgentRequest)
        except ProtocolError as error:
            self._link.send(Reply.failure(call.id, error))
            return
        if isinstance(request, ReadLogs | FindWorker) and self._log_sender:
            self._log_sender.answer(call.id, request)
        elif isinstance(request, ReadLogs):
            self._link.send(Reply.success(call.id, LogChunk({}, request.offsets)))
        elif self._prepared and not isinstance(request, FindWorker):
            self._prepared.node.call_runner(request, lambda reply: self._link.send(replace(reply, id=call.id)))
        else:
            self._link.send(Reply.failure(call.id, NOT_RUNNING))

    # What the controller is told.

    @property
    def _node_report(self) -> NodeReport:
        if self._prepared:
            return self._prepared.node.report
        return NodeReport(failure=self._setup_failure)

    def _make_hello(self) -> AgentHello:
        return self._reporter.hello(self._spec.node_id, self._info, self._report_with_usage())

    def _report_with_usage(self) -> NodeReport:
        prepared = self._prepared
        if prepared is None:
            return self._node_report
        usage = self._meter.sample(time.monotonic(), prepared.node.daemons, prepared.server.pgid)
        if not self._disk.files.is_behind:
            identities = [proc.identity for proc in self._meter.processes]
            self._disk.files.submit(partial(prepared.node_dir.note_processes, identities))
        return replace(prepared.node.report, usage=usage)

    def _report_periodically(self) -> None:
        self._loop.call_later(self._report_interval_s, self._report_periodically)
        if self._prepared:
            self._prepared.server.reap()
        if self._link.has_room:
            self._send_report()

    def _send_report(self) -> None:
        report = self._node_report
        if report.failure is not None and report.epoch != self._explained_epoch:
            self._explained_epoch = report.epoch
            self._explain_failure()
        if self._awaits_last_output:
            return
        steps = self._prepared.node.take_start_steps() if self._prepared else []
        self._link.send(self._reporter.update(self._report_with_usage(), steps))

    def _explain_failure(self) -> None:
        """Holds reports back until the logs are sent, because the controller quotes them in its error."""
        if self._log_sender:
            self._awaits_last_output = True
            self._log_sender.send_last_output(on_sent=self._resume_reports)
            max_wait_s = min(MAX_WAIT_FOR_LAST_OUTPUT_S, self._cluster.lease_ttl / 4)
            self._loop.call_later(max_wait_s, self._resume_reports)

    def _resume_reports(self) -> None:
        if self._awaits_last_output:
            self._awaits_last_output = False
            self._send_report()

    def _stream_logs(self) -> None:
        if self._log_sender and self._node_report.failure is None:
            self._log_sender.stream()

    # The end.

    def _end(self, reason: str) -> None:
        if self._end_reason is None:
            self._end_reason = reason

    def _on_signal(self, number: int, _frame: object) -> None:
        self._loop.post(partial(self._end, f"its agent got {signal.Signals(number).name}"))

    def _check_parents(self) -> None:
        if not procs.is_alive(*self._spec.parent):
            self._end("the driver has ended" if self._spec.on_driver else "its executor ended")
        elif not self._guard_is_alive():
            self._end("its guard was killed")

    def _guard_is_alive(self) -> bool:
        return os.getppid() == self._guard_process[0]

    def _finish(self) -> None:
        """Removes the node. The link closes last, at the exit, so that its end says that nothing is left."""
        self._link.send(AgentLeaving(str(self._end_reason)))
        procs.kill_descendants()
        procs.reap()
        self._disk.log(f"the node ended, because {self._end_reason}")
        if self._log_sender:
            self._log_sender.finish()
        if self._node_dir:
            self._node_dir.remove()
        # A sweep that is cut short can leave a folder without its record, and no later one would remove that.
        self._disk.cleaner.stop()
        self._disk.cleaner.join(MAX_WAIT_FOR_CLEANER_S)
        self._link.flush(FLUSH_TIMEOUT_WITH_LOGS_S if self._cluster.keep_logs else FLUSH_TIMEOUT_S)
        self._kill_guard()

    def _kill_guard(self) -> None:
        procs.kill(*self._guard_process)
        deadline = time.monotonic() + MAX_WAIT_FOR_GUARD_S
        while self._guard_is_alive() and time.monotonic() < deadline:
            time.sleep(0.001)
