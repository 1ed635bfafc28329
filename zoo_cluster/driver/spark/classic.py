"""The application of a SparkContext, in the user's process. Its JVM tells all about the executors, through Py4J."""

import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ...wire import network
from ...wire.allocation import Allocation, Executor
from ...wire.errors import StartupError
from ...wire.messages.owner import DriverHadoop
from . import conf as spark_conf
from . import jobs
from .application import Application, ExecutorCounts, ExecutorResults, Result
from .executors import ExecutorList, count_on_standalone

TRIAL_S = 60.0
_OWN_POOL = "ZOO_CLUSTER_TASK"


def is_stopped(context: Any) -> bool:
    try:
        return context._jsc is None or bool(context._jsc.sc().isStopped())
    except Exception:  # the JVM is gone
        return True


class SparkApp(Application):
    """A running SparkContext. Building one, and `allocation`, call the JVM."""

    def __init__(self, context: Any) -> None:
        if is_stopped(context):
            raise StartupError("The SparkContext is stopped. Create a new one, and pass it to RayContext.")
        conf = dict(context._conf.getAll())
        super().__init__(context, conf, str(context.version), str(context.master), str(context.appName))
        self.jvm = context._jvm
        self.scala = context._jsc.sc()
        self.files_folder = str(self.jvm.org.apache.spark.SparkFiles.getRootDirectory())
        goes_by_host = spark_conf.pods_share_an_id(conf, self.master)
        self.executors = ExecutorList(self.scala, self.profiles.executor_of, goes_by_host=goes_by_host)
        self._standalone_counts: ExecutorCounts | None = None
        hadoop = self.scala.hadoopConfiguration()
        is_secure = hadoop.getTrimmed("hadoop.security.authentication", "").lower() == "kerberos"
        self._secure_root = str(hadoop.getTrimmed("fs.defaultFS", "")).rstrip("/") if is_secure else None

    @property
    def is_on_one_host(self) -> bool:
        return self.local

    @property
    def driver_is_in_cluster(self) -> bool:
        return spark_conf.driver_is_in_cluster(self.conf)

    def prefer_own_python(self) -> None:
        """Makes local tasks run this interpreter, unless the user has chosen one.

        PySpark would take `python3` from PATH, which is another one in a notebook or an unactivated venv.
        """
        is_chosen = "PYSPARK_PYTHON" in os.environ or "spark.pyspark.python" in self.conf
        if self.local and not is_chosen and self.context.pythonExec == "python3":
            self.context.pythonExec = sys.executable

    def fall_back_to_usual_python(self) -> None:
        """Makes tasks run `python3` if the executors lack the interpreter that this context names. It takes a job."""
        if self.local:
            return
        self.context.setLogLevel("OFF")  # Spark would show each of its four attempts with Java's stack trace
        try:
            error = jobs.run_until(jobs.SteeredJob(self, [("", None)], list, "try Python"), time.monotonic() + TRIAL_S)
        finally:
            self.context.setLogLevel("WARN")
        if error and "No such file" in error:
            self.context.pythonExec = "python3"

    def driver_ip(self, driver_host: str | None = None) -> str:
        bind_address = self.conf.get("spark.driver.bindAddress")
        return network.own_address(driver_host, bind_address, self._driver_name(), socket.gethostname())

    def driver_hosts(self, driver_host: str | None = None) -> list[str]:
        if self.local:
            return ["127.0.0.1"]
        if driver_host:
            return [driver_host]
        # The name comes last, because a Kubernetes service passes on only Spark's own ports.
        return list(dict.fromkeys([self.driver_ip(), self._driver_name()]))

    def executors_by_host(self) -> dict[str, list[str]]:
        by_host: dict[str, list[str]] = {}
        for executor in () if self.local else self.executors.refresh().values():
            if executor.profile is None:
                by_host.setdefault(executor.host, []).append(executor.id)
        return by_host

    def driver_gpus(self) -> tuple[str, ...]:
        gpu_resource = self.context.resources.get("gpu")
        return tuple(gpu_resource.addresses) if gpu_resource else ()

    def virtual_memory_ratio(self) -> float | None:
        if not self.master.startswith("yarn"):
            return None
        yarn = self.jvm.org.apache.hadoop.yarn.conf.YarnConfiguration(self.scala.hadoopConfiguration())
        if not yarn.getBoolean("yarn.nodemanager.vmem-check-enabled", True):
            return None
        return float(yarn.get("yarn.nodemanager.vmem-pmem-ratio", "2.1"))

    def hadoop(self) -> DriverHadoop:
        return DriverHadoop(True, {}, spark_conf.jars_on_every_host(self.conf), self._secure_root)

    def default_storage(self) -> str | None:
        if not self.driver_is_in_cluster:
            return None
        default = self.jvm.org.apache.hadoop.fs.FileSystem.get(self.scala.hadoopConfiguration())
        home = str(default.getHomeDirectory().toString())
        return None if home.startswith("file:") else f"{home}/ray_results"

    def run_watched(self, description: str, call: Callable[[], Result]) -> Result:
        """Calls on this thread, whose twin in the JVM has the user's properties and the jars of `ADD JAR`."""
        with jobs.watched(self, description):
            return call()

    def count_active_jobs(self) -> int:
        return len(self.scala.statusTracker().getActiveJobIds())

    def on_executors(self, work: Callable[[], Any], description: str, timeout_s: float) -> ExecutorResults:
        executors = self.allocation().executors
        own = [executor for executor in executors.values() if executor.profile is None]  # plain tasks reach no other
        results, error = jobs.on_executors(self, [executor.id for executor in own], work, description, timeout_s)
        missed_hosts = {executor.host for executor in own if executor.id not in results}
        return ExecutorResults(results, sorted(missed_hosts), error)

    def allocation(self) -> Allocation:
        if self.context._jsc is None or self.scala.isStopped():
            raise StartupError("the SparkContext was stopped")
        if self.local:
            executor = Executor("driver", socket.gethostname(), self._local_cores(), self.driver_gpus())
            allocation = self._allocation_of({executor.id: executor}, ExecutorCounts(1, 1))
            return replace(allocation, executor_cores=executor.cores, executor_gpus=len(executor.gpus))
        executors = self.executors.refresh()
        counts = self._configured_counts(len(executors)) or self._count_on_standalone(list(executors.values()))
        return self._allocation_of(executors, counts)

    def _runs_our_python(self) -> bool:
        return self.local and self.context.pythonExec == sys.executable

    @contextmanager
    def _apart_from_users_functions(self) -> Iterator[bool]:
        """Spark keeps a pool of Python processes for each set of variables, and each function has a copy of those."""
        variables = self.context.environment
        variables[_OWN_POOL] = "1"
        try:
            yield True
        finally:
            variables.pop(_OWN_POOL, None)

    def _local_cores(self) -> int:
        if self.master == "local":
            return 1
        threads = re.match(r"local\[\s*(\d+)", self.master)
        if threads:
            return int(threads[1])
        return int(self.scala.schedulerBackend().totalCores())

    def _count_on_standalone(self, executors: list[Executor]) -> ExecutorCounts:
        if self._standalone_counts is None:
            quiet_s = self.executors.quiet_s
            self._standalone_counts = count_on_standalone(self.context, self.conf, executors, quiet_s)
        if self._standalone_counts is None:
            return ExecutorCounts(expected=None, maximum=None)
        return replace(self._standalone_counts, maximum=max(self._standalone_counts.maximum or 0, len(executors)))

    def _driver_name(self) -> str:
        return self.conf["spark.driver.host"].strip("[]")
