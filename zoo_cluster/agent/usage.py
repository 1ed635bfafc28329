"""What a node's processes use, whether its daemons hang, and whether it outgrows its memory."""

import os

from ..model.messages import Message
from ..system import procs

MEASURE_EVERY = 10.0


class Usage:
    def __init__(self, limit: int | None, counts_rss: bool) -> None:
        self._limit, self._counts_rss = limit, counts_rss
        self._tree = procs.Tree()
        self._cpu: dict[tuple[int, int], float] = {}
        self._sampled = self._measured = 0.0
        self._shared_part = 0  # resident sizes less proportional ones, when last measured
        self._frozen_since: float | None = None
        self.processes: list[procs.Proc] = []
        self.load = 0.0

    def sample(self, now: float, daemons: dict[int, str]) -> Message:
        earlier, self.processes = self.processes, self._tree.refresh()
        if now - self._sampled > 0.5:
            cpu = {proc.identity: proc.cpu for proc in self.processes}
            spent = sum(seconds - self._cpu.get(identity, 0) for identity, seconds in cpu.items())
            self.load = round(spent / (now - self._sampled), 2) if self._sampled else 0.0
            self._cpu, self._sampled = cpu, now
        resident = sum(proc.rss for proc in self.processes)
        if now - self._measured > (MEASURE_EVERY if len(earlier) == len(self.processes) else 1):
            self._measured, self._shared_part = now, resident - sum(map(procs.proportional_size, self.processes))
        stuck = [daemons[proc.pid] for proc in self.processes if proc.pid in daemons and proc.state in "Tt"]
        self._frozen_since = (self._frozen_since or now) if stuck else None
        return {
            "pids": [proc.pid for proc in self.processes],
            "load": self.load,
            "used_memory": resident if self._counts_rss else max(0, resident - self._shared_part),
            "frozen": now - (self._frozen_since or now),
            "frozen_daemon": stuck[0] if stuck else None,
        }

    @property
    def interval(self) -> float:
        """How often `culprit` must be asked. A worker can take a gigabyte in a second."""
        return 0.2 if self._limit else 60.0

    def culprit(self) -> tuple[procs.Proc, int, int] | None:
        """The worker to kill so that the container is not, with its size and the node's."""
        if self._limit is None:
            return None
        processes = self._tree.refresh()
        if sum(proc.rss for proc in processes) <= self._limit:
            return None
        sizes = {proc: proc.rss if self._counts_rss else procs.proportional_size(proc) for proc in processes}
        own_groups = {proc.pid for proc in processes if proc.parent == os.getpid()}
        workers = [proc for proc in processes if proc.group not in own_groups]
        largest = max(workers, key=sizes.__getitem__, default=None)
        total = sum(sizes.values())
        return (largest, sizes[largest], total) if largest and total > self._limit else None
