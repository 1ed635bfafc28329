"""The recovery ladder: the cheapest allowed step for each fault."""

from ...wire.settings import Settings
from ...wire.states import ClusterState, NodeState
from . import advice as do
from . import gcs_restart, hosts, placement
from .advice import Action
from .fleet import Fleet
from .health import Fault, FaultKind, diagnose
from .node import DEPARTING, SERVING, Node, SaveState

JOINED = (NodeState.STARTING, NodeState.RUNNING, NodeState.SUSPECT)
FIRST_RESTART_DELAY_S = 1.0
MAX_RESTART_DELAY_S = 30.0


def repair(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Makes one decision for all the faults that are known now."""
    actions: list[Action] = []
    head = fleet.head
    head_fault = _diagnose_head(head, fleet, settings, now) if head else None
    if head and head_fault:
        actions += _next_step_of_head(head, head_fault, fleet, settings, now)
    rebuilding = any(isinstance(action, do.LoseHead) for action in actions)
    head_is_sound = head_fault is None and not fleet.gcs.is_down
    for node in fleet.nodes.values():
        if node is head and head_fault:
            continue
        fault = diagnose(node, fleet, settings, now)
        if fault is None:
            if node.state is NodeState.SUSPECT and not rebuilding:
                actions.append(do.Mark(node, NodeState.RUNNING, "its agent is back"))
        elif fault.kind is FaultKind.LOST or head_is_sound:  # without a sound head, Ray fails everywhere
            actions += _next_step(node, fault, fleet, settings, now)
    return actions


def _diagnose_head(head: Node, fleet: Fleet, settings: Settings, now: float) -> Fault | None:
    fault = diagnose(head, fleet, settings, now)
    if fault is None and fleet.gcs.is_down and gcs_restart.is_overdue(fleet, now):
        return Fault(FaultKind.GCS, f"its GCS was not back within {gcs_restart.MAX_OUTAGE_S:g} s")
    return fault


def _next_step_of_head(head: Node, fault: Fault, fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Keeps the GCS's state if it can. Otherwise a head that goes down takes the cluster with it."""
    can_keep_state = gcs_restart.is_possible(head, settings) and gcs_restart.has_attempts_left(fleet, now)
    if fault.kind is FaultKind.GCS and can_keep_state:
        return [do.RestartGcs(head, fault.reason)]
    lose_head = do.LoseHead(f"{head.label}: {fault.reason}")
    in_outage = fleet.gcs.outage is not None
    if in_outage and head.state not in SERVING and fault.kind in (FaultKind.GCS, FaultKind.BOOTSTRAP):
        return [lose_head]  # the store may be the cause, so the node starts once more without it
    steps = _next_step(head, fault, fleet, settings, now)
    if can_keep_state and any(isinstance(step, do.Restart) for step in steps):
        return [do.KeepGcsState(head, fault.reason), *steps]
    goes_down = any(isinstance(step, (do.Restart, do.Remove)) for step in steps)
    if goes_down and (head.state in SERVING or in_outage):
        return [*steps, lose_head]
    return steps


def _next_step(node: Node, fault: Fault, fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    if node.state in DEPARTING:
        return _next_step_of_departing(node, fault)
    match fault.kind:
        case FaultKind.SILENT if "wait" in settings.recovery:
            if node.state is NodeState.RUNNING:
                return [do.Mark(node, NodeState.SUSPECT, fault.reason)]
            return []
        case FaultKind.SILENT | FaultKind.LOST:
            never_ran = node.ray is None and node.run.epoch <= 1 and node.state is not NodeState.RESTARTING
            return [do.Remove(node, fault.reason, fault=True, unreachable=True, bootstrap=never_ran)]
        case FaultKind.BOOTSTRAP if _start_met_outage(node, fleet):
            return [do.Restart(node, "the GCS was down while it started", own_fault=False)]
        case FaultKind.BOOTSTRAP:
            if fleet.state is ClusterState.STARTING and _start_needs(node, fleet):
                return [do.End(f"{node.label} cannot start: {fault.reason}", failed=True)]
            return [do.Remove(node, fault.reason, fault=True, bootstrap=True)]
        case FaultKind.RAY | FaultKind.GCS:
            return [_restart_or_remove(node, fault.reason, settings, now)]


def _start_met_outage(node: Node, fleet: Fleet) -> bool:
    restarted_at = fleet.gcs.restarted_at
    return node.state is NodeState.STARTING and restarted_at is not None and node.since < restarted_at


def _start_needs(node: Node, fleet: Fleet) -> bool:
    return node.executor is None or not hosts.can_start_without(fleet, node.host)


def _next_step_of_departing(node: Node, fault: Fault) -> list[Action]:
    if fault.kind is FaultKind.LOST:
        return [do.Remove(node, fault.reason, unreachable=True)]
    if node.state is NodeState.DRAINING and fault.kind is not FaultKind.SILENT:
        return [do.Remove(node, "it has drained")]
    return []


def _restart_or_remove(node: Node, reason: str, settings: Settings, now: float) -> Action:
    recent = len(recent_restarts(node, settings, now))
    if "restart" not in settings.recovery or recent >= settings.max_restarts:
        return do.Remove(node, reason, fault=True)
    if not recent:
        return do.Restart(node, reason)
    return do.Restart(node, reason, placement.backoff_s(recent, FIRST_RESTART_DELAY_S, MAX_RESTART_DELAY_S))


def recent_restarts(node: Node, settings: Settings, now: float) -> list[float]:
    """Returns the times of the restarts that still count against the node."""
    return [time for time in node.restarts.recent_times if now - time < settings.restart_window]


def restart_for_new_head(fleet: Fleet) -> list[Action]:
    """Restarts every raylet, because none outlives its GCS. That counts against none of them."""
    actions: list[Action] = []
    for node in fleet.nodes.values():
        if node.state in JOINED:
            actions.append(do.Restart(node, "the head was lost", own_fault=False))
        elif node.state is NodeState.DRAINING:
            actions.append(do.Remove(node, "the head was lost"))
    return actions


def give_up(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Takes the last steps of the ladder: carry on with fewer nodes, or save and end."""
    if fleet.state is ClusterState.STARTING:
        return _give_up_start(fleet, settings)
    if fleet.ending.save is SaveState.RUNNING:
        return []
    if fleet.ending.save is SaveState.DONE:
        return [do.End(fleet.ending.reason_after_save, failed=True)]

    why = _reason_to_fail(fleet, settings, now)
    if why:
        reason = f"The cluster failed: {why}."
        if fleet.losses.first_cause:
            reason += f" First cause: {fleet.losses.first_cause}"
        return [do.SaveBeforeFailure(reason)]
    if not fleet.losses.awaits_replacement:
        return []
    if not fleet.not_restored() or _replacement_is_overdue(fleet, settings, now):
        return [do.WriteOff()]
    return []


def _give_up_start(fleet: Fleet, settings: Settings) -> list[Action]:
    if not placement.may_launch(fleet, settings):
        return [do.End(fleet.bootstrap_failures.last_cause, failed=True)]
    records = fleet.exclusions.failing.values()
    causes = [record.last_cause for record in records if record.is_set_aside]
    if causes and not hosts.can_start_without(fleet):
        return [do.End(causes[-1], failed=True)]
    return []


def _replacement_is_overdue(fleet: Fleet, settings: Settings, now: float) -> bool:
    lost_at = fleet.losses.last_at
    if lost_at is None:
        return False
    return "reschedule" not in settings.recovery or now - lost_at >= settings.reschedule_timeout


def _reason_to_fail(fleet: Fleet, settings: Settings, now: float) -> str | None:
    if fleet.not_restored() and _replacement_is_overdue(fleet, settings, now):
        if "scale_in" not in settings.recovery:
            return "a lost node was not replaced, and the recovery setting does not allow scale_in"
        if "reschedule" not in settings.recovery and fleet.below_min(fleet.members()):
            return "it is below MIN, and the recovery setting does not allow reschedule"
    timeout_s = settings.elastic_timeout
    below_min_since = fleet.losses.below_min_since
    if timeout_s is not None and below_min_since is not None and now - below_min_since >= timeout_s:
        return f"it was below its MIN of {fleet.min_nodes} nodes for the elastic_timeout of {timeout_s:g} s"
    return None
