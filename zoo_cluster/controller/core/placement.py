"""Which Spark tasks it takes to get the missing nodes, and what to tell each task that starts."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

from ...wire.allocation import Shape
from ...wire.settings import Settings
from . import advice as do
from .advice import Action
from .capacity import Capacity, by_cost, can_grow, usual_node
from .fleet import Fleet, NodeGroup, Offer
from .node import DEPARTING, Node

FIRST_BATCH_NODES = 100
MAX_PARKED_S = 30.0
STUCK_REQUEST_S = 8.0
UNHEARD_REQUEST_S = 30.0
MAX_BACKOFF_S = 10.0
MAX_DOUBLINGS = 10

TasksByExecutor = Counter[str | None]  # None is for anywhere


@dataclass(frozen=True)
class Admit:
    """Start a new node of this size."""

    group: str
    cores: int
    gpus: tuple[str, ...]
    slots: int


@dataclass(frozen=True)
class HoldSlot:
    """Sit on a slot for a node that is already there."""

    node: Node


@dataclass(frozen=True)
class Park:
    """Sit on a slot that is of no use, so that the next task waits and Spark asks for another executor."""


@dataclass(frozen=True)
class Decline:
    """End at once."""


def may_launch(fleet: Fleet, settings: Settings) -> bool:
    """Returns False for a PROTECTED cluster."""
    return fleet.bootstrap_failures.in_a_row < settings.protected_failure_count


def missing_nodes(fleet: Fleet, settings: Settings) -> Counter[str]:
    """Returns how many nodes to add to each group: up to the wanted count, and one more for a hot switch."""
    missing: Counter[str] = Counter()
    if fleet.paused or not may_launch(fleet, settings):
        return missing
    if fleet.losses.awaits_replacement and "reschedule" not in settings.recovery:
        return missing
    present = [node for node in fleet.nodes.values() if node.executor is not None and not _leaves_on_notice(node)]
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


def answer(offer: Offer, fleet: Fleet, capacity: Capacity, needed: Counter[str]) -> Admit | HoldSlot | Park | Decline:
    """Judges a task by what is needed when it calls. So a retried or speculative one adds no node."""
    groups = _groups_that_can_use(offer, fleet)
    for group in groups:
        for node in capacity.nodes_on(offer.executor):
            has_its_gpus = not _spark_assigns_gpus(group, fleet) or set(offer.gpus) == set(node.gpus)
            if node.group == group.name and node.lacks_slots and has_its_gpus:
                return HoldSlot(node)
    short_groups = [group for group in groups if needed[group.name] > 0]
    for group in short_groups:
        if admission := _admit(offer, group, fleet, capacity):
            return admission
    if short_groups and fleet.allocation.dynamic:
        return Park()
    return Decline()


def _groups_that_can_use(offer: Offer, fleet: Fleet) -> list[NodeGroup]:
    if offer.group is None:
        return [group for group in fleet.groups.values() if not group.shape.uses_profile]
    return [fleet.groups[offer.group]]


def _spark_assigns_gpus(group: NodeGroup, fleet: Fleet) -> bool:
    return group.shape.uses_profile and fleet.allocation.whole_gpus


def _admit(offer: Offer, group: NodeGroup, fleet: Fleet, capacity: Capacity) -> Admit | None:
    executor = offer.executor
    usable_gpus = offer.gpus  # first, because Spark keeps these for the task
    if not _spark_assigns_gpus(group, fleet):
        usable_gpus += tuple(gpu for gpu in executor.gpus if gpu not in offer.gpus)
    taken_gpus = {gpu for node in capacity.nodes_on(executor) for gpu in node.gpus}
    vacant_gpus = tuple(gpu for gpu in usable_gpus if gpu not in taken_gpus)
    size = capacity.node_size(executor, group.shape)
    if not capacity.free_places(executor, group.shape) or len(vacant_gpus) < size.gpus:
        return None
    return Admit(group.name, size.cores, vacant_gpus[: size.gpus], size.slots)


def launch(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Asks Spark for the tasks that are missing, and gives back those that are of no more use."""
    if not fleet.is_sized:
        return []
    launches = fleet.launches
    missing = missing_nodes(fleet, settings)
    actions: list[Action] = []
    for request_id, parked_at in launches.parked.items():
        if not missing or now - parked_at > MAX_PARKED_S:
            actions.append(do.Unpark(request_id))

    # Each batch costs a pass over all nodes, so batches of one size would make a start quadratic.
    batch_size = settings.launch_batch or max(FIRST_BATCH_NODES, len(fleet.nodes))
    capacity = Capacity(fleet) if missing else None
    for group in reversed(by_cost(fleet)):  # large nodes are the hardest to place
        needed = _tasks_for_empty_slots(fleet, group)
        if capacity and missing[group.name]:
            needed += _tasks_for_new_nodes(group.shape, min(missing[group.name], batch_size), capacity, now)
        requested = Counter(each.executor for each in launches.requests.values() if each.group == group.name)
        shortfall = needed.total() - requested.total()
        if shortfall > 0 and now >= launches.not_before:
            actions.append(do.Launch(group.name, list(islice((needed - requested).elements(), shortfall))))
        elif requested and (not needed or _is_stuck(fleet, settings, requested, now)):
            actions.append(do.Withdraw(group.name))
    return actions


def _tasks_for_empty_slots(fleet: Fleet, group: NodeGroup) -> TasksByExecutor:
    tasks: TasksByExecutor = Counter()
    for node in fleet.nodes.values():
        if node.lacks_slots and node.group == group.name:
            tasks[node.executor] += node.slots.missing
    return tasks


def _tasks_for_new_nodes(shape: Shape, count: int, capacity: Capacity, now: float) -> TasksByExecutor:
    tasks: TasksByExecutor = Counter()
    places = list(islice(capacity.best_places(shape, now), count))
    for executor in places:
        capacity.plan(executor, shape)
        tasks[executor.id] += max(1, capacity.node_size(executor, shape).slots)
    if capacity.allocation.dynamic or can_grow(capacity.allocation, shape):
        tasks_per_node = max(1, usual_node(shape, capacity.allocation).slots)
        tasks[None] += (count - len(places)) * tasks_per_node
    return tasks


def _is_stuck(fleet: Fleet, settings: Settings, requested: TasksByExecutor, now: float) -> bool:
    """Spark goes on sending tasks to an executor whose host is dead, until its own timeout."""
    waited_s = now - fleet.launches.requested_at
    if fleet.allocation.is_partial:  # a task's failure is not heard of while others of its job hold slots
        return waited_s > (settings.start_timeout if fleet.allocation.dynamic else UNHEARD_REQUEST_S)
    if waited_s <= STUCK_REQUEST_S:
        return False
    for executor in requested:
        if executor is None:
            continue
        if executor not in fleet.allocation.executors or fleet.exclusions.avoided.get(executor, 0) > now:
            return True
    return False


def backoff_s(failures: int, first_s: float, limit_s: float = MAX_BACKOFF_S) -> float:
    """Returns a wait that doubles with each failure."""
    return min(limit_s, first_s * 2.0 ** min(failures - 1, MAX_DOUBLINGS))
