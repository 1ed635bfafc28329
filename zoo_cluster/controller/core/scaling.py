"""How many nodes are wanted, and which ones go.

With autoscale, pending work is packed onto the nodes that run, and what is left onto new nodes of the cheapest group
that can take it. Only idleness shrinks a group, and Ray may still refuse the drain if work has arrived meanwhile.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ...wire.events import EventKind
from ...wire.immutable import immutable
from ...wire.reports import Demand, GcsState, PendingPlacementGroup, RayNodeState
from ...wire.settings import Settings
from ...wire.specs import DrainMode
from ...wire.states import ClusterState, NodeState
from ...wire.views import HoldKind
from . import capacity
from .demand import amount_of, can_run, has_labels_for, new_node_of, requested, times_that_fit
from .drain import begin_drain
from .fleet import Fleet, NodeGroup
from .node import Node, rank_order
from .store import Action, Clock, ClusterStore, do

MIN_IDLE_S = 1.0
ANY_NODE = Demand({"CPU": 1}, count=1)


@immutable
class Supply:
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


def scale(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Drains the nodes beyond the wanted count. Without any, it follows auto_stop and autoscale."""
    members = fleet.members()
    surplus = [node for group in fleet.groups.values() for node in _surplus(members, group)]
    if surplus:
        return [do(begin_drain, node, "the cluster scales in") for node in surplus]
    gcs = fleet.gcs
    if gcs.state is None or clock.now > gcs.fresh_until or fleet.state is ClusterState.STARTING:
        return []
    if settings.auto_stop is not None and gcs.seen_at - gcs.busy_at >= settings.auto_stop:
        return [do(ClusterStore.end, f"it was idle for auto_stop ({settings.auto_stop:g} s)", failed=False)]
    if settings.autoscale:
        return _Autoscaler(fleet, gcs.state, settings, clock).advise()
    return []


def _surplus(members: list[Node], group: NodeGroup) -> list[Node]:
    """Returns the last ranks of a group that has more than are wanted. The head never goes for that."""
    if group.count(members) <= group.wanted:
        return []
    staying = [node for node in _by_rank(members, group) if node.state is not NodeState.DRAINING]
    return [node for node in staying[group.wanted :] if not node.is_head]


def _by_rank(members: list[Node], group: NodeGroup) -> list[Node]:
    return sorted((node for node in members if node.group == group.name), key=rank_order)


