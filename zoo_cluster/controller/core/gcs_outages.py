"""Keeps the record of a GCS that is started again, and gives the new one what its store does not hold."""

from ...wire.events import EventKind
from ...wire.messages.client import GcsRestarted
from ...wire.specs import DrainMode
from ...wire.states import NodeState
from .fleet import GcsOutage
from .node import Node
from .store import ClusterStore


def count_attempt(store: ClusterStore, head: Node, reason: str) -> None:
    """Begins an outage, or goes on with the one that has not ended yet."""
    assert head.ray
    gcs = store.fleet.gcs
    if gcs.outage is None:
        gcs.outage = GcsOutage(since=store.now, address=head.ray.gcs_address)
    gcs.outage.attempts += 1
    gcs.outage.back_at = None
    store.blame(head, reason)
    store.log(EventKind.GCS, f"the GCS is started again from its store: {head.label}: {reason}", head)
    store.request_pass()


def restart_gcs(store: ClusterStore, head: Node, reason: str) -> None:
    count_attempt(store, head, reason)
    head.run.gcs_attempt += 1
    store.send_desired_state(head)


def announce_gcs(store: ClusterStore) -> None:
    fleet = store.fleet
    outage = fleet.gcs.outage
    assert outage
    outage.back_at = store.now
    fleet.gcs.restarted_at = store.now
    store.log(EventKind.GCS, f"the GCS is back after {store.now - outage.since:.1f} s", fleet.head)
    store.notify(GcsRestarted())
    for node in fleet.nodes.values():
        if node.state is NodeState.DRAINING and node.drain.mode is DrainMode.FORCE:  # a GCS stores no drains
            node.drain.attempt += 1
            store.send_desired_state(node)
    store.request_pass()


def end_outage(store: ClusterStore) -> None:
    gcs = store.fleet.gcs
    gcs.outage = None
    gcs.busy_at = store.now  # nobody has seen what ran meanwhile
    gcs.request_is_lost = bool(gcs.requested)
    store.request_pass()
