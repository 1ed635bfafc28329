"""The Ray runner, the one process of a node that talks to Ray: it starts the daemons, sees them die, and asks the GCS.

Ray's calls can hang for good on a dead head, or end their process. So neither the agent nor the controller makes any.
The runner also serves the node's blocks and holds the ports of Ray's tools, because those end with the same start.
"""

import os
import socket
import tempfile
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib import import_module

from ..wire import network
from ..wire.calls import Call, Reply, refuse
from ..wire.errors import SupplyError
from ..wire.events import EventKind
from ..wire.messages.agent import (
    AgentEvent,
    EndRayNodes,
    FlushOutput,
    MeasureSpeed,
    PollGcs,
    PublishMembership,
    RestoreRequest,
    TellDrivers,
    WithdrawRequest,
)
from ..wire.messages.runner import (
    DrainRaylet,
    RayDaemon,
    RayFailed,
    RayStarted,
    RelaunchGcs,
    RunnerRequest,
    StartRay,
    StepReached,
    ToRayRunner,
)
from ..wire.reports import GCS
from . import block_store
from .fork_request import ForkRequest
from .linux import procs
from .ray import fast_start, gcs_store, log_stream, patches, public_start, worker
from .ray import options as ray_options
from .ray.gcs import Gcs
from .ray.gcs_store import GcsProcess
from .ray.options import Options
from .ray.post_mortem import PostMortem
from .runner_link import RunnerLink
from .tools.api_tunnel import ApiTunnel
from .tools.ports import ToolPorts
from .tools.tool import Surroundings

DAEMON_NAMES = {"raylet": "raylet", "gcs_server": GCS}  # by the name of the process

SPEED_TEST_S = 0.25
COMPRESSED_BYTES = 2**16
COPIED_BYTES = 2**24
WRITTEN_BYTES = 2**22


def run(request: ForkRequest) -> None:
    agent = RunnerLink(request.link)
    runner = None
    try:
        runner = RayRunner(agent.receive(StartRay), agent)
        try:
            import_module("ray")
        except (ImportError, SupplyError) as error:
            agent.send(RayFailed(str(error)))
            return
        runner.start(block_listener=socket.socket(fileno=request.extra_descriptors[0]))
        runner.serve_calls()
    except patches.MissingName as error:
        agent.send(RayFailed(str(error), lacks_private_name=True))
    except BaseException as error:
        traceback.print_exc()
        reason = f"Ray failed with {type(error).__name__}: {error}"
        agent.send(runner.failure(reason) if runner else RayFailed(reason))
    finally:
        os._exit(1)


