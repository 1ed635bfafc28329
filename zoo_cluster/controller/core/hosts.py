"""Tells a bad host from a cause that is everywhere. A bad host is set aside, and tried again with back-off."""

from ...wire.allocation import Allocation
from ...wire.settings import Settings
from ...wire.states import ClusterState
from . import advice as do
from . import capacity, placement
from .advice import Action
from .fleet import Fleet, NodeGroup
from .host_facts import HostRecord

MAX_FAILURES = 3
FAILURE_WINDOW_S = 600.0
FIRST_RETRY_S = 60.0
MAX_RETRY_S = 1800.0
MAX_FAILED_HEAD_HOSTS = 5  # at the start; heads are tried one by one, so trying every host would take long


def set_aside(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Bars the hosts that keep failing, for as long as other hosts are usable, and lifts the bars that are over."""
    records = fleet.exclusions.failing
    if not records or fleet.state is ClusterState.PROTECTED:
        return []
    others_are_usable = _others_are_usable(fleet) and not _are_needed(fleet, settings)
    would_be_protected = not placement.may_launch(fleet, settings)
    actions: list[Action] = []
    for host, record in records.items():
        is_bad = _keeps_failing(record) or (would_be_protected and record.cannot_start)
        if record.retry_at is not None:
            if not others_are_usable:
                actions.append(do.RetryHost(host, "no other host is usable"))
            elif now >= record.retry_at:
                actions.append(do.RetryHost(host, "its back-off is over"))
        elif is_bad and record.lost_a_node and others_are_usable:
            delay_s = placement.backoff_s(record.times_set_aside + 1, FIRST_RETRY_S, MAX_RETRY_S)
            actions.append(do.SetHostAside(host, delay_s))
    return actions


def stale_records(fleet: Fleet, now: float) -> list[str]:
    """Returns the hosts whose failures no longer count. One that is set aside stays so while it awaits a node."""
    records = fleet.exclusions.failing
    open_hosts = [host for host, record in records.items() if not record.is_barred]
    quiet = [host for host in open_hosts if now - records[host].changed_at >= FAILURE_WINDOW_S]
    if not quiet:
        return []
    unproven = _known_hosts(fleet) - {node.host for node in fleet.serving()}
    return [host for host in quiet if not (records[host].is_set_aside and host in unproven)]


def is_failing(fleet: Fleet, host: str) -> bool:
    """Returns whether a new node would probably fail there."""
    record = fleet.exclusions.failing.get(host)
    return record is not None and (record.cannot_start or _keeps_failing(record))


def can_start_without(fleet: Fleet, bad_host: str | None = None) -> bool:
    """Returns whether a cluster that is starting may still reach MIN, without the failing hosts and this one."""
    sound_hosts = _sound_hosts(fleet) - {bad_host}
    if not fleet.is_sized or not sound_hosts:
        return False
    if len(fleet.bootstrap_failures.head_hosts) >= MAX_FAILED_HEAD_HOSTS:
        return False
    return all(_can_reach_min(fleet.allocation, group, sound_hosts) for group in fleet.groups.values())


def _can_reach_min(allocation: Allocation, group: NodeGroup, hosts: set[str]) -> bool:
    if capacity.can_grow(allocation, group.shape):
        return True
    places = 0
    for executor in allocation.executors.values():
        if executor.host in hosts and executor.profile == group.shape.executor:
            room = capacity.executor_room(group.shape, allocation, executor.cores, len(executor.gpus))
            places += capacity.nodes_that_fit(group.shape, allocation, room)
    return places >= group.min_nodes


def can_add_sound_node(fleet: Fleet, group: NodeGroup) -> bool:
    """Returns whether a group could get a node that is not on a failing host."""
    return capacity.can_grow(fleet.allocation, group.shape) or _has_room_on_sound_host(fleet, group)


def _has_room_on_sound_host(fleet: Fleet, group: NodeGroup) -> bool:
    free = capacity.Capacity(fleet)
    executors = [executor for executor in fleet.allocation.executors.values() if not is_failing(fleet, executor.host)]
    return any(free.free_places(executor, group.shape) for executor in executors)


def _keeps_failing(record: HostRecord) -> bool:
    return record.times_set_aside > 0 or len(record.failure_times) >= MAX_FAILURES


def _others_are_usable(fleet: Fleet) -> bool:
    """Returns whether the cause seems to lie with the failing hosts.

    A full host shows little, because its nodes may be older than the cause. So where several hosts fail, and they are
    not the minority, another host must have room to try, or must have started a node since.
    """
    sound_hosts = _sound_hosts(fleet)
    if not sound_hosts:
        return False
    failing_hosts = [host for host in _known_hosts(fleet) if is_failing(fleet, host)]
    if len(failing_hosts) <= 1 or len(failing_hosts) < len(sound_hosts):
        return True
    if any(_has_room_on_sound_host(fleet, group) for group in fleet.groups.values()):
        return True
    began_at = min(fleet.exclusions.failing[host].first_failed_at for host in failing_hosts)
    for node in fleet.members():
        up_since = node.run.up_since
        if node.host in sound_hosts and (up_since is None or up_since >= began_at):  # it is being tried, or has worked
            return True
    return False


def _are_needed(fleet: Fleet, settings: Settings) -> bool:
    """Returns whether the cluster may not stay at this size, and only a failing host has room."""
    if fleet.state is ClusterState.STARTING:
        return False
    must_grow = fleet.below_min(fleet.members())
    if fleet.losses.awaits_replacement and "scale_in" not in settings.recovery:
        must_grow += fleet.not_restored()
    return not all(can_add_sound_node(fleet, group) for group in must_grow)


def _known_hosts(fleet: Fleet) -> set[str]:
    """Returns the hosts that have an executor which is not about to go."""
    executors = fleet.allocation.executors
    hosts = {executor.host for executor in executors.values() if not executor.decommissioning}
    hosts.update(node.host for node in fleet.members() if node.executor not in executors)
    return hosts


def _sound_hosts(fleet: Fleet) -> set[str]:
    return {host for host in _known_hosts(fleet) - fleet.exclusions.isolated if not is_failing(fleet, host)}
