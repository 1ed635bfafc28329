"""What a node uses, as its agent measures it, and the watchdogs that keep it within its memory and its disk.

YARN or Kubernetes would kill the whole container, with Spark's executor in it. Ray's own memory monitor knows only the
host's or the cgroup's limit, and not the node's share. So the agent counts as the cluster manager does, and acts first.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..wire.events import EventKind
from ..wire.immutable import immutable
from ..wire.messages.agent import AgentEvent
from ..wire.reports import Usage
from ..wire.specs import ClusterSpec, NodeSpec
from ..wire.units import MIB, format_size
from . import worker_journal
from .disk import Disk, Logs
from .link import Link
from .linux import host, procs
from .linux.node_dir import NodeDir
from .memory import ROOM_TO_PRELOAD
from .preflight import MIN_FREE_DISK_BYTES

MIN_LOAD_WINDOW_S = 0.5
# Proportional sizes are dear to read, so only their difference from the plain sizes is kept up to date, and slowly.
SHARED_MEMORY_INTERVAL_S = 10.0
SHARED_MEMORY_INTERVAL_AFTER_CHANGE_S = 1.0
STOPPED_STATES = "Tt"
MAX_SAMPLE_GAP_S = 10.0  # after a longer one the agent has been suspended itself, along with its daemons

_BLOCK_BYTES = 512
_OBJECT_STORE_PREFIX = "/dev/shm/plasma"


@immutable
class Overrun:
    """The node uses more memory than it may."""

    largest_worker: procs.Proc
    worker_bytes: int
    node_bytes: int


class UsageMeter:
    """Measures the agent's descendants and their object store, as a cgroup would.

    With `counts_rss` it adds up resident sizes instead, as YARN does.
    """

    def __init__(self, counts_rss: bool) -> None:
        self._counts_rss = counts_rss
        self._tree = procs.Tree()
        self._cpu_seconds: dict[tuple[int, int], float] = {}
        self._load = 0.0
        self._load_measured_at = 0.0
        self._forked_bytes = 0  # anonymous sizes less proportional ones
        self._mapped_shared_memory = 0
        self._store: ObjectStore | None = None
        self._shared_measured_at = 0.0
        self._frozen_since: float | None = None
        self._sampled_at = 0.0
        self.processes: list[procs.Proc] = []  # of the last sample

    def sample(self, now: float, daemons: dict[int, str], pgid: int | None) -> Usage:
        previous_count = len(self.processes)
        self.processes = self._tree.refresh()
        self._update_load(now)
        self._follow_store(daemons)
        used_memory = self._used_memory(now, has_changed=len(self.processes) != previous_count)
        frozen_daemon = self._find_frozen(daemons)
        if frozen_daemon is None:
            self._frozen_since = None
        elif self._frozen_since is None or now - self._sampled_at > MAX_SAMPLE_GAP_S:
            self._frozen_since = now
        self._sampled_at = now
        return Usage(
            pgid=pgid,
            pids=[proc.pid for proc in self.processes],
            load=self._load,
            used_memory=used_memory,
            frozen_daemon=frozen_daemon,
            frozen_s=0 if self._frozen_since is None else now - self._frozen_since,
        )

    def find_overrun(self, limit_bytes: int) -> Overrun | None:
        """Returns the worker to kill so that the container is not, if the node is over its limit."""
        processes = self._tree.refresh()
        if sum(proc.rss for proc in processes) + self._store_bytes() <= limit_bytes:
            return None
        if self._counts_rss:
            sizes = {proc: proc.rss for proc in processes}
            node_bytes = sum(sizes.values())
        else:
            shares = {proc: share_of(proc) for proc in processes}
            sizes = {proc: share.total for proc, share in shares.items()}
            shared_memory = max(self._store_bytes(), sum(share.shared_memory for share in shares.values()))
            node_bytes = sum(share.anonymous for share in shares.values()) + shared_memory
        # The daemons are in the fork server's process group, and each worker has its own.
        own_groups = {proc.pid for proc in processes if proc.parent == os.getpid()}
        workers = [proc for proc in processes if proc.group not in own_groups]
        if node_bytes <= limit_bytes or not workers:
            return None
        largest = max(workers, key=lambda proc: sizes[proc])
        return Overrun(largest, sizes[largest], node_bytes)

    def _follow_store(self, daemons: dict[int, str]) -> None:
        raylet_pid = next((pid for pid, name in daemons.items() if name == "raylet"), None)
        if raylet_pid is None or self._counts_rss:
            self._store = None
        elif self._store is None or self._store.raylet_pid != raylet_pid:
            self._store = ObjectStore(raylet_pid)

    def _store_bytes(self) -> int:
        return self._store.size() if self._store else 0

    def _update_load(self, now: float) -> None:
        window_s = now - self._load_measured_at
        if window_s <= MIN_LOAD_WINDOW_S:
            return
        cpu_seconds = {proc.identity: proc.cpu for proc in self.processes}
        if self._load_measured_at:
            spent_s = sum(seconds - self._cpu_seconds.get(identity, 0) for identity, seconds in cpu_seconds.items())
            self._load = round(spent_s / window_s, 2)
        self._cpu_seconds = cpu_seconds
        self._load_measured_at = now

    def _used_memory(self, now: float, *, has_changed: bool) -> int:
        if self._counts_rss:
            return sum(proc.rss for proc in self.processes)
        anonymous = sum(map(anonymous_size, self.processes))
        interval_s = SHARED_MEMORY_INTERVAL_AFTER_CHANGE_S if has_changed else SHARED_MEMORY_INTERVAL_S
        if now - self._shared_measured_at > interval_s:
            self._shared_measured_at = now
            shares = [share_of(proc) for proc in self.processes]
            self._forked_bytes = anonymous - sum(share.anonymous for share in shares)
            self._mapped_shared_memory = sum(share.shared_memory for share in shares)
        return max(0, anonymous - self._forked_bytes) + max(self._store_bytes(), self._mapped_shared_memory)

    def _find_frozen(self, daemons: dict[int, str]) -> str | None:
        for proc in self.processes:
            if proc.pid in daemons and proc.state in STOPPED_STATES:
                return daemons[proc.pid]
        return None


# The watchdogs. The agent calls `check` every `INTERVAL_S`.


class MemoryWatchdog:
    """Kills the largest worker before the cluster manager kills the whole container."""

    INTERVAL_S = 0.2  # a worker can take a gigabyte in a second
    MIN_FREE_IN_POD = 0.05
    MIN_USEFUL_KILL_BYTES = 100 * MIB

    def __init__(
        self,
        cluster: ClusterSpec,
        spec: NodeSpec,
        node_dir: str,
        limit_bytes: int,
        meter: UsageMeter,
        link: Link,
        disk: Disk,
    ) -> None:
        self._node_dir = node_dir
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

    def check(self, api_server: tuple[int, int] | None, give_up_preloading: Callable[[], bool]) -> None:
        """Preloading and an API server that was started on demand go before any worker, because they hold no work."""
        if overrun := self._meter.find_overrun(self._limit_bytes):
            cause = f"it used {format_size(overrun.node_bytes)} of its {format_size(self._limit_bytes)}"
        elif overrun := self._find_overrun_of_pod():
            cause = "its pod had nearly reached its limit"
        else:
            return
        if give_up_preloading():
            self._disk.log(f"preloading was given up, because {cause}")
            if overrun.node_bytes - self._limit_bytes < ROOM_TO_PRELOAD:  # a runaway worker cannot wait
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
        self._disk.files.submit(partial(worker_journal.append, self._node_dir, worker.pid, agents_reason=text))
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


# Memory as a container counts it: what the kernel cannot take back, so no file cache.


@immutable
class Share:
    """A process's bytes, with each shared page divided among those that share it."""

    anonymous: int
    shared_memory: int

    @property
    def total(self) -> int:
        return self.anonymous + self.shared_memory


