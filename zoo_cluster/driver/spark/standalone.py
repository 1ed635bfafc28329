"""Works out how many executors a standalone master will give. The conf need not tell: it hands out whatever is free."""

from contextlib import suppress
from typing import Any, NamedTuple

from ...wire.allocation import Executor
from ...wire.units import MIB
from . import conf as spark_conf
from . import scala
from .application import ExecutorCounts

SETTLE_S = 5.0  # how long to wait for further executors, where nothing tells their number
SETTLE_WHEN_ALONE_S = 3 * SETTLE_S  # no other application can have taken those that are missing
MASTER_TIMEOUT = "2s"


class _Worker(NamedTuple):
    cores: int
    memory: int


class _MasterState(NamedTuple):
    """What the master tells. It does not say what is free."""

    has_other_apps: bool
    workers: list[_Worker]


def count_executors(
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


def _executors_that_fit(worker: _Worker, conf: spark_conf.Conf) -> int:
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
        workers = [_Worker(worker.cores(), worker.memory() * MIB) for worker in state.workers() if worker.isAlive()]
        return _MasterState(has_other_apps=len(state.activeApps()) != 1, workers=workers)
    return None
