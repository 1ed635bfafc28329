"""Runs the nodes without CPUs that attached clients bring along.

They are kept apart from the cluster's own nodes, so that no trouble of a client changes the cluster's state.
"""

from ...wire.messages.agent import EndRayNodes
from ...wire.messages.client import RayletLost, RayletReady
from ...wire.reports import NodeReport
from ...wire.states import NodeState
from ...wire.views import HoldKind
from . import advice as do
from . import cluster_state, health, recovery
from .actions import apply_action
from .effects import CallAgent, NotifyClients
from .fleet import ClientNode
from .health import Fault, FaultKind
from .node import DEPARTING, SERVING, AgentState
from .store import ClusterStore

SIGN_OFF_TIMEOUT_S = 2.0
CLIENT_LEFT = "its client has left"


def add(store: ClusterStore, host: str, pid: int) -> str:
    """Returns the id under which the client is to start its agent."""
    agent = AgentState(heard_at=store.now)
    node = ClientNode(store.new_id(), host, executor=None, cores=0, since=store.now, agent=agent, client_pid=pid)
    store.add_node(node)
    return node.id


def remove(store: ClusterStore, node_id: str) -> None:
    """Has the raylet sign off first, because Ray warns every driver of one that just dies."""
    fleet = store.fleet
    node = fleet.client_nodes.get(node_id)
    if node is None or node.state in DEPARTING:
        return
    can_sign_off = node.state is NodeState.RUNNING and not fleet.is_ending and _head_is_sound(store)
    if can_sign_off and node.ray and fleet.driver:
        store.emit(CallAgent(fleet.driver.id, fleet.driver.run.epoch, EndRayNodes([node.ray.node_id])))
        store.move(node, NodeState.DRAINING, CLIENT_LEFT)
    else:
        _retire(store, node, CLIENT_LEFT)


def reconcile(store: ClusterStore) -> None:
    """This also runs while the cluster is paused, so that a client can attach to look into it."""
    for node in list(store.fleet.client_nodes.values()):
        fault = health.diagnose(node, store.fleet, store.settings, store.now)
        if fault and fault.kind is FaultKind.LOST:
            _give_up(store, node, fault.reason)
        elif node.state is NodeState.DRAINING:
            if fault or store.now - node.since > SIGN_OFF_TIMEOUT_S:
                node.run.failure = None  # its raylet was told to exit
                _retire(store, node, CLIENT_LEFT)
        elif node.state is not NodeState.STOPPING:
            _manage(store, node, fault)


def _give_up(store: ClusterStore, node: ClientNode, reason: str) -> None:
    is_cleaning_up = node.agent.exit_reason is not None and node.state is not NodeState.STOPPING
    if is_cleaning_up:
        node.agent.exit_reason = None  # from now on its link tells how that goes
        _retire(store, node, reason)
    else:
        _retire(store, node, reason, unreachable=True)


def _manage(store: ClusterStore, node: ClientNode, fault: Fault | None) -> None:
    fleet = store.fleet
    if node.state in recovery.JOINED and node.joined_after_rebuilds != fleet.gcs.rebuilds:
        _restart(store, node, "the head was lost")
    elif fleet.paused and fleet.raylet.address is None:  # nothing is repaired, but Ray calls must not hang
        _revoke_raylet(store, node, "the head or the driver's node was lost, and the cluster is paused")
    elif fault and fault.kind is FaultKind.SILENT:
        if node.state is NodeState.RUNNING:
            store.move(node, NodeState.SUSPECT, fault.reason)
    elif node.agent.link_closed_at is None and _head_is_sound(store):  # without a sound head, Ray fails everywhere
        if fault:
            _repair(store, node, fault)
        else:
            _advance(store, node)


def _head_is_sound(store: ClusterStore) -> bool:
    fleet = store.fleet
    head = fleet.head
    if head is None or head.state is not NodeState.RUNNING or not cluster_state.is_ready(fleet):
        return False
    return health.cause_of_death(head, fleet, store.settings, store.now) is None


def _repair(store: ClusterStore, node: ClientNode, fault: Fault) -> None:
    gcs_restarted_at = store.fleet.gcs.restarted_at
    if node.state is NodeState.STARTING and gcs_restarted_at is not None and node.since < gcs_restarted_at:
        _restart(store, node, "the GCS was down while it started")
        return
    recent = recovery.recent_restarts(node, store.settings, store.now)
    if fault.kind is FaultKind.BOOTSTRAP or len(recent) >= store.settings.max_restarts:
        _retire(store, node, fault.reason)
        return
    node.restarts.count += 1
    node.restarts.recent_times = [*recent, store.now]
    _restart(store, node, fault.reason)


def _advance(store: ClusterStore, node: ClientNode) -> None:
    fleet = store.fleet
    if node.state is NodeState.SUSPECT:
        store.move(node, NodeState.RUNNING, "its agent is back")
    if node.state in SERVING and node.raylet.address is None:
        address = node.raylet.announce(node)
        store.emit(NotifyClients(RayletReady(address), node.id))
    is_startable = node.state in (NodeState.WAITING, NodeState.RESTARTING) and node.agent.reachable
    if is_startable and not fleet.is_held(node, HoldKind.RAYLET):  # its client may crash without the old raylet
        node.joined_after_rebuilds = fleet.gcs.rebuilds
        apply_action(store, do.Start(node))


def _restart(store: ClusterStore, node: ClientNode, reason: str) -> None:
    _revoke_raylet(store, node, reason)
    store.move(node, NodeState.RESTARTING, reason)
    node.run.failure = None
    node.run.report = NodeReport()
    store.send_desired_state(node)


def _revoke_raylet(store: ClusterStore, node: ClientNode, reason: str) -> None:
    if node.raylet.address is not None:
        node.raylet.address = None
        store.emit(NotifyClients(RayletLost(reason), node.id))


def _retire(store: ClusterStore, node: ClientNode, reason: str, *, unreachable: bool = False) -> None:
    node.raylet.address = None
    store.emit(NotifyClients(RayletLost(reason), node.id))  # also without a raylet: the client needs the reason
    store.retire(node, reason, unreachable=unreachable)
    has_no_link = node.agent.info is None or node.agent.link_closed_at is not None
    if has_no_link and not unreachable:
        store.move(node, NodeState.STOPPED)
