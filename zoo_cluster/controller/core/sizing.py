"""Each group's shape, and its MIN and MAX: from the settings, from the Spark application's size, and by scale().

`fit` and `virtual_memory_shortfall` need no cluster, so the user's process also calls them to check settings early.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from ...node.memory import ADVICE_STEP_MIB
from ...wire.allocation import Allocation, ExecutorProfile, Shape
from ...wire.errors import ClusterError, DoesNotFit
from ...wire.events import EventKind
from ...wire.groups import GroupSettings
from ...wire.immutable import immutable
from ...wire.parsers import Range
from ...wire.settings import Settings, check_head_has_a_node
from ...wire.specs import DEFAULT_GROUP, Container
from ...wire.states import ClusterState
from ...wire.units import GIB, MIB
from ...wire.views import no_such_group
from . import capacity
from .fleet import Fleet
from .store import ClusterStore

# Address space that is reserved, and mostly never used. YARN's check of virtual memory counts it all the same.
JVM_BESIDE_HEAP = 3 * GIB
HEAD = 6 * GIB
PER_WORKER = 3 * GIB


@immutable
class GroupSize:
    """How large a group's nodes are, and how many there may be."""

    shape: Shape
    nodes: Range


def fit_to_application(store: ClusterStore) -> None:
    """Sizes the groups once Spark has told enough. A cluster without num_ray_nodes then follows the executors."""
    fleet = store.fleet
    if not fleet.is_sized:
        _size_groups(store)
    if fleet.default_group.follows_executors:
        _follow_executors(fleet)


def _size_groups(store: ClusterStore) -> None:
    fleet = store.fleet
    settings = store.settings
    try:
        sizes = fit(fleet.allocation, settings)
    except DoesNotFit as error:
        fleet.ending.does_not_fit = True
        store.end(str(error), failed=True)
        return
    if sizes is None:
        return
    fleet.is_sized = True
    for name, size in sizes.items():
        nodes = size.nodes
        group = fleet.groups[name]
        group.shape = size.shape
        group.min_nodes = nodes.low
        group.max_nodes = nodes.high
        group.max_at_start = nodes.high
        group.wanted = nodes.low if settings.autoscale else nodes.high
    can_follow = not fleet.allocation.dynamic and not fleet.allocation.is_partial
    fleet.default_group.follows_executors = settings.num_ray_nodes is None and can_follow


def _follow_executors(fleet: Fleet) -> None:
    """Keeps one node per executor.

    An executor and its replacement can both be there for a moment, as after a pod was deleted by force.
    So MAX also falls again, but never below the size at the start, and it evicts no node.
    """
    group = fleet.default_group
    executors = sum(not executor.decommissioning for executor in fleet.allocation.executors.values())
    if executors > group.max_nodes:
        group.max_nodes = executors
        group.wanted = executors
        if fleet.state is ClusterState.STARTING:
            group.min_nodes = executors
    elif executors < group.max_nodes:
        in_use = max(executors, group.count(fleet.members()), group.min_nodes, group.max_at_start)
        group.max_nodes = min(group.max_nodes, in_use)
        group.wanted = min(group.wanted, group.max_nodes)


def scale(store: ClusterStore, name: str, nodes: Range) -> None:
    """Sets a group's MIN and MAX. Raises if the application could never hold that."""
    fleet = store.fleet
    if not fleet.is_sized:
        raise ClusterError("The cluster is still starting.")
    if name not in fleet.groups:
        raise no_such_group(name, fleet.groups)
    check_head_has_a_node(store.settings, name, nodes)
    sizes = {each.name: GroupSize(each.shape, Range(each.min_nodes, each.max_nodes)) for each in fleet.groups.values()}
    group = fleet.groups[name]
    check_fits(fleet.allocation, sizes | {name: GroupSize(group.shape, nodes)})
    group.min_nodes = nodes.low
    group.max_nodes = nodes.high
    group.follows_executors = False
    if store.settings.autoscale:
        group.wanted = min(max(group.wanted, nodes.low), nodes.high)
    else:
        group.wanted = nodes.high
    of_group = "" if name == DEFAULT_GROUP else f" of group {name}"
    store.log(EventKind.SCALE, f"num_ray_nodes{of_group} is now {nodes}")


# Cutting executors into nodes.


