"""Finds the work that the cluster can never run. Where there is a doubt, work counts as merely waiting."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...wire.reports import Demand, GcsState, LabelConstraint, PendingPlacementGroup, RayNodeState, Resources
from ...wire.specs import DEFAULT_GROUP
from ...wire.states import NodeState
from ...wire.units import format_size
from . import capacity, cluster_state, fitting, new_nodes
from .fleet import Fleet, NodeGroup, NodeKind

_IN_BYTES = ("memory", "object_store_memory")


def remember_nodes(fleet: Fleet) -> dict[NodeKind, RayNodeState]:
    """Returns a node of each kind that runs, and of each that ran since the cluster was last complete."""
    is_complete = cluster_state.is_settled(fleet) and len(fleet.serving()) >= fleet.wanted
    present = {}
    for node in fleet.members():
        in_ray = fleet.gcs.of(node)
        if in_ray is None or in_ray.dead or node.state is not NodeState.RUNNING:
            is_complete = False
        else:
            present[NodeKind(node.host, node.is_head, node.cores, node.group)] = in_ray
    if is_complete:
        return present
    return fleet.gcs.known_nodes | present


def find_infeasible(fleet: Fleet, gcs: GcsState) -> dict[str, str]:
    """Returns a message for each shape of work that can never run, by a name of that shape."""
    requested = fleet.gcs.requested
    if not (gcs.demand or gcs.placement_groups or requested):
        return {}
    if any(group.wanted and group.name not in fleet.gcs.last_seen for group in fleet.groups.values()):
        return {}  # its first node will tell what it has
    limits = _Limits(fleet, gcs)
    found = {}
    for subject, demands in (("A bundle of request_resources()", requested), ("A task or actor", gcs.demand)):
        for work in demands:
            # Work in a placement group waits for that group, which is judged itself.
            if not fitting.is_in_placement_group(work) and not limits.can_run(work):
                shape = _describe(work)
                found[shape] = (
                    f"{subject} needs {shape}, which no node can give: {limits.explain(work)}. "
                    "It waits for ever. Ask for less, or start a cluster whose nodes have it."
                )
    groups = {_describe_group(group): group for group in gcs.placement_groups}
    for shape, group in groups.items():
        obstacle = limits.obstacle_to(group)
        if obstacle:
            found[shape] = (
                f"A placement group needs {shape}, which the cluster cannot give: {obstacle}. "
                "It waits for ever. Ask for less, or for more or larger nodes."
            )
    return found


class _GroupLimit(NamedTuple):
    max_nodes: int
    kinds: list[RayNodeState]  # what each of them may be


class _Limits:
    """The most that the cluster can be: each group's MAX nodes, of any kind that it has or expects, and the driver."""

    def __init__(self, fleet: Fleet, gcs: GcsState) -> None:
        self._driver = (fleet.gcs.of(fleet.driver) if fleet.driver else None) or RayNodeState()
        group_by_ray_id = {node.ray.node_id: node.group for node in fleet.nodes.values() if node.ray}
        of_clients = {node.ray.node_id for node in fleet.client_nodes.values() if node.ray}
        living: dict[str, list[RayNodeState]] = {name: [] for name in fleet.groups}
        for ray_id, node in gcs.nodes.items():
            if not node.dead and node is not self._driver and ray_id not in of_clients:
                living[group_by_ray_id.get(ray_id, DEFAULT_GROUP)].append(node)
        self._groups = [_limit_of(fleet, group, living[group.name]) for group in fleet.groups.values()]
        self._all = [self._driver, *(node for group in self._groups for node in group.kinds)]
        self._all += [gcs.nodes[ray_id] for ray_id in of_clients & gcs.nodes.keys()]
        self._max_nodes = sum(group.max_nodes for group in self._groups)

    def can_run(self, work: Demand) -> bool:
        return any(fitting.can_run(work, node) for node in self._all)

    def explain(self, work: Demand) -> str:
        """Says why no node can run the work."""
        for name, amount in work.resources.items():
            most = max(fitting.amount_of(name, node.total) for node in self._all)
            if most >= amount:
                continue
            if not most:
                return f"none has {name}"
            return f"the most {name} on one node is {_format_amount(name, most)}"
        if not any(fitting.has_labels_for(work, node) for node in self._all):
            return "none has these labels"
        return "none has all of it"

    def obstacle_to(self, group: PendingPlacementGroup) -> str | None:
        if group.has_fallback:
            return None
        for bundle in _merge_equal(group.bundles):
            if not self.can_run(bundle):
                return f"a bundle fits no node, because {self.explain(bundle)}"
            most = self._most_copies(bundle, per_node=1 if group.spread else bundle.count)
            if most < bundle.count:
                return f"with at most {self._max_nodes} nodes it has room for {most} such bundles"
        for name, amount in _total_of(group.bundles).items():
            in_all = self._most_in_all(name)
            if in_all + fitting.ROUNDING_SLACK < amount:
                return f"with at most {self._max_nodes} nodes its {name} is {_format_amount(name, in_all)} in all"
        driver_helps = any(fitting.can_run(bundle, self._driver) for bundle in group.bundles)
        usable_nodes = self._max_nodes + int(driver_helps)
        if group.spread and len(group.bundles) > usable_nodes:
            return f"it has at most {usable_nodes} nodes"
        return None

    def _most_copies(self, bundle: Demand, per_node: int) -> float:
        return self._sum(lambda node: fitting.times_that_fit(bundle.resources, node.total, per_node))

    def _most_in_all(self, resource: str) -> float:
        return self._sum(lambda node: fitting.amount_of(resource, node.total))

    def _sum(self, measure: Callable[[RayNodeState], float]) -> float:
        """Adds up a measure of nodes, over the cluster in which that is greatest."""
        in_groups = [group.max_nodes * max(map(measure, group.kinds), default=0) for group in self._groups]
        return sum(in_groups) + measure(self._driver)


