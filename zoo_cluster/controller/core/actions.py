"""Carries out what a policy has advised."""

from collections import Counter

from ...wire.calls import refuse
from ...wire.events import EventKind
from ...wire.messages.client import RayletLost, RayletReady
from ...wire.reports import NodeReport
from ...wire.specs import DrainMode, NodeSpec
from ...wire.states import ClusterState, NodeState
from ...wire.views import HoldKind
from . import advice as do
from . import draining, executor_losses, gcs_outages, holds, host_records, hosts, recovery, saves
from .effects import CancelTasks, RequestTasks, StartDriverAgent
from .fleet import TaskRequest
from .node import Departure, Node
from .store import ClusterStore

AVOID_EXECUTOR_S = 60.0
EVACUATED_EXECUTOR_S = 300.0


def apply_action(store: ClusterStore, action: do.Action) -> None:
    fleet = store.fleet
    match action:
        case do.Mark(node, state, reason):
            if state is NodeState.SUSPECT:
                store.blame(node, reason)
            store.move(node, state, reason)
        case do.Start(node):
            _start(store, node)
        case do.Restart():
            _restart(store, action)
        case do.Remove():
            _remove(store, action)
        case do.SetHostAside(host, delay_s):
            host_records.set_aside(store, host, delay_s)
        case do.RetryHost(host, reason):
            host_records.retry(store, host, reason)
        case do.RestartGcs(head, reason):
            gcs_outages.restart_gcs(store, head, reason)
        case do.KeepGcsState(head, reason):
            gcs_outages.count_attempt(store, head, reason)
        case do.AnnounceGcs():
            gcs_outages.announce_gcs(store)
        case do.EndGcsOutage():
            gcs_outages.end_outage(store)
        case do.LoseHead(reason):
            _lose_head(store, reason)
        case do.Promote(node):
            _set_rank(store, node, 0)
            store.make_head(node)
        case do.SetRank(node, rank):
            _set_rank(store, node, rank)
        case do.PlanDeparture(node, departure):
            _plan_departure(store, node, departure)
        case do.CancelDeparture(node):
            _cancel_departure(store, node)
        case do.BeginSwitch(node):
            _begin_switch(store, node)
        case do.Drain():
            _drain(store, action)
        case do.ContinueDrain(node):
            _continue_drain(store, node)
        case do.SaveBeforeDeparture(nodes):
            saves.begin_save(store, tuple(node.departure for node in nodes if node.departure))
        case do.SaveBeforeFailure(reason):
            fleet.ending.reason_after_save = reason
            saves.begin_save(store, ())
        case do.Want(group, count, reason):
            fleet.groups[group].wanted = count
            store.log(EventKind.SCALE, f"{count} {fleet.nodes_of(fleet.groups[group])} are wanted: {reason}")
        case do.WriteOff():
            _write_off(store)
        case do.Launch():
            _launch(store, action)
        case do.Withdraw(group):
            _withdraw(store, group)
        case do.Unpark(request_id):
            store.release_task(request_id)
        case do.LaunchDriverNode():
            _launch_driver_node(store)
        case do.AnnounceRaylet(node):
            _announce_raylet(store, node)
        case do.RevokeRaylet(reason):
            _revoke_raylet(store, reason)
        case do.End(reason, failed):
            store.end(reason, failed=failed)
        case _:
            refuse(action)


def _start(store: ClusterStore, node: Node) -> None:
    head = store.fleet.head
    node.run.epoch += 1
    node.run.report = NodeReport()
    node.run.gcs_address = None
    if head and head.ray:
        node.run.gcs_address = head.ray.gcs_address
    node.run.resumes_gcs = node is head and store.fleet.gcs.outage is not None
    node.run.gcs_attempt = 0
    node.drain.mode = None
    store.move(node, NodeState.STARTING)
    store.send_desired_state(node)


def _restart(store: ClusterStore, action: do.Restart) -> None:
    node = action.node
    node.run.failure = None
    if action.own_fault:
        store.blame(node, action.reason)
        _count_crash(store, node, action.reason, lost_a_node=False)
        node.restarts.count += 1
        node.restarts.recent_times = [*recovery.recent_restarts(node, store.settings, store.now), store.now]
        node.run.failure = action.reason  # so that the move keeps its last output
    store.move(node, NodeState.RESTARTING, action.reason)
    node.run.failure = None
    node.run.report = NodeReport()
    node.restarts.not_before = store.now + action.delay_s
    store.send_desired_state(node)


def _remove(store: ClusterStore, action: do.Remove) -> None:
    node = action.node
    was_idle = node.state is NodeState.DRAINING and node.drain.mode is DrainMode.IF_IDLE
    if action.fault:
        if node.run.failure is None:
            node.run.failure = action.reason
        _await_replacement(store, node, action.reason)
        executor_losses.await_reason(store, node)
    elif was_idle and node.rank is not None and store.settings.autoscale:
        group = store.fleet.groups[node.group]
        group.wanted = max(group.min_nodes, group.wanted - 1)
    if action.bootstrap:
        host = node.host if node.executor is not None else None
        host_records.count_failed_start(store, f"{node.label} cannot start: {action.reason}", host, node)
    elif action.fault:
        _count_crash(store, node, action.reason, lost_a_node=True)
    failed_without_agent = action.fault and node.agent.info is None
    store.retire(node, action.reason, unreachable=action.unreachable or failed_without_agent)