def fit(allocation: Allocation, settings: Settings) -> dict[str, GroupSize] | None:
    """Returns each group's shape and number of nodes, or None while it is too early to tell.

    Under dynamic allocation a named group gets executors of its own. Otherwise all groups share the application's.
    """
    if allocation.expected_executors is None:
        return None
    groups = settings.node_groups()
    counts = {name: group.num_ray_nodes or _default_count(allocation) for name, group in groups.items()}
    sharing = [DEFAULT_GROUP] if allocation.dynamic else list(groups)
    all_sharing = Range(sum(counts[name].low for name in sharing), sum(counts[name].high for name in sharing))
    per_executor = _nodes_per_executor(allocation, all_sharing)
    gpus_are_named = any(groups[name].ray_node_gpus for name in sharing)

    sizes = {}
    for name, group in groups.items():
        if name not in sharing:
            sizes[name] = GroupSize(_whole_executor(allocation, group), counts[name])
            continue
        if group.ray_node_gpus is None and (gpus_are_named or name != DEFAULT_GROUP):
            group = replace(group, ray_node_gpus=0)
        shape = _part_of_executor(allocation, settings, group, per_executor)
        if allocation.is_partial and shape.gpus:
            shape = _with_gpus_from_spark(allocation, group, shape)
        sizes[name] = GroupSize(shape, counts[name])
    check_fits(allocation, sizes)
    return sizes


def _default_count(allocation: Allocation) -> Range:
    """One node per executor. Under dynamic allocation Spark is left an executor for its own jobs, if MIN allows."""
    low = max(1, allocation.expected_executors or 0)
    high = allocation.initial_executors
    if allocation.max_executors is not None:
        high = min(high, allocation.max_executors - 1)
    return Range(low, max(low, high))


def _nodes_per_executor(allocation: Allocation, nodes: Range) -> int:
    """Cuts executors so that MAX nodes fit. Where those would get no whole core or GPU, MIN must do."""
    if allocation.dynamic:
        max_executors = allocation.max_executors or max(1, nodes.high)
        count = math.ceil(nodes.low / max_executors)
    else:
        executors = max(1, allocation.expected_executors or 0)
        finest = allocation.executor_cores or 1
        if allocation.executor_gpus:
            finest = min(finest, allocation.executor_gpus)
        count = math.ceil(nodes.high / executors)
        if count > finest:
            count = math.ceil(nodes.low / executors)
    if allocation.executor_cores:
        count = min(count, allocation.executor_cores)
    return max(1, count)


