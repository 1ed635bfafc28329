"""When a draining node may stop, and when one that stops is given up."""

from ...wire.settings import Settings
from ...wire.specs import DrainMode
from ...wire.states import NodeState
from ...wire.views import HoldKind
from . import advice as do
from .advice import Action
from .fleet import Fleet
from .node import Node

IDLE_RAYLET_EXIT_S = 3.0
MIN_IDLE_DRAIN_TIMEOUT_S = 60.0


def finish_drains(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Takes the next step for each node that is on its way out."""
    actions: list[Action] = []
    for node in fleet.nodes.values():
        if node.state is NodeState.DRAINING:
            actions += _next_step(node, fleet, settings, now)
        elif node.state is NodeState.STOPPING and now - node.since > settings.lease_ttl:
            actions.append(do.Remove(node, "it did not confirm its end", unreachable=True))
    return actions


def is_kept_by_holds(node: Node, fleet: Fleet) -> bool:
    """Returns whether a client still needs a draining node. There is no time limit: it may have the only copy."""
    return fleet.is_held(node, HoldKind.WORK) or fleet.is_held(node, HoldKind.BLOCKS)


def _next_step(node: Node, fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    drain = node.drain
    if drain.awaits_holds:
        if is_kept_by_holds(node, fleet):
            return []
        return [do.ContinueDrain(node)]
    elapsed_s = now - node.since
    timeout_s = settings.drain_timeout
    if drain.mode is DrainMode.IF_IDLE:
        if node.run.report.refused_drain == drain.attempt:
            return [do.Mark(node, NodeState.RUNNING, "work arrived before it had drained")]
        if node.run.report.accepted_drain == drain.attempt:
            # Ray found it idle and gives it no more work, but its raylet may linger.
            if elapsed_s > IDLE_RAYLET_EXIT_S:
                return [do.Remove(node, "it has drained")]
            return []
        timeout_s = max(timeout_s, MIN_IDLE_DRAIN_TIMEOUT_S)
    if elapsed_s >= timeout_s:
        return [do.Remove(node, f"it did not drain within {settings.drain_timeout:g} s")]
    return []
