"""The cluster's state, derived from the facts."""

from ...wire.settings import Settings
from ...wire.states import ClusterState, NodeState
from . import capacity, placement
from .fleet import Fleet, NodeGroup

MIN_QUIET_S = 0.5
MAX_NAMED_NODES = 5
COMING = (NodeState.LAUNCHING, NodeState.WAITING, NodeState.STARTING, NodeState.RESTARTING)
UNSETTLED = (*COMING, NodeState.SUSPECT)


def cluster_state(fleet: Fleet, settings: Settings) -> tuple[ClusterState, str]:
    """Returns the state of a cluster that has started, and the reason for it."""
    if fleet.paused:
        return ClusterState.PAUSED, "nothing is managed until resume()"
    if not placement.may_launch(fleet, settings):
        failures = fleet.bootstrap_failures
        return ClusterState.PROTECTED, (
            f"{failures.in_a_row} bootstrap failures in a row; nothing is launched until resume(). "
            f"The last: {failures.last_cause}"
        )
    cause = fleet.losses.first_cause
    serving = fleet.serving()
    short_groups = fleet.below_min(serving)
    if not short_groups:
        if cause and not is_settled(fleet):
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
    short_groups = fleet.below_min(fleet.members())
    if not short_groups:
        return True
    return fleet.losses.awaits_replacement and all(capacity.has_room(fleet, group) for group in short_groups)


def has_started(fleet: Fleet) -> bool:
    """Returns whether the cluster is ready, with at least MIN nodes that run and hold all their slots."""
    if not fleet.is_sized or not is_ready(fleet):
        return False
    complete = [node for node in fleet.members() if node.state is NodeState.RUNNING and not node.lacks_slots]
    return not fleet.below_min(complete)


def is_usable(fleet: Fleet) -> bool:
    """Returns whether a client can connect to Ray."""
    driver = fleet.driver
    if driver is None or fleet.gcs.is_down:
        return False
    return driver.state is NodeState.RUNNING and fleet.raylet.is_on(driver)


def is_ready(fleet: Fleet) -> bool:
    """Returns whether a client can submit work, and that work sees the current membership."""
    return is_usable(fleet) and fleet.membership.is_published


def is_settled(fleet: Fleet) -> bool:
    """Returns whether the cluster is usable, and no node is on its way or in doubt."""
    if fleet.losses.awaits_replacement or fleet.head is None or fleet.gcs.outage or not is_usable(fleet):
        return False
    return not any(node.state in UNSETTLED for node in fleet.nodes.values())


def quiet_needed_s(fleet: Fleet, settings: Settings) -> float:
    """Returns how long a membership must stand before it has settled. Spark may be slow to place a node."""
    if any(capacity.has_room(fleet, fleet.groups[name]) for name in placement.missing_nodes(fleet, settings)):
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