def _part_of_executor(allocation: Allocation, settings: Settings, group: GroupSettings, per_executor: int) -> Shape:
    """Returns the shape of a group that shares the application's own executors."""
    reserves_slots = _reserves_slots(allocation, settings)
    has_gpus = allocation.executor_gpus > 0
    # Spark takes a profile for tasks alone neither in local mode nor under dynamic allocation.
    uses_profile = reserves_slots and has_gpus and not allocation.local and not allocation.dynamic
    gpus = group.ray_node_gpus
    if gpus is None and has_gpus:
        gpus = max(1, allocation.executor_gpus // per_executor)
    cores = group.ray_node_cpu_cores
    if cores is None and uses_profile:
        cores = max(1, (allocation.executor_cores or 1) // per_executor)
    return Shape(cores, gpus, per_executor, reserves_slots, uses_profile)


def _whole_executor(allocation: Allocation, group: GroupSettings) -> Shape:
    """Returns the shape of a group for whose nodes Spark starts executors of just their size."""
    cores = group.ray_node_cpu_cores or allocation.executor_cores or 1
    gpus = group.ray_node_gpus or 0
    profile = ExecutorProfile(cores, gpus, group.ray_node_memory)
    return Shape(cores, gpus, reserves_slots=True, uses_profile=True, executor=profile)


def _with_gpus_from_spark(allocation: Allocation, group: GroupSettings, shape: Shape) -> Shape:
    """Without Spark's list of executors, a node can have only the GPUs that a profile gives to its task."""
    if allocation.dynamic:
        return _whole_executor(allocation, replace(group, ray_node_gpus=shape.gpus))
    if allocation.executor_gpus and not shape.uses_profile:
        raise DoesNotFit("Through Spark Connect, nodes with GPUs need slots='reserve'. Set that, or ray_node_gpus=0.")
    return shape


def _reserves_slots(allocation: Allocation, settings: Settings) -> bool:
    """By default only where sharing would do harm: Spark takes idle executors away, and hands out GPUs twice."""
    if settings.slots != "auto":
        return settings.slots == "reserve"
    if allocation.local:
        return False
    return allocation.dynamic or allocation.executor_gpus > 0


# What can never fit.


def check_fits(allocation: Allocation, sizes: Mapping[str, GroupSize]) -> None:
    """Raises DoesNotFit if the application can never hold MIN nodes of every group, or never one of some group."""
    for name, size in sizes.items():
        try:
            if size.shape.executor:
                _check_own_executors(allocation, size.shape.executor, size.nodes.low)
            else:
                _check_shared_executors(allocation, size.shape, size.nodes.low)
        except DoesNotFit as error:
            raise DoesNotFit(f"Group {name} does not fit: {error}" if len(sizes) > 1 else str(error)) from None
    if len(sizes) > 1 and not allocation.dynamic:
        _check_together(allocation, sizes)


def _check_own_executors(allocation: Allocation, profile: ExecutorProfile, count: int) -> None:
    if profile.gpus and allocation.gpu_profile_obstacle:
        raise DoesNotFit(allocation.gpu_profile_obstacle)
    if allocation.max_executors is not None and count > allocation.max_executors:
        raise DoesNotFit(
            f"{count} nodes are asked for, each on an executor of its own, but spark.dynamicAllocation.maxExecutors "
            f"is {allocation.max_executors}. Lower num_ray_nodes, or raise that."
        )


def _check_shared_executors(allocation: Allocation, shape: Shape, count: int) -> None:
    cores = allocation.executor_cores
    gpus = allocation.executor_gpus
    cores_setting = "the N in local[N]" if allocation.local else "spark.executor.cores"
    if shape.gpus and shape.gpus > gpus:
        raise DoesNotFit(
            f"ray_node_gpus is {shape.gpus}, but an executor has {gpus} GPUs. "
            "Lower it, or raise spark.executor.resource.gpu.amount."
        )
    if cores is None:
        return
    if shape.cores and shape.cores > cores:
        raise DoesNotFit(
            f"ray_node_cpu_cores is {shape.cores}, but an executor has {cores} cores. "
            f"Lower it, or raise {cores_setting}."
        )
    if allocation.max_executors is None:
        return
    executor = capacity.largest_executor(shape, allocation)
    max_nodes = allocation.max_executors * capacity.nodes_that_fit(shape, allocation, executor)
    if count > max_nodes:
        executor_size = f"{cores} cores and {gpus} GPUs" if gpus else f"{cores} cores"
        remedy = cores_setting if allocation.local else f"the number of executors or {cores_setting}"
        raise DoesNotFit(
            f"{count} nodes of {capacity.usual_node(shape, allocation).cores} cores are asked for, "
            f"but this application can hold at most {max_nodes}: "
            f"{allocation.max_executors} executors of {executor_size}. "
            f"Lower num_ray_nodes or the size of a node, or raise {remedy}."
        )


def _check_together(allocation: Allocation, sizes: Mapping[str, GroupSize]) -> None:
    """Places every group's MIN as a start does: the largest nodes first, each on the emptiest executor."""
    if allocation.max_executors is None or allocation.executor_cores is None:
        return
    nodes = {name: capacity.usual_node(size.shape, allocation) for name, size in sizes.items()}
    free = [capacity.largest_executor(sizes[DEFAULT_GROUP].shape, allocation)] * allocation.max_executors
    for name in sorted(sizes, key=lambda name: (nodes[name].gpus, nodes[name].cores), reverse=True):
        if not _place(free, nodes[name], sizes[name].nodes.low):
            raise _no_room_beside_others(allocation, name, nodes[name])
    for name, size in sizes.items():
        starts_empty = size.nodes.low == 0 and size.nodes.high > 0
        if starts_empty and not any(room.times_that_fit(nodes[name]) for room in free):
            raise _no_room_beside_others(allocation, name, nodes[name])


def _place(free: list[capacity.Room], node: capacity.Room, count: int) -> bool:
    """Takes room for `count` nodes out of `free`. Returns whether there was enough."""
    while count:
        free.sort(key=lambda room: (room.cores, room.gpus, room.slots), reverse=True)
        chosen = [index for index, room in enumerate(free) if room.times_that_fit(node)][:count]
        if not chosen:
            return False
        for index in chosen:
            free[index] = free[index].without(node)
        count -= len(chosen)
    return True


def _no_room_beside_others(allocation: Allocation, group: str, node: capacity.Room) -> DoesNotFit:
    return DoesNotFit(
        f"Group {group} does not fit: beside the MIN of the other groups, {allocation.max_executors} executors of "
        f"{allocation.executor_cores} cores and {allocation.executor_gpus} GPUs have no room for its nodes of "
        f"{node.cores} cores and {node.gpus} GPUs. Lower num_ray_nodes or ray_node_cpu_cores, there or at the top "
        "level, or turn on dynamic allocation, which gives each group executors of its own."
    )


def virtual_memory_shortfall(container: Container | None, ratio: float | None, cores: int) -> str | None:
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
