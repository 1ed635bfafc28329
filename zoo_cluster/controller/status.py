"""What the controller shows of itself: the status for clients, and the files by which other processes find it.

The core's views lack what only the service knows, such as the ids and the time, and may quote a secret.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..node.linux import node_dir, procs
from ..wire import RELEASE
from ..wire.messages.owner import ControllerOrders
from ..wire.snapshot import NodeLibraries, NodeStatus, Snapshot
from ..wire.views import Progress
from ..wire.worker import Outlet
from .core.queries import Queries
from .event_log import RUN_FILE, EventLog
from .worker_logs import WorkerLogCache

RECENT_EVENTS = 10
HEARTBEAT_FILE = "heartbeat"


class Presence:
    """Keeps `cluster.json` in the folder of the driver's node, whose agent removes it however the driver ends.

    The heartbeat lies there too, or else in the run's folder under `log_dir`.
    """

    def __init__(self, orders: ControllerOrders, name: str | None) -> None:
        self._cluster = orders.cluster
        self._owner = orders.owner
        self._name = name
        self._log_folder = orders.log_folder
        self._recorded_in: str | None = None
        # One each, so that a stalled log_dir does not hide the cluster.
        self._record_outlet = Outlet("zoo_cluster-record")
        self._heartbeat_outlet = Outlet("zoo_cluster-heartbeat")
        self.heartbeat_file: str | None = None

    def start(self) -> None:
        self._record_outlet.start()
        self._heartbeat_outlet.start()
        if self._name and self._log_folder:
            self._heartbeat_outlet.submit(partial(_write_name, self._log_folder, self._name))

    def close(self) -> None:
        self._record_outlet.close()
        self._heartbeat_outlet.close()

    def refresh(self, driver_node_dir: str | None) -> None:
        if driver_node_dir and driver_node_dir != self._recorded_in and self._record_outlet.is_idle:
            self._record_outlet.submit(partial(self._write_record, driver_node_dir))
        folder = self._log_folder or driver_node_dir
        if folder and self._heartbeat_outlet.is_idle:
            self.heartbeat_file = os.path.join(folder, HEARTBEAT_FILE)
            self._heartbeat_outlet.submit(partial(_write_heartbeat, self.heartbeat_file, time.time()))

    def _write_record(self, folder: str) -> None:
        record = {
            "id": self._cluster.cluster_id,
            "name": self._name,
            "port": self._cluster.driver_port,
            "secret": self._cluster.secret,
            "host": procs.host_id(),
            "driver": self._owner,
            "release": RELEASE,
        }
        with suppress(OSError):  # it is tried again at the next refresh
            node_dir.write_record(os.path.join(folder, node_dir.CLUSTER_FILE), record)
            self._recorded_in = folder


def _write_name(log_folder: str, name: str) -> None:
    with suppress(OSError):
        node_dir.write_record(os.path.join(log_folder, RUN_FILE), {"name": name})


def _write_heartbeat(path: str, now: float) -> None:
    with suppress(OSError):
        node_dir.write_private(path, f"{now:.3f}\n".encode())


class StatusSource:
    """Makes every Snapshot and Progress that leaves the controller."""

    def __init__(
        self, orders: ControllerOrders, query: Queries, events: EventLog, workers: WorkerLogCache, presence: Presence
    ) -> None:
        self._orders = orders
        self._query = query
        self._events = events
        self._workers = workers
        self._presence = presence
        self._started_at = time.monotonic()
        self._ended_at: float | None = None
        self._before_stop: Snapshot | None = None
        self.libraries_of: Callable[[str], NodeLibraries | None] = lambda node_id: None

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
            nodes=[replace(node, libraries=self._libraries(node)) for node in snapshot.nodes],
            id=self._orders.cluster.cluster_id,
            name=self._orders.app_name,
            cluster_name=self._query.settings.name,
            dashboard_url=self._orders.dashboard_url,
            heartbeat_file=self._presence.heartbeat_file,
            reason=events.redact(snapshot.reason),
            uptime=measured_at - self._started_at,
            recent_events=events.since(events.count - RECENT_EVENTS),
            dead_workers=self._workers.recent_deaths(),
        )

    def _libraries(self, node: NodeStatus) -> NodeLibraries | None:
        if node.executor is not None and self._orders.cluster.environment == "executor":
            return NodeLibraries()
        return self.libraries_of(node.id)

    def snapshot_before_stop(self) -> Snapshot:
        return self._before_stop or self.snapshot()

    def progress(self) -> Progress:
        progress = self._query.progress()
        return replace(
            progress,
            reason=self._events.redact(progress.reason),
            last_bootstrap_failure=self._events.redact(progress.last_bootstrap_failure),
        )
