"""The life cycle of one Ray node: its agent starts, watches, drains and ends it as the controller desires.

The controller sends no steps, only the whole `DesiredState`. `_advance` compares that with the `NodeReport`, and takes
the one step that is due: pre_hook, start, a new GCS, a drain. An *epoch* is one start that the controller has asked
for. A failure ends the epoch, and the controller decides what follows.

The agent repairs two failures within an epoch, so that the controller sees only a longer start and the reason: a fast
start that does not work falls back to `ray start`, and a GCS that cannot use its store runs without one.
"""

import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from ..wire import network
from ..wire.calls import Call, Reply, refuse
from ..wire.errors import StartupError
from ..wire.event_loop import EventLoop
from ..wire.events import EventKind
from ..wire.messages.agent import AgentEvent, StartStep
from ..wire.messages.runner import (
    ApiServerLaunched,
    DrainRaylet,
    FromRayRunner,
    GcsChanged,
    HookOutcome,
    Preload,
    PreloadStarted,
    RayFailed,
    RayStarted,
    RelaunchGcs,
    RunHook,
    RunnerRequest,
    StartRay,
    StepReached,
)
from ..wire.reports import GCS, HealthResult, NodeReport, RayInfo
from ..wire.specs import ClusterSpec, DesiredState, HookSpec, NodeSpec
from . import fork_request, memory, preflight, versions
from .children import Forker
from .disk import Disk
from .hook import Hook
from .linux import host, procs
from .linux.node_dir import NodeDir, remove_tree
from .memory import Budget
from .ray import gcs_store
from .ray import options as ray_options
from .runner_link import RunnerHandle

NOT_RUNNING = "Ray is not running on this node"
MAX_FAILURE_CHARS = 2000
HEALTH_CHECK_RESTART_DELAY_S = 0.25
PRELOAD_DELAY_S = 0.75  # of named modules: it leaves the cores to the last steps of the cluster's start
TRIAL_TIMEOUT_S = 45.0  # for a fast start on an untested Ray, once that is imported
DISCARDED_PREFIX = "discarded-"
BLOCKS_FOLDER = "blocks"  # the block store's, which outlives an epoch
OnReply = Callable[[Reply], None]


@dataclass
class _RayStart:
    """One start of Ray, from the clearing of its folders until it is killed."""

    gcs_address: str | None
    resumes_gcs: bool = False
    gcs_attempt: int = 0  # the last that the runner was told of
    runner: RunnerHandle | None = None
    options: ray_options.Options = field(default_factory=dict)
    block_store_port: int = 0
    api_port: int | None = None
    metrics_ports: list[int] = field(default_factory=list)
    api_server: tuple[int, int] | None = None  # pid and start time of the last one that was started on demand
    preload_server: tuple[int, int] | None = None  # likewise, until it is told to give up
    daemons: dict[int, str] = field(default_factory=dict)  # by pid, once the raylet has registered
    pending_calls: dict[int, OnReply] = field(default_factory=dict)


