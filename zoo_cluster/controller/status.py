"""The core's views, completed with what only the service knows, and with the secrets taken out."""

import time
from dataclasses import replace

from ..wire.messages.launcher import ControllerOrders
from ..wire.snapshot import Snapshot
from ..wire.views import Progress
from .core.queries import Queries
from .event_log import EventLog
from .presence import Presence

RECENT_EVENTS = 10


class StatusSource:
    """Makes every Snapshot and Progress that leaves the controller."""

    def __init__(self, orders: ControllerOrders, query: Queries, events: EventLog, presence: Presence) -> None:
        self._orders = orders
        self._query = query
        self._events = events
        self._presence = presence
        self._started_at = time.monotonic()
        self._ended_at: float | None = None
        self._before_stop: Snapshot | None = None

    def note_stop(self) -> None:
        self._before_stop = self.snapshot()

    def note_end(self) -> None:
        self._ended_at = time.monotonic()

    def snapshot(self) -> Snapshot:
        events = self._events
        snapshot = self._query.snapshot(events.redact)
        measured_at = self._ended_at or time.monotonic()
        return replace(
            snapshot,
            id=self._orders.cluster.cluster_id,
            name=self._orders.app_name,
            cluster_name=self._query.settings.name,
            dashboard_url=self._orders.dashboard_url,
            heartbeat_file=self._presence.heartbeat_file,
            reason=events.redact(snapshot.reason),
            uptime=measured_at - self._started_at,
            recent_events=events.since(events.count - RECENT_EVENTS),
        )

    def snapshot_before_stop(self) -> Snapshot:
        return self._before_stop or self.snapshot()

    def progress(self) -> Progress:
        progress = self._query.progress()
        return replace(
            progress,
            reason=self._events.redact(progress.reason),
            last_bootstrap_failure=self._events.redact(progress.last_bootstrap_failure),
        )
