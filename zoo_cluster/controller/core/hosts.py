"""What the controller knows of hosts: their names, those that keep failing, and those that have vanished.

A bad host must be told from a cause that is everywhere, such as a missing library. So a host is set aside only while
other hosts are usable, and its failures then no longer count towards PROTECTED. It is tried again with back-off, or at
once if the cluster needs it. Its running nodes stay, and are still restarted in place.

It takes MAX_FAILURES within FAILURE_WINDOW_S and a lost node, or fewer if the cluster would become PROTECTED. Once half
of all hosts fail, another counts as usable only if it has room, or has started a node since the failures began.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from ...wire.allocation import Allocation
from ...wire.errors import ConfigError
from ...wire.events import EventKind
from ...wire.parsers import suggestion
from ...wire.settings import Settings
from ...wire.states import ClusterState
from . import capacity
from .fleet import Fleet, NodeGroup
from .node import Node
from .store import Action, Clock, ClusterStore, backoff_s, do

MAX_FAILURES = 3
FAILURE_WINDOW_S = 600.0
SAME_FAILURE_S = 2.0  # running nodes that fail together, as with their executor, count once
FIRST_BOOTSTRAP_BACKOFF_S = 0.25
FIRST_RETRY_S = 60.0
MAX_RETRY_S = 1800.0
MAX_FAILED_HEAD_HOSTS = 5  # at the start; heads are tried one by one, so trying every host would take long
ANNOUNCE_FOR_S = 120.0  # Ray calls a lost node's address for a while longer, and each call must be ended


@dataclass
class HostRecord:
    """The recent failures of one host. It is dropped once the host has been sound for a while."""

    first_failed_at: float
    changed_at: float  # its last failure, or its return
    failure_times: list[float] = field(default_factory=list)
    last_cause: str = ""
    cannot_start: bool = False  # a node failed to start there, and none has come up since
    lost_a_node: bool = False  # its last failure cost a node, and nothing has come up there since
    times_set_aside: int = 0
    is_set_aside: bool = False  # until a node runs there again, which is longer than its bar

    @property
    def keeps_failing(self) -> bool:
        return self.times_set_aside > 0 or len(self.failure_times) >= MAX_FAILURES


@dataclass
class HostFacts:
    """This topic's state."""

    from_spark: Allocation = field(default_factory=Allocation)  # with hosts as Spark calls them
    names: dict[str, str] = field(default_factory=dict)  # by what Spark calls the host
    has_new_names: bool = False
    failing: dict[str, HostRecord] = field(default_factory=dict)
    dead_since: dict[str, float] = field(default_factory=dict)  # by the address of a lost node that Ray marked dead


def records(fleet: Fleet) -> dict[str, HostRecord]:
    """Returns the hosts that have had a failure lately."""
    return fleet.topic(HostFacts).failing


def out_of_use(fleet: Fleet) -> set[str]:
    """Returns the hosts that the user has isolated, and those that are set aside."""
    return fleet.exclusions.isolated | {host for host, record in records(fleet).items() if record.is_set_aside}


# Names. Spark often knows a host only by its address, and its tasks tell us its name. The fleet uses the name.


def set_allocation(fleet: Fleet, allocation: Allocation) -> None:
    """Takes a new list from the launcher."""
    facts = fleet.topic(HostFacts)
    facts.from_spark = allocation
    _rename(fleet, facts)


def learn_name(fleet: Fleet, executor_id: str, name: str) -> None:
    """Notes a name for `apply_new_names`. To rename at each task would make a start quadratic."""
    facts = fleet.topic(HostFacts)
    executor = facts.from_spark.executors.get(executor_id)
    if executor and facts.names.get(executor.host, executor.host) != name:
        facts.names[executor.host] = name
        facts.has_new_names = True


def apply_new_names(fleet: Fleet) -> None:
    facts = fleet.topic(HostFacts)
    if facts.has_new_names:
        _rename(fleet, facts)


def _rename(fleet: Fleet, facts: HostFacts) -> None:
    facts.has_new_names = False
    names = facts.names
    executors = {
        executor_id: replace(executor, host=names[executor.host]) if executor.host in names else executor
        for executor_id, executor in facts.from_spark.executors.items()
    }
    fleet.allocation = replace(facts.from_spark, executors=executors)
    exclusions = fleet.exclusions
    exclusions.isolated = {names.get(host, host) for host in exclusions.isolated}
    exclusions.barred = {names.get(host, host): until for host, until in exclusions.barred.items()}
    facts.failing = {names.get(host, host): record for host, record in facts.failing.items()}


