"""Keeps the clients' holds: their claims on nodes, for reasons that Ray cannot see."""

from ...wire.errors import ClusterError
from ...wire.events import EventKind
from ...wire.messages.client import NodeDraining
from ...wire.states import NodeState
from ...wire.views import Hold, HoldKind
from .fleet import ActiveHold
from .node import Node
from .store import ClusterStore

LOST_RAYLET_TIMEOUT_S = 120.0


def set_hold(store: ClusterStore, hold: Hold) -> None:
    fleet = store.fleet
    node_ids = frozenset(hold.node_ids)
    if hold.kind is HoldKind.RAYLET:
        own_nodes = [fleet.client_nodes[node_id] for node_id in node_ids & fleet.client_nodes.keys()]
        raylet = own_nodes[0].raylet.address if own_nodes else fleet.raylet.address
        if raylet is None or raylet.generation != hold.generation:
            raise ClusterError(f"The raylet of generation {hold.generation} is not the current one.")
        node_ids = frozenset({raylet.node_id})

    earlier = fleet.holds.get(hold.name)
    fleet.holds[hold.name] = ActiveHold(hold, store.now, node_ids)
    if earlier:
        _after_release(store, earlier)
    if hold.kind is HoldKind.BLOCKS:
        if earlier and earlier.hold.kind is HoldKind.BLOCKS:
            node_ids -= earlier.node_ids
        for node in _nodes_among(store, node_ids):
            if node.state is NodeState.DRAINING:
                ask_to_move_blocks(store, node)
    store.request_pass()


def release_hold(store: ClusterStore, name: str) -> None:
    active = store.fleet.holds.pop(name, None)
    if active:
        _after_release(store, active)
        store.request_pass()


def _after_release(store: ClusterStore, released: ActiveHold) -> None:
    fleet = store.fleet
    if released.hold.kind is HoldKind.WORK:
        _count_as_busy(store, released)
    elif released.hold.kind is HoldKind.RAYLET:
        for node in (fleet.driver, *fleet.client_nodes.values()):
            if node and node.state is NodeState.RESTARTING:
                store.send_desired_state(node)


def ask_to_move_blocks(store: ClusterStore, node: Node) -> None:
    store.notify(NodeDraining(node.view()))


def note_raylet_loss(store: ClusterStore) -> None:
    """Starts the time that clients have to leave the raylet."""
    for active in store.fleet.holds_on_driver_raylet():
        if active.raylet_lost_at is None:
            active.raylet_lost_at = store.now


def keep_time(store: ClusterStore) -> None:
    """Counts WORK holds as work, and drops the holds of clients that do not leave a lost raylet."""
    for active in store.fleet.holds_of(HoldKind.WORK):
        _count_as_busy(store, active)
    for active in store.fleet.holds_of(HoldKind.RAYLET):
        lost_at = active.raylet_lost_at
        timeout_s = active.hold.leave_timeout_s or LOST_RAYLET_TIMEOUT_S
        if lost_at is not None and store.now - lost_at >= timeout_s:
            message = f"a driver did not leave its lost Ray session within {timeout_s:g} s"
            store.log(EventKind.WARNING, f"{message}, and is no longer waited for")
            release_hold(store, active.hold.name)


def _count_as_busy(store: ClusterStore, active: ActiveHold) -> None:
    store.fleet.gcs.busy_at = store.now
    for node in _nodes_among(store, active.node_ids):
        node.activity.held_at = store.now


def _nodes_among(store: ClusterStore, node_ids: frozenset[str]) -> list[Node]:
    nodes = store.fleet.nodes
    return [nodes[node_id] for node_id in node_ids if node_id in nodes]
