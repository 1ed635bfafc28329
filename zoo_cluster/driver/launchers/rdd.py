"""The launcher for a classic SparkContext. It steers tasks with RDDs, and reads the executors from the JVM."""

import time
from collections.abc import Callable
from dataclasses import replace

from ...node import bundle
from ...wire import codec
from ...wire.allocation import Allocation, Shape
from ...wire.messages.owner import AllocationChanged, ApplicationEnded, ExecutorLost, LauncherError, TasksEnded
from ...wire.specs import ClusterSpec
from ..spark import jobs
from ..spark.classic import SparkApp, is_stopped
from .base import Launcher, for_driver_node

QUICK_POLL_S = 0.1
ROUTINE_POLL_S = 0.5
QUICK_AFTER_REQUEST_S = 4.0
TASKS_RETURN_TIMEOUT_S = 0.3
MAX_ERROR_CHARS = 1000


class RddLauncher(Launcher):
    """Runs one Spark job for each batch of requests.

    `on_first_job` is called once the first tasks are with Spark, or cannot be yet. Work that would compete with
    those calls to the JVM can wait for it.
    """

    def __init__(self, app: SparkApp, cluster: ClusterSpec, driver_ip: str, on_first_job: Callable[[], None]) -> None:
        super().__init__(app, for_driver_node(cluster, app, driver_ip), driver_ip)
        self._app = app
        self._cluster = cluster
        self._on_first_job = on_first_job
        self._jobs: dict[jobs.SteeredJob, tuple[str, ...]] = {}  # with their request ids
        self._allocation: Allocation | None = None
        self._quick_until = time.monotonic() + QUICK_AFTER_REQUEST_S
        self._last_error = ""

    def _poll(self) -> float:
        try:
            self._report_allocation()
            self._report_ended_tasks()
            self._padding.poll()
        except Exception as error:
            self._report_error(error)
        executors_are_known = self._allocation is not None and self._allocation.expected_executors is not None
        if executors_are_known and time.monotonic() > self._quick_until:
            return ROUTINE_POLL_S
        return QUICK_POLL_S

    def _report_allocation(self) -> None:
        allocation = self._app.allocation()
        for executor_id, reason in self._app.executors.take_losses().items():
            self._emit(ExecutorLost(executor_id, reason))
            self._padding.note_lost_executor()
        if self._jobs and time.monotonic() > self._quick_until:  # it only explains a long wait
            own_jobs = len(self._jobs) + len(self._padding.jobs)
            allocation = replace(allocation, has_other_jobs=self._app.count_active_jobs() > own_jobs)
        if allocation != self._allocation:
            self._allocation = allocation
            self._emit(AllocationChanged(allocation))
        if allocation.expected_executors is None:
            self._on_first_job()

    def _report_ended_tasks(self) -> None:
        # First, so that the results of a job that is done are all in the box.
        done_jobs = [job for job in self._jobs if job.is_done()]
        for request_id, error, executor_id in jobs.take_results(jobs.result_box(self._app.context)):
            self._padding.remove([request_id])
            self._emit(TasksEnded((request_id,), error, executor_id))
        for job in done_jobs:
            error = job.error()
            self._report_job_end(self._jobs.pop(job), error, job.executor_of_failure() if error else None)

    def _report_job_end(self, request_ids: tuple[str, ...], error: str | None, executor_id: str | None = None) -> None:
        self._padding.remove(request_ids)
        if error and is_stopped(self._app.context):
            return  # the application's end is the cause, and is reported as that
        self._emit(TasksEnded(request_ids, error, executor_id))

    def _report_error(self, error: Exception) -> None:
        if is_stopped(self._app.context):
            self._emit(ApplicationEnded())
            return
        text = f"Spark did not answer: {error}"[:MAX_ERROR_CHARS]
        if text != self._last_error:
            self._last_error = text
            self._emit(LauncherError(text))

    def _submit_tasks(self, tasks: dict[str, str | None], group: str, shape: Shape) -> None:
        self._quick_until = time.monotonic() + QUICK_AFTER_REQUEST_S
        try:
            job = self._start_job(tasks, group, shape)
        except Exception as error:
            first_lines = " ".join(str(error).splitlines()[:2])
            self._report_job_end(tuple(tasks), f"Spark refused the job: {first_lines}")
        else:
            self._jobs[job] = tuple(tasks)
            self._padding.add(tasks, shape)
            if self.first_rdd is None:
                self.first_rdd = job.rdd
        self._on_first_job()

    def _start_job(self, tasks: dict[str, str | None], group: str, shape: Shape) -> jobs.SteeredJob:
        purpose = "hold the slots of" if shape.reserves_slots else "start"
        description = f"{purpose} Ray nodes ({self._cluster.cluster_id})"
        result_box = jobs.result_box(self._app.context)
        task = bundle.portable("node.task", "run", codec.to_plain(self._cluster), group, result_box)
        return jobs.SteeredJob(self._app, tasks.items(), task, description, self._app.profiles.for_tasks_of(shape))

    def _start_empty_tasks(self, count: int, shape: Shape) -> jobs.SteeredJob:
        description = f"make up for executorAllocationRatio ({self._cluster.cluster_id})"
        return jobs.SteeredJob(
            self._app, [("", None)] * count, list, description, self._app.profiles.for_tasks_of(shape)
        )

    def _cancel_tasks(self, in_use: set[str]) -> None:
        for job, request_ids in self._jobs.items():
            if in_use.isdisjoint(request_ids):
                job.cancel()

    def _end_all_tasks(self) -> None:
        """Tasks that hold slots return by themselves. Cancelling them would kill their workers and log errors."""
        for padding in self._padding.jobs:
            padding.cancel()
        deadline = time.monotonic() + TASKS_RETURN_TIMEOUT_S
        for job in self._jobs:
            while time.monotonic() < deadline and self._is_running(job):
                time.sleep(0.01)
            if self._is_running(job):
                job.cancel()

    def _is_running(self, job: jobs.SteeredJob) -> bool:
        return not is_stopped(self._app.context) and not job.is_done()
