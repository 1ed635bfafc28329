"""Finds the user's Spark application, which is a SparkContext or a Spark Connect session, and runs short jobs on it.

It imports PySpark only inside its functions: a client that attaches may have none, and `pyspark-client` has a part.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ...node import bundle
from ...wire.allocation import Allocation
from ...wire.errors import ConfigError
from . import classic
from .application import Application, ExecutorResults
from .connect import ConnectApp


def is_connect(value: Any) -> bool:
    """Returns whether a session or a DataFrame is one of Spark Connect."""
    return type(value).__module__.startswith("pyspark.sql.connect")


def context_of(given: Any) -> Any:
    """Returns the SparkContext or the Spark Connect session of what a user passed as `sc`. None stays None."""
    if is_connect(given):
        context = given
        is_usable = hasattr(type(given), "interruptTag")
    else:
        context = getattr(given, "sparkContext", given)
        is_usable = context is None or hasattr(context, "_jsc")
    if not is_usable:
        raise ConfigError(f"sc must be a SparkContext, a SparkSession or None, not {type(given).__name__}")
    return context


def active_context() -> Any:
    """Returns this process's SparkContext, or None."""
    import pyspark

    context_class = getattr(pyspark, "SparkContext", None)  # pyspark-client has none
    return context_class and context_class._active_spark_context


def active_context_or_session() -> Any:
    """Prefers a Spark Connect session: in `remote("local")` it has a SparkContext behind it."""
    connect = sys.modules.get("pyspark.sql.connect.session")
    session = connect and (connect.SparkSession.getActiveSession() or connect.SparkSession._default_session)
    if session or active_context() or "SPARK_REMOTE" not in os.environ:
        return session or active_context()
    from pyspark.sql import SparkSession

    return SparkSession.builder.getOrCreate()


def files_folder() -> str | None:
    """Returns where this process's SparkContext keeps the files that it has shipped. It does not import PySpark."""
    spark_files = getattr(sys.modules.get("pyspark"), "SparkFiles", None)
    with suppress(Exception):  # it has none, or that has stopped
        return str(spark_files.getRootDirectory())  # type: ignore[union-attr]
    return None


def describe(context: Any) -> Application:
    """Builds it on a thread of its own: PySpark's SIGINT handler breaks the main thread's calls to the JVM."""
    if is_connect(context):
        return ConnectApp(context)
    pool = ThreadPoolExecutor(1, "zoo_cluster-spark")
    try:
        return pool.submit(classic.SparkApp, context).result()
    finally:
        pool.shutdown(wait=False)


def is_stopped(context: Any) -> bool:
    if is_connect(context):
        return bool(context.is_stopped)
    return classic.is_stopped(context)


def has_jvm() -> bool:
    """Returns whether Spark's JVM has been started, by this process or by spark-submit."""
    from pyspark import SparkContext

    return SparkContext._gateway is not None or "PYSPARK_GATEWAY_PORT" in os.environ


def variable_of_jvm(name: str) -> str | None:
    """Returns a path from the JVM's environment, which Spark's scripts may have changed. This starts the JVM."""
    from pyspark import SparkContext

    SparkContext._ensure_initialized()
    value = SparkContext._jvm.System.getenv(name) or ""
    return value.rstrip("/") or None


def settled_allocation(app: Application, timeout: float, *, awaits_executors: bool = True) -> Allocation:
    """Waits until it is known how many executors there should be, and by default until they are, or the timeout."""
    deadline = time.monotonic() + timeout
    while True:
        allocation = app.allocation()
        expected = allocation.expected_executors
        is_complete = expected is not None and (len(allocation.executors) >= expected or not awaits_executors)
        if is_complete or time.monotonic() > deadline:
            return allocation
        time.sleep(0.1)


def run_on_executors(app: Application, name: str, *arguments: object, about: str, timeout: float) -> ExecutorResults:
    """Calls this function of `node/executor_jobs.py` on every executor."""
    return app.on_executors(bundle.portable("node.executor_jobs", name, *arguments), about, timeout)
