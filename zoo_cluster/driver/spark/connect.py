"""The application behind a Spark Connect session, and its jobs. It runs in the user's process, which has no JVM.

The server's properties tell a part, and tasks find out the rest. Nothing steers those tasks, and a job's results come
only when all have ended. So an executor is reached by running enough tasks for all of them.
"""

import atexit
import json
import re
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from ...node import bundle, versions
from ...view.progress import TaskBar
from ...wire import network
from ...wire.allocation import Allocation, Executor
from ...wire.errors import StartupError
from .application import Application, ExecutorCounts, ExecutorResults, Result
from .jobs import explain

OLDEST_SPARK = (4, 0)
FIRST_ANSWER_TIMEOUT_S = 60.0
SURVEY_SETTLE_S = 5.0  # how long to look for the executors that have the cores which Spark says it has
PROBE_TIMEOUT_S = 1.0
CANCEL_INTERVAL_S = 0.5
CANCEL_TIMEOUT_S = 30.0
MAX_TASKS = 2**16
_CANCELLED = "OPERATION_CANCELED"
_checkpoints: "weakref.WeakSet[Any]" = weakref.WeakSet()


class ConnectApp(Application):
    """Building one calls the server."""

    address_setting = "driver_host"

    def __init__(self, session: Any) -> None:
        import pyspark

        _check_version("client", pyspark.__version__)
        if session.is_stopped:
            raise StartupError("The Spark Connect session is stopped. Create a new one, and pass it to RayContext.")
        self.context = session
        conf, version = self._ask(lambda: (dict(session.conf.getAll), session.version))
        _check_version("server", version)
        if "spark.master" not in conf:
            raise StartupError("This Spark Connect server hides spark.master, so its executors cannot be told apart.")
        super().__init__(session, conf, version, conf["spark.master"], conf.get("spark.app.name", ""))
        self._survey: BackgroundCall | None = None
        self._is_closed = False

    def driver_ip(self, driver_host: str | None = None) -> str:
        return network.own_address(driver_host, self._address_towards_server(), socket.gethostname())

    def driver_hosts(self, driver_host: str | None = None) -> list[str]:
        return [driver_host or self.driver_ip()]

    def heap(self, role: str) -> int:
        return 0 if role == "driver" else super().heap(role)

    def on_executors(self, work: Callable[[], Any], description: str, timeout_s: float) -> ExecutorResults:
        deadline = time.monotonic() + timeout_s
        results, error = on_executors(self, work, lambda: time.monotonic() > deadline)
        return ExecutorResults(results, [], error)

    def run_watched(self, description: str, call: Callable[[], Result]) -> Result:
        session = self.context
        own_tag = f"zoo_cluster-{uuid.uuid4()}"
        tags = {own_tag, *session.getTags()}  # each thread has its own

        def show_progress(stages: Any, **_: object) -> None:
            if stages and own_tag in session.getTags():  # it hears all queries of the session, each on its thread
                bar.update(sum(each.num_completed_tasks for each in stages), sum(each.num_tasks for each in stages))

        def call_with_tags() -> Result:
            _activate(session)
            for tag in tags:
                session.addTag(tag)
            session.registerProgressHandler(show_progress)
            try:
                return call()
            finally:
                session.removeProgressHandler(show_progress)

        with TaskBar(description) as bar:
            query = BackgroundCall(call_with_tags)
            try:
                return cast(Result, query.wait())
            finally:
                # Repeated, because a cancel does nothing to a query that has yet to reach the server.
                deadline = time.monotonic() + CANCEL_TIMEOUT_S
                while not query.is_done() and time.monotonic() < deadline:
                    BackgroundCall(partial(session.interruptTag, own_tag))
                    query.is_done(CANCEL_INTERVAL_S)

    def allocation(self) -> Allocation:
        """Lists no executor, because such a list would never be brought up to date."""
        executors: dict[str, Executor] = {}
        counts = self._configured_counts(0)
        if counts is None:
            executors = self._surveyed_executors()
            counts = ExecutorCounts(len(executors) or None, len(executors) or None)
        allocation = self._allocation_of(executors, counts)
        if self.local:
            cores = max((executor.cores for executor in executors.values()), default=None)
            allocation = replace(allocation, executor_cores=cores, executor_gpus=0)
        return replace(allocation, executors={}, is_partial=True, has_other_jobs=True)

    def close(self) -> None:
        """Gives up a survey that still waits for a task slot."""
        self._is_closed = True

    def ping(self) -> None:
        """Raises once the session is closed or has expired. It blocks while the server does not answer."""
        self.context.conf.get("spark.app.name", None)

    def server_has_ended(self) -> bool:
        """Returns whether the server's port is closed, which tells more than its silence does."""
        try:
            socket.create_connection(self._server_address(), PROBE_TIMEOUT_S).close()
        except (OSError, ValueError) as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def _server_address(self) -> tuple[str, int]:
        return network.split(self.context.client._builder.endpoint)

    def _address_towards_server(self) -> str | None:
        with suppress(OSError, ValueError):
            return network.address_towards(*self._server_address())
        return None

    def _ask(self, question: Callable[[], Any]) -> Any:
        call = BackgroundCall(question)
        deadline = time.monotonic() + FIRST_ANSWER_TIMEOUT_S
        while not call.is_done(PROBE_TIMEOUT_S):
            if time.monotonic() > deadline or self.server_has_ended():
                raise StartupError(f"The Spark Connect server at {self.context.client.host} does not answer.")
        if call.error:
            raise StartupError(f"The Spark Connect session cannot be used: {call.error}") from call.error
        return call.result

    def _surveyed_executors(self) -> dict[str, Executor]:
        """Returns nothing until the survey is over."""
        if self._survey is None:
            self._survey = BackgroundCall(self._run_survey)
        if self._survey.error:
            raise self._survey.error
        return self._survey.result or {}

    def _run_survey(self) -> dict[str, Executor]:
        describe = bundle.portable("node.executor_jobs", "describe")
        executors: dict[str, Executor] = {}
        settled_at = None
        while not self._is_closed:
            found, error = on_executors(self, describe, lambda: self._is_closed)
            if error:
                raise StartupError(f"A node cannot start: {error}")
            total_cores = default_parallelism(self.context)
            for executor_id, (host, cores) in found.items():
                executors[executor_id] = Executor(executor_id, host, cores or total_cores)
            settled_at = settled_at or time.monotonic() + SURVEY_SETTLE_S
            has_all_cores = sum(executor.cores for executor in executors.values()) >= total_cores
            if executors and (has_all_cores or time.monotonic() > settled_at):
                break
            time.sleep(0.2)
        return executors


