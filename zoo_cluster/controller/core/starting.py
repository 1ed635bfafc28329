"""The order in which Ray comes up: the head, then the other nodes, and then the clients on the driver's raylet."""

from ...wire.settings import Settings
from ...wire.specs import DEFAULT_GROUP
from ...wire.states import ClusterState, NodeState
from . import advice as do
from . import health, hosts, placement
from .advice import Action
from .fleet import Fleet
from .node import SERVING, Node, rank_order

HEAD_WAIT_S = 5.0  # for an executor with room, before a worker takes over as head
STARTABLE = (NodeState.WAITING, NodeState.RESTARTING)


def find_head(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Makes sure that there is a node on the driver, and a head."""
    if fleet.driver is None and _may_launch_driver_node(fleet, settings, now):
        return [do.LaunchDriverNode()]
    if fleet.head is not None or settings.head == "driver":
        return []
    candidates = _candidates_for_head(fleet, now)
    if not candidates or _awaits_new_head(fleet, settings, now):
        return []
    on_sound_hosts = [node for node in candidates if not hosts.is_failing(fleet, node.host)]
    return [do.Promote(max(on_sound_hosts or candidates, key=rank_order))]  # the last rank leaves no gap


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


def _may_launch_driver_node(fleet: Fleet, settings: Settings, now: float) -> bool:
    if now < fleet.launches.not_before:
        return False
    # Also in a PROTECTED cluster, because the driver's node is the way to the healthy ones.
    return placement.may_launch(fleet, settings) or not fleet.bootstrap_failures.last_was_driver


def _could_be_head(node: Node, now: float) -> bool:
    return node.departure is None and now - node.agent.heard_at < health.MAX_SILENCE_S


def _awaits_new_head(fleet: Fleet, settings: Settings, now: float) -> bool:
    lost_at = fleet.losses.last_at
    if lost_at is None or now - lost_at >= HEAD_WAIT_S:
        return False
    return "reschedule" in settings.recovery and hosts.can_add_sound_node(fleet, fleet.default_group)


def start_ray(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Starts Ray wherever all that it needs is there."""
    head = fleet.head
    if head is None:
        return []
    head_is_up = head.state is NodeState.RUNNING and head.run.failure is None and not fleet.gcs.is_down
    candidates = list(fleet.nodes.values()) if head_is_up else [head]
    return [do.Start(node) for node in candidates if _can_start(node, fleet, now)]


def _can_start(node: Node, fleet: Fleet, now: float) -> bool:
    if node.state not in STARTABLE or now < node.restarts.not_before:
        return False
    if node is fleet.driver and fleet.holds_on_driver_raylet():  # a client may crash without its old raylet
        return False
    return node.agent.reachable and not node.run.failure


def follow_raylet(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Tells clients when the driver's node gains or loses a usable raylet. This also runs while paused."""
    driver = fleet.driver
    death = _death_of_head_or_driver(fleet, settings, now)
    if fleet.raylet.address is None:
        if driver and driver.state in SERVING and death is None and not fleet.gcs.is_down:
            return [do.AnnounceRaylet(driver)]
        return []
    if driver is None or driver.state not in SERVING or not fleet.raylet.is_on(driver):
        return [do.RevokeRaylet(fleet.losses.first_cause or "the driver's node was lost")]
    if fleet.paused and death:  # nothing is repaired, but Ray calls must not hang
        return [do.RevokeRaylet(f"{death}, and the cluster is paused")]
    return []


def _death_of_head_or_driver(fleet: Fleet, settings: Settings, now: float) -> str | None:
    for node in (fleet.head, fleet.driver):
        if node is None:
            continue
        cause = health.cause_of_death(node, fleet, settings, now)
        if cause:
            return f"{node.label}: {cause}"
        if node.state is NodeState.RESTARTING and node.is_head:
            return fleet.losses.first_cause
    return None
