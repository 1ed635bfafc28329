"""YARN's check of virtual memory, which is on by default. It counts address space that Ray reserves and never uses."""

import math

from ...node.memory import ADVICE_STEP_MIB, MIB
from ...wire.specs import Container

GIB = 2**30
JVM_BESIDE_HEAP = 3 * GIB
HEAD = 6 * GIB
PER_WORKER = 3 * GIB
REMEDY = (
    "Ray reserves address space that it never uses. Raise spark.executor.memoryOverhead, "
    "or ask for yarn.nodemanager.vmem-check-enabled=false."
)


def is_cause_of(executor_loss: str) -> bool:
    return "exceeding virtual memory" in executor_loss or "'VIRTUAL' memory limit" in executor_loss


def shortfall(container: Container | None, ratio: float | None, cores: int) -> str | None:
    """Returns a warning if YARN would kill a node with a worker for each core.

    It is no error, because the NodeManagers may be set up otherwise than the driver's files say.
    """
    if container is None or ratio is None or ratio <= 1:
        return None
    beside_store = container.heap + JVM_BESIDE_HEAP + HEAD + cores * PER_WORKER
    # The raylet and each worker map the object store, which is sized so that all those together fit the overhead.
    needed_overhead = (beside_store - ratio * container.heap) / (ratio - 1) - container.pyspark_memory
    if container.overhead >= needed_overhead:
        return None
    advised_mib = math.ceil(needed_overhead / (ADVICE_STEP_MIB * MIB)) * ADVICE_STEP_MIB
    return (
        f"YARN's virtual-memory check seems to be on, and kills an executor above {ratio * container.size / GIB:.1f} "
        f"GiB of address space. Ray reserves more than that. Set {container.overhead_setting} to at least "
        f"{advised_mib}m, or ask for yarn.nodemanager.vmem-check-enabled=false."
    )
