"""What the cluster owes its clients: their holds, news of their raylets, their own nodes, and time to save.

A *hold* is a client's claim on nodes, for a use that Ray cannot see. It never keeps a node that has failed, and it
ends with its client's link.

    RAYLET  The raylet is not restarted or stopped until the client has left Ray, because Ray may end a driver whose
            raylet stops under it. Once the driver's raylet is lost, others wait for that only for a limited time.
    BLOCKS  The node does not drain until its blocks from `from_spark` have been copied elsewhere.
    WORK    The node counts as busy, and does not drain.

A client on another host or account brings a node of its own. The same policies start and repair it, but it is not
among `Fleet.nodes` and is blamed for nothing, so no trouble of a client changes the cluster's state.
"""

from dataclasses import dataclass, field, replace

from ...wire.errors import ClusterError
from ...wire.events import EventKind
from ...wire.immutable import immutable
from ...wire.messages.agent import EndRayNodes
from ...wire.messages.client import NodeDraining, RayletLost, RayletReady
from ...wire.settings import Settings
from ...wire.states import NodeState
from ...wire.views import Hold, HoldKind
from . import health
from .effects import CallAgent, NotifyClients, RequestSave
from .fleet import ActiveHold, Fleet
from .node import DEPARTING, SERVING, AgentState, AnnouncedRaylet, ClientNode, Departure, Node, SaveState
from .store import Action, Clock, ClusterStore, do

LOST_RAYLET_TIMEOUT_S = 120.0
SAVE_REPLY_SLACK_S = 5.0  # beyond hook_timeout, which the client itself enforces
CLIENT_LEFT = "its client has left"


@immutable
class RunningSave:
    """A call of on_save that is awaited."""

    deadline: float
    departures: tuple[Departure, ...]  # none: it is the last one, before the cluster fails


@dataclass
class Saves:
    """This topic's state."""

    running: dict[int, RunningSave] = field(default_factory=dict)


def keep_time(store: ClusterStore) -> None:
    """Counts WORK holds as work, and stops waiting for clients that do not leave a lost raylet or finish a save."""
    for active in store.fleet.holds_of(HoldKind.WORK):
        _count_as_busy(store, active)
    for active in store.fleet.holds_of(HoldKind.RAYLET):
        lost_at = active.raylet_lost_at
        timeout_s = active.hold.leave_timeout_s or LOST_RAYLET_TIMEOUT_S
        if lost_at is not None and store.clock.has_reached(lost_at + timeout_s):
            message = f"a driver did not leave its lost Ray session within {timeout_s:g} s"
            store.log(EventKind.WARNING, f"{message}, and is no longer waited for")
            release_hold(store, active.hold.name)
    for save_id, save in list(store.fleet.topic(Saves).running.items()):
        if store.clock.has_reached(save.deadline):
            finish_save(store, save_id)


def excuse_owner(store: ClusterStore, seconds: float) -> None:
    """Puts off each deadline that only the owner can meet, by a time in which it could not run.

    Its user may hold the GIL, or suspend it, for any length of time. It then launches no node, calls no on_save and
    does not leave Ray.
    """
    fleet = store.fleet
    if fleet.driver and fleet.driver.state is NodeState.LAUNCHING:
        fleet.driver.since += seconds
    if fleet.losses.last_at is not None:
        fleet.losses.last_at += seconds
    if fleet.losses.below_min_since is not None:
        fleet.losses.below_min_since += seconds
    saves = fleet.topic(Saves)
    saves.running = {number: replace(save, deadline=save.deadline + seconds) for number, save in saves.running.items()}
    for active in fleet.holds_on_driver_raylet():
        if active.raylet_lost_at is not None:
            active.raylet_lost_at += seconds
    if fleet.is_ending:
        fleet.ending.excused_s += seconds


# Holds.


def set_hold(store: ClusterStore, hold: Hold) -> None:
    """Raises ClusterError for a RAYLET hold that comes too late: that raylet may be gone already."""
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
    """A node that had to keep its old raylet for the hold may now end it."""
    fleet = store.fleet
    if released.hold.kind is HoldKind.WORK:
        _count_as_busy(store, released)
    elif released.hold.kind is HoldKind.RAYLET:
        for node in (fleet.driver, *fleet.client_nodes.values()):
            if node and node.state is NodeState.RESTARTING:
                store.send_desired_state(node)


def ask_to_move_blocks(store: ClusterStore, node: Node) -> None:
    """The client copies them, and then takes the node out of its hold."""
    store.notify(NodeDraining(node.view()))


def _count_as_busy(store: ClusterStore, active: ActiveHold) -> None:
    store.fleet.gcs.busy_at = store.now
    for node in _nodes_among(store, active.node_ids):
        node.activity.held_at = store.now


def _nodes_among(store: ClusterStore, node_ids: frozenset[str]) -> list[Node]:
    nodes = store.fleet.nodes
    return [nodes[node_id] for node_id in node_ids if node_id in nodes]


# Raylets.