def _check_version(side: str, version: str) -> None:
    if versions.minor(version) < OLDEST_SPARK:
        raise StartupError(
            f"Through Spark Connect, zoo_cluster needs Spark 4.0 or later, and the {side} has {version}. "
            "Upgrade it, or start a classic session with SparkSession.builder.master(...)."
        )


class BackgroundCall:
    """A call to the server on a daemon thread.

    PySpark retries a lost server for ten minutes, and an interrupt inside gRPC can lock the session's channel for good.
    """

    def __init__(self, call: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: Exception | None = None
        self._has_ended = threading.Event()
        threading.Thread(target=self._run, args=[call], name="zoo_cluster-connect", daemon=True).start()

    def is_done(self, wait_s: float = 0) -> bool:
        return self._has_ended.wait(wait_s)

    def wait(self) -> Any:
        """Returns the call's result, or raises its error."""
        self._has_ended.wait()
        if self.error:
            raise self.error
        return self.result

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self.result = call()
        except Exception as error:
            self.error = error
        finally:
            self._has_ended.set()


class ConnectJob:
    """Runs `task(index)` in `count` tasks. A task's result must be plain."""

    def __init__(self, app: Application, count: int, task: Callable[[int], Any], profile: Any = None) -> None:
        self._app = app
        self._session = app.context
        self._tag = f"zoo_cluster-{uuid.uuid4().hex}"
        self._call = BackgroundCall(partial(self._collect, count, task, profile))

    def is_done(self, wait_s: float = 0) -> bool:
        return self._call.is_done(wait_s)

    def results(self) -> list[Any]:
        return self._call.result or []

    def error(self) -> str | None:
        """Returns why a job that is done has failed. Being cancelled is no error."""
        error = self._call.error
        if error is None or _CANCELLED in str(error):
            return None
        return explain(str(error), host=None)

    def cancel(self) -> None:
        if not self.is_done():
            BackgroundCall(partial(self._session.interruptTag, self._tag))

    def _collect(self, count: int, task: Callable[[int], Any], profile: Any) -> list[Any]:
        from pyspark.sql.connect.functions import udf

        self._session.addTag(self._tag)  # for this thread alone
        indexes = self._session.range(0, count, numPartitions=count)
        if profile:  # only a map takes one, and it then holds for the whole stage
            _activate(self._session)
            with self._app.with_arrow(lambda batches: batches) as supplied:
                indexes = indexes.mapInArrow(supplied, "id long", profile=profile)
        # Not Arrow's kind of function, which would need PyArrow on the executors.
        run_task = udf(lambda index: json.dumps(task(index)), "string", useArrow=False)
        return [json.loads(text) for (text,) in indexes.select(run_task("id")).collect()]


def _activate(session: Any) -> None:
    """PySpark registers a ResourceProfile with the active session of the thread."""
    type(session)._active_session.session = session


def local_checkpoint(frame: Any, level: Any) -> Any:
    """Returns a DataFrame that the executors hold for as long as it is referred to, or until the session ends."""
    held = frame.localCheckpoint(eager=True, storageLevel=level)
    _checkpoints.add(held._plan)
    return held


@atexit.register
def _abandon_checkpoints() -> None:
    """PySpark would release them while the interpreter ends, and wait for ever for a thread that cannot start."""
    for relation in list(_checkpoints):
        relation._relation_id = None


def default_parallelism(session: Any) -> int:
    """Returns the cores of all executors, unless spark.default.parallelism is set. It needs no task slot."""
    (plan,) = BackgroundCall(lambda: session.sql("EXPLAIN SELECT * FROM range(1)").first()).wait()
    splits = re.search(r"splits=(\d+)", plan)
    return int(splits[1]) if splits else 2


def on_executors(
    app: Application, work: Callable[[], Any], is_over: Callable[[], bool]
) -> tuple[dict[str, Any], str | None]:
    """Calls `work` on every executor that has a free slot. Returns the results by executor, and any error.

    Spark deals a job's tasks out to the executors in turn. So all were reached once one of them has got a second task.
    """
    results: dict[str, Any] = {}
    count = default_parallelism(app.context)
    while count <= MAX_TASKS:
        job = ConnectJob(app, count, lambda index: work())
        try:
            while not job.is_done(wait_s=0.05):
                if is_over():
                    return results, None
        finally:
            job.cancel()
        reached = dict(job.results())
        results |= reached
        if job.error() or len(reached) < count:
            return results, job.error()
        count *= 2
    return results, None
