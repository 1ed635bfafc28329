"""What Ray's work asks of the cluster: whether it fits a node, what request_resources() wants, and what can never run.

No Ray autoscaler runs, so nobody else would tell the user of a task that waits for ever. Where there is a doubt, work
counts as merely waiting.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ...wire.events import EventKind
from ...wire.groups import GROUP_LABEL
from ...wire.immutable import immutable
from ...wire.reports import Demand, GcsState, LabelConstraint, PendingPlacementGroup, RayNodeState, Resources
from ...wire.specs import DEFAULT_GROUP
from ...wire.states import NodeState
from ...wire.units import format_size
from . import capacity
from .fleet import Fleet, NodeGroup
from .node import COMING
from .store import ClusterStore

CONFIRM_S = 2.0  # the GCS hears of a node's resources a little after the node itself
ROUNDING_SLACK = 1e-6
NODE_RESOURCE_PREFIX = "node:"  # Ray names a node's address, and the head, as resources
NODE_ID_LABEL = "ray.io/node-id"
ACCELERATOR_PREFIX = "accelerator_type:"
ACCELERATOR_LABEL = "ray.io/accelerator-type"
UNKNOWN = "*"  # stands for any accelerator or label, on a node that has not been seen yet
ANY_MEMORY = 2**60
_IN_BYTES = ("memory", "object_store_memory")
# Every node has one of each of these without listing it. Serve's max_replicas_per_node asks for them.
_IMPLICIT_RESOURCE_PREFIX = "node:__internal_implicit_resource_"
# A placement group's share of a node has a name such as CPU_group_0_<the group's id>.
_GROUP_RESOURCE = re.compile(r".+_group_(\d+_)?[0-9a-f]{36}")

NodeKind = tuple[str, bool, int]  # host, is_head and cores: the nodes of a group that agree in these offer Ray the same


@immutable
class StandingRequest:
    """What request_resources() last asked for."""

    bundles: list[Demand]
    jobs: frozenset[tuple[str, bool]]  # those that could have asked: the id, and whether only detached actors are left
    has_lapsed: bool = False


@dataclass
class RayWork:
    """This topic's state, as of the last poll of the GCS."""

    request: StandingRequest | None = None
    last_seen: dict[str, RayNodeState] = field(default_factory=dict)  # a node of each group that has ever had one
    # By group: a node of each kind that runs, or that ran since the cluster was last complete.
    known_nodes: dict[str, dict[NodeKind, RayNodeState]] = field(default_factory=dict)
    infeasible_since: dict[str, float] = field(default_factory=dict)  # by shape
    reported: set[str] = field(default_factory=set)  # each shape once in a cluster's life


def requested(fleet: Fleet) -> list[Demand]:
    """Returns the bundles that request_resources() wants the cluster to have room for."""
    request = fleet.topic(RayWork).request
    return [] if request is None or request.has_lapsed else request.bundles


def follow_poll(store: ClusterStore, earlier: GcsState | None, gcs: GcsState) -> None:
    """Takes in a poll of the GCS, and reports the work that has been infeasible for long enough."""
    fleet = store.fleet
    work = fleet.topic(RayWork)
    work.request = _follow_request(work.request, earlier, gcs)
    _remember_nodes(fleet, work)
    found = _find_infeasible(fleet, gcs) if fleet.is_sized else {}
    work.infeasible_since = {shape: work.infeasible_since.get(shape, store.now) for shape in found}
    for shape, message in found.items():
        if shape not in work.reported and store.now - work.infeasible_since[shape] >= CONFIRM_S:
            work.reported.add(shape)
            store.log(EventKind.INFEASIBLE, message)
            store.untold.append(message)


def is_busy(gcs: GcsState) -> bool:
    """Returns whether anything runs, waits or lives.

    Objects and request_resources() do not count: a forgotten notebook holds those forever.
    """
    if gcs.demand or gcs.placement_groups or gcs.has_unfinished_tasks:
        return True
    if any(job.actors for job in gcs.jobs):
        return True
    return any(node.working for node in gcs.nodes.values())


