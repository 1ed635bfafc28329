"""Answers the Spark tasks that have started and offer their executors."""

from collections import Counter
from dataclasses import replace

from ...wire.allocation import Allocation, Executor
from ...wire.specs import NodeSpec
from . import placement, ranks, starting
from .capacity import Capacity
from .effects import AssignTask
from .fleet import Fleet, Offer
from .node import Node
from .store import ClusterStore

FIRST_REFUSAL_BACKOFF_S = 0.05


def answer_offers(store: ClusterStore) -> None:
    if store.fleet.launches.offers:
        _OfferRound(store).answer_all()
        list_known_executors(store.fleet)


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
        self._vacant_ranks = ranks.vacant(fleet, store.settings)
        self._ranked = Counter(node.group for node in fleet.members())
        self._needed = placement.missing_nodes(fleet, store.settings)

    def answer_all(self) -> None:
        launches = self._fleet.launches
        surplus = 0
        for request_id, waiting in list(launches.offers.items()):
            offer = self._with_known_executor(waiting)
            if offer is None:
                continue
            del launches.offers[request_id]
            was_requested = launches.requests.pop(request_id, None) is not None
            match placement.answer(offer, self._fleet, self._capacity, self._needed):
                case placement.Admit() as size:
                    self._admit(offer, size)
                case placement.HoldSlot(node):
                    self._assign(request_id, node)
                case placement.Park():
                    launches.parked[request_id] = self._store.now
                case placement.Decline():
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
        known = allocation.executors.get(offer.executor.id)
        if known is not None:
            return replace(offer, executor=replace(known, host=offer.executor.host))
        if allocation.is_partial and offer.executor.profile is None:
            return replace(offer, executor=_as_configured(offer.executor, allocation))
        if allocation.executor_gpus and offer.executor.profile is None:
            return None
        return offer

    def _back_off(self, refusals: int) -> None:
        """Slows the launches, because Spark sends the tasks where they are of no use."""
        launches = self._fleet.launches
        launches.refusals += refusals
        launches.not_before = self._store.now + placement.backoff_s(launches.refusals, FIRST_REFUSAL_BACKOFF_S)

    def _admit(self, offer: Offer, size: placement.Admit) -> None:
        store = self._store
        node = store.new_node(offer.executor.host, offer.executor.id, size.cores)
        node.placed_on = offer.executor
        node.group = size.group
        node.gpus = size.gpus
        node.slots.needed = size.slots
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


def _as_configured(executor: Executor, allocation: Allocation) -> Executor:
    """Only the number of its GPUs is known, which is enough where Spark gives each node's task its own."""
    cores = (allocation.local and allocation.executor_cores) or executor.cores
    return replace(executor, cores=cores, gpus=("?",) * allocation.executor_gpus)


def decline_offers(store: ClusterStore) -> None:
    for request_id in list(store.fleet.launches.offers):
        store.release_task(request_id)
