"""The cheapest allowed step for each fault, and giving up when none is left.

The steps are: wait for a silent agent, restart Ray in place, replace the node, and carry on with fewer nodes. A head
that goes down without its GCS's state takes every raylet with it, and that counts against none of them.
"""

from collections import Counter
from dataclasses import dataclass, field

from ...wire.events import EventKind
from ...wire.immutable import immutable
from ...wire.reports import NodeReport
from ...wire.settings import Settings
from ...wire.specs import DrainMode
from ...wire.states import ClusterState, NodeState
from ...wire.views import NodeView
from . import clients, gcs, hosts
from .effects import LogEvent
from .fleet import Fleet
from .health import Fault, FaultKind, diagnose
from .node import DEPARTING, SERVING, ClientNode, Node, SaveState
from .store import Action, Clock, ClusterStore, backoff_s, do

JOINED = (NodeState.STARTING, NodeState.RUNNING, NodeState.SUSPECT)
FIRST_RESTART_DELAY_S = 1.0
MAX_RESTART_DELAY_S = 30.0
AVOID_EXECUTOR_S = 60.0
MAX_UNEXPLAINED = 1000
_YARNS_WORDS_FOR_VIRTUAL_MEMORY = ("exceeding virtual memory", "'VIRTUAL' memory limit")
_VIRTUAL_MEMORY_REMEDY = (
    "Ray reserves address space that it never uses. Raise spark.executor.memoryOverhead, "
    "or ask for yarn.nodemanager.vmem-check-enabled=false."
)


@dataclass
class Unexplained:
    """This topic's state: the nodes that were removed for a fault, in case that Spark still says why."""

    by_executor: dict[str, NodeView] = field(default_factory=dict)


