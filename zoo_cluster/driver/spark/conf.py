"""Reads a Spark application's properties as Spark does, and builds resource profiles that agree with them.

It runs in the user's process. A conf holds only what was set, so Spark's defaults are repeated here. They matter most
for memory: a node must fit in what YARN or Kubernetes grants its executor beyond the heap.
"""

import re
import weakref
from typing import Any

from ...node.memory import JVM_NATIVE
from ...wire.allocation import ExecutorProfile, Shape
from ...wire.specs import Container
from ...wire.units import MIB, parse_spark_size

DEFAULT_HEAP = "1g"
DEFAULT_OVERHEAD_FACTOR = "0.1"
DEFAULT_MIN_OVERHEAD = "384m"
_SECONDS = {"us": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}

Conf = dict[str, str]
DISCOVERY_SCRIPT = "spark.executor.resource.gpu.discoveryScript"
VENDOR = "spark.executor.resource.gpu.vendor"
_by_application: "weakref.WeakKeyDictionary[Any, Profiles]" = weakref.WeakKeyDictionary()


def is_true(conf: Conf, name: str) -> bool:
    return conf.get(name, "").strip().lower() == "true"


def number(conf: Conf, name: str) -> int | None:
    if name not in conf:
        return None
    return int(float(conf[name]))


def is_local_master(master: str) -> bool:
    return master == "local" or master.startswith("local[")


def has_containers(master: str) -> bool:
    """Returns whether this cluster manager runs each Spark process in a container with limited memory."""
    return master.startswith(("yarn", "k8s"))


def pods_share_an_id(conf: Conf, master: str) -> bool:
    """Returns whether every executor's command line has the same placeholder for its id."""
    allocator = conf.get("spark.kubernetes.allocation.pods.allocator", "").strip()
    return master.startswith("k8s") and allocator in ("statefulset", "deployment")


def encrypts_traffic(conf: Conf) -> bool:
    """Returns whether Spark encrypts any of it, with AES, SASL or SSL."""
    names = ("network.crypto.enabled", "authenticate.enableSaslEncryption", "ssl.enabled", "ssl.rpc.enabled")
    return any(is_true(conf, f"spark.{name}") for name in names)


def encrypts_disks(conf: Conf) -> bool:
    return is_true(conf, "spark.io.encryption.enabled")


def hadoop_properties(conf: Conf) -> dict[str, str]:
    """Returns those that Spark adds to Hadoop's own files: `spark.hadoop.*`, and a session's `fs.*`."""
    of_session = {name: value for name, value in conf.items() if name.startswith("fs.")}
    prefixed = {name: value for name, value in conf.items() if name.startswith("spark.hadoop.")}
    return {name.removeprefix("spark.hadoop."): value for name, value in prefixed.items()} | of_session


def jars_on_every_host(conf: Conf) -> list[str]:
    """Spark copies the other jars to each executor's folder."""
    uris = ",".join(conf.get(name, "") for name in ("spark.jars", "spark.yarn.dist.jars")).split(",")
    return [re.sub("^local:(//)?", "", uri.strip()) for uri in uris if uri.strip().startswith("local:")]


def initial_executors(conf: Conf) -> int:
    """Returns how many executors dynamic allocation starts with."""
    names = ("dynamicAllocation.minExecutors", "dynamicAllocation.initialExecutors", "executor.instances")
    return max(number(conf, f"spark.{name}") or 0 for name in names)


def executor_idle_timeout_s(conf: Conf) -> float:
    text = conf.get("spark.dynamicAllocation.executorIdleTimeout", "60s").lower()
    amount, unit = re.findall(r"(\d+)([a-z]*)", text)[0]  # Spark has checked it
    return int(amount) * _SECONDS[unit]


def heap(conf: Conf, role: str) -> int:
    """Returns the bytes of the JVM heap of the "driver" or an "executor"."""
    return parse_spark_size(conf.get(f"spark.{role}.memory", DEFAULT_HEAP))


def container(conf: Conf, master: str, role: str) -> Container | None:
    """Returns the memory that is granted to the "driver" or an "executor", or None if that has no container."""
    if not has_containers(master):
        return None
    on_yarn = master.startswith("yarn")
    return Container(
        heap=heap(conf, role),
        overhead=_overhead(conf, role, on_yarn),
        pyspark_memory=_pyspark_memory(conf, role),
        overhead_setting=f"spark.{role}.memoryOverhead",
        counts_rss=on_yarn,
    )


def driver_is_in_cluster(conf: Conf) -> bool:
    return conf.get("spark.submit.deployMode") == "cluster" or is_true(conf, "spark.kubernetes.submitInDriver")


def _overhead(conf: Conf, role: str, on_yarn: bool) -> int:
    explicit = conf.get(f"spark.{role}.memoryOverhead") or conf.get(f"spark.yarn.{role}.memoryOverhead")
    if explicit:
        return parse_spark_size(explicit)
    factor = conf.get(f"spark.{role}.memoryOverheadFactor")
    if not factor and on_yarn:
        factor = conf.get(f"spark.yarn.{role}.memoryOverheadFactor")  # EMR's
    elif not factor:
        factor = conf.get("spark.kubernetes.memoryOverheadFactor")
    proportional = int(heap(conf, role) * float(factor or DEFAULT_OVERHEAD_FACTOR))
    minimum = parse_spark_size(conf.get(f"spark.{role}.minMemoryOverhead", DEFAULT_MIN_OVERHEAD))
    return max(minimum, proportional // MIB * MIB)


def _pyspark_memory(conf: Conf, role: str) -> int:
    """Returns what Spark adds for Python, which it does only for a program that was submitted as Python."""
    is_python = is_true(conf, "spark.yarn.isPython") or conf.get("spark.kubernetes.resource.type") == "python"
    if not is_python:
        return 0
    return parse_spark_size(conf.get(f"spark.{role}.pyspark.memory", "0"))


# Resource profiles, for the tasks that hold nodes.


def profiles_of(application: Any, conf: Conf, container: Container | None) -> "Profiles":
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
