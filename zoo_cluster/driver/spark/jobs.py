"""Jobs of a SparkContext whose tasks are steered to executors, and which do not block the user's process.

PySpark can do neither. So the RDD is made in the JVM, with a preferred executor for each partition, and collected
asynchronously there. A preference is no promise: after `spark.locality.wait` a task runs anywhere, so each task says
where it ran.
"""

import re
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from ...view.progress import SHOW_AFTER_S, TaskBar
from . import scala
from .executors import ExecutorList

POLL_INTERVAL_S = 0.02
CLEAN_UP_ATTEMPTS = 3
PROGRESS_INTERVAL_S = 0.5
LISTENER_TIMEOUT_MS = 2000
MAX_LISTED_TASKS = 1000
_DESCRIPTION_PROPERTY = "spark.job.description"
_CANCELLED = re.compile(r"Job \d+ cancelled|CancellationException|SPARK_JOB_CANCELLED")

PlacedText = tuple[str, str | None]  # the text of a partition, and the id of the executor that it prefers

_result_boxes: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
MAX_CAUSE_CHARS = 900
_PYTHON_ERROR = re.compile(r"(?!java\.|org\.)[\w.]*(Error|Exception): |\S*python\S*: ")
_JAVA_CAUSE = "Caused by: "
_SIGNS_OF_WRONG_PYTHON = ("VERSION_MISMATCH", "different version", "Cannot run program")


class JvmApp(Protocol):
    """What these jobs need of an application."""

    context: Any
    jvm: Any
    scala: Any
    executors: ExecutorList


def result_box(context: Any) -> Any:
    """Returns an accumulator of lists, in which a task leaves its result while the rest of its job runs on.

    There is one per SparkContext, because PySpark keeps every accumulator for good.
    """
    if context not in _result_boxes:
        _result_boxes[context] = _list_accumulator(context)
    return _result_boxes[context]


def take_results(box: Any) -> list[Any]:
    """Removes and returns what tasks have left so far. PySpark's thread may add more meanwhile."""
    results = box.value
    return [results.pop(0) for _ in range(len(results))]


def _list_accumulator(context: Any) -> Any:
    from pyspark.accumulators import AddingAccumulatorParam

    return context.accumulator([], AddingAccumulatorParam([]))


@contextmanager
def described(context: Any, description: str) -> Iterator[None]:
    """Names the jobs that this thread starts, for Spark's UI."""
    earlier = context.getLocalProperty(_DESCRIPTION_PROPERTY)
    context.setLocalProperty(_DESCRIPTION_PROPERTY, f"zoo_cluster: {description}")
    try:
        yield
    finally:
        with suppress(Exception):
            context.setLocalProperty(_DESCRIPTION_PROPERTY, earlier)


@contextmanager
def watched(app: JvmApp, description: str) -> Iterator[None]:
    """PySpark's own handler of SIGINT cancels jobs, but a notebook's kernel replaces that.

    A moment after an interrupt, Py4J closes all of its connections. That fails whichever call is then under way.
    """
    tag = f"zoo_cluster-{uuid.uuid4()}"
    is_over = threading.Event()

    def show_progress() -> None:
        with suppress(Exception), TaskBar(description) as bar:  # the SparkContext may be stopped
            wait_s = SHOW_AFTER_S
            while not is_over.wait(wait_s) and not _has_sparks_own_bar(app):
                bar.update(*_count_tasks(app, tag))
                wait_s = PROGRESS_INTERVAL_S
            if was_cut_short:
                raise InterruptedError

    was_cut_short = True
    callers_error = sys.exc_info()[1]
    watcher = threading.Thread(target=show_progress, name="zoo_cluster-progress", daemon=True)
    app.context.addJobTag(tag)
    try:
        watcher.start()
        with described(app.context, description):
            yield
        was_cut_short = False
    except Exception as error:
        if interrupt := _interrupt_behind(error, callers_error):
            raise interrupt from None
        raise
    finally:
        is_over.set()
        for _ in range(CLEAN_UP_ATTEMPTS):
            with suppress(Exception):
                if was_cut_short:
                    app.context.cancelJobsWithTag(tag)
                app.context.removeJobTag(tag)
                break
        if watcher.is_alive():
            watcher.join()


def _interrupt_behind(error: BaseException | None, callers_error: BaseException | None) -> KeyboardInterrupt | None:
    """Returns the interrupt during whose handling this was raised, unless the caller was handling it already."""
    while error is not None and error is not callers_error:
        if isinstance(error, KeyboardInterrupt):
            return error
        error = error.__context__
    return None


def _has_sparks_own_bar(app: JvmApp) -> bool:
    """On a terminal the two would overwrite each other. A notebook does not show the JVM's."""
    return sys.stderr.isatty() and app.context.getConf().get("spark.ui.showConsoleProgress") == "true"