def _count_crash(store: ClusterStore, node: Node, reason: str, *, lost_a_node: bool) -> None:
    """Counts a fault against the node's host, unless the node was to leave anyway."""
    if node.executor is not None and node.departure is None:
        host_records.note_crash(store, node.host, f"{node.label}: {reason}", lost_a_node=lost_a_node)


def _await_replacement(store: ClusterStore, node: Node, reason: str) -> None:
    fleet = store.fleet
    losses = fleet.losses
    store.blame(node, reason)
    if node.executor is not None:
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


def _lose_head(store: ClusterStore, reason: str) -> None:
    fleet = store.fleet
    fleet.gcs.state = None
    fleet.gcs.request = None
    fleet.gcs.request_is_lost = False
    fleet.gcs.outage = None
    fleet.gcs.orphans.clear()
    fleet.gcs.rebuilds += 1
    store.log(EventKind.HEAD_LOST, f"the head was lost, so the cluster is rebuilt: {reason}")
    for action in recovery.restart_for_new_head(fleet):
        apply_action(store, action)


def _set_rank(store: ClusterStore, node: Node, rank: int) -> None:
    store.log(EventKind.RANK, f"{node.label} takes rank {rank}", node)
    store.give_rank(node, rank)


def _plan_departure(store: ClusterStore, node: Node, departure: Departure) -> None:
    node.departure = departure
    if node.executor is not None and node.run.report.health.evacuate:
        store.fleet.exclusions.evacuated[node.executor] = store.now + EVACUATED_EXECUTOR_S
    if not departure.is_optional:
        store.log(EventKind.LEAVING, f"{node.label} will be replaced: {departure.reason}", node)
    store.request_pass()


def _cancel_departure(store: ClusterStore, node: Node) -> None:
    node.departure = None
    if store.fleet.switching is node:
        store.fleet.switching = None
    store.request_pass()


def _begin_switch(store: ClusterStore, node: Node) -> None:
    assert node.departure
    node.departure.began_at = store.now
    store.fleet.switching = node
    store.request_pass()


def _drain(store: ClusterStore, action: do.Drain) -> None:
    fleet = store.fleet
    node = action.node
    if action.vacates:
        node.drain.vacates = True
        _await_replacement(store, node, action.reason)
    if action.mode is DrainMode.FORCE:  # an idle node keeps its rank, because Ray may refuse
        rank = node.rank
        node.rank = None
        if action.successor and rank is not None:
            _set_rank(store, action.successor, rank)
    if fleet.switching is node:
        fleet.switching = None
    if node.state is not NodeState.RUNNING:
        store.retire(node, action.reason)
        return
    node.drain.mode = action.mode
    node.drain.attempt += 1
    store.move(node, NodeState.DRAINING, action.reason)
    if fleet.is_held(node, HoldKind.BLOCKS):
        holds.ask_to_move_blocks(store, node)
    node.drain.awaits_holds = draining.is_kept_by_holds(node, fleet)
    store.send_desired_state(node)


def _continue_drain(store: ClusterStore, node: Node) -> None:
    node.drain.awaits_holds = False
    node.since = store.now  # drain_timeout counts from here
    store.send_desired_state(node)


def _write_off(store: ClusterStore) -> None:
    fleet = store.fleet
    fleet.losses.last_at = None
    for group in fleet.not_restored():
        size = group.count(fleet.members())
        store.log(EventKind.SCALE, f"the cluster carries on with {size} of {group.wanted} {fleet.nodes_of(group)}")
        if "reschedule" not in store.settings.recovery:
            group.wanted = max(group.min_nodes, size)


def _launch(store: ClusterStore, action: do.Launch) -> None:
    launches = store.fleet.launches
    tasks = {store.new_id(): executor for executor in action.executors}
    for request_id, executor in tasks.items():
        launches.requests[request_id] = TaskRequest(action.group, executor)
    launches.requested_at = store.now
    store.emit(RequestTasks(tasks, action.group, store.fleet.groups[action.group].shape))


def _withdraw(store: ClusterStore, group: str) -> None:
    launches = store.fleet.launches
    launches.requests = {request_id: each for request_id, each in launches.requests.items() if each.group != group}
    store.emit(CancelTasks(but=frozenset(launches.requests)))


def _launch_driver_node(store: ClusterStore) -> None:
    node = store.new_node(store.driver_host, None, store.driver_share.cores)
    node.gpus = store.driver_share.gpus
    store.fleet.driver = node
    if store.settings.head == "driver":
        store.make_head(node)
    store.add_node(node)
    spec = NodeSpec(
        node_id=node.id,
        cores=node.cores,
        executor_cores=max(1, node.cores),
        on_driver=True,
        gpus=list(node.gpus) or None,
        memory=store.settings.ray_node_memory,
        object_store=store.settings.object_store_memory,
    )
    store.emit(StartDriverAgent(spec))


def _announce_raylet(store: ClusterStore, node: Node) -> None:
    store.fleet.membership.published_version = None  # its GCS may be new, although no member has changed
    store.notify(RayletReady(store.fleet.raylet.announce(node)))
    store.request_pass()


def _revoke_raylet(store: ClusterStore, reason: str) -> None:
    store.fleet.raylet.address = None
    holds.note_raylet_loss(store)
    store.notify(RayletLost(reason))
    store.request_pass()
