"""Spark jobs through Spark Connect. Nothing steers their tasks, and their results come only when all have ended."""

import atexit
import json
import re
import threading
import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from .failures import explain

MAX_TASKS = 2**16
_CANCELLED = "OPERATION_CANCELED"

_checkpoints: "weakref.WeakSet[Any]" = weakref.WeakSet()


class BackgroundCall:
    """A call to the server on a daemon thread, because PySpark retries a lost server for ten minutes."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: Exception | None = None
        self._has_ended = threading.Event()
        threading.Thread(target=self._run, args=[call], name="zoo_cluster-connect", daemon=True).start()

    def is_done(self, wait_s: float = 0) -> bool:
        return self._has_ended.wait(wait_s)

    def _run(self, call: Callable[[], Any]) -> None:
        try:
            self.result = call()
        except Exception as error:
            self.error = error
        finally:
            self._has_ended.set()


class Job:
    """Runs `task(index)` in `count` tasks. A task's result must be plain."""

    def __init__(self, session: Any, count: int, task: Callable[[int], Any], profile: Any = None) -> None:
        self._session = session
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
            type(self._session)._active_session.session = self._session  # PySpark registers the profile with this
            indexes = indexes.mapInArrow(lambda batches: batches, "id long", profile=profile)
        # Not Arrow's kind of function, which would need PyArrow on the executors.
        run_task = udf(lambda index: json.dumps(task(index)), "string", useArrow=False)
        return [json.loads(text) for (text,) in indexes.select(run_task("id")).collect()]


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
    (plan,) = session.sql("EXPLAIN SELECT * FROM range(1)").first()
    splits = re.search(r"splits=(\d+)", plan)
    return int(splits[1]) if splits else 2


def on_executors(
    session: Any, work: Callable[[], Any], is_over: Callable[[], bool]
) -> tuple[dict[str, Any], str | None]:
    """Calls `work` on every executor that has a free slot. Returns the results by executor, and any error.

    Spark deals a job's tasks out to the executors in turn. So all were reached once one of them has got a second task.
    """
    results: dict[str, Any] = {}
    count = default_parallelism(session)
    while count <= MAX_TASKS:
        job = Job(session, count, lambda index: work())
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