class RayRunner:
    """One start of Ray. The agent ends it by killing this process with all its descendants."""

    def __init__(self, job: StartRay, agent: RunnerLink) -> None:
        self._job = job
        self._agent = agent
        self._ray_node_id = ""
        self._daemons: dict[int, str] = {}  # by pid
        self._api_tunnel: ApiTunnel | None = None
        self._gcs_is_stored = False
        self._gcs_process: GcsProcess | None = None  # of a head with a store, once it has started

    def start(self, block_listener: socket.socket) -> None:
        self._report_step("Ray imported")
        procs.become_subreaper()  # `ray start` exits, and leaves its daemons to us
        os.environ.update(self._job.env)
        os.environ.update(ray_options.caller_environment(self._gcs_address, os.environ, self._job.api_port))
        worker.reread_environment()
        options = self._job.options
        ray_options.forget_address(options["temp-dir"])
        self._gcs_is_stored = self._job.store_gcs and gcs_store.can_be_used(options)
        if self._gcs_is_stored:
            options = gcs_store.with_store(options)
        is_fast = self._job.fast_start
        if is_fast:
            patches.require_fast_start()
            job = self._job
            command = fast_start.start(options, job.node_dir, job.dashboard, self._report_step, self._watch_if_daemon)
        else:
            command = self._start_publicly(options)
        raylet_flags = ray_options.flags_of(command)
        self._ray_node_id = raylet_flags["--node_id"]
        ray_options.record_address(self._job.options["temp-dir"], self._gcs_address)
        if is_fast or not self._job.dashboard:
            self._offer_tools(raylet_flags, raylet_has_agent=self._job.dashboard or not is_fast)
        self._serve_blocks(block_listener)
        if self._job.api_port:
            self._api_tunnel = ApiTunnel(self._gcs_address, self._job.block_secret, self._job.api_port)
            if "head" in options:
                self._api_tunnel.announce(block_listener.getsockname()[:2], options["dashboard-port"])
        if self._job.is_trial:
            fast_start.run_trial(self._job.options, self._gcs_address, self._ray_node_id)
        if self._gcs_is_stored:
            self._gcs_process = GcsProcess(self._pid_of(GCS), self._gcs_address, self._agent.send)
        threading.Thread(target=self._reap_children, daemon=True).start()
        PostMortem(self._job.node_dir, self._gcs_address).start()
        daemons = [RayDaemon(pid, name) for pid, name in self._daemons.items()]
        self._agent.send(RayStarted(self._ray_node_id, self._gcs_address, is_fast, daemons, self._gcs_is_stored))

    def failure(self, reason: str) -> RayFailed:
        is_starting_on_store = self._gcs_is_stored and self._gcs_process is None
        # A GCS that still runs may just not have come to its first value.
        gcs_runs = any(procs.is_alive(*procs.identity(pid)) for pid, name in self._daemons.items() if name == GCS)
        store_failed = is_starting_on_store and not gcs_runs and gcs_store.never_worked(self._job.options)
        return RayFailed(reason, blames_gcs_store=store_failed)

    def serve_calls(self) -> None:
        """Answers each call on a thread of its own, until the agent closes the link."""
        with suppress(ConnectionError):
            while True:
                message = self._agent.receive(ToRayRunner)
                if isinstance(message, RelaunchGcs):
                    assert self._gcs_process
                    self._gcs_process.restart(message.attempt)
                else:
                    threading.Thread(target=self._answer, args=[message], daemon=True).start()

    @property
    def _gcs_address(self) -> str:
        options = self._job.options
        if "address" in options:
            return options["address"]
        return network.join(options["node-ip-address"], options["port"])

    @cached_property
    def _gcs(self) -> Gcs:
        return Gcs(self._gcs_address)

    @property
    def _raylet_pid(self) -> int:
        return self._pid_of("raylet")

    def _pid_of(self, daemon: str) -> int:
        return next(pid for pid, name in self._daemons.items() if name == daemon)

    def _start_publicly(self, options: Options) -> list[str]:
        """Returns the raylet's command."""
        public_start.start(options)
        for proc in procs.scan():
            if proc.parent == os.getpid():
                self._watch_if_daemon(proc.pid, proc.name)
        if not self._job.dashboard:
            public_start.kill_idle_dashboard()
        return os.fsdecode(procs.read(self._raylet_pid, "cmdline")).split("\0")

    def _offer_tools(self, raylet_flags: dict[str, str], *, raylet_has_agent: bool) -> None:
        """Makes Ray's tools start at their first call. If that fails, the node runs without them."""
        job = self._job
        ip = job.options["node-ip-address"]
        surroundings = Surroundings(ip, job.node_dir, job.agent_pid, job.memory_limit, self._agent.send)
        try:
            ports = ToolPorts(surroundings, job.options, ray_options.dashboard_agent_command(raylet_flags))
            if "head" in job.options:
                ports.offer_api_server(at_once=job.dashboard)
            if not raylet_has_agent:
                ports.offer_dashboard_agent(self._ray_node_id, self._raylet_pid)
        except Exception as error:
            text = f"Ray's state API, logs or jobs will not work on this node ({type(error).__name__}: {error})"
            self._agent.send(AgentEvent(EventKind.WARNING, text))

    def _serve_blocks(self, listener: socket.socket) -> None:
        folder = block_store.folder_in(self._job.node_dir)
        os.makedirs(folder, exist_ok=True)
        block_store.BlockServer(listener, folder, self._job.block_secret).start()

    def _report_step(self, name: str) -> None:
        self._agent.send(StepReached(name))

    def _watch_if_daemon(self, pid: int, process_name: str) -> None:
        """Watches a daemon from its launch on, because Ray would wait half a minute for a raylet that has died."""
        if process_name in DAEMON_NAMES:
            self._daemons[pid] = DAEMON_NAMES[process_name]
            threading.Thread(target=self._wait_for_daemon, args=[pid], daemon=True).start()

    def _wait_for_daemon(self, pid: int) -> None:
        with suppress(ChildProcessError):  # `_reap_children` was first
            ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            assert ending
            exit_code = ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status
            self._report_death(pid, exit_code)

    def _reap_children(self) -> None:
        while True:
            pid, status = os.wait()
            if self._report_death(pid, os.waitstatus_to_exitcode(status)):
                return

    def _report_death(self, pid: int, exit_code: int) -> bool:
        """Returns whether this start of Ray has failed by it."""
        name = self._daemons.get(pid)
        if self._gcs_process and name != "raylet":
            self._gcs_process.note_exit(pid, exit_code)
            return False
        if name:
            self._agent.send(self.failure(f"its {name} {procs.describe_exit(exit_code)}"))
        return name is not None

    def _answer(self, call: Call) -> None:
        try:
            result = self._carry_out(call.open(RunnerRequest))
            self._agent.send(Reply.success(call.id, result))
        except Exception as error:
            self._agent.send(Reply.failure(call.id, f"{type(error).__name__}: {error}"))

    def _carry_out(self, request: RunnerRequest) -> object:
        match request:
            case PollGcs(asks_drivers):
                return self._gcs.read_state(asks_drivers)
            case DrainRaylet():
                return self._gcs.drain(self._ray_node_id, request.mode, request.time_left_s)
            case MeasureSpeed():
                return self._measure_speed(request.peers)
            case FlushOutput():
                return log_stream.flush(request.mark)
            case PublishMembership():
                self._gcs.publish(request.membership, request.block_stores)
            case EndRayNodes():
                self._gcs.end_nodes(request.ray_node_ids)
            case WithdrawRequest():
                self._gcs.withdraw_request(request.bundles)
            case RestoreRequest():
                self._gcs.restore_request(request.bundles)
            case TellDrivers():
                self._gcs.tell_drivers(request.messages)
            case _:
                refuse(request)
        return None

    def _measure_speed(self, peers: list[str]) -> dict[str, float]:
        speeds = _measure_host(os.path.join(self._job.node_dir, "spill"))
        speeds["network"] = max(self._speed_towards(address) for address in peers)
        return speeds

    def _speed_towards(self, address: str) -> float:
        try:
            return block_store.BlockStore(address, self._job.block_secret).speed()
        except OSError:
            return 0.0


