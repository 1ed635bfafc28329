"""Lends the Spark application of `zoo-cluster run` to its script, as Livy lends one to a session.

The command holds the application, so that the executors and Ray's nodes outlast each run of the script. The script's
PySpark finds the command's JVM by the variables that spark-submit uses, and takes the SparkContext that runs there in
place of making one. Without this it would start a JVM of its own, in local mode.
"""

import warnings
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ...node.ray import import_hook

_APPLY_TO_A_RUNNING_APPLICATION = ("spark.sql.", "spark.executorEnv.", "spark.app.name")
_READ_FROM_THE_APPLICATION = "spark.sql.extensions"  # and not from a new session's own properties


def lend(context: Any) -> dict[str, str]:
    """In the command: returns the variables for the script."""
    gateway = context._gateway.gateway_parameters
    return {
        "PYSPARK_GATEWAY_PORT": str(gateway.port),
        "PYSPARK_GATEWAY_SECRET": gateway.auth_token,
        "PYSPARK_PYTHON": context.pythonExec,
    }


def take_back(context: Any) -> None:
    """In the command: ends what a run has left in the JVM, so that the next starts as the first did."""
    sessions = context._jvm.org.apache.spark.sql.SparkSession
    last_session = sessions.getDefaultSession()
    if last_session.isDefined():
        _empty(last_session.get())
        sessions.clearDefaultSession()
    for rdd in context._jsc.getPersistentRDDs().values():
        rdd.unpersist(False)
    context.cancelAllJobs()  # as at Ctrl-C: the nodes live on, and take their slots again


def _empty(jvm_session: Any) -> None:
    for query in jvm_session.streams().active():
        query.stop()
    jvm_session.catalog().clearCache()


def borrow() -> None:
    """In the script's process: makes each SparkContext the command's. PySpark is not imported unless it is used."""
    import_hook.after_import("pyspark", _patch, ExitStack())


def _patch(pyspark: ModuleType) -> None:
    plain_stop = pyspark.SparkContext.stop

    def take_running_context(context: Any, jvm_conf: Any) -> Any:
        running = context._jvm.org.apache.spark.SparkContext.getOrCreate()
        _warn_of_ignored(pyspark.SparkConf(_jconf=jvm_conf), pyspark.SparkConf(_jconf=running.conf()), pyspark)
        context.master = running.master()
        return context._jvm.JavaSparkContext(running)

    def let_go(context: Any) -> None:
        """Most scripts end with `spark.stop()`, which would end the cluster under the command."""
        session = pyspark.sql.SparkSession._instantiatedSession
        if session is not None and context._jsc is not None:
            _empty(session._jsparkSession)
        context._jsc = None
        plain_stop(context)

    pyspark.SparkContext._initialize_context = take_running_context
    pyspark.SparkContext.stop = let_go


def _warn_of_ignored(wanted: Any, actual: Any, pyspark: ModuleType) -> None:
    unless_set = pyspark.SparkConf()  # the JVM's own properties, which a script's conf starts from
    ignored = [
        name
        for name, value in wanted.getAll()
        if value not in (actual.get(name), unless_set.get(name))
        and (name == _READ_FROM_THE_APPLICATION or not name.startswith(_APPLY_TO_A_RUNNING_APPLICATION))
    ]
    if ignored:
        warnings.warn(
            f"The script uses the Spark application of `zoo-cluster run`, on {actual.get('spark.master')}, "
            f"so its {', '.join(sorted(ignored))} cannot apply. Give that to the command, with --master or --conf.",
            stacklevel=2,
        )
