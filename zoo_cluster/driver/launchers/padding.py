"""Makes dynamic allocation count in full the tasks that hold nodes. This runs on the launcher's thread.

Spark asks for `ceil(tasks * executorAllocationRatio / slots)` executors, and trusts that tasks end. Ours do not. With a
ratio of 0.3, the executors that they hold already seem enough, so the next node, and every other job, waits for ever.

So a job of empty tasks is kept waiting, just as many as make up for the ratio. They bring no executor themselves, but
any further task does. They then run there, and end at once. They come back when that executor may have been released.
`requestExecutors` would not do: Spark Connect lacks it, and cannot tell when another job waits.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from ...wire.allocation import ExecutorProfile, Shape
from ..spark import conf as spark_conf
from ..spark.application import Application

SETTLE_S = 1.0  # lets the nodes' tasks reach Spark's queue first
RELEASE_S = 3.0  # from an executor's idle timeout until it takes no more tasks


class Job(Protocol):
    def is_done(self) -> bool: ...
    def cancel(self) -> None: ...


def empty_tasks(node_tasks: int, ratio: float) -> int:
    """Returns the most that, with the nodes' own, count for no more than those. It rounds as Spark's doubles do."""
    total = math.ceil(node_tasks / ratio) + 1
    while total * ratio > node_tasks:
        total -= 1
    return total - node_tasks


@dataclass
class _Pool:
    """The tasks of one resource profile, which Spark counts apart from the others."""

    shape: Shape
    requests: set[str] = field(default_factory=set)  # of the nodes' tasks that wait or run
    padding: Job | None = None
    is_outdated: bool = False
    due_at: float = 0


class Padding:
    """`start_job` runs so many empty tasks, with the profile of a shape."""

    def __init__(
        self, app: Application, start_job: Callable[[int, Shape], Job], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._ratio = float(app.conf.get("spark.dynamicAllocation.executorAllocationRatio", 1)) if app.dynamic else 1
        self._conf = app.conf
        self._start_job = start_job
        self._clock = clock
        self._pools: dict[ExecutorProfile | None, _Pool] = {}

    @property
    def jobs(self) -> list[Job]:
        return [pool.padding for pool in self._pools.values() if pool.padding]

    def add(self, request_ids: Iterable[str], shape: Shape) -> None:
        if self._ratio < 1:
            pool = self._pools.setdefault(shape.executor, _Pool(shape))
            pool.requests.update(request_ids)
            self._renew(pool)

    def remove(self, request_ids: Iterable[str]) -> None:
        for pool in self._pools.values():
            if ended := pool.requests.intersection(request_ids):
                pool.requests -= ended
                self._renew(pool)

    def note_lost_executor(self) -> None:
        """It may be the one on which the empty tasks ran."""
        for pool in self._pools.values():
            pool.due_at = min(pool.due_at, self._clock())

    def poll(self) -> None:
        for pool in self._pools.values():
            if pool.padding and pool.padding.is_done():
                pool.padding = None
                if not pool.is_outdated:  # sooner, and they would keep an idle executor for good
                    pool.due_at = self._clock() + spark_conf.executor_idle_timeout_s(self._conf) + RELEASE_S
            if pool.padding and pool.is_outdated:
                pool.padding.cancel()
            count = empty_tasks(len(pool.requests), self._ratio)
            if count and not pool.padding and self._clock() >= pool.due_at:
                pool.is_outdated = False
                pool.padding = self._start_job(count, pool.shape)

    def _renew(self, pool: _Pool) -> None:
        pool.due_at = self._clock() + SETTLE_S
        pool.is_outdated = True
