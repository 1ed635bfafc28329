"""Reads a Spark application's properties as Spark does, with its defaults."""

import re

from ...wire.specs import Container
from ...wire.units import MIB, parse_spark_size

DEFAULT_HEAP = "1g"
DEFAULT_OVERHEAD_FACTOR = "0.1"
DEFAULT_MIN_OVERHEAD = "384m"
_SECONDS = {"us": 1e-6, "ms": 1e-3, "": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}

Conf = dict[str, str]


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