def find(fleet: Fleet, name_or_address: str) -> str:
    """Returns the name of the host that a user means. Raises ConfigError."""
    apply_new_names(fleet)
    hosts = [executor.host for executor in fleet.allocation.executors.values()]
    known = {host.lower(): host for host in (*hosts, *out_of_use(fleet))}
    for node in fleet.nodes.values():
        if not node.on_executor:
            continue
        known[node.host.lower()] = node.host
        if node.agent.info:
            known[node.agent.info.ip.lower()] = node.host
    written = str(name_or_address).strip()
    key = fleet.topic(HostFacts).names.get(written, written).lower()
    if key not in known:
        raise ConfigError(f"No executor runs on a host {name_or_address!r}.{suggestion(key, known)}")
    return known[key]


# The record of failures.


def count_failed_start(store: ClusterStore, cause: str, host: str | None, node: Node | None = None) -> None:
    """Counts a bootstrap failure towards PROTECTED, and against the executor's host if that is known."""
    fleet = store.fleet
    failures = fleet.bootstrap_failures
    failures.in_a_row += 1
    failures.last_cause = cause
    failures.last_at = store.now
    failures.last_was_driver = node is not None and node is fleet.driver
    fleet.launches.not_before = store.now + backoff_s(failures.in_a_row, FIRST_BOOTSTRAP_BACKOFF_S)
    store.log(EventKind.BOOTSTRAP_FAILURE, cause, node, host)
    if host is None:
        return
    record = _record_of(store, host, cause)
    record.failure_times.append(store.now)
    record.cannot_start = True
    record.lost_a_node = True
    failures.by_host[host] += 1
    if node is not None and node.is_head:
        failures.head_hosts.add(host)
    if host in fleet.exclusions.barred:  # it was launched before the bar
        failures.discount(host)


def count_crash(store: ClusterStore, node: Node, reason: str, *, lost_a_node: bool) -> None:
    """Counts the failure of a node that has run against its host, unless the node was to leave anyway."""
    if not node.on_executor or node.departure:
        return
    record = _record_of(store, node.host, f"{node.label}: {reason}")
    if not record.failure_times or store.now - record.failure_times[-1] > SAME_FAILURE_S:
        record.failure_times.append(store.now)
    if lost_a_node:
        record.lost_a_node = True


def _record_of(store: ClusterStore, host: str, cause: str) -> HostRecord:
    """Returns the host's record, ready for one more failure."""
    now = store.now
    record = records(store.fleet).setdefault(host, HostRecord(first_failed_at=now, changed_at=now))
    record.failure_times = [time for time in record.failure_times if now - time < FAILURE_WINDOW_S]
    record.changed_at = now
    record.last_cause = cause
    return record


def note_success(store: ClusterStore, host: str) -> None:
    """Ray has come up there. A restart in place does not end a bar."""
    record = records(store.fleet).get(host)
    if record is None or host in store.fleet.exclusions.barred:
        return
    record.cannot_start = False
    record.lost_a_node = False
    if record.is_set_aside:
        record.is_set_aside = False
        record.changed_at = store.now
        store.log(EventKind.HOST, f"{host} is back: a node runs there again", host=host)


def keep_time(store: ClusterStore) -> None:
    """Ends the exclusions of executors, and drops old records. A host stays set aside while it awaits a node."""
    fleet = store.fleet
    clock = store.clock
    exclusions = fleet.exclusions
    exclusions.avoided = {name: until for name, until in exclusions.avoided.items() if not clock.has_reached(until)}
    exclusions.evacuated = {name: until for name, until in exclusions.evacuated.items() if not clock.has_reached(until)}
    failing = records(fleet)
    open_hosts = failing.keys() - exclusions.barred.keys()
    quiet = [host for host in open_hosts if clock.has_reached(failing[host].changed_at + FAILURE_WINDOW_S)]
    if not quiet:
        return
    unproven = _known_hosts(fleet) - {node.host for node in fleet.serving()}
    for host in quiet:
        if not (failing[host].is_set_aside and host in unproven):
            del failing[host]


# Setting a host aside.


