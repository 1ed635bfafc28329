"""What is wrong with a node, if anything. recovery.py decides what to do about it.

An agent's own loop sends a report or a heartbeat every second or two. TCP's keep-alive could not replace that,
because the kernel also answers for an agent that hangs.
"""

from enum import Enum, auto

from ...wire.immutable import immutable
from ...wire.reports import GCS
from ...wire.settings import Settings
from ...wire.states import NodeState
from .fleet import Fleet
from .node import Node
from .store import Clock, ClusterStore

LARGE_CLUSTER_NODES = 100
REPORT_INTERVAL_S = 1.0
LARGE_CLUSTER_REPORT_INTERVAL_S = 2.0
MAX_SILENCE_S = 4.0
RECONNECT_TIMEOUT_S = 1.0  # a living agent calls back at once when its link is closed
MAX_FROZEN_GCS_S = 0.5  # stopped in two reports; its restart costs no work
SPAWN_TIMEOUT_S = 60.0  # for Python to start from a slow disk
HELLO_TIMEOUT_S = 10.0  # and then for the agent to call


class FaultKind(Enum):
    """What is broken, which tells what can mend it."""

    SILENT = auto()  # the link may come back
    LOST = auto()  # the agent will not
    RAY = auto()  # the agent lives, but Ray is broken
    GCS = auto()  # only the head's GCS is broken, and it has a store
    BOOTSTRAP = auto()  # Ray never came up


@immutable
class Fault:
    """`reason` is for people, and follows the node's label."""

    kind: FaultKind
    reason: str


def pace_reports(store: ClusterStore) -> None:
    """Has the agents of a cluster that is large now report less often, if their lease leaves time for that."""
    fleet = store.fleet
    may_slow_down = len(fleet.nodes) > LARGE_CLUSTER_NODES and store.settings.lease_ttl >= MAX_SILENCE_S
    interval_s = LARGE_CLUSTER_REPORT_INTERVAL_S if may_slow_down else REPORT_INTERVAL_S
    if interval_s != fleet.report_interval_s:
        fleet.report_interval_s = interval_s
        store.tell_all_agents()


def first_silence_at(fleet: Fleet, settings: Settings, now: float) -> float:
    """Returns when the first agent will count as silent or lost, if none is heard again."""
    heard_at = min([node.agent.heard_at for node in fleet.all_nodes()], default=now)
    return heard_at + min(MAX_SILENCE_S, settings.lease_ttl)


def diagnose(node: Node, fleet: Fleet, settings: Settings, clock: Clock) -> Fault | None:
    """Returns the node's gravest fault."""
    run = node.run
    if node.agent.exit_reason:
        return Fault(FaultKind.LOST, node.agent.executor_loss or node.agent.exit_reason)
    if run.failure:
        return Fault(FaultKind.RAY if node.ray else FaultKind.BOOTSTRAP, run.failure)
    if link_fault := _diagnose_link(node, fleet, settings, clock):
        return link_fault
    if node.state is NodeState.STARTING and clock.has_reached(node.since + settings.start_timeout):
        return Fault(FaultKind.BOOTSTRAP, f"Ray did not start within start_timeout ({settings.start_timeout:g} s)")
    if node.is_head and run.gcs_failure:
        return Fault(FaultKind.GCS, run.gcs_failure)
    if node.state is NodeState.RUNNING and settings.health_checks:
        return _diagnose_ray(node, fleet, settings, clock)
    return None


def cause_of_death(node: Node, fleet: Fleet, settings: Settings, clock: Clock) -> str | None:
    """Returns why the node's Ray or its agent is dead for certain. One that only hangs may be under a debugger."""
    if node.run.failure:
        return node.run.failure
    if node.agent.exit_reason:
        return node.agent.exit_reason
    link_fault = _diagnose_link(node, fleet, settings, clock)
    if link_fault and link_fault.kind is FaultKind.LOST:
        return link_fault.reason
    return node.run.gcs_failure


def can_restart_gcs(head: Node, settings: Settings) -> bool:
    """Returns whether the GCS has a store, and the settings allow a restart."""
    is_stored = head.ray is not None and head.ray.gcs_is_stored
    return is_stored and "restart" in settings.recovery and settings.max_restarts > 0


def _diagnose_link(node: Node, fleet: Fleet, settings: Settings, clock: Clock) -> Fault | None:
    """A closed link is news within a second. A silent one may be a brief cut, so it gets the whole lease."""
    agent = node.agent
    if node.state is NodeState.LAUNCHING:
        deadline = node.since + min(SPAWN_TIMEOUT_S, settings.start_timeout)
        if agent.spawned_at is not None:
            deadline = min(deadline, agent.spawned_at + HELLO_TIMEOUT_S)
        return Fault(FaultKind.LOST, "its agent never called the driver") if clock.has_reached(deadline) else None
    if agent.link_closed_at is not None and clock.has_reached(agent.link_closed_at + RECONNECT_TIMEOUT_S):
        return Fault(FaultKind.LOST, agent.executor_loss or "its agent ended")
    silence_s = clock.now - agent.heard_at  # `first_silence_at` brings the pass for this
    if silence_s > settings.lease_ttl:
        return Fault(FaultKind.LOST, f"its agent was silent for the whole lease of {settings.lease_ttl:g} s")
    if silence_s <= MAX_SILENCE_S:
        return None
    if _is_dead_to_ray(node, fleet):
        return Fault(FaultKind.LOST, "its agent is silent, and Ray has marked it dead")
    return Fault(FaultKind.SILENT, "its agent is silent")


def _diagnose_ray(node: Node, fleet: Fleet, settings: Settings, clock: Clock) -> Fault | None:
    """Finds what is wrong with a Ray whose processes all live."""
    if _is_dead_to_ray(node, fleet):
        return Fault(FaultKind.RAY, "Ray has marked it dead")
    usage = node.run.report.usage
    if usage and usage.frozen_daemon == GCS and can_restart_gcs(node, settings):
        if usage.frozen_s > MAX_FROZEN_GCS_S and not node.run.awaits_gcs:
            return Fault(FaultKind.GCS, "its GCS hangs")
    elif usage and usage.frozen_s > settings.lease_ttl:
        return Fault(FaultKind.RAY, f"its {usage.frozen_daemon} hangs")
    health = node.run.report.health
    if health.failures_in_a_row < settings.health_failures:
        return None
    up_since = node.run.up_since
    if up_since is not None and clock.has_reached(up_since + settings.health_grace):
        return Fault(FaultKind.RAY, f"health_check keeps failing: {health.error}")
    return None


def _is_dead_to_ray(node: Node, fleet: Fleet) -> bool:
    in_ray = fleet.gcs.of(node)
    return in_ray is not None and in_ray.dead