def _limit_of(fleet: Fleet, group: NodeGroup, living: list[RayNodeState]) -> _GroupLimit:
    known = [node for kind, node in fleet.gcs.known_nodes.items() if kind.group == group.name]
    kinds = [*living, *known, *_expected_nodes(fleet, group, known)]
    if group.max_nodes and not kinds:
        kinds = [new_nodes.new_node_of(fleet, group)]
    return _GroupLimit(max(group.max_nodes, len(living)), kinds)


def _expected_nodes(fleet: Fleet, group: NodeGroup, known: list[RayNodeState]) -> list[RayNodeState]:
    """Returns what the nodes that are wanted, and have not come yet, may be. Executors can differ in size."""
    is_growing = group.count(fleet.serving()) < group.wanted or not cluster_state.is_settled(fleet)
    if not is_growing:
        return []
    size = capacity.usual_node(group.shape, fleet.allocation)
    largest: Resources = {"CPU": size.cores, "GPU": size.gpus}
    for node in fleet.nodes.values():
        if node.state in cluster_state.COMING and node.agent.info:
            largest[fitting.NODE_RESOURCE_PREFIX + node.agent.info.ip] = 1
    return [replace(node, total=node.total | largest) for node in map(fitting.new_node_like, known)]


def _merge_equal(bundles: list[Demand]) -> list[Demand]:
    counts = Counter(repr(bundle) for bundle in bundles)
    distinct = {repr(bundle): bundle for bundle in bundles}
    return [replace(bundle, count=counts[key]) for key, bundle in distinct.items()]


def _total_of(bundles: list[Demand]) -> Resources:
    total: Resources = {}
    for bundle in bundles:
        for name, amount in bundle.resources.items():
            total[name] = total.get(name, 0) + amount
    return total


def _describe_group(group: PendingPlacementGroup) -> str:
    parts = sorted(f"{bundle.count} x {_describe(bundle)}" for bundle in _merge_equal(group.bundles))
    description = " and ".join(parts)
    if group.spread:
        description += ", each on a node of its own"
    return description


def _describe(work: Demand) -> str:
    amounts = [f"{name}: {_format_amount(name, amount)}" for name, amount in sorted(work.resources.items()) if amount]
    description = "{" + ", ".join(amounts) + "}"
    selectors = [" and ".join(map(_describe_constraint, selector)) for selector in work.selectors if selector]
    if selectors:
        description += " where " + " or ".join(selectors)
    return description


def _describe_constraint(rule: LabelConstraint) -> str:
    verb = "is not" if rule.negated else "is"
    return f"{rule.key} {verb} {'|'.join(rule.values)}"


def _format_amount(name: str, amount: float) -> str:
    if name in _IN_BYTES:
        return format_size(amount)
    return f"{amount:g}"
