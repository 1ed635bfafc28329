"""Where nodes go, and which Spark tasks it takes to get them there."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from ..model import actions as do
from ..model.actions import Action
from ..model.fleet import DEPARTING, Executor, Fleet, Node, Offer, Shape
from ..model.settings import Settings

FIRST_BATCH = 100
PARK = 30.0
STUCK = 8.0


@dataclass(frozen=True)
class Admit:
    offer: Offer
    cores: int
    gpus: tuple[str, ...]
    slots: int


@dataclass(frozen=True)
class Hold:
    offer: Offer
    node: Node


@dataclass(frozen=True)
class Park:
    """Sit on a slot that is of no use, so that the next task waits and Spark asks for another executor."""

    offer: Offer


@dataclass(frozen=True)
class Decline:
    offer: Offer


class Room:
    """What is free on each executor."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.shape = fleet.shape or Shape()
        self.tenants: dict[str, list[Node]] = {}
        for node in fleet.nodes.values():
            self.add(node)

    def add(self, node: Node) -> None:
        if node.executor:
            self.tenants.setdefault(node.executor, []).append(node)

    def cores(self, executor_cores: int) -> int:
        return self.shape.cores or max(1, executor_cores // self.shape.per_executor)

    def gpus(self, executor_gpus: int) -> int:
        return executor_gpus // self.shape.per_executor if self.shape.gpus is None else self.shape.gpus

    def slots(self, executor_cores: int) -> int:
        """The Spark tasks that hold one node."""
        if not self.shape.reserve or self.shape.profile:
            return int(self.shape.reserve)
        task_cpus = self.fleet.allocation.task_cpus
        return max(1, min(math.ceil(self.cores(executor_cores) / task_cpus), executor_cores // task_cpus))

    def capacity(self, cores: int, gpus: int) -> int:
        """The nodes that fit an empty executor."""
        count = cores // self.cores(cores)
        if self.shape.reserve and not self.shape.profile:
            count = min(count, cores // self.fleet.allocation.task_cpus // self.slots(cores))
        return min(count, gpus // self.gpus(gpus)) if self.gpus(gpus) else count

    def free(self, executor: Executor) -> int:
        if executor.decommissioning or executor.id in self.fleet.evacuated or executor.host in self.fleet.isolated:
            return 0
        return max(0, self.capacity(executor.cores, len(executor.gpus)) - len(self.tenants.get(executor.id, ())))

    def places(self, now: float) -> Iterator[Executor]:
        """Executors for new nodes, best first: spread out, and away from recent trouble."""
        on_host = Counter(node.host for nodes in self.tenants.values() for node in nodes)
        queue = []
        for order, executor in enumerate(self.fleet.allocation.executors.values()):
            taken, avoided = len(self.tenants.get(executor.id, ())), self.fleet.avoided.get(executor.id, 0) > now
            for extra in range(self.free(executor)):
                queue.append((avoided, taken + extra, on_host[executor.host], order, executor))
                on_host[executor.host] += 1
        heapq.heapify(queue)
        while queue:
            yield heapq.heappop(queue)[-1]


def has_room(fleet: Fleet) -> bool:
    """Whether one more node could start, on an executor that is there or that Spark could add."""
    allocation, room = fleet.allocation, Room(fleet)
    if allocation.dynamic and (allocation.most is None or len(allocation.executors) < allocation.most):
        return True
    return any(room.free(executor) for executor in allocation.executors.values())


def may_launch(fleet: Fleet, settings: Settings) -> bool:
    return fleet.bootstrap_failures < settings.protected_failure_count


def missing(fleet: Fleet, settings: Settings) -> int:
    """The nodes to add: up to the wanted count, and one more for a hot switch."""
    if fleet.paused or not may_launch(fleet, settings):
        return 0
    if fleet.last_loss is not None and "reschedule" not in settings.recovery:
        return 0
    staying = leaving = 0
    for node in fleet.nodes.values():
        if node.executor:
            staying += node.rank is not None or node.state not in DEPARTING
            leaving += node.rank is None and node.state in DEPARTING
    extra = fleet.switching is not None and not fleet.switching.is_head
    return max(0, min(fleet.wanted + extra - staying, fleet.high + 1 - staying - leaving))


def answer(offer: Offer, room: Room, needed: int) -> Admit | Hold | Park | Decline:
    """A task is judged by what is needed when it calls. So a retried or speculative one adds no node."""
    executor, shape = offer.executor, room.shape
    tenants = room.tenants.get(executor.id, [])
    assigned = shape.profile and room.fleet.allocation.whole_gpus
    for node in tenants:
        same_gpus = not assigned or set(offer.gpus) == set(node.gpus)
        if len(node.holders) < node.slots and node.state not in DEPARTING and same_gpus:
            return Hold(offer, node)
    if not needed:
        return Decline(offer)
    taken = {gpu for node in tenants for gpu in node.gpus}
    vacant = tuple(gpu for gpu in (offer.gpus if assigned else executor.gpus) if gpu not in taken)
    gpus = room.gpus(len(executor.gpus))
    if room.free(executor) and len(vacant) >= gpus:
        return Admit(offer, room.cores(executor.cores), vacant[:gpus], room.slots(executor.cores))
    return Park(offer) if room.fleet.allocation.dynamic else Decline(offer)


def launch(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    if fleet.shape is None:
        return []
    # Each batch costs a pass over all nodes, so batches of one size would make a start quadratic.
    needed = min(missing(fleet, settings), settings.launch_batch or max(FIRST_BATCH, len(fleet.nodes)))
    actions: list[Action] = [
        do.Release(ticket) for ticket, since in fleet.parked.items() if not needed or now - since > PARK
    ]
    tasks: Counter[str | None] = Counter()
    for node in fleet.nodes.values():
        if len(node.holders) < node.slots and node.state not in DEPARTING:
            tasks[node.executor] += node.slots - len(node.holders)
    if needed:
        room = Room(fleet)
        places = list(islice(room.places(now), needed))
        for executor in places:
            tasks[executor.id] += room.slots(executor.cores) or 1
        if fleet.allocation.dynamic:
            tasks[None] += (needed - len(places)) * (room.slots(fleet.allocation.executor_cores or 1) or 1)
    short = tasks.total() - len(fleet.requests)
    if short > 0 and now >= fleet.launch_after:
        actions.append(do.Launch(list(islice((tasks - Counter(fleet.requests.values())).elements(), short))))
    elif fleet.requests and (not tasks.total() or _is_stuck(fleet, now)):
        actions.append(do.Withdraw())
    return actions


def _is_stuck(fleet: Fleet, now: float) -> bool:
    """Spark goes on sending tasks to an executor whose host is dead, until its own timeout."""
    return now - fleet.requested_at > STUCK and any(
        executor and (executor not in fleet.allocation.executors or fleet.avoided.get(executor, 0) > now)
        for executor in fleet.requests.values()
    )


def backoff(failures: int, first: float) -> float:
    return min(10.0, first * 2.0 ** min(failures - 1, 10))