class _Autoscaler:
    """One look at Ray's work and at the nodes that there are."""

    def __init__(self, fleet: Fleet, gcs: GcsState, settings: Settings, clock: Clock) -> None:
        self._fleet = fleet
        self._members = fleet.members()
        self._running = [node for node in self._members if node.state is NodeState.RUNNING]
        self._in_ray: dict[Node, RayNodeState] = {}
        for node in self._running:
            seen = fleet.gcs.of(node)
            if seen is not None:
                self._in_ray[node] = seen
        self._groups = [group for group in capacity.by_cost(fleet) if group.max_nodes]
        self._needs_a_node = any(active.hold.needs_a_node for active in fleet.holds_of(HoldKind.WORK))
        self._removable = self._find_removable(max(settings.idle_timeout, MIN_IDLE_S), clock)

        supplies = [self._supply_of(group) for group in self._groups]
        work = gcs.demand
        if self._needs_a_node and not self._in_ray:
            work = [*work, ANY_NODE]
        self._for_work = _pack_demand(work, gcs.placement_groups, list(self._in_ray.values()), supplies)
        self._for_request, self._requested_nodes = self._nodes_for_request(supplies)

    def advise(self) -> list[Action]:
        """A group either changes its wanted count or gives up idle nodes, so that each step sees the other's result."""
        changes: list[Action] = []
        unneeded: list[Node] = []
        for group in self._groups:
            if change := self._change_of_size(group):
                changes.append(change)
            else:
                unneeded += self._unneeded_nodes(group)
        return changes + [do(begin_drain, node, "it is idle", DrainMode.IF_IDLE) for node in unneeded]

    def _find_removable(self, idle_timeout_s: float, clock: Clock) -> set[Node]:
        """Returns the idle nodes beyond the first MIN of each group."""
        removable = set()
        for group in self._groups:
            for node in _by_rank(self._members, group)[group.min_nodes :]:
                in_ray = self._in_ray.get(node)
                if in_ray and not node.is_head and _is_idle(node, in_ray, idle_timeout_s, clock):
                    removable.add(node)
        return removable - self._kept_for_data()

    def _kept_for_data(self) -> set[Node]:
        """Returns the cheapest node, if none stays anyway and a live Dataset's rows need one."""
        fleet = self._fleet
        has_rows = any(active.node_ids for active in fleet.holds_of(HoldKind.BLOCKS))
        if fleet.min_nodes or not (has_rows or self._needs_a_node):
            return set()
        cheapest_first = [node for group in self._groups for node in _by_rank(self._running, group)]
        return set(cheapest_first[:1])

    def _supply_of(self, group: NodeGroup) -> Supply:
        """Nodes that are on their way count as room, so the work that they will take adds no further one."""
        room = group.max_nodes - group.count(self._in_ray)
        return Supply(group.name, new_node_of(self._fleet, group), room)

    def _nodes_for_request(self, supplies: list[Supply]) -> tuple[Needs, set[Node]]:
        """Also returns the nodes that request_resources() keeps. Those that stay anyway count first."""
        fleet = self._fleet
        if not requested(fleet):
            return Needs(), set()
        nodes = sorted(self._in_ray, key=lambda node: (node in self._removable, len(node.gpus), rank_order(node)))
        driver = fleet.gcs.of(fleet.driver) if fleet.driver else None
        needs = _pack_request(requested(fleet), [self._in_ray[node] for node in nodes], supplies, driver)
        return needs, {nodes[index] for index in needs.used}

    def _change_of_size(self, group: NodeGroup) -> Action | None:
        """Work and request_resources() can share nodes, so the larger of their needs counts, and not the sum."""
        for_work = self._for_work.added[group.name]
        for_request = self._for_request.added[group.name]
        target = max(group.count(self._members), group.count(self._in_ray) + max(for_work, for_request))
        if self._fleet.losses.awaits_replacement:  # only idleness shrinks a group, and a lost node was not idle
            target = max(target, self._fleet.size_to_restore(group))
        target = max(group.min_nodes, min(group.max_nodes, target))
        if target > group.wanted:
            reason = "request_resources() asks for them" if for_request > for_work else "Ray has pending work"
            return do(_want, group, target, reason)
        if target < group.wanted:
            return do(_want, group, target, "no work waits for them")
        return None

    def _unneeded_nodes(self, group: NodeGroup) -> list[Node]:
        """Returns idle nodes, last rank first. None goes while anything asks for more of its group."""
        for needs in (self._for_work, self._for_request):
            if needs.added[group.name] or group.name in needs.exhausted:
                return []
        unneeded = _by_rank(list(self._removable - self._requested_nodes), group)[::-1]
        spare = max(0, group.count(self._running) - group.min_nodes)
        return unneeded[:spare]


def _is_idle(node: Node, in_ray: RayNodeState, timeout_s: float, clock: Clock) -> bool:
    """Ray's idle time knows nothing of holds, or of a drain that it has just refused."""
    return in_ray.idle_s >= timeout_s and clock.has_reached(max(node.since, node.activity.held_at) + timeout_s)


def _want(store: ClusterStore, group: NodeGroup, count: int, reason: str) -> None:
    group.wanted = count
    store.log(EventKind.SCALE, f"{count} {store.fleet.nodes_of(group)} are wanted: {reason}")


# Packing work onto nodes.


def _pack_demand(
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


def _pack_request(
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


def _largest_first(demands: Iterable[Demand]) -> list[Demand]:
    """Small pieces fill the gaps that large ones leave, and not the other way round."""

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
            taken = times_that_fit(work.resources, node.free, most=remaining)
            if taken and index not in excluded and has_labels_for(work, node):
                for name, amount in work.resources.items():
                    node.free[name] = amount_of(name, node.free) - taken * amount
                chosen.add(index)
                remaining -= taken
            index += 1
        return chosen

    def _add_node_for(self, work: Demand) -> bool:
        """Work that a group without GPUs can run waits for that group, even when it is at its MAX."""
        able = [supply for supply in self._supplies if can_run(work, supply.node)]
        without_gpus = [supply for supply in able if not supply.node.total.get("GPU")]
        for supply in without_gpus or able:
            if self.needs.added[supply.group] < supply.room:
                self.needs.added[supply.group] += 1
                self._nodes.append(replace(supply.node, free=dict(supply.node.free)))
                return True
            self.needs.exhausted.add(supply.group)
        return False
