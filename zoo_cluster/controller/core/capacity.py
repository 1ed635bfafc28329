"""How many nodes fit an executor, and which executors have a place for one more."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ...wire.allocation import Allocation, Executor, Shape
from .fleet import Fleet, NodeGroup
from .node import Node

_ROUNDING_SLACK = 1e-6


class Room(NamedTuple):
    """What an executor has, or what a node takes of it."""

    cores: int
    gpus: int
    slots: int  # Spark's tasks

    def without(self, taken: "Room") -> "Room":
        return Room(self.cores - taken.cores, self.gpus - taken.gpus, self.slots - taken.slots)

    def times_that_fit(self, node: "Room") -> int:
        return max(0, min(free // needed for free, needed in zip(self, node, strict=True) if needed))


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


class Capacity:
    """What is free on each executor that is known."""

    def __init__(self, fleet: Fleet) -> None:
        self.allocation = fleet.allocation
        self._exclusions = fleet.exclusions
        self._nodes_by_executor: dict[str, list[Node]] = {}
        self._taken: dict[str, list[Room]] = {}  # by executor: its nodes, and those that are planned for it
        for node in fleet.nodes.values():
            self.add(node)

    def add(self, node: Node) -> None:
        if node.executor is not None:
            self._nodes_by_executor.setdefault(node.executor, []).append(node)
            self._taken.setdefault(node.executor, []).append(Room(node.cores, len(node.gpus), node.slots.needed))

    def plan(self, executor: Executor, shape: Shape) -> None:
        """Keeps a place for a node that is to come."""
        self._taken.setdefault(executor.id, []).append(self.node_size(executor, shape))

    def nodes_on(self, executor: Executor) -> list[Node]:
        return self._nodes_by_executor.get(executor.id, [])

    def node_size(self, executor: Executor, shape: Shape) -> Room:
        return node_size(shape, self.allocation, self._room_of(executor, shape))

    def free_places(self, executor: Executor, shape: Shape) -> int:
        excluded = executor.id in self._exclusions.evacuated or self._exclusions.bars(executor.host)
        if excluded or executor.decommissioning or executor.profile != shape.executor:
            return 0
        free = self._room_of(executor, shape)
        for taken in self._taken.get(executor.id, ()):
            free = free.without(taken)
        return free.times_that_fit(self.node_size(executor, shape))

    def best_places(self, shape: Shape, now: float) -> Iterator[Executor]:
        """Yields an executor for each free place, best first: spread out, and away from recent trouble."""
        on_host = Counter(node.host for nodes in self._nodes_by_executor.values() for node in nodes)
        queue = []
        for order, executor in enumerate(self.allocation.executors.values()):
            taken = len(self._taken.get(executor.id, ()))
            avoided = self._exclusions.avoided.get(executor.id, 0) > now
            has_failed = executor.host in self._exclusions.failing
            for added in range(self.free_places(executor, shape)):
                queue.append((avoided, has_failed, taken + added, on_host[executor.host], order, executor))
                on_host[executor.host] += 1
        heapq.heapify(queue)
        while queue:
            yield heapq.heappop(queue)[-1]

    def _room_of(self, executor: Executor, shape: Shape) -> Room:
        return executor_room(shape, self.allocation, executor.cores, len(executor.gpus))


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
    return any(capacity.free_places(executor, group.shape) for executor in fleet.allocation.executors.values())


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