def _follow_request(request: StandingRequest | None, earlier: GcsState | None, gcs: GcsState) -> StandingRequest | None:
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


def _remember_nodes(fleet: Fleet, work: RayWork) -> None:
    """A node that is being replaced must not make its work look infeasible, so its kind is kept meanwhile."""
    serving = fleet.serving()
    living = [(node, in_ray) for node in serving if (in_ray := fleet.gcs.of(node)) and not in_ray.dead]
    running = [(node, in_ray) for node, in_ray in living if node.state is NodeState.RUNNING]
    if fleet.is_settled() and len(serving) >= fleet.wanted and len(running) == len(fleet.members()):
        work.known_nodes = {}
    for node, in_ray in running:
        work.known_nodes.setdefault(node.group, {})[node.host, node.is_head, node.cores] = in_ray
    for node, in_ray in sorted(living, key=lambda pair: pair[0].cores):  # the largest of each group stands
        if in_ray.total:
            work.last_seen[node.group] = in_ray


# Whether a piece of work fits a node.


def amount_of(name: str, resources: Resources) -> float:
    """Also knows the resources that a node has without listing them."""
    if name.startswith(_IMPLICIT_RESOURCE_PREFIX):
        return resources.get(name, 1)
    if name.startswith(ACCELERATOR_PREFIX) and name not in resources:
        return resources.get(ACCELERATOR_PREFIX + UNKNOWN, 0)
    return resources.get(name, 0)


def times_that_fit(bundle: Resources, resources: Resources, most: int) -> int:
    """Returns how many copies of a bundle fit, up to `most`."""
    times = [int(amount_of(name, resources) / amount + ROUNDING_SLACK) for name, amount in bundle.items() if amount]
    return max(0, min([most, *times]))


def can_run(work: Demand, node: RayNodeState) -> bool:
    """Returns whether the node could run one piece of this work, if it had nothing else to do."""
    return has_labels_for(work, node) and times_that_fit(work.resources, node.total, most=1) == 1


def has_labels_for(work: Demand, node: RayNodeState) -> bool:
    if not work.selectors:
        return True
    return any(_satisfies(node, selector) for selector in work.selectors)


def _satisfies(node: RayNodeState, selector: list[LabelConstraint]) -> bool:
    """A label that is not known yet satisfies any rule."""
    known = [rule for rule in selector if node.labels.get(rule.key) != UNKNOWN]
    return all((node.labels.get(rule.key) in rule.values) != rule.negated for rule in known)


def new_node_of(fleet: Fleet, group: NodeGroup) -> RayNodeState:
    """Returns an empty node like the last one seen. Before that the settings tell, and what they leave open fits."""
    seen = fleet.topic(RayWork).last_seen.get(group.name)
    if seen is not None:
        return _new_node_like(seen)
    size = capacity.usual_node(group.shape, fleet.allocation)
    total: Resources = {
        "CPU": size.cores,
        "GPU": size.gpus,
        "memory": group.settings.ray_node_memory or ANY_MEMORY,
        **group.settings.resources,
    }
    labels = {GROUP_LABEL: group.name}
    if size.gpus:
        total[ACCELERATOR_PREFIX + UNKNOWN] = 1
        labels[ACCELERATOR_LABEL] = UNKNOWN
    return RayNodeState(total=total, free=total, labels=labels | group.settings.labels)


def _new_node_like(node: RayNodeState) -> RayNodeState:
    """Returns an empty node of the same kind, without all that belongs to this one alone."""
    total = {name: amount for name, amount in node.total.items() if not _is_particular(name)}
    labels = node.labels | {NODE_ID_LABEL: ""}
    return replace(node, total=total, free=total, labels=labels)


def _is_particular(resource: str) -> bool:
    return resource.startswith(NODE_RESOURCE_PREFIX) or bool(_GROUP_RESOURCE.fullmatch(resource))


# Work that can never run.


