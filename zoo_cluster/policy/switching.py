"""Planned losses: save, bring up a successor, then drain. One node switches at a time."""

from ..model import actions as do
from ..model.actions import Action
from ..model.fleet import DEPARTING, ISOLATED, Departure, Fleet, Node
from ..model.settings import Settings
from ..model.states import ClusterState, NodeState
from . import placement, ranks


def notice(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Which nodes must go, and on_save for those that need it."""
    actions: list[Action] = []
    unsaved = []
    for node in fleet.nodes.values():
        if node.executor is None or node.state in DEPARTING:
            continue
        current, due = node.departure, _reason_to_leave(node, fleet, settings, now)
        if due and not due.optional and node.state is not NodeState.RUNNING and not node.up_since:
            actions.append(do.Remove(node, due.reason))
        elif due and (current is None or (current.optional and not due.optional)):
            actions.append(do.Depart(node, due))
        elif current and (current.optional or current.reason == ISOLATED) and not due:
            actions.append(do.Depart(node, None))
        elif current and current.saved is False:
            unsaved.append(node)
    return [*actions, do.Save(tuple(unsaved))] if unsaved else actions


def _reason_to_leave(node: Node, fleet: Fleet, settings: Settings, now: float) -> Departure | None:
    executor = fleet.allocation.executors.get(node.executor or "")
    if executor and executor.decommissioning:
        return Departure("Spark is decommissioning its executor", saved=False)
    if node.report.get("evacuate") and settings.health_checks:
        return Departure(f"health_check asked to evacuate it: {node.report['evacuate']}", saved=False)
    if node.host in fleet.isolated:
        return Departure(ISOLATED)
    unheld = node.unheld_since is not None and now - node.unheld_since > settings.reschedule_timeout
    if unheld and not node.is_head and fleet.state is not ClusterState.STARTING:
        return Departure("Spark did not give its slots back", optional=True)
    return None


def switch(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    old = fleet.switching
    spares = [n for n in fleet.nodes.values() if n.executor and n.rank is None and n.state not in DEPARTING]
    if old is None or old.departure is None:
        if spares:  # the node that it was meant for is gone, or stays after all
            if len(fleet.members()) < fleet.wanted:
                return [do.SetRank(spares[0], next(ranks.vacant(fleet, settings)))]
            return [do.Remove(spare, "it is no longer needed") for spare in spares]
        waiting = [node for node in fleet.members() if node.departure and node.departure.saved]
        first = min(waiting, key=lambda node: bool(node.departure and node.departure.optional), default=None)
        still_draining = any(node.state in DEPARTING for node in fleet.nodes.values())
        return [do.BeginSwitch(first)] if first and not still_draining else []
    reason = old.departure.reason
    if old.is_head:
        return [do.Remove(old, reason, fault=True), do.LoseHead(f"{old.label}: {reason}")]
    if spares:
        return [do.Drain(old, reason, successor=spares[0])] if spares[0].state is NodeState.RUNNING else []
    overdue = now - (old.departure.since or 0) >= settings.reschedule_timeout
    if old.departure.optional:
        return [do.Depart(old, None)] if overdue else []  # gives others their turn; it is noticed again
    protected = not placement.may_launch(fleet, settings)
    if old.departure.requested and (protected or (overdue and fleet.bootstrap_failures)):
        return [do.Depart(old, None)]
    making_room = any(node.state is NodeState.STOPPING for node in fleet.nodes.values())
    if overdue or not (making_room or placement.has_room(fleet)):
        return [do.Drain(old, f"{reason}, and there is no room for a successor", vacates=True)]
    return []


def finish_drains(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    actions: list[Action] = []
    for node in fleet.nodes.values():
        if node.state is NodeState.STOPPING and now - node.since > settings.lease_ttl:
            actions.append(do.Remove(node, "it did not confirm its end", unreachable=True))
        if node.state is not NodeState.DRAINING or node.moving_data:
            continue
        if node.drain == "idle" and node.report.get("drain_refused") == node.drain_count:
            actions.append(do.Mark(node, NodeState.RUNNING, "work arrived before it had drained"))
        elif node.drain == "idle" and node.report.get("drain_accepted") == node.drain_count:
            if now - node.since > 3:  # Ray found it idle and gives it no more work, but its raylet may linger
                actions.append(do.Remove(node, "it has drained"))
        elif now - node.since >= settings.drain_timeout and (node.drain == "force" or now - node.since > 60):
            actions.append(do.Remove(node, f"it did not drain within {settings.drain_timeout:g} s"))
    return actions