def share_of(proc: procs.Proc) -> Share:
    """Dearer to read than `anonymous_size`, which stands in on kernels before 5.3."""
    words = procs.read(proc.pid, "smaps_rollup").split()
    if b"Pss_Anon:" not in words:
        return Share(anonymous_size(proc), 0)
    anonymous_kib, shared_kib = (int(words[words.index(name) + 1]) for name in (b"Pss_Anon:", b"Pss_Shmem:"))
    return Share(anonymous_kib * 1024, shared_kib * 1024)


def anonymous_size(proc: procs.Proc) -> int:
    """Returns the resident bytes that are neither a file's nor shared memory. A fork counts its parent's again."""
    pages = procs.read(proc.pid, "statm").split()
    if not pages:
        return 0
    return (int(pages[1]) - int(pages[2])) * procs.PAGE


class ObjectStore:
    """A raylet's store in /dev/shm. Its pages stay when their writer exits, and are then in no process's size."""

    def __init__(self, raylet_pid: int) -> None:
        self.raylet_pid = raylet_pid
        self._descriptor = _find_store_file(raylet_pid)

    def size(self) -> int:
        if self._descriptor:
            with suppress(OSError):
                return os.stat(self._descriptor).st_blocks * _BLOCK_BYTES
        return 0


def _find_store_file(raylet_pid: int) -> str | None:
    """Ray deletes the file at once, so only the raylet's descriptor leads to it."""
    with suppress(OSError):
        for entry in list(os.scandir(f"/proc/{raylet_pid}/fd")):
            with suppress(OSError):
                if os.readlink(entry.path).startswith(_OBJECT_STORE_PREFIX):
                    return entry.path
    return None