# Short speed tests of this host.


def _measure_host(folder: str) -> dict[str, float]:
    """Returns MB/s for the CPU, the memory, and the disk that holds `folder`."""
    return {"cpu": _cpu_speed(), "memory": _memory_speed(), "disk": _disk_speed(folder)}


def _cpu_speed() -> float:
    noise = os.urandom(COMPRESSED_BYTES)
    return _best_rate(COMPRESSED_BYTES, lambda: zlib.compress(noise))


def _memory_speed() -> float:
    source = bytearray(COPIED_BYTES)
    target = bytearray(COPIED_BYTES)

    def copy() -> None:
        target[:] = source

    return _best_rate(COPIED_BYTES, copy)


def _disk_speed(folder: str) -> float:
    noise = os.urandom(WRITTEN_BYTES)
    with tempfile.TemporaryFile(dir=folder) as file:

        def write() -> None:
            os.pwrite(file.fileno(), noise, 0)
            os.fsync(file.fileno())

        return _best_rate(WRITTEN_BYTES, write)


def _best_rate(size: int, work: Callable[[], object]) -> float:
    """Returns the MB/s of the best round, so that a busy neighbour does not look like a slow host."""
    deadline = time.perf_counter() + SPEED_TEST_S
    durations_s: list[float] = []
    while not durations_s or time.perf_counter() < deadline:
        started_at = time.perf_counter()
        work()
        durations_s.append(time.perf_counter() - started_at)
    return size / min(durations_s) / 1e6