def _find_infeasible(fleet: Fleet, gcs: GcsState) -> dict[str, str]:
    """Returns a message for each shape of work that can never run, by a name of that shape."""
    bundles = requested(fleet)
    if not (gcs.demand or gcs.placement_groups or bundles):
        return {}
    if any(group.wanted and group.name not in fleet.topic(RayWork).last_seen for group in fleet.groups.values()):
        return {}  # its first node will tell what it has
    limits = _Limits(fleet, gcs)
    found = {}
    for subject, demands in (("A bundle of request_resources()", bundles), ("A task or actor", gcs.demand)):
        for work in demands:
            # Work in a placement group waits for that group, which is judged itself.
            if not _is_in_placement_group(work) and not limits.can_run(work):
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


def _is_in_placement_group(work: Demand) -> bool:
    """Ray has rewritten such work to ask for the group's own resources."""
    return any(_GROUP_RESOURCE.fullmatch(name) for name in work.resources)


@immutable
class _GroupLimit:
    """The most that one group can be."""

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
        return any(can_run(work, node) for node in self._all)

    def explain(self, work: Demand) -> str:
        """Says why no node can run the work."""
        for name, amount in work.resources.items():
            most = max(amount_of(name, node.total) for node in self._all)
            if most >= amount:
                continue
            if not most:
                return f"none has {name}"
            return f"the most {name} on one node is {_format_amount(name, most)}"
        if not any(has_labels_for(work, node) for node in self._all):
            return "none has these labels"
        return "none has all of it"

    def obstacle_to(self, group: PendingPlacementGroup) -> str | None:
        """Says why a placement group can never be placed. The checks are bounds, so an odd packing may pass them."""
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
            if in_all + ROUNDING_SLACK < amount:
                return f"with at most {self._max_nodes} nodes its {name} is {_format_amount(name, in_all)} in all"
        driver_helps = any(can_run(bundle, self._driver) for bundle in group.bundles)
        usable_nodes = self._max_nodes + int(driver_helps)
        if group.spread and len(group.bundles) > usable_nodes:
            return f"it has at most {usable_nodes} nodes"
        return None

    def _most_copies(self, bundle: Demand, per_node: int) -> float:
        return self._sum(lambda node: times_that_fit(bundle.resources, node.total, per_node))

    def _most_in_all(self, resource: str) -> float:
        return self._sum(lambda node: amount_of(resource, node.total))

    def _sum(self, measure: Callable[[RayNodeState], float]) -> float:
        """Adds up a measure of nodes, over the cluster in which that is greatest."""
        in_groups = [group.max_nodes * max(map(measure, group.kinds), default=0) for group in self._groups]
        return sum(in_groups) + measure(self._driver)


def _limit_of(fleet: Fleet, group: NodeGroup, living: list[RayNodeState]) -> _GroupLimit:
    """A group may have more than MAX nodes for a moment, as during a switch."""
    known = list(fleet.topic(RayWork).known_nodes.get(group.name, {}).values())
    kinds = [*living, *known, *_expected_nodes(fleet, group, known)]
    if group.max_nodes and not kinds:
        kinds = [new_node_of(fleet, group)]
    return _GroupLimit(max(group.max_nodes, len(living)), kinds)


def _expected_nodes(fleet: Fleet, group: NodeGroup, known: list[RayNodeState]) -> list[RayNodeState]:
    """Returns what the nodes that are wanted, and have not come yet, may be. Executors can differ in size."""
    is_growing = group.count(fleet.serving()) < group.wanted or not fleet.is_settled()
    if not is_growing:
        return []
    size = capacity.usual_node(group.shape, fleet.allocation)
    largest: Resources = {"CPU": size.cores, "GPU": size.gpus}
    for node in fleet.nodes.values():
        if node.state in COMING and node.agent.info:
            largest[NODE_RESOURCE_PREFIX + node.agent.info.ip] = 1
    return [replace(node, total=node.total | largest) for node in map(_new_node_like, known)]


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
