"""Periodic checks that keep a node within its memory and its disk."""

import os
import signal
from contextlib import suppress

from ..wire.events import EventKind
from ..wire.messages.agent import AgentEvent
from ..wire.specs import ClusterSpec, NodeSpec
from ..wire.units import MIB, format_size
from .disk import Disk
from .link import Link
from .linux import host, procs
from .linux.node_dir import NodeDir
from .logs import Logs
from .preflight import MIN_FREE_DISK_BYTES
from .usage import Overrun, UsageMeter


class MemoryWatchdog:
    """Kills the largest worker before the cluster manager kills the whole container."""

    INTERVAL_S = 0.2  # a worker can take a gigabyte in a second
    MIN_FREE_IN_POD = 0.05
    MIN_USEFUL_KILL_BYTES = 100 * MIB

    def __init__(
        self, cluster: ClusterSpec, spec: NodeSpec, limit_bytes: int, meter: UsageMeter, link: Link, disk: Disk
    ) -> None:
        self._limit_bytes = limit_bytes
        self._meter = meter
        self._link = link
        self._disk = disk
        self._setting = "ray_node_memory"
        if cluster.container and not spec.memory:
            self._setting = cluster.container.overhead_setting
        self._pod_limit = None
        if cluster.container and cluster.container.is_pod:
            self._pod_limit = host.cgroup_memory_limit()

    def check(self, api_server: tuple[int, int] | None = None) -> None:
        """An API server that was started on demand goes before any worker: it holds no work, and can start again."""
        if overrun := self._meter.find_overrun(self._limit_bytes):
            cause = f"it used {format_size(overrun.node_bytes)} of its {format_size(self._limit_bytes)}"
        elif overrun := self._find_overrun_of_pod():
            cause = "its pod had nearly reached its limit"
        else:
            return
        if api_server and procs.is_alive(*api_server):
            self._kill_api_server(api_server[0])
            return
        worker = overrun.largest_worker
        text = (
            f"out of memory: {cause}, so its "
            f"largest worker (pid {worker.pid}, {format_size(overrun.worker_bytes)}) was killed. Raise {self._setting}."
        )
        self._link.send(AgentEvent(EventKind.OUT_OF_MEMORY, text))
        procs.kill(*worker.identity)
        self._disk.log(text)

    def _find_overrun_of_pod(self) -> Overrun | None:
        """The pod also counts the JVM, Spark's own workers and files in /dev/shm, which can outgrow their share."""
        limit = self._pod_limit
        free = host.cgroup_memory_left(limit) if limit else None
        if limit is None or free is None or free > limit * self.MIN_FREE_IN_POD:
            return None
        overrun = self._meter.find_overrun(0)
        if overrun is None or overrun.worker_bytes < self.MIN_USEFUL_KILL_BYTES:
            return None
        return overrun

    def _kill_api_server(self, pid: int) -> None:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        text = f"Ray's API server was ended, to leave its memory to the workers. Raise {self._setting}."
        self._link.send(AgentEvent(EventKind.WARNING, text))
        self._disk.log(text)


class DiskWatchdog:
    """Trims the logs, and tells the controller when a disk has filled up."""

    INTERVAL_S = 10.0

    def __init__(self, node_dir: NodeDir, link: Link, disk: Disk) -> None:
        self._node_dir = node_dir
        self._link = link
        self._cleaner = disk.cleaner
        self._was_full = False

    def check(self) -> None:
        if not self._cleaner.is_behind:
            self._cleaner.submit(Logs(self._node_dir).trim)
            self._cleaner.call(self._find_full_folder, self._report)

    def _find_full_folder(self) -> str | None:
        for name in ("ray", "spill"):
            folder = self._node_dir.file(name)
            if host.free_space(folder) < MIN_FREE_DISK_BYTES:
                return os.path.realpath(folder)
        return None

    def _report(self, full_folder: str | None) -> None:
        if full_folder and not self._was_full:
            self._link.send(AgentEvent(EventKind.DISK_FULL, f"the disk of {full_folder} is full"))
        self._was_full = full_folder is not None
