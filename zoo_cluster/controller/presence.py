"""The files by which other processes find a cluster, and see that its controller lives."""

import os
import time
from contextlib import suppress
from functools import partial

from ..node.linux import node_dir, procs
from ..wire import RELEASE
from ..wire.messages.launcher import ControllerOrders
from .log_folder import RUN_FILE
from .outlet import Outlet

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
