"""Nodes that leave by plan: save, bring up a successor, then drain. One node switches at a time.

The nodes that Spark is decommissioning have no time for that: they save, and then all drain at once. A drain waits
for the clients' holds on the node. Only then is Ray told, and drain_timeout counts from there.
"""

from ...wire.events import EventKind
from ...wire.settings import Settings
from ...wire.specs import DrainMode
from ...wire.states import ClusterState, NodeState
from ...wire.views import HoldKind
from . import capacity, clients, starting
from .fleet import Fleet
from .node import DEPARTING, Departure, DepartureKind, Node, SaveState
from .recovery import LoseHead, Remove, await_replacement
from .store import Action, Clock, ClusterStore, do

SAVED = (SaveState.NOT_NEEDED, SaveState.DONE)
ISOLATED = "its host is isolated"
EVACUATED_EXECUTOR_S = 300.0
IDLE_RAYLET_EXIT_S = 3.0
MIN_IDLE_DRAIN_TIMEOUT_S = 60.0
SIGN_OFF_TIMEOUT_S = 2.0  # for the raylet of a client that has left


# Who must go.


def plan_departures(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Decides which nodes must go, and calls on_save for those that need it."""
    actions = []
    unsaved = []
    for node in fleet.nodes.values():
        if not node.on_executor or node.state in DEPARTING:
            continue
        if change := _change_of_plan(node, _reason_to_leave(node, fleet, settings, clock)):
            actions.append(change)
        elif node.departure and node.departure.save is SaveState.DUE:
            unsaved.append(node.departure)
    if unsaved:
        actions.append(do(clients.begin_save, tuple(unsaved)))
    return actions


def _reason_to_leave(node: Node, fleet: Fleet, settings: Settings, clock: Clock) -> Departure | None:
    executor = fleet.allocation.executors.get(node.executor or "")
    if executor and executor.decommissioning:
        return Departure("Spark is decommissioning its executor", DepartureKind.NOTICE, save=SaveState.DUE)
    evacuate = node.run.report.health.evacuate
    if evacuate and settings.health_checks:
        return Departure(f"health_check asked to evacuate it: {evacuate}", save=SaveState.DUE)
    if node.host in fleet.exclusions.isolated:
        return Departure(ISOLATED, DepartureKind.ISOLATED)
    short_since = node.slots.short_since
    lost_its_slots = short_since is not None and clock.has_reached(short_since + settings.reschedule_timeout)
    if lost_its_slots and not node.is_head and fleet.state is not ClusterState.STARTING:
        return Departure("Spark did not give its slots back", DepartureKind.OPTIONAL)
    return None


def _change_of_plan(node: Node, due: Departure | None) -> Action | None:
    """A node that never ran has no work to hand over, so it needs no successor first."""
    planned = node.departure
    if due is None:
        if planned and planned.kind in (DepartureKind.OPTIONAL, DepartureKind.ISOLATED):
            return do(_cancel_departure, node)
        return None
    never_ran = node.run.up_since is None
    if never_ran and not due.is_optional:
        return Remove(node, due.reason)
    if planned is None or _is_more_urgent(due, planned):
        return do(plan_departure, node, due)
    return None


def _is_more_urgent(due: Departure, planned: Departure) -> bool:
    if due.is_notice:
        return not planned.is_notice
    return planned.is_optional and not due.is_optional


def plan_departure(store: ClusterStore, node: Node, departure: Departure) -> None:
    node.departure = departure
    if node.executor and node.run.report.health.evacuate:
        store.fleet.exclusions.evacuated[node.executor] = store.now + EVACUATED_EXECUTOR_S
    if not departure.is_optional:
        store.log(EventKind.LEAVING, f"{node.label} will be replaced: {departure.reason}", node)


def _cancel_departure(store: ClusterStore, node: Node) -> None:
    node.departure = None
    if store.fleet.switching is node:
        store.fleet.switching = None


# Their successors.


def follow_notices(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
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
            drains.append(do(begin_drain, node, departure.reason, vacates=True))
    return drains + head_loss


def _move_head(head: Node, reason: str) -> list[Action]:
    """A GCS cannot move, so the head's departure rebuilds the cluster."""
    return [Remove(head, reason, fault=True), LoseHead(f"{head.label}: {reason}")]


def switch(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Takes the next step of the switch that is under way, or begins one."""
    unranked = [node for node in fleet.nodes.values() if node.rank is None]
    spare = next((node for node in unranked if node.on_executor and node.state not in DEPARTING), None)
    old = fleet.switching
    if old is None or old.departure is None:
        return _use_leftover_spare(spare, fleet, settings) if spare else _begin_next_switch(fleet)
    if old.departure.save not in SAVED:  # a more urgent reason came during its switch
        return []
    reason = old.departure.reason
    if old.is_head:
        return _move_head(old, reason)
    if spare is None:
        return _without_successor(old, old.departure, fleet, settings, clock)
    if spare.group != old.group:
        return _use_leftover_spare(spare, fleet, settings)
    if spare.state is NodeState.RUNNING:
        return [do(begin_drain, old, reason, successor=spare)]
    return []


def _use_leftover_spare(spare: Node, fleet: Fleet, settings: Settings) -> list[Action]:
    """The node that it was meant for is gone, or stays after all."""
    group = fleet.groups[spare.group]
    if group.count(fleet.members()) < group.wanted:
        return [do(starting.set_rank, spare, next(starting.vacant_ranks(fleet, settings)))]
    return [Remove(spare, "it is no longer needed")]


def _begin_next_switch(fleet: Fleet) -> list[Action]:
    """Waits until the last node has left, so that the cluster exceeds MAX by one node at most."""
    waiting = {node: node.departure for node in fleet.members() if node.departure and node.departure.save in SAVED}
    if not waiting or any(node.state in DEPARTING for node in fleet.nodes.values()):
        return []
    most_urgent = min(waiting, key=lambda node: waiting[node].is_optional)
    return [do(_begin_switch, most_urgent)]


def _begin_switch(store: ClusterStore, node: Node) -> None:
    """From now on `capacity.missing_nodes` counts one more, which is the successor."""
    assert node.departure
    node.departure.began_at = store.now
    store.fleet.switching = node


def _without_successor(old: Node, departure: Departure, fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Waits while a successor may come. Then the node stays if it may, or else goes first to make room."""
    overdue = clock.has_reached(departure.began_at + settings.reschedule_timeout)
    stay = [do(_cancel_departure, old)]
    if departure.is_optional:
        return stay if overdue else []  # that gives others their turn; it is noticed again
    is_requested = departure.kind is DepartureKind.REQUESTED
    if is_requested and not fleet.may_launch(settings):
        return stay
    making_room = any(node.state is NodeState.STOPPING for node in fleet.nodes.values())
    successor_may_come = making_room or capacity.has_room(fleet, fleet.groups[old.group])
    if successor_may_come and not overdue:
        return []
    failures = fleet.bootstrap_failures
    successor_failed = failures.last_at is not None and failures.last_at >= departure.began_at
    if is_requested and (successor_failed or (overdue and failures.in_a_row > 0)):
        return stay
    return [do(begin_drain, old, f"{departure.reason}, and there is no room for a successor", vacates=True)]


# The drain.


def begin_drain(
    store: ClusterStore,
    node: Node,
    reason: str,
    mode: DrainMode = DrainMode.FORCE,
    *,
    successor: Node | None = None,
    vacates: bool = False,
) -> None:
    """Lets the node finish its work. Its rank goes to `successor`, or with `vacates` waits for a replacement."""
    fleet = store.fleet
    if vacates:
        node.drain.vacates = True
        await_replacement(store, node, reason)
    if mode is DrainMode.FORCE:  # an idle node keeps its rank, because Ray may refuse
        rank = node.rank
        node.rank = None
        if successor and rank is not None:
            starting.set_rank(store, successor, rank)
    if fleet.switching is node:
        fleet.switching = None
    if node.state is not NodeState.RUNNING:
        store.retire(node, reason)
        return
    node.drain.mode = mode
    node.drain.attempt += 1
    store.move(node, NodeState.DRAINING, reason)
    if fleet.is_held(node, HoldKind.BLOCKS):
        clients.ask_to_move_blocks(store, node)
    node.drain.awaits_holds = _is_kept_by_holds(node, fleet)
    store.send_desired_state(node)


def finish_drains(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Takes the next step for each node that is on its way out."""
    actions: list[Action] = []
    for node in fleet.managed_nodes():
        if node.state not in DEPARTING:
            continue
        if node.state is NodeState.DRAINING:
            actions += _next_step(node, fleet, settings, clock)
        elif clock.has_reached(node.since + settings.lease_ttl):
            actions.append(Remove(node, "it did not confirm its end", unreachable=True))
    return actions


def _next_step(node: Node, fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    drain = node.drain
    if node.is_client:
        return [Remove(node, clients.CLIENT_LEFT)] if clock.has_reached(node.since + SIGN_OFF_TIMEOUT_S) else []
    if drain.awaits_holds:
        return [] if _is_kept_by_holds(node, fleet) else [do(_continue_drain, node)]
    timeout_s = settings.drain_timeout
    if drain.mode is DrainMode.IF_IDLE:
        if node.run.report.refused_drain == drain.attempt:
            return [do(ClusterStore.move, node, NodeState.RUNNING, "work arrived before it had drained")]
        if node.run.report.accepted_drain == drain.attempt:
            # Ray found it idle and gives it no more work, but its raylet may linger.
            return [Remove(node, "it has drained")] if clock.has_reached(node.since + IDLE_RAYLET_EXIT_S) else []
        timeout_s = max(timeout_s, MIN_IDLE_DRAIN_TIMEOUT_S)
    if clock.has_reached(node.since + timeout_s):
        return [Remove(node, f"it did not drain within {settings.drain_timeout:g} s")]
    return []


def _is_kept_by_holds(node: Node, fleet: Fleet) -> bool:
    """Returns whether a client still needs a draining node. There is no time limit: it may have the only copy."""
    return fleet.is_held(node, HoldKind.WORK) or fleet.is_held(node, HoldKind.BLOCKS)


def _continue_drain(store: ClusterStore, node: Node) -> None:
    node.drain.awaits_holds = False
    node.since = store.now  # drain_timeout counts from here
    store.send_desired_state(node)
