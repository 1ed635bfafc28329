"""Whether a node has the memory to start one of Ray's tools."""

from ...wire.immutable import immutable
from ...wire.specs import ClusterSpec, MemoryLimit, NodeSpec

MIB = 2**20


@immutable
class Footprint:
    """The memory of some processes in bytes, counted both ways."""

    resident: int  # a shared page counts once per process, as on YARN
    proportional: int


# Above what they took on Ray 2.54 and 2.61. benchmarks/tools.py measures them.
API_SERVER = Footprint(resident=1150 * MIB, proportional=700 * MIB)
DASHBOARD_AGENT = Footprint(resident=160 * MIB, proportional=100 * MIB)


def limit_of(cluster: ClusterSpec, node: NodeSpec, budget_total: int, *, in_cgroup: bool) -> MemoryLimit | None:
    """Returns None for a node whose budget is only a fair share of its host."""
    counts_rss = cluster.container is not None and cluster.container.counts_rss
    if node.memory and not node.on_driver:
        return MemoryLimit(budget_total, counts_rss, "ray_node_memory")
    if cluster.container:
        return MemoryLimit(budget_total, counts_rss, cluster.container.overhead_setting)
    if in_cgroup:
        return MemoryLimit(budget_total, counts_rss, "the container's memory limit")
    return None


def shortage(needed: Footprint, used: Footprint, limit: MemoryLimit | None, host_available: int) -> str | None:
    """Says what is missing and how to get it, or returns None if a tool of the size `needed` fits."""
    if limit is not None:
        size = needed.resident if limit.counts_rss else needed.proportional
        free = limit.total - (used.resident if limit.counts_rss else used.proportional)
        if size > free:
            return (
                f"it needs {size // MIB} MiB, and the node has {max(0, free) // MIB} of its {limit.total // MIB} MiB "
                f"free. Raise {limit.setting}."
            )
    if needed.proportional > host_available:
        return (
            f"it needs {needed.proportional // MIB} MiB, and the host has {host_available // MIB} MiB available. "
            "Free some memory there, or use larger hosts."
        )
    return None
