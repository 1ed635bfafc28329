"""How much memory a node, its object store and its tools get. It measures nothing itself. All sizes are in bytes.

Ray would size itself from the whole host or cgroup, of which the JVM and other executors have most. The agent gives it
the first of these that applies: `ray_node_memory`, or the node's share, by cores, of what the container leaves beside
the JVM, of what the cgroup leaves, or of the host. The driver uses the same figures to warn before anything starts.
"""

import math
from dataclasses import replace

from ..wire.errors import StartupError
from ..wire.immutable import immutable
from ..wire.specs import ClusterSpec, Container, MemoryLimit, NodeSpec

MIB = 2**20
JVM_NATIVE = 256 * MIB  # what a JVM and Spark's Python workers use beside the heap
DAEMONS = 450 * MIB  # resident sizes of an idle head, summed as YARN does
PUBLIC_START_HELPERS = 400 * MIB  # the agents and monitors that only `ray start` runs; see benchmarks/ways.py
PER_CORE = 150 * MIB  # an idle Ray worker, and the Spark worker that may hold its slot
ROOM_TO_PRELOAD = 400 * MIB  # for its server, and because YARN counts that one's pages again in each worker
MIN_STORE = 80 * MIB
MAX_DEFAULT_STORE = 200 * 10**9  # Ray's own cap
STORE_FRACTION = 0.3  # of a node's memory, as in Ray
CAPPED_STORE_FRACTION = 0.8  # of a node's memory, as in ray.util.spark
SHM_FRACTION = 0.9  # of the free space in /dev/shm
DRIVER_FRACTION = 0.5  # of its host or cgroup; the rest is for the user's own program
ADVICE_STEP_MIB = 128


@immutable
class Host:
    """What the node's host has, as the agent measures it just before a start."""

    cpus: int
    total: int
    available: int
    shm_free: int
    cgroup_limit: int | None


@immutable
class Budget:
    """A node's memory, divided."""

    total: int
    object_store: int
    tasks: int  # Ray's `memory` resource
    store_is_on_disk: bool = False
    advice: str | None = None  # it has no figure of this host, so that a cluster says it once


@immutable
class _Store:
    size: int
    is_on_disk: bool = False
    advice: str | None = None


@immutable
class _Allowance:
    size: int
    remedy: str  # how to get more


def room_in(container: Container) -> int:
    """Returns what a container leaves beside the JVM."""
    return container.overhead + container.pyspark_memory - JVM_NATIVE


def driver_shortfall(container: Container | None, fast_start: bool = True) -> str | None:
    """Returns a warning if the driver's container is tight. It is no error: a driver's JVM seldom fills its heap."""
    needed = _daemons_size(fast_start) + 2 * PER_CORE
    if container is None or room_in(container) >= needed:
        return None
    return (
        f"The driver's container leaves {max(0, room_in(container)) // MIB} MiB beside the JVM, and may be killed: "
        f"Ray needs {needed // MIB} MiB there. "
        f"Set {container.overhead_setting} to at least {(needed + JVM_NATIVE) // MIB}m."
    )


def budget(cluster: ClusterSpec, node: NodeSpec, host: Host) -> Budget:
    """Divides a node's memory. Raises StartupError if Ray, or the store that the user asked for, does not fit."""
    allowance = _allowance(cluster, node, host)
    total = max(allowance.size, 2 * MIN_STORE)
    store = _default_store(cluster, node, host, total)
    if asked := _asked_store(cluster, node):
        is_limited = _has_own_limit(cluster, node) or bool(host.cgroup_limit)
        limit = total if is_limited else host.total
        if asked <= min(host.shm_free, limit):
            store = _Store(asked)
        elif cluster.caps_object_store:
            store = _capped_store(cluster, node, host, min(asked, int(limit * CAPPED_STORE_FRACTION)))
        elif not node.on_driver:
            _check_store(cluster, node, asked, host, _Allowance(limit, allowance.remedy))
            store = _Store(asked)
    return Budget(
        max(total, store.size), store.size, max(MIN_STORE, total - store.size), store.is_on_disk, store.advice
    )


def has_room_to_preload(cluster: ClusterSpec, node: NodeSpec, budget: Budget) -> bool:
    return not _has_own_limit(cluster, node) or budget.tasks >= _idle_size(cluster, node) + ROOM_TO_PRELOAD


def _asked_store(cluster: ClusterSpec, node: NodeSpec) -> int | None:
    """The drop-in has the head on the driver, with a size of its own."""
    if node.on_driver and cluster.caps_object_store:
        return cluster.head_options.get("object-store-memory") or node.object_store
    return node.object_store


def _share_of_executor(node: NodeSpec) -> float:
    if node.on_driver:
        return 1
    return node.cores / node.executor_cores


def _share_of_host(node: NodeSpec, host: Host) -> float:
    if node.on_driver:
        return DRIVER_FRACTION
    return node.cores / max(host.cpus, node.executor_cores)


def _daemons_size(fast_start: bool) -> int:
    if fast_start:
        return DAEMONS
    return DAEMONS + PUBLIC_START_HELPERS


def _idle_size(cluster: ClusterSpec, node: NodeSpec) -> int:
    return _daemons_size(cluster.fast_start) + PER_CORE * node.cores


