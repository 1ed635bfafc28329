"""When a GCS may be started again from its store, and when it counts as back."""

from ...wire.settings import Settings
from . import advice as do
from .advice import Action
from .fleet import Fleet
from .node import SERVING, Node

MAX_ATTEMPTS = 10  # in one outage
MAX_OUTAGE_S = 60.0  # raylets end by themselves a little later
WARM_UP_S = 3.0  # raylets reconnect after two seconds, and only then does a new GCS learn of their load


def is_possible(head: Node, settings: Settings) -> bool:
    """Returns whether the GCS has a store, and the settings allow a restart."""
    is_stored = head.ray is not None and head.ray.gcs_is_stored
    return is_stored and "restart" in settings.recovery and settings.max_restarts > 0


def has_attempts_left(fleet: Fleet, now: float) -> bool:
    outage = fleet.gcs.outage
    return outage is None or (outage.attempts < MAX_ATTEMPTS and not is_overdue(fleet, now))


def is_overdue(fleet: Fleet, now: float) -> bool:
    outage = fleet.gcs.outage
    return outage is not None and now - outage.since > MAX_OUTAGE_S


def follow_gcs(fleet: Fleet, settings: Settings, now: float) -> list[Action]:
    """Ends an outage once a new GCS has lived through its warm-up. This also runs while paused."""
    outage = fleet.gcs.outage
    if outage is None or fleet.head is None or not _gcs_is_up(fleet.head):
        return []
    if outage.back_at is None:
        return [do.AnnounceGcs()]
    if now - outage.back_at >= WARM_UP_S:
        return [do.EndGcsOutage()]
    return []


def _gcs_is_up(head: Node) -> bool:
    if head.state not in SERVING or head.run.failure:
        return False
    return not head.run.awaits_gcs and head.run.gcs_failure is None
