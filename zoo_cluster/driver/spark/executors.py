"""Which executors a SparkContext has, why it lost those that have gone, and how many it can still expect.

It runs in the user's process, and reads Spark's scheduler and status store. The public status tracker is not enough:
it has no executor ids, no GPUs and no reasons.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...wire.allocation import Executor, ExecutorProfile
from ...wire.immutable import immutable
from ...wire.units import MIB
from . import conf as spark_conf
from . import scala
from .application import ExecutorCounts

MAX_REASON_CHARS = 600
REASON_TIMEOUT_S = 300.0  # the cluster manager may take long to tell Spark
SETTLE_S = 5.0  # how long to wait for further executors, where nothing tells their number
SETTLE_WHEN_ALONE_S = 3 * SETTLE_S  # no other application can have taken those that are missing
MASTER_TIMEOUT = "2s"


class ExecutorList:
    """Asks the JVM for the executors' ids each time, and for the details of each executor only once.

    With `goes_by_host` an executor's id is its pod's address, because its tasks cannot find out Spark's id.
    """

    def __init__(
        self, scala_context: Any, profile_of: Callable[[int], ExecutorProfile | None], *, goes_by_host: bool
    ) -> None:
        self.locations: dict[str, str] = {}  # by executor: how a task prefers it, also one that has gone
        self._scala_context = scala_context
        self._profile_of = profile_of
        self._goes_by_host = goes_by_host
        self._known: dict[str, Executor] = {}  # by Spark's id, as are the next two
        self._present: set[str] = set()
        self._gone_since: dict[str, float] = {}  # until Spark has said why
        self._last_added_at = 0.0
        self._is_registering = False

    @property
    def quiet_s(self) -> float:
        """How long no executor has been added."""
        if self._is_registering:
            return 0
        return time.time() - self._last_added_at

    def refresh(self) -> dict[str, Executor]:
        """Returns the executors by id, oldest first."""
        backend = self._scala_context.schedulerBackend()
        # Spark goes on listing an executor whose link has closed, until it has heard why.
        disconnected = scala.strings(backend.executorsPendingLossReason())
        spark_ids = set(scala.strings(backend.getExecutorIds())).difference(disconnected)
        for spark_id in spark_ids - self._known.keys():
            with suppress(Exception):  # the status store hears of an executor a moment later
                self._learn(spark_id)
        present = spark_ids & self._known.keys()
        self._is_registering = present != spark_ids
        self._gone_since |= dict.fromkeys(self._present - present, time.monotonic())
        self._present = present
        leaving_ids = set(scala.strings(backend.executorsPendingDecommission().keySet()))
        executors = [
            replace(self._known[spark_id], decommissioning=spark_id in leaving_ids)
            for spark_id in sorted(present, key=_numeric_order)
        ]
        return {executor.id: executor for executor in executors}

    def take_losses(self) -> dict[str, str]:
        """Returns Spark's reason for each lost executor, once."""
        reasons = {}
        for spark_id, gone_since in list(self._gone_since.items()):
            reason = self._reason_for_loss(spark_id)
            if reason:
                reasons[self._known[spark_id].id] = " ".join(reason.split())[:MAX_REASON_CHARS]
            if reason or time.monotonic() - gone_since > REASON_TIMEOUT_S:
                del self._gone_since[spark_id]
        return reasons

    def id_of(self, spark_id: str) -> str:
        executor = self._known.get(spark_id)
        return executor.id if executor else spark_id

    def _reason_for_loss(self, spark_id: str) -> str | None:
        with suppress(Exception):  # the status store keeps only so many dead executors
            reason = self._scala_context.statusStore().executorSummary(spark_id).removeReason()
            if reason.isDefined():
                return str(reason.get())
        return None

    def _learn(self, spark_id: str) -> None:
        summary = self._scala_context.statusStore().executorSummary(spark_id)
        host, _, _ = summary.hostPort().rpartition(":")
        cores = summary.totalCores()
        if not host or not cores:
            return
        gpu_resource = summary.resources().get("gpu")
        gpus = tuple(gpu_resource.get().addresses()) if gpu_resource.isDefined() else ()
        added_at = summary.addTime().getTime() / 1000
        self._last_added_at = max(self._last_added_at, added_at)
        executor_id = host.strip("[]") if self._goes_by_host else spark_id
        self.locations[executor_id] = f"executor_{host}_{spark_id}"
        profile = self._profile_of(summary.resourceProfileId())
        self._known[spark_id] = Executor(executor_id, host, cores, gpus, profile=profile)


def _numeric_order(executor_id: str) -> tuple[int, str]:
    return len(executor_id), executor_id


# How many executors a standalone master will give. The conf need not tell: it hands out whatever is free.


@immutable
class _SparkWorker:
    cores: int
    memory: int


@immutable
class _MasterState:
    """What the master tells. It does not say what is free."""

    has_other_apps: bool
    workers: list[_SparkWorker]


def count_on_standalone(
    context: Any, conf: spark_conf.Conf, executors: list[Executor], quiet_s: float
) -> ExecutorCounts | None:
    """Returns None while more executors may be on their way. `quiet_s` is the time since the last one came."""
    if not executors:
        return None
    count = len(executors)
    max_cores = spark_conf.number(conf, "spark.cores.max")
    next_executor_cores = spark_conf.number(conf, "spark.executor.cores") or 1
    granted_cores = sum(executor.cores for executor in executors)
    if max_cores and granted_cores + next_executor_cores > max_cores:
        return ExecutorCounts(count, count)

    master = _ask_master(context)
    if master is None:
        return ExecutorCounts(count, count) if quiet_s > SETTLE_S else None
    capacity = sum(_executors_that_fit(worker, conf) for worker in master.workers)
    if max_cores:
        capacity = min(capacity, max_cores // next_executor_cores)
    settle_s = SETTLE_S if master.has_other_apps else SETTLE_WHEN_ALONE_S
    if count < capacity and quiet_s <= settle_s:
        return None
    return ExecutorCounts(count, max(count, capacity))


def _executors_that_fit(worker: _SparkWorker, conf: spark_conf.Conf) -> int:
    by_memory = worker.memory // spark_conf.heap(conf, "executor")
    executor_cores = spark_conf.number(conf, "spark.executor.cores")
    if not executor_cores:  # one executor then takes all of a worker's cores
        return min(1, by_memory)
    return min(worker.cores // executor_cores, by_memory)


def _ask_master(context: Any) -> _MasterState | None:
    with suppress(Exception):
        jvm = context._jvm
        spark = jvm.org.apache.spark
        address = spark.rpc.RpcAddress.fromSparkURL(context.master.split(",")[0])
        endpoint = context._jsc.sc().schedulerBackend().rpcEnv().setupEndpointRef(address, "Master")
        request = scala.singleton(spark.deploy, "DeployMessages$RequestMasterState")
        timeout = spark.rpc.RpcTimeout(jvm.scala.concurrent.duration.Duration.apply(MASTER_TIMEOUT), "zoo_cluster")
        state = endpoint.askSync(request, timeout, scala.any_class_tag(jvm))
        workers = [
            _SparkWorker(worker.cores(), worker.memory() * MIB) for worker in state.workers() if worker.isAlive()
        ]
        return _MasterState(has_other_apps=len(state.activeApps()) != 1, workers=workers)
    return None