def _count_tasks(app: JvmApp, tag: str) -> tuple[int, int]:
    """Returns how many tasks have finished and how many there are, in the stages that have begun."""
    tracker = app.context.statusTracker()
    jobs = filter(None, map(tracker.getJobInfo, app.scala.statusTracker().getJobIdsForTag(tag)))
    stages = filter(None, map(tracker.getStageInfo, {stage_id for job in jobs for stage_id in job.stageIds}))
    begun = [stage for stage in stages if stage.numActiveTasks or stage.numCompletedTasks]
    return sum(stage.numCompletedTasks for stage in begun), sum(stage.numTasks for stage in begun)


def placed(app: JvmApp, items: Iterable[PlacedText]) -> Any:
    """Returns an RDD with one text per partition. Each prefers the executor that is named with it."""
    from pyspark import RDD
    from pyspark.serializers import UTF8Deserializer

    # Each look-up through `jvm` is a call to the JVM, so none is made in the loop.
    to_seq = app.jvm.PythonUtils.toSeq
    make_pair = app.jvm.scala.Tuple2
    class_tag = scala.any_class_tag(app.jvm)
    partitions = []
    for text, executor_id in items:
        location = app.executors.locations.get(executor_id or "")
        partitions.append(make_pair(text, to_seq([location] if location else [])))
    scala_rdd = app.scala.makeRDD(to_seq(partitions), class_tag)
    return RDD(app.jvm.JavaRDD(scala_rdd, class_tag), app.context, UTF8Deserializer())


class SteeredJob:
    """A running job with one task per item. `profile` is a ResourceProfile, if not Spark's default."""

    def __init__(
        self,
        app: JvmApp,
        items: Iterable[PlacedText],
        task: Callable[[Iterable[str]], Iterable[Any]],
        description: str,
        profile: Any = None,
    ) -> None:
        self._app = app
        with described(app.context, description):
            self.rdd = placed(app, items).mapPartitions(task)
            if profile:
                self.rdd = self.rdd.withResources(profile)
            self._future = self.rdd._jrdd.collectAsync()

    def is_done(self) -> bool:
        return bool(self._future.isDone())

    def error(self) -> str | None:
        """Returns why a job that is done has failed. Being cancelled is no error."""
        try:
            self._future.get()
        except Exception as error:
            if not _CANCELLED.search(str(error)):
                return explain(str(error), self._host_of_failure())
        return None

    def cancel(self) -> None:
        with suppress(Exception):
            self._future.cancel(True)

    def executor_of_failure(self) -> str | None:
        task = self._failed_task()
        return self._app.executors.id_of(task.executorId()) if task else None

    def _host_of_failure(self) -> str | None:
        task = self._failed_task()
        return str(task.host()) if task else None

    def _failed_task(self) -> Any:
        with suppress(Exception):
            self._app.scala.listenerBus().waitUntilEmpty(LISTENER_TIMEOUT_MS)
            job_info = self._app.context.statusTracker().getJobInfo(self._future.jobIds()[0])
            tasks = self._app.scala.statusStore().taskList(job_info.stageIds[0], 0, MAX_LISTED_TASKS).iterator()
            while tasks.hasNext():
                task = tasks.next()
                if task.status() == "FAILED":
                    return task
        return None


def on_executors(
    app: JvmApp, executors: Sequence[str], work: Callable[[], Any], description: str, timeout: float
) -> tuple[dict[str, Any], str | None]:
    """Tries to call `work` on each executor. Returns the results that came, by executor, and any error.

    `work` returns its executor's id and its result, because Spark may run a task elsewhere. That one is tried again.
    """
    box = _list_accumulator(app.context)

    def task(items):  # type: ignore[no-untyped-def]  # pickled by value, annotations included
        list(items)
        box.add([work()])
        return []

    results: dict[str, Any] = {}
    error = None
    deadline = time.monotonic() + timeout
    while not error and time.monotonic() < deadline:
        missing = [executor_id for executor_id in executors if executor_id not in results]
        if not missing:
            break
        job = SteeredJob(app, [(executor_id, executor_id) for executor_id in missing], task, description)
        error = run_until(job, deadline)
        results.update(take_results(box))
    return results, error


def run_until(job: SteeredJob, deadline: float) -> str | None:
    """Waits for the job, and cancels it at the deadline. Returns its error."""
    try:
        while not job.is_done():
            if time.monotonic() >= deadline:
                return None
            time.sleep(POLL_INTERVAL_S)
        return job.error()
    finally:
        job.cancel()


def explain(text: str, host: str | None) -> str:
    """Cuts a failed job's stack traces down to where it failed and why."""
    place = f" on {host}" if host else ""
    explanation = f"a Spark task failed{place}: {_root_cause(text)[:MAX_CAUSE_CHARS]}"
    if any(sign in text for sign in _SIGNS_OF_WRONG_PYTHON):
        explanation += " Set PYSPARK_PYTHON to the same version as the driver's, or ship that with --archives."
    return explanation


def _root_cause(text: str) -> str:
    """Returns the last error of Python's, else the last cause of Java's, else the last line that is no stack frame."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("\t")]
    python_errors = [line for line in lines if _PYTHON_ERROR.match(line)]
    java_causes = [line.removeprefix(_JAVA_CAUSE) for line in lines if line.startswith(_JAVA_CAUSE)]
    for candidates in (python_errors, java_causes, lines):
        if candidates:
            return candidates[-1]
    return "no reason given"