def _has_own_limit(cluster: ClusterSpec, node: NodeSpec) -> bool:
    return cluster.container is not None or bool(node.memory)


def _allowance(cluster: ClusterSpec, node: NodeSpec, host: Host) -> _Allowance:
    if node.memory and not node.on_driver:
        return _Allowance(node.memory, "raise ray_node_memory")
    if cluster.container:
        size = int(room_in(cluster.container) * _share_of_executor(node))
        if not node.on_driver:
            store = 0 if cluster.caps_object_store else node.object_store or 0
            _check_container(cluster.container, node, size, _idle_size(cluster, node), store)
        return _Allowance(size, f"raise {cluster.container.overhead_setting}")
    if host.cgroup_limit:
        beside_jvm = host.cgroup_limit // node.executors_on_host - cluster.jvm_heap - JVM_NATIVE
        size = int(min(host.available, beside_jvm) * _share_of_executor(node))
        if node.on_driver:
            size = int(size * DRIVER_FRACTION)
        return _Allowance(size, "raise the container's memory limit")
    return _Allowance(int(host.available * _share_of_host(node, host)), "use larger hosts")


def _check_container(container: Container, node: NodeSpec, size: int, idle_size: int, store: int) -> None:
    """Refuses what is too small for either way to start, and advises a size for the way that is used."""
    store_size = 2 * max(MIN_STORE, store)
    if size >= DAEMONS + PER_CORE * node.cores + store_size:
        return
    needed = idle_size + store_size
    overhead = needed / _share_of_executor(node) + JVM_NATIVE - container.pyspark_memory
    advised_mib = math.ceil(overhead / (ADVICE_STEP_MIB * MIB)) * ADVICE_STEP_MIB
    raise StartupError(
        f"its container leaves {max(0, size) // MIB} MiB beside the JVM, and Ray with its object store needs "
        f"{needed // MIB} MiB. Set {container.overhead_setting} to at least {advised_mib}m, plus what your tasks use. "
        "An explicit ray_node_memory overrides this check."
    )


def _default_store(cluster: ClusterSpec, node: NodeSpec, host: Host, total: int) -> _Store:
    usable = total
    if _has_own_limit(cluster, node):
        usable -= _idle_size(cluster, node)
    fraction = STORE_FRACTION
    if cluster.container and cluster.container.counts_rss:
        # YARN counts the store's pages once for the raylet and again for each worker that reads them.
        fraction = min(fraction, 1 / (2 + max(1, node.cores)))
    wanted = max(MIN_STORE, int(min(usable * fraction, MAX_DEFAULT_STORE)))
    store = _within_shm(cluster, node, host, wanted)
    is_tight = store.is_on_disk or store.size < wanted / 2
    if not is_tight or "plasma-directory" in cluster.extra_params:
        return store
    if node.on_driver and not node.cores:  # that store holds only what the driver puts and gets
        return store
    outcome = "is a file on disk, which is slower" if store.is_on_disk else "is much smaller than its memory allows"
    advice = f"/dev/shm is small, so a node's object store {outcome}. {_shm_remedy(cluster, node)}"
    return replace(store, advice=advice)


def _capped_store(cluster: ClusterSpec, node: NodeSpec, host: Host, wanted: int) -> _Store:
    store = _within_shm(cluster, node, host, max(MIN_STORE, wanted))
    advice = "The object store that was asked for does not fit /dev/shm or a node's memory, so it is made smaller."
    return replace(store, advice=advice)


def _within_shm(cluster: ClusterSpec, node: NodeSpec, host: Host, wanted: int) -> _Store:
    """Makes the store as small as /dev/shm asks. If not even the smallest fits there, nothing is gained by that."""
    if host.shm_free < MIN_STORE:
        return _Store(wanted, is_on_disk=True)
    share = _share_of_host(node, host)
    if cluster.container and cluster.container.is_pod:
        share = _share_of_executor(node)  # a pod has a /dev/shm of its own
    return _Store(max(MIN_STORE, min(wanted, int(host.shm_free * SHM_FRACTION * share))))


def _shm_remedy(cluster: ClusterSpec, node: NodeSpec) -> str:
    if cluster.container is None or not cluster.container.is_pod:
        return "Enlarge /dev/shm, in Docker with --shm-size."
    volume = f"spark.kubernetes.{'driver' if node.on_driver else 'executor'}.volumes.emptyDir.shm"
    return f"Add these Spark properties:\n{volume}.mount.path /dev/shm\n{volume}.options.medium Memory"


def _check_store(cluster: ClusterSpec, node: NodeSpec, asked: int, host: Host, allowance: _Allowance) -> None:
    if asked > host.shm_free and "plasma-directory" not in cluster.extra_params:
        raise StartupError(
            f"object_store_memory is {asked // MIB} MiB, but /dev/shm has {host.shm_free // MIB} MiB free. "
            f"Lower object_store_memory, or make room. {_shm_remedy(cluster, node)}"
        )
    if asked > allowance.size:
        raise StartupError(
            f"object_store_memory is {asked // MIB} MiB, but the node may use {allowance.size // MIB} MiB in all. "
            f"Lower object_store_memory, or {allowance.remedy}."
        )


# Ray's tools, which start later, and only if they fit.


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
