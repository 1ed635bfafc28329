"""The cluster's state and its membership. Both are derived from the facts at the end of each pass.

A new membership is published in the GCS at once, where tasks read it. Clients hear of it only when it has *settled*,
so that on_change is called once for a loss and its replacement, and not for each step between.
"""

from ...wire.events import EventKind
from ...wire.settings import Settings
from ...wire.snapshot import Member, Membership
from ...wire.states import ClusterState, NodeState
from . import capacity
from .effects import AnnounceMembership
from .fleet import Fleet, NodeGroup
from .node import COMING, SERVING, rank_order
from .store import ClusterStore

MIN_QUIET_S = 0.5
MAX_NAMED_NODES = 5
IN_MEMBERSHIP = (*SERVING, NodeState.DRAINING)


def finish_start(store: ClusterStore) -> None:
    """A cluster has started once it is ready, with at least MIN nodes that run and hold all their slots."""
    fleet = store.fleet
    if not fleet.is_sized or not fleet.is_ready:
        return
    complete = [node for node in fleet.members() if node.state is NodeState.RUNNING and not node.lacks_slots]
    if not fleet.below_min(complete):
        fleet.losses.first_cause = None
        fleet.membership.announced = (fleet.membership.current.version, fleet.raylet.generation)
        store.move_cluster(ClusterState.RUNNING)


def update_state(store: ClusterStore) -> None:
    """For a cluster that has started."""
    fleet = store.fleet
    losses = fleet.losses
    state, reason = cluster_state(fleet, store.settings)
    store.move_cluster(state, reason)
    if losses.timeouts_rest or not fleet.below_min(fleet.serving()):
        losses.below_min_since = None
    elif losses.below_min_since is None:
        losses.below_min_since = store.now
        store.request_pass()  # which sets the alarm for elastic_timeout
    if not fleet.is_settled():
        return
    if state is ClusterState.RUNNING:
        losses.first_cause = None
    _announce_membership(store)


def cluster_state(fleet: Fleet, settings: Settings) -> tuple[ClusterState, str]:
    """Returns the state of a cluster that has started, and the reason for it."""
    if fleet.paused:
        return ClusterState.PAUSED, "nothing is managed until resume()"
    if not fleet.may_launch(settings):
        failures = fleet.bootstrap_failures
        return ClusterState.PROTECTED, (
            f"{failures.in_a_row} bootstrap failures in a row; nothing is launched until resume(). "
            f"The last: {failures.last_cause}"
        )
    cause = fleet.losses.first_cause
    serving = fleet.serving()
    short_groups = fleet.below_min(serving)
    if not short_groups:
        if cause and not fleet.is_settled():
            return ClusterState.RECOVERING, cause
        if fleet.gcs.blindness:
            return ClusterState.DEGRADED, fleet.gcs.blindness
        return ClusterState.RUNNING, ""
    if cause and _expects_to_reach_min(fleet):
        return ClusterState.RECOVERING, cause
    counts = [f"{group.count(serving)} of at least {group.min_nodes} {fleet.nodes_of(group)}" for group in short_groups]
    reason = f"{' and '.join(counts)} run"
    if cause:
        reason += f", after {cause}"
    return ClusterState.DEGRADED, reason


def _expects_to_reach_min(fleet: Fleet) -> bool:
    """Tells RECOVERING from DEGRADED: whether the missing nodes are coming, or have room to come."""
    short_groups = fleet.below_min(fleet.members())
    if not short_groups:
        return True
    return fleet.losses.awaits_replacement and all(capacity.has_room(fleet, group) for group in short_groups)


def update_membership(store: ClusterStore) -> None:
    state = store.fleet.membership
    earlier = {member.node_id: member for member in state.current.members}
    members = []
    has_changed = False
    for node in store.fleet.members():
        if node.state in IN_MEMBERSHIP and (ray := node.ray):
            member = earlier.get(ray.node_id)
            if member is None or member.rank != node.rank:
                member = Member(rank_order(node), node.host, ray.raylet_address, ray.node_id)
                has_changed = True
            members.append(member)
    if not has_changed and len(members) == len(earlier):
        return
    members.sort(key=lambda member: member.rank)
    state.current = Membership(state.current.version + 1, None, tuple(members))
    state.changed_at = store.now
    noun = "node" if len(members) == 1 else "nodes"
    store.log(EventKind.MEMBERSHIP, f"version {state.current.version}: {len(members)} {noun}")


def _announce_membership(store: ClusterStore) -> None:
    """Tells clients of a new membership or a new raylet, once that has stood for a while."""
    fleet = store.fleet
    membership = fleet.membership
    news = (membership.current.version, fleet.raylet.generation)
    if news == membership.announced or fleet.switching or not membership.is_published:
        return
    if store.clock.has_reached(membership.changed_at + _quiet_needed_s(fleet, store.settings)):
        membership.announced = news
        membership.settled_version = membership.current.version
        store.emit(AnnounceMembership())


def _quiet_needed_s(fleet: Fleet, settings: Settings) -> float:
    """Returns how long a membership must stand before it has settled. Spark may be slow to place a node."""
    if any(capacity.has_room(fleet, fleet.groups[name]) for name in capacity.missing_nodes(fleet, settings)):
        return max(MIN_QUIET_S, settings.reschedule_timeout)
    return MIN_QUIET_S


def waiting_for(fleet: Fleet) -> str:
    """Says why the cluster is not complete, for a person who waits."""
    if not fleet.is_sized:
        return "waiting for Spark to register the application's executors"
    if fleet.gcs.is_down:
        return "waiting for the GCS to start again"
    members = fleet.members()
    obstacles = [_obstacle_to_placing(fleet, group, group.count(members)) for group in fleet.groups.values()]
    if any(obstacles):
        return ". ".join(filter(None, obstacles))
    late = [node for node in fleet.nodes.values() if node.state in COMING]
    if late:
        return "waiting for " + ", ".join(f"{node.label} ({node.state})" for node in late[:MAX_NAMED_NODES])
    return "waiting for the driver to connect to Ray"


def _obstacle_to_placing(fleet: Fleet, group: NodeGroup, placed: int) -> str | None:
    progress = f"{placed} of {group.wanted} {fleet.nodes_of(group)} placed"
    executors = {request.executor for request in fleet.launches.requests.values() if request.group == group.name}
    if None in executors:
        return f"{progress}; waiting for an executor"
    if executors and fleet.allocation.has_other_jobs:
        return f"{progress}; waiting for free task slots, which other Spark jobs may hold"
    if executors:
        return f"{progress}; waiting for Spark's tasks to start"
    if placed < group.wanted and not fleet.allocation.executors:
        return f"{progress}; waiting for an executor"
    if placed < group.wanted:
        return f"{progress}; waiting for an executor with room"
    return None
