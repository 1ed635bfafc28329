"""Spark's resource profiles, for the tasks that hold nodes."""

import weakref
from typing import Any

from ...node.memory import JVM_NATIVE
from ...wire.allocation import ExecutorProfile, Shape
from ...wire.specs import Container
from ...wire.units import MIB
from .conf import Conf, has_containers

DISCOVERY_SCRIPT = "spark.executor.resource.gpu.discoveryScript"
VENDOR = "spark.executor.resource.gpu.vendor"

_by_application: "weakref.WeakKeyDictionary[Any, Profiles]" = weakref.WeakKeyDictionary()


def of(application: Any, conf: Conf, container: Container | None) -> "Profiles":
    """Returns the profiles of a SparkContext or a Spark Connect session, which outlive a cluster."""
    if application not in _by_application:
        _by_application[application] = Profiles(conf, container)
    return _by_application[application]


def gpu_obstacle(conf: Conf, master: str) -> str | None:
    """Says why this cluster manager could not start an executor with GPUs. A standalone worker knows its own."""
    needed = [DISCOVERY_SCRIPT] if has_containers(master) else []
    if master.startswith("k8s"):
        needed.append(VENDOR)
    missing = [name for name in needed if not conf.get(name)]
    if not missing:
        return None
    return (
        f"an executor with GPUs needs {' and '.join(missing)}. "
        "Set spark.executor.resource.gpu.amount too: 0 keeps the application's own executors without GPUs."
    )


class Profiles:
    """Builds one profile for each shape. Every profile gets executors of its own, even if it equals another."""

    def __init__(self, conf: Conf, container: Container | None) -> None:
        self._conf = conf
        self._container = container
        self._built: dict[tuple[int, int, ExecutorProfile | None], Any] = {}

    def for_tasks_of(self, shape: Shape) -> Any:
        """Returns None for nodes that plain tasks hold."""
        if not shape.uses_profile:
            return None
        key = (shape.cores or 1, shape.gpus or 0, shape.executor)
        if key not in self._built:
            self._built[key] = self._build(*key)
        return self._built[key]

    def executor_of(self, profile_id: int) -> ExecutorProfile | None:
        for (_, _, executor), profile in list(self._built.items()):
            if executor and profile.id == profile_id:
                return executor
        return None

    def _build(self, cores: int, gpus: int, executor: ExecutorProfile | None) -> Any:
        from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

        task = TaskResourceRequests().cpus(cores)
        if gpus:
            task = task.resource("gpu", gpus)
        builder = ResourceProfileBuilder().require(task)
        if executor:
            builder = builder.require(self._executor_requests(executor))
        return builder.build

    def _executor_requests(self, executor: ExecutorProfile) -> Any:
        from pyspark.resource import ExecutorResourceRequests

        requests = ExecutorResourceRequests().cores(executor.cores)
        if executor.gpus:
            script = self._conf.get(DISCOVERY_SCRIPT, "")
            requests = requests.resource("gpu", executor.gpus, script, self._conf.get(VENDOR, ""))
        if executor.memory and self._container:
            requests = requests.memoryOverhead(f"{(executor.memory + JVM_NATIVE) // MIB}m")
        return requests
