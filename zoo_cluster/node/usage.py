"""What a node's processes use, whether its daemons hang, and whether it outgrows its memory."""

import os
from typing import NamedTuple

from ..wire.reports import Usage
from .linux import memory_use, procs

MIN_LOAD_WINDOW_S = 0.5
# Proportional sizes are dear to read, so only their difference from the plain sizes is kept up to date, and slowly.
SHARED_MEMORY_INTERVAL_S = 10.0
SHARED_MEMORY_INTERVAL_AFTER_CHANGE_S = 1.0
STOPPED_STATES = "Tt"
MAX_SAMPLE_GAP_S = 10.0  # after a longer one the agent has been suspended itself, along with its daemons


class Overrun(NamedTuple):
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
        self._store: memory_use.ObjectStore | None = None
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
            shares = {proc: memory_use.share_of(proc) for proc in processes}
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
            self._store = memory_use.ObjectStore(raylet_pid)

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
        anonymous = sum(map(memory_use.anonymous_size, self.processes))
        interval_s = SHARED_MEMORY_INTERVAL_AFTER_CHANGE_S if has_changed else SHARED_MEMORY_INTERVAL_S
        if now - self._shared_measured_at > interval_s:
            self._shared_measured_at = now
            shares = [memory_use.share_of(proc) for proc in self.processes]
            self._forked_bytes = anonymous - sum(share.anonymous for share in shares)
            self._mapped_shared_memory = sum(share.shared_memory for share in shares)
        return max(0, anonymous - self._forked_bytes) + max(self._store_bytes(), self._mapped_shared_memory)

    def _find_frozen(self, daemons: dict[int, str]) -> str | None:
        for proc in self.processes:
            if proc.pid in daemons and proc.state in STOPPED_STATES:
                return daemons[proc.pid]
        return None
