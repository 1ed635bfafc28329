"""Planned losses: save, bring up a successor, then drain. One node switches at a time.

The nodes that Spark is decommissioning have no time for that: they save, and then all drain at once.
"""

from ...wire.settings import Settings
from ...wire.states import ClusterState, NodeState
from . import advice as do
from . import capacity, placement, ranks
from .advice import Action
from .fleet import Fleet
from .node import DEPARTING, ISOLATED, Departure, DepartureKind, Node, SaveState

SAVED = (SaveState.NOT_NEEDED, SaveState.DONE)


def plan_departures(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Decides which nodes must go, and calls on_save for those that need it."""
    actions: list[Action] = []
    unsaved = []
    for node in fleet.nodes.values():
        if node.executor is None or node.state in DEPARTING:
            continue
        change = _change_of_plan(node, _reason_to_leave(node, fleet, settings, now))
        if change:
            actions.append(change)
        elif node.departure and node.departure.save is SaveState.DUE:
            unsaved.append(node)
    if unsaved:
        actions.append(do.SaveBeforeDeparture(tuple(unsaved)))
    return actions


def _change_of_plan(node: Node, due: Departure | None) -> Action | None:
    planned = node.departure
    if due is None:
        if planned and (planned.is_optional or planned.reason == ISOLATED):
            return do.CancelDeparture(node)
        return None
    never_ran = node.run.up_since is None
    if never_ran and not due.is_optional:
        return do.Remove(node, due.reason)
    if planned is None or _is_more_urgent(due, planned):
        return do.PlanDeparture(node, due)
    return None


def _is_more_urgent(due: Departure, planned: Departure) -> bool:
    if due.is_notice:
        return not planned.is_notice
    return planned.is_optional and not due.is_optional


def _reason_to_leave(node: Node, fleet: Fleet, settings: Settings, now: float) -> Departure | None:
    executor = fleet.allocation.executors.get(node.executor or "")
    if executor and executor.decommissioning:
        return Departure("Spark is decommissioning its executor", DepartureKind.NOTICE, save=SaveState.DUE)
    evacuate = node.run.report.health.evacuate
    if evacuate and settings.health_checks:
        return Departure(f"health_check asked to evacuate it: {evacuate}", save=SaveState.DUE)
    if node.host in fleet.exclusions.isolated:
        return Departure(ISOLATED)
    short_since = node.slots.short_since
    lost_its_slots = short_since is not None and now - short_since > settings.reschedule_timeout
    if lost_its_slots and not node.is_head and fleet.state is not ClusterState.STARTING:
        return Departure("Spark did not give its slots back", DepartureKind.OPTIONAL)
    return None


def follow_notices(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Drains all nodes that have their notice and have saved. Their successors start meanwhile."""
    if "reschedule" not in settings.recovery:  # a rank could not be filled again, so its successor must come first
        return []
    drains: list[Action] = []
    head_loss: list[Action] = []
    for node in fleet.nodes.values():
        departure = node.departure
        if departure is None or not departure.is_notice or departure.save not in SAVED or node.state in DEPARTING:
            continue
        if node.is_head:
            head_loss = _move_head(node, departure.reason)
        else:
            drains.append(do.Drain(node, departure.reason, vacates=True))
    return drains + head_loss


def _move_head(head: Node, reason: str) -> list[Action]:
    return [do.Remove(head, reason, fault=True), do.LoseHead(f"{head.label}: {reason}")]


def switch(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Takes the next step of the switch that is under way, or begins one."""
    spares = [node for node in fleet.nodes.values() if _is_spare(node)]
    old = fleet.switching
    if old is None or old.departure is None:
        if spares:
            return _use_leftover_spare(spares[0], fleet, settings)
        return _begin_next_switch(fleet)
    if old.departure.save not in SAVED:  # a more urgent reason came during its switch
        return []
    reason = old.departure.reason
    if old.is_head:
        return _move_head(old, reason)
    if not spares:
        return _without_successor(old, old.departure, fleet, settings, now)
    if spares[0].group != old.group:
        return _use_leftover_spare(spares[0], fleet, settings)
    if spares[0].state is NodeState.RUNNING:
        return [do.Drain(old, reason, successor=spares[0])]
    return []


def _is_spare(node: Node) -> bool:
    return node.rank is None and node.executor is not None and node.state not in DEPARTING


def _use_leftover_spare(spare: Node, fleet: Fleet, settings: Settings) -> list[Action]:
    """The node that it was meant for is gone, or stays after all."""
    group = fleet.groups[spare.group]
    if group.count(fleet.members()) < group.wanted:
        return [do.SetRank(spare, next(ranks.vacant(fleet, settings)))]
    return [do.Remove(spare, "it is no longer needed")]


def _begin_next_switch(fleet: Fleet) -> list[Action]:
    waiting = {node: node.departure for node in fleet.members() if node.departure and node.departure.save in SAVED}
    if not waiting or any(node.state in DEPARTING for node in fleet.nodes.values()):
        return []
    most_urgent = min(waiting, key=lambda node: waiting[node].is_optional)
    return [do.BeginSwitch(most_urgent)]


def _without_successor(old: Node, departure: Departure, fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    overdue = now - departure.began_at >= settings.reschedule_timeout
    if departure.is_optional:
        if overdue:
            return [do.CancelDeparture(old)]  # gives others their turn; it is noticed again
        return []
    is_requested = departure.kind is DepartureKind.REQUESTED
    if is_requested and not placement.may_launch(fleet, settings):
        return [do.CancelDeparture(old)]
    making_room = any(node.state is NodeState.STOPPING for node in fleet.nodes.values())
    successor_may_come = making_room or capacity.has_room(fleet, fleet.groups[old.group])
    if successor_may_come and not overdue:
        return []
    failures = fleet.bootstrap_failures
    successor_failed = failures.last_at is not None and failures.last_at >= departure.began_at
    if is_requested and (successor_failed or (overdue and failures.in_a_row > 0)):
        return [do.CancelDeparture(old)]
    return [do.Drain(old, f"{departure.reason}, and there is no room for a successor", vacates=True)]