def set_aside(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Bars the hosts that keep failing, for as long as other hosts are usable, and lifts the bars that are over."""
    if not records(fleet) or fleet.state is ClusterState.PROTECTED:
        return []
    others_are_usable = _others_are_usable(fleet) and not _are_needed(fleet, settings)
    would_be_protected = not fleet.may_launch(settings)
    actions = []
    for host, record in records(fleet).items():
        is_bad = record.keeps_failing or (would_be_protected and record.cannot_start)
        if host in fleet.exclusions.barred:
            if not others_are_usable:
                actions.append(do(_lift_bar, host, "no other host is usable"))
            elif clock.has_reached(fleet.exclusions.barred[host]):
                actions.append(do(_lift_bar, host, "its back-off is over"))
        elif is_bad and record.lost_a_node and others_are_usable:
            actions.append(do(_bar, host))
    return actions


def _bar(store: ClusterStore, host: str) -> None:
    """The nodes that run there stay."""
    fleet = store.fleet
    record = records(fleet)[host]
    record.times_set_aside += 1
    record.is_set_aside = True
    delay_s = backoff_s(record.times_set_aside, FIRST_RETRY_S, MAX_RETRY_S)
    fleet.exclusions.barred[host] = store.now + delay_s
    fleet.bootstrap_failures.discount(host)
    message = f"{host} keeps failing, and gets no new node for {delay_s:g} s. The last: {record.last_cause}"
    store.log(EventKind.HOST, message, host=host)


def _lift_bar(store: ClusterStore, host: str, reason: str) -> None:
    del store.fleet.exclusions.barred[host]
    record = records(store.fleet)[host]
    record.lost_a_node = False
    record.changed_at = store.now
    store.log(EventKind.HOST, f"{host} may be tried again: {reason}", host=host)


def try_all_again(store: ClusterStore, reason: str) -> None:
    """Each host gets another try before it is judged."""
    for host, record in records(store.fleet).items():
        record.lost_a_node = False
        if host in store.fleet.exclusions.barred:
            _lift_bar(store, host, reason)


def is_failing(fleet: Fleet, host: str) -> bool:
    """Returns whether a new node would probably fail there."""
    record = records(fleet).get(host)
    return record is not None and (record.cannot_start or record.keeps_failing)


def can_start_without(fleet: Fleet, bad_host: str | None = None) -> bool:
    """Returns whether a cluster that is starting may still reach MIN, without the failing hosts and this one."""
    sound_hosts = _sound_hosts(fleet) - {bad_host}
    if not fleet.is_sized or not sound_hosts:
        return False
    if len(fleet.bootstrap_failures.head_hosts) >= MAX_FAILED_HEAD_HOSTS:
        return False
    return all(_can_reach_min(fleet.allocation, group, sound_hosts) for group in fleet.groups.values())


def _can_reach_min(allocation: Allocation, group: NodeGroup, hosts: set[str]) -> bool:
    """Counts places as if the executors were empty: the nodes that are there count towards MIN too."""
    if capacity.can_grow(allocation, group.shape):
        return True
    usable = [each for each in allocation.executors.values() if each.host in hosts]
    sizes = Counter((each.cores, len(each.gpus)) for each in usable if each.profile == group.shape.executor)
    places = 0
    for (cores, gpus), count in sizes.items():
        room = capacity.executor_room(group.shape, allocation, cores, gpus)
        places += count * capacity.nodes_that_fit(group.shape, allocation, room)
    return places >= group.min_nodes


def can_add_sound_node(fleet: Fleet, group: NodeGroup) -> bool:
    """Returns whether a group could get a node that is not on a failing host."""
    return capacity.can_grow(fleet.allocation, group.shape) or _has_room_on_sound_host(fleet, group)


def _has_room_on_sound_host(fleet: Fleet, group: NodeGroup) -> bool:
    free = capacity.Capacity(fleet)
    executors = [executor for executor in fleet.allocation.executors.values() if not is_failing(fleet, executor.host)]
    return any(free.free_places(executor, group) for executor in executors)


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
    began_at = min(records(fleet)[host].first_failed_at for host in failing_hosts)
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


# Hosts that have vanished.


def note_dead_address(store: ClusterStore, ip: str) -> None:
    """A node there was declared lost, and Ray has marked it dead."""
    store.fleet.topic(HostFacts).dead_since[ip] = store.now


def announce_lost(store: ClusterStore) -> None:
    """Tells every agent which addresses are lost, so that Ray's processes stop waiting for answers from there.

    Ray does not fail a call that is under way when its node is marked dead. A shorter gRPC keepalive would, but it
    would also fail calls to a process that is only suspended.
    """
    fleet = store.fleet
    dead_since = fleet.topic(HostFacts).dead_since
    for ip, since in list(dead_since.items()):
        if store.clock.has_reached(since + ANNOUNCE_FOR_S):
            del dead_since[ip]
    ips = sorted(dead_since.keys() - _ips_in_use(fleet)) if dead_since else []
    if ips != fleet.lost_hosts:
        fleet.lost_hosts = ips
        store.tell_all_agents()


def _ips_in_use(fleet: Fleet) -> set[str | None]:
    """Returns where a node may still live. A connection does not show which of a host's nodes it leads to.

    A node counts until Ray has marked it dead: before that, Ray would spend a call's retries on the same address.
    """
    of_nodes = {node.agent.info.ip for node in fleet.all_nodes() if node.agent.info}
    return {orphan.ip for orphan in fleet.gcs.orphans.values()} | of_nodes
