"""How many nodes are wanted, and which ones go."""

from ...wire.reports import Demand, GcsState, RayNodeState
from ...wire.settings import Settings
from ...wire.specs import DrainMode
from ...wire.states import ClusterState, NodeState
from ...wire.views import HoldKind
from . import advice as do
from . import capacity, demand, new_nodes
from .advice import Action
from .fleet import Fleet, NodeGroup
from .node import Node, rank_order

MAX_GCS_AGE_S = 5.0
MIN_IDLE_S = 1.0
ANY_NODE = Demand({"CPU": 1}, count=1)


def scale(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Drains the nodes beyond the wanted count. Without any, it follows auto_stop and autoscale."""
    members = fleet.members()
    surplus = [node for group in fleet.groups.values() for node in _surplus(members, group)]
    if surplus:
        return [do.Drain(node, "the cluster scales in") for node in surplus]
    gcs = fleet.gcs
    if gcs.outage:
        return []
    if gcs.state is None or now - gcs.seen_at > MAX_GCS_AGE_S or fleet.state is ClusterState.STARTING:
        return []
    if settings.auto_stop is not None and gcs.seen_at - gcs.busy_at >= settings.auto_stop:
        return [do.End(f"it was idle for auto_stop ({settings.auto_stop:g} s)", failed=False)]
    if settings.autoscale:
        return _Autoscaler(fleet, gcs.state, settings, now).advise()
    return []


def _surplus(members: list[Node], group: NodeGroup) -> list[Node]:
    if group.count(members) <= group.wanted:
        return []
    staying = [node for node in _by_rank(members, group) if node.state is not NodeState.DRAINING]
    return [node for node in staying[group.wanted :] if not node.is_head]


def _by_rank(members: list[Node], group: NodeGroup) -> list[Node]:
    return sorted((node for node in members if node.group == group.name), key=rank_order)


class _Autoscaler:
    """One look at Ray's work and at the nodes that there are."""

    def __init__(self, fleet: Fleet, gcs: GcsState, settings: Settings, now: float) -> None:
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
        self._removable = self._find_removable(max(settings.idle_timeout, MIN_IDLE_S), now)

        supplies = [self._supply_of(group) for group in self._groups]
        work = gcs.demand
        if self._needs_a_node and not self._in_ray:
            work = [*work, ANY_NODE]
        self._for_work = demand.nodes_for_demand(work, gcs.placement_groups, list(self._in_ray.values()), supplies)
        self._for_request, self._requested_nodes = self._nodes_for_request(supplies)

    def advise(self) -> list[Action]:
        changes: list[Action] = []
        unneeded: list[Node] = []
        for group in self._groups:
            if change := self._change_of_size(group):
                changes.append(change)
            else:
                unneeded += self._unneeded_nodes(group)
        return changes + [do.Drain(node, "it is idle", DrainMode.IF_IDLE) for node in unneeded]

    def _find_removable(self, idle_timeout_s: float, now: float) -> set[Node]:
        """Returns the idle nodes beyond the first MIN of each group."""
        removable = set()
        for group in self._groups:
            for node in _by_rank(self._members, group)[group.min_nodes :]:
                in_ray = self._in_ray.get(node)
                if in_ray and not node.is_head and _idle_s(node, in_ray, now) >= idle_timeout_s:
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

    def _supply_of(self, group: NodeGroup) -> demand.Supply:
        room = group.max_nodes - group.count(self._in_ray)
        return demand.Supply(group.name, new_nodes.new_node_of(self._fleet, group), room)

    def _nodes_for_request(self, supplies: list[demand.Supply]) -> tuple[demand.Needs, set[Node]]:
        """Also returns the nodes that request_resources() keeps. Those that stay anyway count first."""
        fleet = self._fleet
        if not fleet.gcs.requested:
            return demand.Needs(), set()
        nodes = sorted(self._in_ray, key=lambda node: (node in self._removable, len(node.gpus), rank_order(node)))
        driver = fleet.gcs.of(fleet.driver) if fleet.driver else None
        needs = demand.nodes_for_request(fleet.gcs.requested, [self._in_ray[node] for node in nodes], supplies, driver)
        return needs, {nodes[index] for index in needs.used}

    def _change_of_size(self, group: NodeGroup) -> Action | None:
        for_work = self._for_work.added[group.name]
        for_request = self._for_request.added[group.name]
        target = max(group.count(self._members), group.count(self._in_ray) + max(for_work, for_request))
        if self._fleet.losses.awaits_replacement:  # only idleness shrinks a group, and a lost node was not idle
            target = max(target, self._fleet.size_to_restore(group))
        target = max(group.min_nodes, min(group.max_nodes, target))
        if target > group.wanted:
            reason = "request_resources() asks for them" if for_request > for_work else "Ray has pending work"
            return do.Want(group.name, target, reason)
        if target < group.wanted:
            return do.Want(group.name, target, "no work waits for them")
        return None

    def _unneeded_nodes(self, group: NodeGroup) -> list[Node]:
        for needs in (self._for_work, self._for_request):
            if needs.added[group.name] or group.name in needs.exhausted:
                return []
        unneeded = _by_rank(list(self._removable - self._requested_nodes), group)[::-1]
        spare = max(0, group.count(self._running) - group.min_nodes)
        return unneeded[:spare]


def _idle_s(node: Node, in_ray: RayNodeState, now: float) -> float:
    return min(in_ray.idle_s, now - node.since, now - node.activity.held_at)
