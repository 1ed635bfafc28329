"""What is wrong with a node, if anything."""

from dataclasses import dataclass
from enum import Enum, auto

from ...wire.reports import GCS
from ...wire.settings import Settings
from ...wire.states import NodeState
from . import gcs_restart
from .fleet import Fleet
from .node import Node

MAX_SILENCE_S = 4.0  # agents report every second or two
RECONNECT_TIMEOUT_S = 1.0  # a living agent calls back at once when its link is closed
MAX_FROZEN_GCS_S = 0.5  # stopped in two reports; its restart costs no work
SPAWN_TIMEOUT_S = 60.0  # for Python to start from a slow disk
HELLO_TIMEOUT_S = 10.0  # and then for the agent to call


class FaultKind(Enum):
    SILENT = auto()  # the link may come back
    LOST = auto()  # the agent will not
    RAY = auto()  # the agent lives, but Ray is broken
    GCS = auto()  # only the head's GCS is broken, and it has a store
    BOOTSTRAP = auto()  # Ray never came up


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    reason: str


def diagnose(node: Node, fleet: Fleet, settings: Settings, now: float) -> Fault | None:
    """Returns the node's gravest fault."""
    if node.agent.exit_reason:
        return Fault(FaultKind.LOST, node.agent.executor_loss or node.agent.exit_reason)
    if node.run.failure:
        kind = FaultKind.RAY if node.ray else FaultKind.BOOTSTRAP
        return Fault(kind, node.run.failure)
    link_fault = _diagnose_link(node, fleet, settings, now)
    if link_fault:
        return link_fault
    if node.state is NodeState.STARTING and now - node.since > settings.start_timeout:
        return Fault(FaultKind.BOOTSTRAP, f"Ray did not start within start_timeout ({settings.start_timeout:g} s)")
    if node.run.gcs_failure:
        return Fault(FaultKind.GCS, node.run.gcs_failure)
    if node.state is NodeState.RUNNING and settings.health_checks:
        return _diagnose_ray(node, fleet, settings, now)
    return None


def cause_of_death(node: Node, fleet: Fleet, settings: Settings, now: float) -> str | None:
    """Returns why the node's Ray or its agent is dead for certain. One that only hangs may be under a debugger."""
    if node.run.failure:
        return node.run.failure
    if node.agent.exit_reason:
        return node.agent.exit_reason
    link_fault = _diagnose_link(node, fleet, settings, now)
    if link_fault and link_fault.kind is FaultKind.LOST:
        return link_fault.reason
    return node.run.gcs_failure


def _diagnose_link(node: Node, fleet: Fleet, settings: Settings, now: float) -> Fault | None:
    agent = node.agent
    if node.state is NodeState.LAUNCHING:
        spawn_is_late = now - node.since > min(SPAWN_TIMEOUT_S, settings.start_timeout)
        hello_is_late = agent.spawned_at is not None and now - agent.spawned_at > HELLO_TIMEOUT_S
        if spawn_is_late or hello_is_late:
            return Fault(FaultKind.LOST, "its agent never called the driver")
        return None
    if agent.link_closed_at is not None and now - agent.link_closed_at > RECONNECT_TIMEOUT_S:
        return Fault(FaultKind.LOST, agent.executor_loss or "its agent ended")
    silence_s = now - agent.heard_at
    if silence_s > settings.lease_ttl:
        return Fault(FaultKind.LOST, f"its agent was silent for the whole lease of {settings.lease_ttl:g} s")
    if silence_s <= MAX_SILENCE_S:
        return None
    if _is_dead_to_ray(node, fleet):
        return Fault(FaultKind.LOST, "its agent is silent, and Ray has marked it dead")
    return Fault(FaultKind.SILENT, "its agent is silent")


def _diagnose_ray(node: Node, fleet: Fleet, settings: Settings, now: float) -> Fault | None:
    if _is_dead_to_ray(node, fleet):
        return Fault(FaultKind.RAY, "Ray has marked it dead")
    usage = node.run.report.usage
    if usage and usage.frozen_daemon == GCS and gcs_restart.is_possible(node, settings):
        if usage.frozen_s > MAX_FROZEN_GCS_S and not node.run.awaits_gcs:
            return Fault(FaultKind.GCS, "its GCS hangs")
    elif usage and usage.frozen_s > settings.lease_ttl:
        return Fault(FaultKind.RAY, f"its {usage.frozen_daemon} hangs")
    health = node.run.report.health
    if health.failures_in_a_row < settings.health_failures:
        return None
    up_since = node.run.up_since
    if up_since is not None and now - up_since >= settings.health_grace:
        return Fault(FaultKind.RAY, f"health_check keeps failing: {health.error}")
    return None


def _is_dead_to_ray(node: Node, fleet: Fleet) -> bool:
    in_ray = fleet.gcs.of(node)
    return in_ray is not None and in_ray.dead