def follow_raylets(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Tells clients when the node that they use gains or loses a usable raylet. This also runs while paused."""
    actions = _follow_drivers_raylet(fleet, settings, clock)
    for node in fleet.client_nodes.values():
        if node.raylet.address is None:
            is_sound = node.state in SERVING and health.diagnose(node, fleet, settings, clock) is None
            if is_sound and can_join(fleet, settings, clock):
                actions.append(do(_announce_raylet, node.raylet, node))
        elif fleet.paused and fleet.raylet.address is None:
            reason = "the head or the driver's node was lost, and the cluster is paused"
            actions.append(do(revoke_raylet, node.raylet, reason))
    return actions


def _follow_drivers_raylet(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    driver = fleet.driver
    raylet = fleet.raylet
    death = _death_of_head_or_driver(fleet, settings, clock)
    if raylet.address is None:
        if driver and driver.state in SERVING and death is None and not fleet.gcs.is_down:
            return [do(_announce_raylet, raylet, driver)]
        return []
    if driver is None or driver.state not in SERVING or not raylet.is_on(driver):
        return [do(revoke_raylet, raylet, fleet.losses.first_cause or "the driver's node was lost")]
    if fleet.paused and death:  # nothing is repaired, but Ray calls must not hang
        return [do(revoke_raylet, raylet, f"{death}, and the cluster is paused")]
    return []


def _death_of_head_or_driver(fleet: Fleet, settings: Settings, clock: Clock) -> str | None:
    """Either ends every Ray session on the driver's raylet."""
    for node in (fleet.head, fleet.driver):
        if node is None:
            continue
        cause = health.cause_of_death(node, fleet, settings, clock)
        if cause:
            return f"{node.label}: {cause}"
        if node.state is NodeState.RESTARTING and node.is_head:
            return fleet.losses.first_cause
    return None


def _announce_raylet(store: ClusterStore, raylet: AnnouncedRaylet, node: Node) -> None:
    if raylet is store.fleet.raylet:
        store.fleet.membership.published_version = None  # its GCS may be new, although no member has changed
    store.emit(NotifyClients(RayletReady(raylet.announce(node)), raylet.client_node_id))


def revoke_raylet(store: ClusterStore, raylet: AnnouncedRaylet, reason: str) -> None:
    """Tells the raylet's clients that their Ray sessions have ended."""
    raylet.address = None
    store.emit(NotifyClients(RayletLost(reason), raylet.client_node_id))
    if raylet is store.fleet.raylet:  # one that is stuck on a raylet of its own holds up nobody else
        for active in store.fleet.holds_on_driver_raylet():
            if active.raylet_lost_at is None:
                active.raylet_lost_at = store.now


# Clients' own nodes.


def add_node(store: ClusterStore, host: str, pid: int) -> str:
    """Returns the id under which the client is to start its agent."""
    node_id = store.new_id()
    agent = AgentState(heard_at=store.now)
    raylet = AnnouncedRaylet(client_node_id=node_id)
    store.add_node(ClientNode(node_id, host, None, 0, since=store.now, agent=agent, client_pid=pid, raylet=raylet))
    return node_id


def can_join(fleet: Fleet, settings: Settings, clock: Clock) -> bool:
    """Returns whether a client's node would find a cluster that can take its work."""
    if fleet.head is None or not fleet.head_is_up or not fleet.is_ready:
        return False
    return health.cause_of_death(fleet.head, fleet, settings, clock) is None


def remove_node(store: ClusterStore, node_id: str) -> None:
    """Has the raylet sign off first, because Ray warns every driver of one that just dies."""
    fleet = store.fleet
    node = fleet.client_nodes.get(node_id)
    if node is None or node.state in DEPARTING:
        return
    is_joined = node.state is NodeState.RUNNING and can_join(fleet, store.settings, store.clock)
    if is_joined and not fleet.is_ending and node.ray and fleet.driver:
        store.emit(CallAgent(fleet.driver.id, fleet.driver.run.epoch, EndRayNodes([node.ray.node_id])))
        store.move(node, NodeState.DRAINING, CLIENT_LEFT)
    else:
        end_node(store, node, CLIENT_LEFT)


def end_node(store: ClusterStore, node: ClientNode, reason: str, *, unreachable: bool = False) -> None:
    if node.agent.exit_reason is not None and node.state is not NodeState.STOPPING:
        # An agent follows its client out, which is no loss. From now on its link tells how its clean-up goes.
        node.agent.exit_reason = None
        unreachable = False
    revoke_raylet(store, node.raylet, reason)  # also without a raylet: the client needs the reason
    store.retire(node, reason, unreachable=unreachable)
    has_no_link = node.agent.info is None or node.agent.link_closed_at is not None
    if has_no_link and not unreachable:
        store.move(node, NodeState.STOPPED)


# Saves.


def begin_save(store: ClusterStore, departures: tuple[Departure, ...]) -> None:
    """Has on_save called once: before these departures, or with none before the cluster fails."""
    save = RunningSave(store.now + store.settings.hook_timeout + SAVE_REPLY_SLACK_S, departures)
    if store.settings.on_save is None:
        _set_save_state(store, save, SaveState.DONE)
        return
    save_id = store.next_number()
    store.fleet.topic(Saves).running[save_id] = save
    _set_save_state(store, save, SaveState.RUNNING)
    store.emit(RequestSave(save_id))


def finish_save(store: ClusterStore, save_id: int) -> None:
    if save := store.fleet.topic(Saves).running.pop(save_id, None):
        _set_save_state(store, save, SaveState.DONE)


def _set_save_state(store: ClusterStore, save: RunningSave, state: SaveState) -> None:
    for departure in save.departures:
        departure.save = state
    if not save.departures:
        store.fleet.ending.save = state
    store.request_pass()