def repair(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Makes one decision for all the faults that are known now."""
    actions: list[Action] = []
    head = fleet.head
    head_fault = head and (diagnose(head, fleet, settings, clock) or gcs.overdue_fault(fleet, clock))
    if head and head_fault and not fleet.paused:
        actions += _next_step_of_head(head, head_fault, fleet, settings, clock)
    rebuilding = any(isinstance(action, LoseHead) for action in actions)
    head_is_sound = head_fault is None and not fleet.gcs.is_down
    for node in fleet.managed_nodes():
        if node is head and head_fault:
            continue
        fault = diagnose(node, fleet, settings, clock)
        if fault is None:
            if node.state is NodeState.SUSPECT and not rebuilding:
                actions.append(do(ClusterStore.move, node, NodeState.RUNNING, "its agent is back"))
        elif fault.kind is FaultKind.LOST or head_is_sound:  # without a sound head, Ray fails everywhere
            actions += _next_step(node, fault, fleet, settings, clock.now)
    return actions


def _next_step_of_head(head: Node, fault: Fault, fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Keeps the GCS's state if it can. Otherwise a head that goes down takes the cluster with it."""
    can_keep_state = gcs.can_keep_state(head, fleet, settings, clock)
    if fault.kind is FaultKind.GCS and can_keep_state:
        return [do(gcs.restart, head, fault.reason)]
    lose_head = LoseHead(f"{head.label}: {fault.reason}")
    in_outage = not fleet.gcs.is_steady
    if in_outage and head.state not in SERVING and fault.kind in (FaultKind.GCS, FaultKind.BOOTSTRAP):
        return [lose_head]  # the store may be the cause, so the node starts once more without it
    steps = _next_step(head, fault, fleet, settings, clock.now)
    if can_keep_state and any(isinstance(step, Restart) for step in steps):
        return [do(gcs.keep_state, head, fault.reason), *steps]
    goes_down = any(isinstance(step, (Restart, Remove)) for step in steps)
    if goes_down and (head.state in SERVING or in_outage):
        return [*steps, lose_head]
    return steps


def _next_step(node: Node, fault: Fault, fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    if node.state in DEPARTING:
        return _next_step_of_departing(node, fault)
    match fault.kind:
        case FaultKind.SILENT if _allows("wait", node, settings):
            return [do(_suspect, node, fault.reason)] if node.state is NodeState.RUNNING else []
        case FaultKind.SILENT | FaultKind.LOST:
            never_ran = node.ray is None and node.run.epoch <= 1 and node.state is not NodeState.RESTARTING
            return [Remove(node, fault.reason, fault=True, unreachable=True, bootstrap=never_ran)]
        case FaultKind.BOOTSTRAP if gcs.was_down_during_start(node, fleet):
            return [Restart(node, "the GCS was down while it started", own_fault=False)]
        case FaultKind.BOOTSTRAP:
            if fleet.state is ClusterState.STARTING and _start_needs(node, fleet):
                return [do(ClusterStore.end, f"{node.label} cannot start: {fault.reason}", failed=True)]
            return [Remove(node, fault.reason, fault=True, bootstrap=True)]
        case FaultKind.RAY | FaultKind.GCS:
            return [_restart_or_remove(node, fault.reason, settings, now)]


def _allows(step: str, node: Node, settings: Settings) -> bool:
    """The `recovery` setting is about the cluster's own nodes."""
    return step in settings.recovery or node.is_client


def _start_needs(node: Node, fleet: Fleet) -> bool:
    """Returns whether a cluster that is starting should fail with this node's error, instead of trying elsewhere."""
    if node.on_executor:
        return not hosts.can_start_without(fleet, node.host)
    return node is fleet.driver


def _next_step_of_departing(node: Node, fault: Fault) -> list[Action]:
    """A node that is leaving is not repaired. A raylet exits when it has drained, which looks like any failure."""
    if fault.kind is FaultKind.LOST:
        return [Remove(node, fault.reason, unreachable=True)]
    if node.state is NodeState.DRAINING and fault.kind is not FaultKind.SILENT:
        return [Remove(node, "it has drained")]
    return []


def _restart_or_remove(node: Node, reason: str, settings: Settings, now: float) -> Action:
    """The first restart in a window comes at once, and the later ones with back-off."""
    recent = len(_recent_restarts(node, settings, now))
    if not _allows("restart", node, settings) or recent >= settings.max_restarts:
        return Remove(node, reason, fault=True)
    if not recent or node.is_client:  # a client can do nothing without its node
        return Restart(node, reason)
    return Restart(node, reason, backoff_s(recent, FIRST_RESTART_DELAY_S, MAX_RESTART_DELAY_S))


def _recent_restarts(node: Node, settings: Settings, now: float) -> list[float]:
    """Returns the times of the restarts that still count against the node."""
    return [time for time in node.restarts.recent_times if now - time < settings.restart_window]


# The steps. Those that are classes are so because the head's rule must tell them apart.


def _suspect(store: ClusterStore, node: Node, reason: str) -> None:
    store.blame(node, reason)
    store.move(node, NodeState.SUSPECT, reason)


@immutable
class Restart:
    """The action that ends Ray on a node. `starting.start_ray` starts it again in place."""

    node: Node
    reason: str
    delay_s: float = 0
    own_fault: bool = True

    def __call__(self, store: ClusterStore) -> None:
        node = self.node
        if isinstance(node, ClientNode) and node.raylet.address:
            clients.revoke_raylet(store, node.raylet, self.reason)
        if self.own_fault:
            store.blame(node, self.reason)
            hosts.count_crash(store, node, self.reason, lost_a_node=False)
            node.restarts.count += 1
            node.restarts.recent_times = [*_recent_restarts(node, store.settings, store.now), store.now]
        node.run.failure = None
        store.move(node, NodeState.RESTARTING, self.reason, keep_logs=self.own_fault)
        node.run.report = NodeReport()
        node.restarts.not_before = store.now + self.delay_s
        store.send_desired_state(node)


@immutable
class Remove:
    """The action that ends a node."""

    node: Node
    reason: str
    fault: bool = False  # its rank waits for a replacement, and its executor is avoided
    unreachable: bool = False  # its agent will not confirm
    bootstrap: bool = False  # it counts towards PROTECTED

    def __call__(self, store: ClusterStore) -> None:
        node = self.node
        if isinstance(node, ClientNode):
            clients.end_node(store, node, self.reason, unreachable=self.unreachable)
            return
        was_idle = node.state is NodeState.DRAINING and node.drain.mode is DrainMode.IF_IDLE
        if self.fault:
            node.run.failure = node.run.failure or self.reason
            await_replacement(store, node, self.reason)
            _await_sparks_reason(store, node)
        elif was_idle and node.rank is not None and store.settings.autoscale:
            group = store.fleet.groups[node.group]
            group.wanted = max(group.min_nodes, group.wanted - 1)
        if self.bootstrap:
            host = node.host if node.on_executor else None
            hosts.count_failed_start(store, f"{node.label} cannot start: {self.reason}", host, node)
        elif self.fault:
            hosts.count_crash(store, node, self.reason, lost_a_node=True)
        failed_without_agent = self.fault and node.agent.info is None
        store.retire(node, self.reason, unreachable=self.unreachable or failed_without_agent)


@immutable
class LoseHead:
    """The action that rebuilds the cluster around a new GCS. No raylet outlives its GCS, so all restart."""

    reason: str

    def __call__(self, store: ClusterStore) -> None:
        gcs.forget_state(store.fleet)
        store.log(EventKind.HEAD_LOST, f"the head was lost, so the cluster is rebuilt: {self.reason}")
        for node in store.fleet.all_nodes():
            if node.state in JOINED:
                Restart(node, "the head was lost", own_fault=False)(store)
            elif node.state is NodeState.DRAINING and not node.is_client:  # a client's goes within moments
                Remove(node, "the head was lost")(store)


def await_replacement(store: ClusterStore, node: Node, reason: str) -> None:
    """Keeps the node's rank open, and starts the wait of reschedule_timeout."""
    fleet = store.fleet
    losses = fleet.losses
    store.blame(node, reason)
    if node.executor:
        fleet.exclusions.avoided[node.executor] = store.now + AVOID_EXECUTOR_S
    if _was_never_counted_on(store, node):
        return
    if not losses.awaits_replacement:
        losses.size_before = Counter(member.group for member in fleet.members())
    is_failed_try = losses.awaits_replacement and node.run.up_since is None  # that does not extend the wait
    if node.rank is not None and not is_failed_try:
        losses.last_at = store.now


def _was_never_counted_on(store: ClusterStore, node: Node) -> bool:
    """A node that never ran is no loss during the start, or on a host that was known to fail."""
    if node.run.up_since is not None:
        return False
    return store.fleet.state is ClusterState.STARTING or hosts.is_failing(store.fleet, node.host)


# Spark's reason for a lost executor. It may come before or after the loss of the nodes there.


def _await_sparks_reason(store: ClusterStore, node: Node) -> None:
    unexplained = store.fleet.topic(Unexplained).by_executor
    if node.executor and not node.agent.executor_loss:
        unexplained[node.executor] = node.view()
    if len(unexplained) > MAX_UNEXPLAINED:
        del unexplained[next(iter(unexplained))]


def explain_executor_loss(store: ClusterStore, executor_id: str, sparks_reason: str) -> None:
    """Spark's reason, such as a kill for memory, says more than our own, so it replaces that as the first cause."""
    fleet = store.fleet
    reason = f"Spark lost its executor {executor_id}: {sparks_reason}"
    was_too_large = any(words in sparks_reason for words in _YARNS_WORDS_FOR_VIRTUAL_MEMORY)  # Spark gives only text
    if was_too_large:
        reason += f" {_VIRTUAL_MEMORY_REMEDY}"
    nodes = []
    for node in fleet.nodes.values():
        if node.executor == executor_id:
            node.agent.executor_loss = reason
            nodes.append(node.view())
    if lost := fleet.topic(Unexplained).by_executor.pop(executor_id, None):
        nodes.append(lost)

    for view in nodes:
        cause = f"{view.label}: {reason}"
        store.emit(LogEvent(EventKind.EXECUTOR_LOST, cause, view))
        if fleet.losses.first_cause and fleet.losses.first_node_id == view.id:
            fleet.losses.first_cause = cause
        if was_too_large and fleet.state is ClusterState.STARTING:  # every other executor would go the same way
            store.end(f"{view.label} cannot start: {reason}", failed=True)
    store.request_pass()


# Giving up.


def keep_time(store: ClusterStore) -> None:
    """No timeout of a loss runs during a pause, or while a node makes room. Afterwards they start anew."""
    fleet = store.fleet
    losses = fleet.losses
    were_resting = losses.timeouts_rest
    losses.timeouts_rest = fleet.paused or any(node.drain.vacates for node in fleet.nodes.values())
    if losses.timeouts_rest or were_resting:
        losses.below_min_since = None
        if losses.awaits_replacement:
            losses.last_at = store.now


def give_up(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Takes the last steps: carry on with fewer nodes, or save and end."""
    if fleet.state is ClusterState.STARTING:
        why = _reason_not_to_start(fleet, settings)
        return [] if why is None else [do(ClusterStore.end, why, failed=True)]
    if fleet.ending.save is SaveState.RUNNING:
        return []
    if fleet.ending.save is SaveState.DONE:
        return [do(ClusterStore.end, fleet.ending.reason_after_save, failed=True)]
    if why := _reason_to_fail(fleet, settings, clock):
        return [do(_save_and_fail, why)]
    if fleet.losses.awaits_replacement and (not fleet.not_restored() or _is_overdue(fleet, settings, clock)):
        return [_write_off]
    return []


def _reason_not_to_start(fleet: Fleet, settings: Settings) -> str | None:
    """A start fails early when it cannot succeed, so that the user sees the cause and not a timeout."""
    if not fleet.may_launch(settings):
        return fleet.bootstrap_failures.last_cause
    causes = [record.last_cause for record in hosts.records(fleet).values() if record.is_set_aside]
    if causes and not hosts.can_start_without(fleet):
        return causes[-1]
    return None


def _is_overdue(fleet: Fleet, settings: Settings, clock: Clock) -> bool:
    lost_at = fleet.losses.last_at
    if lost_at is None:
        return False
    return "reschedule" not in settings.recovery or clock.has_reached(lost_at + settings.reschedule_timeout)


def _reason_to_fail(fleet: Fleet, settings: Settings, clock: Clock) -> str | None:
    if _is_overdue(fleet, settings, clock) and fleet.not_restored():
        if "scale_in" not in settings.recovery:
            return "a lost node was not replaced, and the recovery setting does not allow scale_in"
        if "reschedule" not in settings.recovery and fleet.below_min(fleet.members()):
            return "it is below MIN, and the recovery setting does not allow reschedule"
    timeout_s = settings.elastic_timeout
    below_min_since = fleet.losses.below_min_since
    if timeout_s is not None and below_min_since is not None and clock.has_reached(below_min_since + timeout_s):
        return f"it was below its MIN of {fleet.min_nodes} nodes for the elastic_timeout of {timeout_s:g} s"
    return None


def _save_and_fail(store: ClusterStore, why: str) -> None:
    fleet = store.fleet
    fleet.ending.reason_after_save = f"The cluster failed: {why}."
    if fleet.losses.first_cause:
        fleet.ending.reason_after_save += f" First cause: {fleet.losses.first_cause}"
    clients.begin_save(store, ())


def _write_off(store: ClusterStore) -> None:
    """Stops waiting for replacements."""
    fleet = store.fleet
    fleet.losses.last_at = None
    for group in fleet.not_restored():
        size = group.count(fleet.members())
        store.log(EventKind.SCALE, f"the cluster carries on with {size} of {group.wanted} {fleet.nodes_of(group)}")
        if "reschedule" not in store.settings.recovery:
            group.wanted = max(group.min_nodes, size)
