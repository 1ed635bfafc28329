"""Keeps the record of each failing host. controller/core/hosts.py decides what follows from it."""

from ...wire.events import EventKind
from . import hosts
from .host_facts import HostRecord
from .node import Node
from .store import ClusterStore

SAME_FAILURE_S = 2.0  # running nodes that fail together, as with their executor, count once


def count_failed_start(store: ClusterStore, cause: str, host: str | None, node: Node | None = None) -> None:
    """Counts a bootstrap failure towards PROTECTED, and against the executor's host if that is known."""
    store.count_bootstrap_failure(cause, host, node)
    if host is None:
        return
    record = _record_of(store, host, cause)
    record.failure_times.append(store.now)
    record.cannot_start = True
    record.lost_a_node = True
    failures = store.fleet.bootstrap_failures
    failures.by_host[host] += 1
    if node is not None and node.is_head:
        failures.head_hosts.add(host)
    if record.is_barred:  # it was launched before the bar
        failures.discount(host)
    store.request_pass()


def note_crash(store: ClusterStore, host: str, cause: str, *, lost_a_node: bool) -> None:
    """Counts the failure of a node that has run."""
    record = _record_of(store, host, cause)
    if not record.failure_times or store.now - record.failure_times[-1] > SAME_FAILURE_S:
        record.failure_times.append(store.now)
    if lost_a_node:
        record.lost_a_node = True


def note_success(store: ClusterStore, host: str) -> None:
    """Ray has come up there. A restart in place does not end a bar."""
    record = store.fleet.exclusions.failing.get(host)
    if record is None or record.is_barred:
        return
    record.cannot_start = False
    record.lost_a_node = False
    if record.is_set_aside:
        record.is_set_aside = False
        record.changed_at = store.now
        _log(store, host, f"{host} is back: a node runs there again")


def set_aside(store: ClusterStore, host: str, delay_s: float) -> None:
    record = store.fleet.exclusions.failing[host]
    record.times_set_aside += 1
    record.is_set_aside = True
    record.retry_at = store.now + delay_s
    store.fleet.bootstrap_failures.discount(host)
    _log(store, host, f"{host} keeps failing, and gets no new node for {delay_s:g} s. The last: {record.last_cause}")


def retry(store: ClusterStore, host: str, reason: str) -> None:
    record = store.fleet.exclusions.failing[host]
    record.retry_at = None
    record.lost_a_node = False
    record.changed_at = store.now
    _log(store, host, f"{host} may be tried again: {reason}")


def keep_time(store: ClusterStore) -> None:
    for host in hosts.stale_records(store.fleet, store.now):
        del store.fleet.exclusions.failing[host]


def _record_of(store: ClusterStore, host: str, cause: str) -> HostRecord:
    """Returns the host's record, ready for one more failure."""
    now = store.now
    record = store.fleet.exclusions.failing.setdefault(host, HostRecord(first_failed_at=now, changed_at=now))
    record.failure_times = [time for time in record.failure_times if now - time < hosts.FAILURE_WINDOW_S]
    record.changed_at = now
    record.last_cause = cause
    return record


def _log(store: ClusterStore, host: str, message: str) -> None:
    store.log(EventKind.HOST, message, host=host)
