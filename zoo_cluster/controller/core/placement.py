"""The Spark tasks that bring nodes: which to ask for, and what to tell each one that starts.

A task connects to the controller and offers its executor. It may start a node only if one is needed at that moment,
so retried and speculative tasks add none. Barrier mode is not used, because Spark refuses it under dynamic allocation.
"""

from collections import Counter
from dataclasses import replace
from itertools import islice

from ...wire.allocation import Allocation, Executor
from ...wire.settings import Settings
from ...wire.specs import NodeSpec
from . import hosts, starting
from .capacity import Capacity, by_cost, can_grow, missing_nodes, usual_node
from .effects import AssignTask, CancelTasks, RequestTasks
from .fleet import Fleet, NodeGroup, Offer, TaskRequest
from .node import Node
from .store import Action, Clock, ClusterStore, backoff_s, do

FIRST_BATCH_NODES = 100
MAX_PARKED_S = 30.0
STUCK_REQUEST_S = 8.0
UNHEARD_REQUEST_S = 30.0
FIRST_REFUSAL_BACKOFF_S = 0.05

TasksByExecutor = Counter[str | None]  # None is for anywhere


def launch(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Asks Spark for the tasks that are missing, and gives back those that are of no more use."""
    if not fleet.is_sized:
        return []
    launches = fleet.launches
    missing = missing_nodes(fleet, settings)
    actions = []
    for request_id, parked_at in launches.parked.items():
        if not missing or clock.has_reached(parked_at + MAX_PARKED_S):
            actions.append(do(ClusterStore.release_task, request_id))

    # Each batch costs a pass over all nodes, so batches of one size would make a start quadratic.
    batch_size = settings.launch_batch or max(FIRST_BATCH_NODES, len(fleet.nodes))
    capacity = Capacity(fleet) if missing else None
    for group in reversed(by_cost(fleet)):  # large nodes are the hardest to place
        needed = _tasks_for_empty_slots(fleet, group)
        if capacity and missing[group.name]:
            needed += _tasks_for_new_nodes(fleet, group, min(missing[group.name], batch_size), capacity)
        requested = Counter(each.executor for each in launches.requests.values() if each.group == group.name)
        shortfall = needed.total() - requested.total()
        if shortfall > 0 and clock.has_reached(launches.not_before):
            actions.append(do(_request_tasks, group, list(islice((needed - requested).elements(), shortfall))))
        elif requested and (not needed or _is_stuck(fleet, settings, requested, clock)):
            actions.append(do(_withdraw_tasks, group))
    return actions


def _tasks_for_empty_slots(fleet: Fleet, group: NodeGroup) -> TasksByExecutor:
    """Spark cancels tasks, as at Ctrl-C, while their nodes live on. Those get their slots back first."""
    tasks: TasksByExecutor = Counter()
    for node in fleet.nodes.values():
        if node.slots.needed and node.lacks_slots and node.group == group.name:
            tasks[node.executor] += node.slots.missing
    return tasks


def _tasks_for_new_nodes(fleet: Fleet, group: NodeGroup, count: int, capacity: Capacity) -> TasksByExecutor:
    """Directs tasks to executors with room. The rest go anywhere, which makes Spark ask for more executors."""
    tasks: TasksByExecutor = Counter()
    places = list(islice(capacity.best_places(group, hosts.records(fleet)), count))
    for executor in places:
        tasks[executor.id] += max(1, capacity.plan(executor, group).slots)
    if fleet.allocation.dynamic or can_grow(fleet.allocation, group.shape):
        tasks_per_node = max(1, usual_node(group.shape, fleet.allocation).slots)
        tasks[None] += (count - len(places)) * tasks_per_node
    return tasks


def _is_stuck(fleet: Fleet, settings: Settings, requested: TasksByExecutor, clock: Clock) -> bool:
    """Spark goes on sending tasks to an executor whose host is dead, until its own timeout."""
    allocation = fleet.allocation
    requested_at = fleet.launches.requested_at
    if allocation.is_partial:  # a task's failure is not heard of while others of its job hold slots
        return clock.has_reached(requested_at + (settings.start_timeout if allocation.dynamic else UNHEARD_REQUEST_S))
    if not clock.has_reached(requested_at + STUCK_REQUEST_S):
        return False
    named = [executor for executor in requested if executor is not None]
    return any(executor not in allocation.executors or executor in fleet.exclusions.avoided for executor in named)


def _request_tasks(store: ClusterStore, group: NodeGroup, executors: list[str | None]) -> None:
    launches = store.fleet.launches
    tasks = {store.new_id(): executor for executor in executors}
    for request_id, executor in tasks.items():
        launches.requests[request_id] = TaskRequest(group.name, executor)
    launches.requested_at = store.now
    store.emit(RequestTasks(tasks, group.name, group.shape))


def _withdraw_tasks(store: ClusterStore, group: NodeGroup) -> None:
    launches = store.fleet.launches
    launches.requests = {request_id: each for request_id, each in launches.requests.items() if each.group != group.name}
    store.emit(CancelTasks(but=frozenset(launches.requests)))


# The tasks that have started.


def answer_offers(store: ClusterStore) -> None:
    """This also runs while paused, so that no task hangs on its slot without an answer."""
    if store.fleet.launches.offers:
        _OfferRound(store).answer_all()
        list_known_executors(store.fleet)


def decline_offers(store: ClusterStore) -> None:
    for request_id in list(store.fleet.launches.offers):
        store.release_task(request_id)


def list_known_executors(fleet: Fleet) -> None:
    """Where Spark gives no list, the executors that have a node are the only ones known to live."""
    if fleet.allocation.is_partial:
        executors = {node.placed_on.id: node.placed_on for node in fleet.nodes.values() if node.placed_on}
        fleet.allocation = replace(fleet.allocation, executors=executors)


class _OfferRound:
    """Answers all waiting offers from one count of the fleet, so that each offer costs little."""

    def __init__(self, store: ClusterStore) -> None:
        fleet = store.fleet
        self._store = store
        self._fleet = fleet
        self._capacity = Capacity(fleet)
        self._vacant_ranks = starting.vacant_ranks(fleet, store.settings)
        self._ranked = Counter(node.group for node in fleet.members())
        self._needed = missing_nodes(fleet, store.settings)

    def answer_all(self) -> None:
        """A task of no use is ended. Launches then slow down, because Spark may send the next to the same place."""
        launches = self._fleet.launches
        surplus = 0
        for request_id, waiting in list(launches.offers.items()):
            offer = self._with_known_executor(waiting)
            if offer is None:
                continue
            del launches.offers[request_id]
            was_requested = launches.requests.pop(request_id, None) is not None
            self._store.request_pass()
            if self._use(offer):
                continue
            self._store.release_task(request_id)
            if self._fleet.allocation.is_partial and not was_requested:
                continue  # one of the spare tasks that look for the right executor
            if self._needed.total():
                self._back_off(1)
            else:
                surplus += 1
        if surplus and any(node.lacks_slots for node in self._fleet.nodes.values()):
            self._back_off(surplus)

    def _with_known_executor(self, offer: Offer) -> Offer | None:
        """Completes an offer from Spark's list. Returns None while that is awaited: a task sees only its own GPUs."""
        allocation = self._fleet.allocation
        executor = offer.executor
        if known := allocation.executors.get(executor.id):
            executor = known if known.host == executor.host else replace(known, host=executor.host)
        elif allocation.is_partial and executor.profile is None:
            executor = _as_configured(executor, allocation)
        elif allocation.executor_gpus and executor.profile is None:
            return None
        return Offer(offer.request_id, executor, offer.gpus, offer.group)

    def _use(self, offer: Offer) -> bool:
        """Has the task hold a slot for a node that is there, start a new node, or park. Returns False for none."""
        fleet = self._fleet
        groups = _groups_that_can_use(offer, fleet)
        for group in groups:
            for node in self._capacity.nodes_on(offer.executor):
                has_its_gpus = not _spark_assigns_gpus(group, fleet) or set(offer.gpus) == set(node.gpus)
                if node.group == group.name and node.lacks_slots and has_its_gpus:
                    self._assign(offer.request_id, node)
                    return True
        short_groups = [group for group in groups if self._needed[group.name] > 0]
        for group in short_groups:
            if new_node := self._new_node(offer, group):
                self._admit(new_node, offer)
                return True
        if short_groups and fleet.allocation.dynamic:
            # It sits on a slot that is of no use, so that the next task waits and Spark asks for another executor.
            fleet.launches.parked[offer.request_id] = self._store.now
            return True
        return False

    def _new_node(self, offer: Offer, group: NodeGroup) -> Node | None:
        """Returns a node of this group, if the task's executor has room for one."""
        executor = offer.executor
        usable_gpus = offer.gpus  # first, because Spark keeps these for the task
        if not _spark_assigns_gpus(group, self._fleet):
            usable_gpus += tuple(gpu for gpu in executor.gpus if gpu not in offer.gpus)
        taken_gpus = {gpu for node in self._capacity.nodes_on(executor) for gpu in node.gpus}
        vacant_gpus = tuple(gpu for gpu in usable_gpus if gpu not in taken_gpus)
        size = self._capacity.node_size(executor, group)
        if not self._capacity.free_places(executor, group) or len(vacant_gpus) < size.gpus:
            return None
        node = self._store.new_node(executor.host, executor.id, size.cores)
        node.placed_on = executor
        node.group = group.name
        node.gpus = vacant_gpus[: size.gpus]
        node.slots.needed = size.slots
        return node

    def _admit(self, node: Node, offer: Offer) -> None:
        """A node beyond the wanted count gets no rank: it is the successor of one that will leave."""
        store = self._store
        if starting.is_next_head(node, self._fleet, store.settings, store.now):
            store.make_head(node)
            store.give_rank(node, 0)
        elif self._ranked[node.group] < self._fleet.groups[node.group].wanted:
            store.give_rank(node, next(self._vacant_ranks))
        if node.rank is not None:
            self._ranked[node.group] += 1
        self._needed[node.group] -= 1
        self._capacity.add(node)
        self._fleet.launches.refusals = 0
        self._assign(offer.request_id, node)
        store.add_node(node)
        store.emit(AssignTask(offer.request_id, self._spec_of(node, offer)))

    def _assign(self, request_id: str, node: Node) -> None:
        self._fleet.launches.assigned[request_id] = node
        if node.slots.needed:
            node.slots.holders.add(request_id)
        self._store.time_missing_slots(node)

    def _spec_of(self, node: Node, offer: Offer) -> NodeSpec:
        allocation = self._fleet.allocation
        group = self._fleet.groups[node.group]
        spark_manages_gpus = allocation.executor_gpus or any(each.shape.gpus for each in self._fleet.groups.values())
        return NodeSpec(
            node_id=node.id,
            cores=node.cores,
            executor_cores=offer.executor.cores,
            group=group.name,
            gpus=list(node.gpus) if spark_manages_gpus else None,
            memory=group.settings.ray_node_memory,
            object_store=group.settings.object_store_memory,
            resources=group.settings.resources,
            labels=group.settings.labels,
            executors_on_host=max(1, allocation.executors_per_host[node.host]),
        )

    def _back_off(self, refusals: int) -> None:
        """Slows the launches, because Spark sends the tasks where they are of no use."""
        launches = self._fleet.launches
        launches.refusals += refusals
        launches.not_before = self._store.now + backoff_s(launches.refusals, FIRST_REFUSAL_BACKOFF_S)


def _groups_that_can_use(offer: Offer, fleet: Fleet) -> list[NodeGroup]:
    """A plain task can serve any group that needs no resource profile."""
    if offer.group is None:
        return [group for group in fleet.groups.values() if not group.shape.uses_profile]
    return [fleet.groups[offer.group]]


def _spark_assigns_gpus(group: NodeGroup, fleet: Fleet) -> bool:
    """If so, a node may use only the GPUs of its own task."""
    return group.shape.uses_profile and fleet.allocation.whole_gpus


def _as_configured(executor: Executor, allocation: Allocation) -> Executor:
    """Only the number of its GPUs is known, which is enough where Spark gives each node's task its own."""
    cores = (allocation.local and allocation.executor_cores) or executor.cores
    return replace(executor, cores=cores, gpus=("?",) * allocation.executor_gpus)
