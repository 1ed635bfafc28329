"""Ranks, the head, and the order in which Ray comes up: first on the head, then on the other nodes.

Ranks are stable, and are made dense with the fewest moves. Rank 0 is the head, unless that is on the driver.
"""

from collections.abc import Iterator
from itertools import count

from ...wire.events import EventKind
from ...wire.settings import Settings
from ...wire.specs import DEFAULT_GROUP, NodeSpec
from ...wire.states import ClusterState, NodeState
from ...wire.views import HoldKind
from . import clients, health, hosts
from .effects import StartDriverAgent
from .fleet import Fleet
from .node import Node, rank_order
from .store import Action, Clock, ClusterStore, do

HEAD_WAIT_S = 5.0  # for an executor with room, before a worker takes over as head
STARTABLE = (NodeState.WAITING, NodeState.RESTARTING)


def vacant_ranks(fleet: Fleet, settings: Settings) -> Iterator[int]:
    """Yields the ranks that a worker can take, lowest first."""
    taken = {node.rank for node in fleet.nodes.values()}
    first = 1 if settings.head == "executor" else 0
    return (rank for rank in count(first) if rank not in taken)


def close_rank_gaps(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Moves the last ranks into the gaps, once no replacement is awaited."""
    if fleet.losses.awaits_replacement or fleet.head is None:
        return []
    members = fleet.members()
    beyond = [node for node in members if rank_order(node) >= len(members)]
    if not beyond:
        return []
    beyond.sort(key=rank_order)
    return [do(set_rank, node, rank) for node, rank in zip(beyond, vacant_ranks(fleet, settings), strict=False)]


def set_rank(store: ClusterStore, node: Node, rank: int) -> None:
    store.log(EventKind.RANK, f"{node.label} takes rank {rank}", node)
    store.give_rank(node, rank)


def find_head(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Makes sure that there is a node on the driver, and a head."""
    if fleet.driver is None and _may_launch_driver_node(fleet, settings, clock):
        return [_launch_driver_node]
    if fleet.head is not None or settings.head == "driver":
        return []
    candidates = _candidates_for_head(fleet, clock.now)
    if not candidates or _awaits_new_head(fleet, settings, clock):
        return []
    on_sound_hosts = [node for node in candidates if not hosts.is_failing(fleet, node.host)]
    return [do(_promote, max(on_sound_hosts or candidates, key=rank_order))]  # the last rank leaves no gap


def _may_launch_driver_node(fleet: Fleet, settings: Settings, clock: Clock) -> bool:
    if not clock.has_reached(fleet.launches.not_before):
        return False
    # Also in a PROTECTED cluster, because the driver's node is the way to the healthy ones.
    return fleet.may_launch(settings) or not fleet.bootstrap_failures.last_was_driver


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


def is_next_head(node: Node, fleet: Fleet, settings: Settings, now: float) -> bool:
    """Returns whether a new node becomes the head. One on a failing host leaves that to a node on a sound one."""
    if fleet.head is not None or settings.head != "executor" or node.group != DEFAULT_GROUP:
        return False
    if not hosts.is_failing(fleet, node.host):
        return True
    return all(hosts.is_failing(fleet, other.host) for other in _candidates_for_head(fleet, now))


def _candidates_for_head(fleet: Fleet, now: float) -> list[Node]:
    """A head is never scaled in, so a named group gets it only once the default group is given up."""
    able = [node for node in fleet.members() if _could_be_head(node, now)]
    in_default_group = [node for node in able if node.group == DEFAULT_GROUP]
    default_may_come = fleet.state is ClusterState.STARTING or fleet.losses.awaits_replacement
    if in_default_group or default_may_come:
        return in_default_group
    return able


def _could_be_head(node: Node, now: float) -> bool:
    """A head that is about to go, or may be gone, would cost a second rebuild."""
    return node.departure is None and now - node.agent.heard_at < health.MAX_SILENCE_S


def _awaits_new_head(fleet: Fleet, settings: Settings, clock: Clock) -> bool:
    """A new node is the better head: a promoted worker leaves its own rank to be filled."""
    lost_at = fleet.losses.last_at
    if lost_at is None or clock.has_reached(lost_at + HEAD_WAIT_S):
        return False
    return "reschedule" in settings.recovery and hosts.can_add_sound_node(fleet, fleet.default_group)


def _promote(store: ClusterStore, node: Node) -> None:
    set_rank(store, node, 0)
    store.make_head(node)


def start_ray(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Starts Ray wherever all that it needs is there."""
    head_is_up = fleet.head_is_up
    waiting = [node for node in fleet.managed_nodes() if node.state in STARTABLE and (head_is_up or node.is_head)]
    return [do(ClusterStore.start_ray, node) for node in waiting if _can_start(node, fleet, settings, clock)]


def _can_start(node: Node, fleet: Fleet, settings: Settings, clock: Clock) -> bool:
    if not node.agent.reachable or node.run.failure or not clock.has_reached(node.restarts.not_before):
        return False
    # A start ends the old raylet, and a client that has not left it yet may crash.
    if node.is_client:
        return not fleet.is_held(node, HoldKind.RAYLET) and clients.can_join(fleet, settings, clock)
    return node is not fleet.driver or not fleet.holds_on_driver_raylet()
