"""The launcher for a Spark Connect session. It has only DataFrames, so its tasks land where Spark puts them."""

import time
import uuid
from collections.abc import Callable

from ...controller.core import capacity
from ...node import bundle
from ...wire import codec
from ...wire.allocation import Allocation, Shape
from ...wire.messages.owner import AllocationChanged, ApplicationEnded, TasksEnded
from ...wire.specs import ClusterSpec
from ..spark.connect import BackgroundCall, ConnectApp, ConnectJob
from .base import Launcher, for_driver_node

POLL_S = 0.1
PING_INTERVAL_S = 1.0
TASKS_RETURN_TIMEOUT_S = 0.3
CANCEL_TIMEOUT_S = 0.5
MAX_REASON_CHARS = 300


class ConnectLauncher(Launcher):
    """Runs one query for each batch of requests. It also watches the session, which the executors outlive."""

    def __init__(self, app: ConnectApp, cluster: ClusterSpec, driver_ip: str, on_first_job: Callable[[], None]) -> None:
        super().__init__(app, for_driver_node(cluster, app, driver_ip), driver_ip)
        self._app = app
        self._cluster = cluster
        self._on_first_job = on_first_job
        self._jobs: dict[ConnectJob, list[str]] = {}  # with their request ids
        self._allocation: Allocation | None = None
        self._has_launched = False
        self._session = _SessionWatch(app, cluster.lease_ttl)

    def _poll(self) -> float:
        if reason := self._session.reason_for_end():
            self._emit(ApplicationEnded(reason))
            return PING_INTERVAL_S
        try:
            self._report_allocation()
        except Exception as error:
            self._emit(ApplicationEnded(self._session.confirm_end() or str(error), failed=True))
        for job in [job for job in self._jobs if job.is_done()]:
            self._report_job_end(job)
        self._padding.poll()
        return POLL_S

    def _report_allocation(self) -> None:
        allocation = self._app.allocation()
        if allocation != self._allocation:
            self._allocation = allocation
            self._emit(AllocationChanged(allocation))
        if allocation.expected_executors is None:
            self._on_first_job()

    def _report_job_end(self, job: ConnectJob) -> None:
        request_ids = tuple(self._jobs.pop(job))
        self._padding.remove(request_ids)
        error = job.error()
        if error and self._session.confirm_end():
            return  # the session's end is the cause, and is reported as that
        for request_id, task_error, executor_id in job.results():
            if task_error:
                self._emit(TasksEnded((request_id,), task_error, executor_id))
        self._emit(TasksEnded(request_ids, error))

    def _submit_tasks(self, tasks: dict[str, str | None], group: str, shape: Shape) -> None:
        spares = self._count_tasks(len(tasks), shape) - len(tasks)
        request_ids = [*tasks, *(uuid.uuid4().hex for _ in range(spares))]
        serve = bundle.portable("node.task", "serve", codec.to_plain(self._cluster), group)
        profile = self._app.profiles.for_tasks_of(shape)
        job = ConnectJob(self._app, len(request_ids), lambda index: serve(request_ids[index]), profile)
        self._jobs[job] = request_ids
        self._padding.add(request_ids, shape)
        self._has_launched = True
        self._on_first_job()

    def _start_empty_tasks(self, count: int, shape: Shape) -> ConnectJob:
        return ConnectJob(self._app, count, lambda index: None, self._app.profiles.for_tasks_of(shape))

    def _count_tasks(self, needed: int, shape: Shape) -> int:
        """Once some executors are taken, a task can reach the right one only if every one gets a task.

        Under dynamic allocation such spare tasks would bring executors.
        """
        allocation = self._allocation
        if not self._has_launched or allocation is None or allocation.dynamic:
            return needed
        tasks_per_node = max(1, capacity.usual_node(shape, allocation).slots)
        return max(needed, (allocation.max_executors or 1) * min(needed, tasks_per_node))

    def _cancel_tasks(self, in_use: set[str]) -> None:
        for job, request_ids in self._jobs.items():
            if in_use.isdisjoint(request_ids):
                job.cancel()

    def _end_all_tasks(self) -> None:
        """Tasks that hold slots return by themselves. Those that wait for one must not stay on a shared server."""
        self._app.close()
        for padding in self._padding.jobs:
            padding.cancel()
        self._await_jobs(TASKS_RETURN_TIMEOUT_S)
        for job in self._jobs:
            job.cancel()
        self._await_jobs(CANCEL_TIMEOUT_S)

    def _await_jobs(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        for job in self._jobs:
            job.is_done(max(0.0, deadline - time.monotonic()))


class _SessionWatch:
    """Pings the server. That also keeps the session from expiring under a long Ray job."""

    def __init__(self, app: ConnectApp, lease_ttl: float) -> None:
        self._app = app
        self._lease_ttl = lease_ttl
        self._ping: BackgroundCall | None = None
        self._next_check_at = 0.0
        self._missed_checks = 0  # not a time, which would also count a pause of this process
        self._reason: str | None = None

    def reason_for_end(self) -> str | None:
        if self._reason is None and time.monotonic() >= self._next_check_at:
            self._reason = self._check()
            self._next_check_at = time.monotonic() + PING_INTERVAL_S
        return self._reason

    def confirm_end(self) -> str | None:
        """Asks now, because another call has failed."""
        if self._reason is None:
            self._ping = BackgroundCall(self._app.ping)
            self._ping.is_done(PING_INTERVAL_S)
            self._reason = self._check()
        return self._reason

    def _check(self) -> str | None:
        if self._app.context.is_stopped:
            return "its Spark Connect session was closed"
        if self._ping and not self._ping.is_done():
            self._missed_checks += 1
            if self._app.server_has_ended():
                return "its Spark Connect server has ended"
            if self._missed_checks * PING_INTERVAL_S > self._lease_ttl:
                return f"its Spark Connect server did not answer for the whole lease of {self._lease_ttl:g} s"
            return None
        if self._ping and self._ping.error:
            cause = " ".join(str(self._ping.error).split())[:MAX_REASON_CHARS]
            return f"its Spark Connect session has ended: {cause}"
        self._missed_checks = 0
        self._ping = BackgroundCall(self._app.ping)
        return None
