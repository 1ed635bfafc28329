"""The recovery ladder: the cheapest allowed step for each fault."""

from ..model import actions as do
from ..model.actions import Action
from ..model.fleet import DEPARTING, SERVING, Fleet, Node, Session
from ..model.settings import Settings
from ..model.states import ClusterState, NodeState
from . import placement
from .health import SILENCE, Fault, Kind, diagnose

JOINED = (NodeState.STARTING, NodeState.RUNNING, NodeState.SUSPECT)
HEAD_WAIT = 5.0  # for an executor with room, before a worker takes over as head
MAX_BACKOFF = 30.0


def repair(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """One decision for all the faults that are known now."""
    actions: list[Action] = []
    head = fleet.head
    head_fault = diagnose(head, fleet, settings, now) if head else None
    rebuilding = False
    if head and head_fault:
        actions += next_step(head, head_fault, fleet, settings, now)
        rebuilding = head.state in SERVING and any(isinstance(step, (do.Restart, do.Remove)) for step in actions)
        if rebuilding:
            actions.append(do.LoseHead(f"{head.label}: {head_fault.reason}"))
    for node in fleet.nodes.values():
        if node is head and head_fault:
            continue
        fault = diagnose(node, fleet, settings, now)
        if fault is None:
            if node.state is NodeState.SUSPECT and not rebuilding:
                actions.append(do.Mark(node, NodeState.RUNNING, "its agent is back"))
        elif fault.kind is Kind.LOST or not head_fault:  # without a sound head, Ray fails everywhere
            actions += next_step(node, fault, fleet, settings, now)
    return actions


def next_step(node: Node, fault: Fault, fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    kind, reason = fault
    if node.state in DEPARTING:
        if kind is Kind.LOST:
            return [do.Remove(node, reason, unreachable=True)]
        ended = node.state is NodeState.DRAINING and kind is not Kind.SILENT
        return [do.Remove(node, "it has drained")] if ended else []
    if kind is Kind.SILENT and "wait" in settings.recovery:
        return [do.Mark(node, NodeState.SUSPECT, reason)] if node.state is NodeState.RUNNING else []
    if kind in (Kind.SILENT, Kind.LOST):
        never_ran = not node.ray_id and node.epoch <= 1 and node.state is not NodeState.RESTARTING
        return [do.Remove(node, reason, fault=True, unreachable=True, bootstrap=never_ran)]
    if kind is Kind.BOOTSTRAP:
        if fleet.state is ClusterState.STARTING:
            return [do.End(f"{node.label} cannot start: {reason}", failed=True)]
        return [do.Remove(node, reason, fault=True, bootstrap=True)]
    recent = sum(now - time < settings.restart_window for time in node.restart_times)
    if "restart" in settings.recovery and recent < settings.max_restarts:
        return [do.Restart(node, reason, delay=min(MAX_BACKOFF, 2.0 ** min(recent - 1, 10)) if recent else 0)]
    return [do.Remove(node, reason, fault=True)]


def restart_for_new_head(fleet: Fleet) -> list[Action]:
    """No raylet outlives its control store, so each one starts again. That counts against none of them."""
    actions: list[Action] = []
    for node in fleet.nodes.values():
        if node.state in JOINED:
            actions.append(do.Restart(node, "the head was lost", own_fault=False))
        elif node.state is NodeState.DRAINING:
            actions.append(do.Remove(node, "the head was lost"))
    return actions


def find_head(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    # Also in a PROTECTED cluster, because the driver's node is the way to the healthy ones.
    allowed = placement.may_launch(fleet, settings) or not fleet.driver_failed_last
    if fleet.driver is None and allowed and now >= fleet.launch_after:
        return [do.LaunchDriverNode()]
    if fleet.head is not None or settings.head == "driver":
        return []
    fit = [node for node in fleet.members() if node.departure is None and now - node.heard < SILENCE]
    waiting = fleet.last_loss is not None and now - fleet.last_loss < HEAD_WAIT and "reschedule" in settings.recovery
    if not fit or (waiting and placement.has_room(fleet)):
        return []
    return [do.Promote(max(fit, key=lambda node: node.rank or 0))]  # the last rank leaves no gap


def start(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Start Ray wherever all that it needs is there, and keep the driver's session on its own node."""
    head, driver = fleet.head, fleet.driver
    actions: list[Action] = []
    driver_up = driver is not None and driver.state in SERVING
    if fleet.session is Session.OPEN:
        if not (driver and driver_up and fleet.session_is_on(driver)):
            actions.append(do.Disconnect())
    elif fleet.session is Session.CLOSED and driver_up:
        actions.append(do.Connect())
    if head is None:
        return actions
    head_up = head.state is NodeState.RUNNING and head.failure is None
    for node in fleet.nodes.values() if head_up else [head]:
        due = node.state in (NodeState.WAITING, NodeState.RESTARTING) and now >= node.start_after
        in_use = node is driver and fleet.session is not Session.CLOSED  # the driver may crash without its raylet
        if due and node.reachable and not node.failure and not in_use:
            actions.append(do.Start(node))
    return actions


def while_paused(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Nothing is repaired, but the user's Ray calls must not hang on a head that is known to be dead."""
    dead = [node for node in (fleet.head, fleet.driver) if node and (node.failure or node.gone)]
    if dead and fleet.session is Session.OPEN:
        return [do.Disconnect(f"{dead[0].label}: {dead[0].failure or dead[0].gone}, and the cluster is paused")]
    return []


def give_up(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """The top of the ladder: carry on with fewer nodes, or save and end."""
    protected = not placement.may_launch(fleet, settings)
    if fleet.state is ClusterState.STARTING:
        return [do.End(fleet.last_bootstrap_failure, failed=True)] if protected else []
    overdue = fleet.last_loss is not None and (
        now - fleet.last_loss >= settings.reschedule_timeout or "reschedule" not in settings.recovery
    )
    members = len(fleet.members())
    short, timeout = overdue and members < fleet.size_to_restore(), settings.elastic_timeout
    if fleet.final_save is not False:
        why = "it could not recover"
    elif short and "scale_in" not in settings.recovery:
        why = "a lost node was not replaced, and the recovery setting does not allow scale_in"
    elif short and "reschedule" not in settings.recovery and members < fleet.low:
        why = "it is below MIN, and the recovery setting does not allow reschedule"
    elif timeout is not None and fleet.below_min_since is not None and now - fleet.below_min_since >= timeout:
        why = f"it was below its MIN of {fleet.low} nodes for the elastic_timeout of {timeout:g} s"
    else:
        return (
            [do.WriteOff()] if overdue or (fleet.last_loss is not None and members >= fleet.size_to_restore()) else []
        )
    if fleet.final_save is False:
        cause = f" First cause: {fleet.first_cause}" if fleet.first_cause else ""
        return [do.Save(reason=f"The cluster failed: {why}.{cause}")]
    return [do.End(fleet.final_reason, failed=True)] if fleet.final_save else []
