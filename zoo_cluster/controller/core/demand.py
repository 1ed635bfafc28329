"""What Ray's work, and request_resources(), ask of the cluster."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...wire.reports import Demand, GcsState, PendingPlacementGroup, RayNodeState
from . import fitting
from .fleet import StandingRequest


class Supply(NamedTuple):
    """The nodes that one group could add."""

    group: str
    node: RayNodeState
    room: int


@dataclass
class Needs:
    """What it takes to place some work."""

    used: set[int] = field(default_factory=set)  # indexes of the existing nodes
    added: Counter[str] = field(default_factory=Counter)  # by group
    exhausted: set[str] = field(default_factory=set)  # the groups that would have grown beyond their MAX


def is_busy(gcs: GcsState) -> bool:
    """Returns whether anything runs, waits or lives.

    Objects and request_resources() do not count: a forgotten notebook holds those forever.
    """
    if gcs.demand or gcs.placement_groups:
        return True
    if any(job.actors for job in gcs.jobs):
        return True
    return any(node.working for node in gcs.nodes.values())


def nodes_for_demand(
    demand: list[Demand], groups: list[PendingPlacementGroup], existing: list[RayNodeState], supplies: list[Supply]
) -> Needs:
    """Returns the nodes to add so that all pending work fits. Work that fits no node adds none.

    `supplies` has the cheapest group first.
    """
    if not demand and not groups:
        return Needs()
    packing = _Packing(existing, supplies)
    for group in groups:
        used: set[int] = set()
        for bundle in _largest_first(group.bundles):
            chosen = packing.place(bundle, excluded=used)
            if group.spread:
                used |= chosen
    for work in _largest_first(demand):
        packing.place(work, excluded=set())
    return packing.needs


def nodes_for_request(
    bundles: list[Demand], existing: list[RayNodeState], supplies: list[Supply], driver: RayNodeState | None
) -> Needs:
    """Returns the nodes that request_resources() needs, taking the driver's first and then the others in order.

    A request is for a size of the cluster, and not for room beside the work that runs. So nodes count as empty.
    """
    nodes = [driver or RayNodeState(), *existing]
    packing = _Packing([replace(node, free=node.total) for node in nodes], supplies)
    used: set[int] = set()
    for bundle in _largest_first(bundles):
        used |= packing.place(bundle, excluded=set())
    return replace(packing.needs, used={index - 1 for index in used if 0 < index < len(nodes)})


def follow_request(request: StandingRequest | None, earlier: GcsState | None, gcs: GcsState) -> StandingRequest | None:
    """Returns what stands after a new poll of the GCS.

    Ray keeps one request for ever, and does not say whose it is. So it lapses with the first of the jobs that could
    have made it. Ray Data and Ray Train repeat theirs for as long as they need it.
    """
    if not gcs.requested:
        return None
    earlier = earlier or GcsState()
    jobs = _job_states(gcs)
    if request is None or request.bundles != gcs.requested:
        has_lost_a_job = gcs.ended_jobs > earlier.ended_jobs or not jobs
    elif request.has_lapsed or not request.jobs <= jobs:
        has_lost_a_job = True
    else:
        return request
    # A job that has only just begun may have made the request, or the same one again.
    earlier_ids = {job.id for job in earlier.jobs}
    has_new_job = any(job.id not in earlier_ids and not job.ended for job in gcs.jobs)
    return StandingRequest(gcs.requested, jobs, has_lapsed=has_lost_a_job and not has_new_job)


def _job_states(gcs: GcsState) -> frozenset[tuple[str, bool]]:
    return frozenset((job.id, job.ended) for job in gcs.jobs)


def _largest_first(demands: Iterable[Demand]) -> list[Demand]:
    def size(demand: Demand) -> tuple[float, float]:
        return demand.resources.get("GPU", 0), demand.resources.get("CPU", 0)

    return sorted(demands, key=size, reverse=True)


class _Packing:
    """Puts work on the first node that it fits, and adds a node of the cheapest group when there is none."""

    def __init__(self, existing: list[RayNodeState], supplies: list[Supply]) -> None:
        self._supplies = supplies
        self._nodes = [replace(node, free=dict(node.free)) for node in existing]
        self.needs = Needs()

    def place(self, work: Demand, excluded: set[int]) -> set[int]:
        """Places all copies of the work that find room, and returns the indexes of the nodes that took some."""
        chosen: set[int] = set()
        if not any(work.resources.values()):
            return chosen
        remaining = work.count
        index = 0
        while remaining and (index < len(self._nodes) or self._add_node_for(work)):
            node = self._nodes[index]
            taken = fitting.times_that_fit(work.resources, node.free, most=remaining)
            if taken and index not in excluded and fitting.has_labels_for(work, node):
                for name, amount in work.resources.items():
                    node.free[name] = fitting.amount_of(name, node.free) - taken * amount
                chosen.add(index)
                remaining -= taken
            index += 1
        return chosen

    def _add_node_for(self, work: Demand) -> bool:
        """Work that a group without GPUs can run waits for that group, even when it is at its MAX."""
        able = [supply for supply in self._supplies if fitting.can_run(work, supply.node)]
        without_gpus = [supply for supply in able if not supply.node.total.get("GPU")]
        for supply in without_gpus or able:
            if self.needs.added[supply.group] < supply.room:
                self.needs.added[supply.group] += 1
                self._nodes.append(replace(supply.node, free=dict(supply.node.free)))
                return True
            self.needs.exhausted.add(supply.group)
        return False
