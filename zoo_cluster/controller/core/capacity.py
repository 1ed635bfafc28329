"""How many nodes fit an executor, which executors have a place for one more, and how many nodes are missing."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from ...wire.allocation import Allocation, Executor, Shape
from ...wire.immutable import immutable
from ...wire.settings import Settings
from .fleet import Fleet, NodeGroup
from .node import DEPARTING, Node

_ROUNDING_SLACK = 1e-6


@immutable
class Room:
    """What an executor has, or what a node takes of it."""

    cores: int
    gpus: int
    slots: int  # Spark's tasks

    def without(self, taken: "Room") -> "Room":
        return Room(self.cores - taken.cores, self.gpus - taken.gpus, self.slots - taken.slots)

    def times_that_fit(self, node: "Room") -> int:
        pairs = ((self.cores, node.cores), (self.gpus, node.gpus), (self.slots, node.slots))
        return max(0, min(free // needed for free, needed in pairs if needed))


def executor_room(shape: Shape, allocation: Allocation, cores: int, gpus: int) -> Room:
    """Returns what an empty executor has for the tasks that hold nodes of this shape."""
    if shape.uses_profile:
        return Room(cores, gpus, slots=cores)
    slots = math.floor(allocation.tasks_on(cores))
    if gpus and allocation.task_gpus:
        slots = min(slots, int(gpus / allocation.task_gpus + _ROUNDING_SLACK))
    return Room(cores, gpus, slots)


def largest_executor(shape: Shape, allocation: Allocation) -> Room:
    """Returns the room of the largest executor that Spark can give to nodes of this shape."""
    if shape.executor:
        return executor_room(shape, allocation, shape.executor.cores, shape.executor.gpus)
    return executor_room(shape, allocation, allocation.executor_cores or 1, allocation.executor_gpus)


def node_size(shape: Shape, allocation: Allocation, executor: Room) -> Room:
    """Returns what one node takes of such an executor."""
    cores = shape.cores or max(1, executor.cores // shape.nodes_per_executor)
    gpus = shape.gpus
    if gpus is None:
        gpus = executor.gpus // shape.nodes_per_executor
    if not shape.reserves_slots:
        return Room(cores, gpus, slots=0)
    if shape.uses_profile:
        return Room(cores, gpus, slots=1)
    covering = math.ceil(allocation.tasks_on(cores))
    if executor.gpus and allocation.task_gpus:  # each slot stands for a share of the cores and of the GPUs
        covering = math.ceil(executor.slots * max(cores / executor.cores, gpus / executor.gpus) - _ROUNDING_SLACK)
    return Room(cores, gpus, slots=max(1, min(covering, executor.slots)))


def usual_node(shape: Shape, allocation: Allocation) -> Room:
    return node_size(shape, allocation, largest_executor(shape, allocation))


def nodes_that_fit(shape: Shape, allocation: Allocation, executor: Room) -> int:
    """Returns how many nodes fit an empty executor."""
    return executor.times_that_fit(node_size(shape, allocation, executor))


def by_cost(fleet: Fleet) -> list[NodeGroup]:
    """Returns the groups, cheapest first. A GPU costs more than any custom resource, and that more than any cores."""

    def cost(group: NodeGroup) -> tuple[int, int, int, int]:
        node = usual_node(group.shape, fleet.allocation)
        return node.gpus, len(group.settings.resources), node.cores, group.settings.ray_node_memory or 0

    return sorted(fleet.groups.values(), key=cost)


@dataclass(slots=True)
class _Tenants:
    """The nodes of one executor. The numbers also count those that are only planned."""

    nodes: list[Node] = field(default_factory=list)
    count: int = 0
    cores: int = 0
    gpus: int = 0
    slots: int = 0

    def take(self, cores: int, gpus: int, slots: int) -> None:
        self.count += 1
        self.cores += cores
        self.gpus += gpus
        self.slots += slots


_NO_TENANTS = _Tenants()


class Capacity:
    """What is free on each executor that is known. It counts the fleet once, and lives for one decision."""

    def __init__(self, fleet: Fleet) -> None:
        self.allocation = fleet.allocation
        self._exclusions = fleet.exclusions
        self._tenants: dict[str, _Tenants] = defaultdict(_Tenants)  # by executor
        # Thousands of executors are alike, so each case is worked out once.
        self._sizes: dict[tuple[str, int, int], Room] = {}
        self._places: dict[tuple[str, int, int, int, int, int], int] = {}
        for node in fleet.nodes.values():
            self.add(node)

    def add(self, node: Node) -> None:
        if node.executor is not None:
            tenants = self._tenants[node.executor]
            tenants.nodes.append(node)
            tenants.take(node.cores, len(node.gpus), node.slots.needed)

    def plan(self, executor: Executor, group: NodeGroup) -> Room:
        """Keeps a place for a node that is to come, and returns its size."""
        size = self.node_size(executor, group)
        self._tenants[executor.id].take(size.cores, size.gpus, size.slots)
        return size

    def nodes_on(self, executor: Executor) -> list[Node]:
        return self._tenants.get(executor.id, _NO_TENANTS).nodes

    def node_size(self, executor: Executor, group: NodeGroup) -> Room:
        case = (group.name, executor.cores, len(executor.gpus))
        if case not in self._sizes:
            self._sizes[case] = node_size(group.shape, self.allocation, self._room_of(executor, group))
        return self._sizes[case]

    def free_places(self, executor: Executor, group: NodeGroup) -> int:
        if self._exclusions.bars(executor) or executor.decommissioning or executor.profile != group.shape.executor:
            return 0
        taken = self._tenants.get(executor.id, _NO_TENANTS)
        case = (group.name, executor.cores, len(executor.gpus), taken.cores, taken.gpus, taken.slots)
        if case not in self._places:
            free = self._room_of(executor, group).without(Room(taken.cores, taken.gpus, taken.slots))
            self._places[case] = free.times_that_fit(self.node_size(executor, group))
        return self._places[case]

    def best_places(self, group: NodeGroup, failed_hosts: Container[str]) -> Iterator[Executor]:
        """Yields an executor for each free place, best first: spread out, and away from recent trouble."""
        on_host = Counter(node.host for tenants in self._tenants.values() for node in tenants.nodes)
        queue = []
        for order, executor in enumerate(self.allocation.executors.values()):
            for added in range(self.free_places(executor, group)):
                neighbours = on_host.get(executor.host, 0)
                on_host[executor.host] = neighbours + 1
                tenants = self._tenants.get(executor.id, _NO_TENANTS).count + added
                flaws = (executor.id in self._exclusions.avoided, executor.host in failed_hosts, tenants, neighbours)
                if any(flaws):
                    queue.append((*flaws, order, executor))
                else:
                    yield executor  # none can be better, so a small batch need not look at every executor
        heapq.heapify(queue)
        while queue:
            yield heapq.heappop(queue)[-1]

    def _room_of(self, executor: Executor, group: NodeGroup) -> Room:
        return executor_room(group.shape, self.allocation, executor.cores, len(executor.gpus))


def can_grow(allocation: Allocation, shape: Shape) -> bool:
    """Returns whether an executor for nodes of this shape could be had beyond those that are listed."""
    if not allocation.dynamic and not allocation.is_partial:
        return False
    present = allocation.executors_per_profile[shape.executor]
    return allocation.max_executors is None or present < allocation.max_executors


def has_room(fleet: Fleet, group: NodeGroup) -> bool:
    """Returns whether one more node of a group could start, on an executor that is there or that Spark could add."""
    if can_grow(fleet.allocation, group.shape):
        return True
    capacity = Capacity(fleet)
    return any(capacity.free_places(executor, group) for executor in fleet.allocation.executors.values())


def has_free_task_slot(fleet: Fleet) -> bool:
    """Returns whether the nodes leave Spark a slot for other jobs."""
    allocation = fleet.allocation
    shape = fleet.default_group.shape
    if not shape.reserves_slots or can_grow(allocation, Shape()):
        return True
    executors = [executor for executor in allocation.executors.values() if executor.profile is None]
    free = {each.id: executor_room(Shape(), allocation, each.cores, len(each.gpus)) for each in executors}
    for node in fleet.nodes.values():
        if node.executor in free:
            taken = Room(node.cores, 0, 0) if shape.uses_profile else Room(0, 0, node.slots.needed)
            free[node.executor] = free[node.executor].without(taken)
    return any(room.cores >= allocation.task_cpus and room.slots > 0 for room in free.values())


def missing_nodes(fleet: Fleet, settings: Settings) -> Counter[str]:
    """Returns how many nodes to add to each group: up to the wanted count, and one more for a hot switch."""
    missing: Counter[str] = Counter()
    if fleet.paused or not fleet.may_launch(settings):
        return missing
    if fleet.losses.awaits_replacement and "reschedule" not in settings.recovery:
        return missing
    present = [node for node in fleet.nodes.values() if node.on_executor and not _leaves_on_notice(node)]
    staying = [node for node in present if node.rank is not None or node.state not in DEPARTING]
    switching = fleet.switching
    for group in fleet.groups.values():
        target = group.wanted
        if switching is not None and switching.group == group.name and not switching.is_head:
            target += 1
        allowed = group.max_nodes + 1 - group.count(present)
        missing[group.name] = min(target - group.count(staying), allowed)
    return +missing


def _leaves_on_notice(node: Node) -> bool:
    """Such a node does not count towards MAX, so that all successors can start while it drains."""
    return node.departure is not None and node.departure.is_notice and node.rank is None and node.state in DEPARTING