class RayNode:
    """Lives on the agent's loop, and never blocks it: Ray is behind the runner, and the disk behind threads.

    `report` is what the controller must know of the current epoch. `on_change` is called whenever that changes.
    A callback first checks that its `_RayStart` is still the current one, because Ray may have been killed meanwhile.
    """

    def __init__(
        self,
        loop: EventLoop,
        cluster: ClusterSpec,
        spec: NodeSpec,
        node_dir: NodeDir,
        budget: Budget,
        server: Forker,
        disk: Disk,
        on_change: Callable[[], None],
        on_event: Callable[[AgentEvent], None] = lambda event: None,
    ) -> None:
        self._loop = loop
        self._cluster = cluster
        self._spec = spec
        self._node_dir = node_dir
        self._budget = budget
        self._server = server
        self._disk = disk
        self._on_change = on_change
        self._on_event = on_event
        self._ports = network.Ports(cluster.port_range, cluster.named_ports)
        self._call_ids = itertools.count()
        self._desired = DesiredState(epoch=0, run_ray=False)
        self._start: _RayStart | None = None
        self._hook: Hook | None = None
        self._due_pre_hook = cluster.pre_hook
        self._last_drain_attempt = 0
        self._head_ports: dict[str, int] = {}  # of the last start that came up
        # On an untested Ray the fast start is on trial, until it has worked once or has been given up.
        self._is_on_trial = cluster.fast_start and versions.is_newer_than_tested("Ray", cluster.ray_version)
        self._steps: list[tuple[str, float]] = []
        self.report = NodeReport()

    @property
    def daemons(self) -> dict[int, str]:
        """The names of the running daemons, by pid."""
        return self._start.daemons if self._start else {}

    @property
    def api_server(self) -> tuple[int, int] | None:
        return self._start.api_server if self._start else None

    def give_up_preloading(self) -> bool:
        """Returns whether that frees any memory."""
        if self._start is None or self._start.preload_server is None:
            return False
        procs.kill(*self._start.preload_server, fork_request.GIVE_UP_SIGNAL)
        self._start.preload_server = None
        return True

    def take_start_steps(self) -> list[StartStep]:
        now = time.monotonic()
        steps = [StartStep(name, age_s=now - reached_at) for name, reached_at in self._steps]
        self._steps.clear()
        return steps

    def prepare(self) -> None:
        """Runs the pre_hook now, so that it overlaps with the wait for the head."""
        self._advance()

    def set_desired_state(self, desired: DesiredState) -> None:
        previous = self._desired
        self._desired = desired
        is_new_epoch = desired.epoch != self.report.epoch
        if previous.run_ray and (is_new_epoch or not desired.run_ray):
            self._kill_ray()
        if is_new_epoch:
            if self.report.epoch != 0:  # a pre_hook that failed before the first epoch counts for that one
                self.report = NodeReport()
            self._update(replace(self.report, epoch=desired.epoch))
        self._advance()

    def call_runner(self, request: RunnerRequest, on_reply: OnReply) -> None:
        """Passes a request to the Ray runner. It is answered with an error if Ray is down, or goes down meanwhile."""
        call = Call.of(next(self._call_ids), request)
        if self._start and self._start.runner and self.report.ray:
            self._start.pending_calls[call.id] = on_reply
            self._start.runner.send(call)
        else:
            on_reply(Reply.failure(call.id, NOT_RUNNING))

    def _update(self, report: NodeReport) -> None:
        if report != self.report:
            self.report = report
            self._on_change()

    def _advance(self) -> None:
        """Takes the next step towards the desired state, if one is due."""
        desired = self._desired
        if self.report.failure is not None:
            return
        if self._due_pre_hook:
            is_wanted = desired.run_ray or self.report.epoch == 0
            if is_wanted and self._hook is None:
                self._run_pre_hook(self._due_pre_hook)
        elif self._start is None:
            if desired.run_ray:
                self._start_ray()
        elif self.report.ray and desired.gcs_attempt != self._start.gcs_attempt:
            self._restart_gcs(self._start, desired.gcs_attempt)
        elif desired.drain and self.report.ray and desired.drain_attempt != self._last_drain_attempt:
            self._drain(DrainRaylet(desired.drain, desired.drain_time_left_s), desired.drain_attempt)

    def _fail(self, reason: str) -> None:
        if self.report.failure is not None:
            return
        self._disk.log(reason)
        self._update(replace(self.report, failure=reason[:MAX_FAILURE_CHARS]))
        driver_may_be_connected = self._spec.on_driver and self.report.ray is not None
        if not driver_may_be_connected:  # the driver must leave its raylet first
            self._kill_ray()

    def _kill_ray(self) -> None:
        """Kills Ray and all that came from it. If it can, the fork server stays, for a quick restart."""
        start = self._start
        self._start = None
        if start and start.runner:
            start.runner.close()
        if self._hook:
            self._hook.close()
            self._hook = None
        self._due_pre_hook = self._cluster.pre_hook
        # A server that has not yet served our requests would serve them after this.
        self._server.kill_children(keep_server=self.report.ray is not None)
        if start:
            for call_id, on_reply in start.pending_calls.items():
                on_reply(Reply.failure(call_id, NOT_RUNNING))

    # The hooks.

    def _run_hook(self, job: RunHook, on_outcome: Callable[[HookOutcome], None]) -> None:
        try:
            link = self._server.fork("node.hook")
            self._hook = Hook(self._loop, link, job, self._cluster.hook_timeout, on_outcome)
        except OSError as error:
            self._hook = None
            on_outcome(HookOutcome(error=f"its process did not start: {error}"))

    def _run_pre_hook(self, hook: HookSpec) -> None:
        self._run_hook(RunHook(hook), self._on_pre_hook_outcome)

    def _on_pre_hook_outcome(self, outcome: HookOutcome) -> None:
        self._hook = None
        self._due_pre_hook = None
        problem = outcome.error or outcome.evacuate
        if problem:
            self._fail(f"pre_hook failed: {problem}")
        self._advance()

    def _run_health_check(self, start: _RayStart) -> None:
        if self._cluster.health_check and start is self._start:
            job = RunHook(self._cluster.health_check, self._cluster.health_interval)
            self._run_hook(job, partial(self._on_health_outcome, start))

    def _on_health_outcome(self, start: _RayStart, outcome: HookOutcome) -> None:
        previous = self.report.health
        failures = previous.failures_in_a_row + 1 if outcome.error else 0
        evacuate = outcome.evacuate or previous.evacuate  # it cannot be taken back
        self._update(replace(self.report, health=HealthResult(failures, outcome.error, evacuate)))
        if self._hook is None or self._hook.has_ended:
            self._loop.call_later(HEALTH_CHECK_RESTART_DELAY_S, partial(self._run_health_check, start))

    # Ray.

    def _start_ray(self) -> None:
        start = _RayStart(self._desired.gcs_address, self._desired.resume_gcs)
        self._start = start

        def on_cleared(discarded: list[str]) -> None:
            for folder in discarded:
                self._disk.cleaner.submit(partial(remove_tree, folder))
            if start is self._start:
                try:
                    self._launch_runner(start)
                except (StartupError, OSError) as error:
                    self._fail(str(error))

        def on_error(error: OSError) -> None:
            if start is self._start:
                self._fail(str(error))

        discard = partial(_discard_old_folders, self._node_dir, keep_gcs_store=start.resumes_gcs)
        self._disk.files.call(discard, on_cleared, on_error)

    def _launch_runner(self, start: _RayStart) -> None:
        cluster = self._cluster
        path = self._node_dir.path
        kept_ports = self._head_ports if start.resumes_gcs else {}
        self._ports.release(keep=kept_ports.values())
        start.options = ray_options.for_node(cluster, self._spec, self._budget, path, start.gcs_address, self._ports)
        start.options |= kept_ports
        env = ray_options.start_environment(start.options, self._ports)
        if cluster.is_encrypted:
            start.api_port = self._ports.take()
        if cluster.dashboard:
            start.metrics_ports = ray_options.metrics_ports(start.options, env)
        with self._ports.listen(self._spec.ip) as block_listener:
            start.block_store_port = block_listener.getsockname()[1]
            link = self._server.fork("node.ray_runner", [block_listener.fileno()])
        on_message = partial(self._on_runner_message, start)
        start.runner = RunnerHandle(self._loop, link, FromRayRunner, on_message, partial(self._on_runner_exit, start))
        in_cgroup = host.cgroup_memory_limit() is not None
        job = StartRay(
            start.options,
            path,
            env,
            cluster.fast_start,
            cluster.dashboard,
            cluster.block_secret,
            is_trial=self._is_on_trial,
            agent_pid=os.getpid(),
            memory_limit=memory.limit_of(cluster, self._spec, self._budget.total, in_cgroup=in_cgroup),
            store_gcs=cluster.gcs_restart and start.gcs_address is None,
            api_port=start.api_port,
        )
        start.runner.send(job)

    def _on_runner_message(self, start: _RayStart, message: FromRayRunner) -> None:
        match message:
            case StepReached():
                self._on_step(start, message.name)
            case RayStarted():
                self._on_ray_started(start, message)
            case RayFailed():
                self._on_ray_failed(message)
            case GcsChanged():
                self._on_gcs_changed(start, message)
            case ApiServerLaunched():
                start.api_server = message.process
            case AgentEvent():
                self._on_event(message)
            case Reply():
                on_reply = start.pending_calls.pop(message.id)
                on_reply(message)
            case _:
                refuse(message)

    def _on_runner_exit(self, start: _RayStart) -> None:
        start.runner = None
        self._on_ray_failed(RayFailed("the process that leads its Ray daemons died"))

    def _on_step(self, start: _RayStart, name: str) -> None:
        self._steps.append((name, time.monotonic()))
        if self._is_on_trial:
            self._loop.call_later(TRIAL_TIMEOUT_S, partial(self._on_trial_timeout, start))

    def _on_trial_timeout(self, start: _RayStart) -> None:
        if self._is_on_trial and start is self._start:
            self._fall_back(f"Ray was not up after {TRIAL_TIMEOUT_S:g} s")

    def _on_ray_failed(self, failed: RayFailed) -> None:
        """Any other failure of a tested Ray has a cause that `ray start` would meet too."""
        if failed.blames_gcs_store and not self._desired.resume_gcs:
            self._do_without_gcs_store(failed.reason)
        elif self._is_on_trial or failed.lacks_private_name:
            self._fall_back(failed.reason)
        else:
            self._fail(failed.reason)

    def _do_without_gcs_store(self, reason: str) -> None:
        """Starts again with a GCS that keeps its state in memory. Not every file system can hold RocksDB."""
        self._cluster = replace(self._cluster, gcs_restart=False)
        text = f"its GCS did not start on a store, so it runs without one, and cannot be started again: {reason}"
        self._disk.log(text)
        self._on_event(AgentEvent(EventKind.WARNING, text[:MAX_FAILURE_CHARS]))
        self._kill_ray()
        self._advance()

    def _restart_gcs(self, start: _RayStart, attempt: int) -> None:
        assert start.runner  # its end is a failure
        start.gcs_attempt = attempt
        if start.api_server:  # a new GCS would send it no news; the next call starts it again
            procs.kill(*start.api_server)
        start.runner.send(RelaunchGcs(attempt))

    def _on_gcs_changed(self, start: _RayStart, change: GcsChanged) -> None:
        start.daemons = {pid: name for pid, name in start.daemons.items() if name != GCS}
        if change.pid is not None:
            start.daemons[change.pid] = GCS
        if change.report.failure:
            self._disk.log(change.report.failure)
        self._update(replace(self.report, gcs=change.report))

    def _fall_back(self, reason: str) -> None:
        """Starts again by `ray start`, with the memory divided for that way. The node then keeps to it."""
        self._is_on_trial = False
        self._cluster = replace(self._cluster, fast_start=False)
        self._disk.log(f"the fast start failed: {reason}")
        self._kill_ray()
        self._update(replace(self.report, fallback=reason[:MAX_FAILURE_CHARS]))
        try:
            self._budget = preflight.memory_budget(self._cluster, self._spec)
        except StartupError as error:
            self._fail(f"{error} It needs `ray start`, because its fast start failed: {reason}")
        self._advance()

    def _on_ray_started(self, start: _RayStart, started: RayStarted) -> None:
        self._is_on_trial = False
        start.daemons = {daemon.pid: daemon.name for daemon in started.daemons}
        self._head_ports = ray_options.head_ports(start.options)
        ray = RayInfo(
            node_id=started.ray_node_id,
            gcs_address=started.gcs_address,
            raylet_address=network.join(self._spec.ip, start.options["node-manager-port"]),
            block_store_address=network.join(self._spec.ip, start.block_store_port),
            dashboard_port=start.options.get("dashboard-port"),
            metrics_addresses=[network.join(self._spec.ip, port) for port in start.metrics_ports],
            client_port=start.options.get("ray-client-server-port"),
            api_port=start.api_port,
            fast_start=started.fast_start,
            object_store=self._budget.object_store,
            gcs_is_stored=started.gcs_is_stored,
        )
        self._update(replace(self.report, ray=ray))
        self._run_health_check(start)
        if self._cluster.preload is not None and started.fast_start:
            delay_s = PRELOAD_DELAY_S if self._cluster.preload else 0
            self._loop.call_later(delay_s, partial(self._start_preload_server, start))
        self._advance()

    def _start_preload_server(self, start: _RayStart) -> None:
        def on_message(message: PreloadStarted | AgentEvent) -> None:
            if isinstance(message, AgentEvent):
                self._on_event(message)
            else:
                start.preload_server = procs.identity(message.pid)

        named = (self._cluster.preload or []) if self._spec.cores else []
        if start is self._start and (named or memory.has_room_to_preload(self._cluster, self._spec, self._budget)):
            with suppress(OSError):  # the fork server has died, which ends this start too
                link = self._server.fork("node.ray.preload")
                server = RunnerHandle(self._loop, link, PreloadStarted | AgentEvent, on_message, on_exit=lambda: None)
                server.send(Preload(named, self._node_dir.path))

    def _drain(self, request: DrainRaylet, attempt: int) -> None:
        self._last_drain_attempt = attempt
        start = self._start

        def on_reply(reply: Reply) -> None:
            if start is not self._start:
                return
            if reply.error is None and reply.result:
                self._update(replace(self.report, accepted_drain=attempt))
            else:
                self._update(replace(self.report, refused_drain=attempt))

        self.call_runner(request, on_reply)


def _discard_old_folders(node_dir: NodeDir, *, keep_gcs_store: bool) -> list[str]:
    """Renames what earlier epochs left, so that Ray can start before it is removed. Returns the new paths."""
    kept = {BLOCKS_FOLDER, gcs_store.FOLDER_NAME} if keep_gcs_store else {BLOCKS_FOLDER}
    discarded = []
    for parent in (node_dir.file("ray"), node_dir.file("spill")):
        for entry in list(os.scandir(parent)):
            if entry.name in kept or entry.name.startswith(DISCARDED_PREFIX):
                continue
            if entry.is_dir(follow_symlinks=False):
                new_path = os.path.join(parent, DISCARDED_PREFIX + os.urandom(6).hex())
                os.rename(entry.path, new_path)
                discarded.append(new_path)
    return discarded
