"""A cluster that another process runs, as a client sees it: the handle, the Ray session and perhaps a node."""

import atexit
import os
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from ..storage import node_environment
from ..wire.errors import ClusterError, ClusterGone
from ..wire.messages import client as api
from ..wire.snapshot import Snapshot
from ..wire.specs import ClusterSpec
from ..wire.states import ClusterState
from ..wire.views import describe_end
from . import client_node
from .attached_session import AttachedSession
from .connect import open_handle
from .discovery import ClusterRecord
from .ray import environment as ray_environment
from .ray import session_gates, subscriptions
from .ray_driver import RayDriver
from .waiting import Waiter

ATTACH_TIMEOUT_S = 120.0
LEAVE_RAY_TIMEOUT_S = 10.0
NODE_END_TIMEOUT_S = 5.0
DETACHED = "This process has detached from the cluster. Call attach() again."


class AttachedCluster:
    """One attachment, from attach() until ray.shutdown(), the end of this process, or the cluster's end."""

    def __init__(self, record: ClusterRecord, own_node: ClusterSpec | None, init_keywords: Mapping[str, Any]) -> None:
        """With `own_node`, which comes from a connection file, it brings a node. Otherwise it uses the driver's."""
        self.handle = open_handle(record)
        try:
            self._spec = own_node or self.handle.request(api.GetClientSpec())
        except BaseException:
            self.handle.close()
            raise
        self._brings_node = own_node is not None
        self._pid = os.getpid()
        self._ray = RayDriver(self._spec, init_keywords)
        self.session = AttachedSession(self.handle, self._ray)
        self.wait = Waiter(self.handle, self.session)
        self._node_id: str | None = None
        self._node_has_ended = threading.Event()
        self._end: api.ClusterEnded | None = None
        self._undo = ExitStack()
        self._release_claim = threading.Lock()
        self._is_detached = False

    def attach(self) -> None:
        """Returns when this process can use Ray. If it raises, nothing is left."""
        self.session.start()
        try:
            if self._brings_node:
                self._start_node()
            self.handle.subscribe(self._on_notice)
            self.session.prepare()
            self.wait.until(lambda progress: True, ATTACH_TIMEOUT_S, "This process was not attached")
            self._detach_at_shutdown()
        except BaseException:
            self.detach()
            raise

    def detach(self) -> None:
        """Leaves Ray, and returns when this client's node is gone. It may be called again."""
        if self._is_detached or os.getpid() != self._pid:
            return
        self._is_detached = True
        self.session.end(DETACHED)
        self._release_ray()
        self.session.join(LEAVE_RAY_TIMEOUT_S)
        if self._node_id is not None:
            with suppress(ClusterError):  # the agent also ends with the cluster, and with this process
                self.handle.request(api.RemoveClientNode())
                self._node_has_ended.wait(NODE_END_TIMEOUT_S)
        self.handle.close()

    def snapshot(self) -> Snapshot:
        """The cluster's status for this process. It also answers after the cluster's end."""
        if self._is_detached and self._end is None:
            raise ClusterError(DETACHED)
        try:
            snapshot = self.handle.request(api.GetStatus())
        except ClusterGone:
            self.handle.await_last_notice(LEAVE_RAY_TIMEOUT_S)
            return self._last_snapshot()
        if snapshot.state is ClusterState.RUNNING and not self.session.is_usable and not self.session.end_reason:
            return replace(snapshot, state=ClusterState.RECOVERING, reason="this client is connecting to Ray")
        return snapshot

    def _last_snapshot(self) -> Snapshot:
        record = self.handle.record
        end = self._end or api.ClusterEnded("", failed=False)
        state = ClusterState.FAILED if end.failed else ClusterState.STOPPED
        return Snapshot(id=record.id, cluster_name=record.name, state=state, reason=end.reason)

    def _start_node(self) -> None:
        self._node_id = self.handle.request(api.AddClientNode(socket.gethostname(), self._pid))
        reached = replace(self._spec, driver_hosts=[self.handle.controller_ip])  # an agent calls only one address
        client_node.spawn(reached, self._node_id, self.handle.local_ip)
        environment = ray_environment.Environment()
        self._undo.callback(environment.restore)
        # This process cannot use the owner's folder itself.
        environment.set({name: self._spec.env.get(name) for name in node_environment.NAMES})

    def _detach_at_shutdown(self) -> None:
        self._undo.enter_context(session_gates.calling(self._after_shutdown))
        atexit.register(self._at_exit)
        self._undo.callback(atexit.unregister, self._at_exit)

    def _after_shutdown(self) -> None:
        if not self.session.is_on_own_thread:  # which leaves a lost raylet
            self.detach()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.session.end(DETACHED, awaits_last_prints=True)
            self.detach()

    def _release_ray(self) -> None:
        """Only the calling thread may start a local Ray by accident afterwards. Others get the reason for the end."""
        if self._release_claim.acquire(blocking=False):
            self._undo.close()
            self.session.close()

    def _on_notice(self, notice: api.Notice) -> None:
        match notice:
            case api.RayletReady():
                self.session.raylet_ready(notice.raylet)
            case api.RayletLost():
                self.session.raylet_lost(notice.reason)
            case api.GcsRestarted():
                subscriptions.renew()
            case api.WorkerKilled():
                self._ray.explain_deaths(notice.explanation)
            case api.NodeEnded() if notice.node.id == self._node_id:
                self.session.node_ended()
                self._node_has_ended.set()
            case api.ClusterStopping():
                self.session.end(describe_end(notice.reason, notice.failed), awaits_last_prints=not notice.failed)
            case api.ClusterEnded():
                self._node_has_ended.set()
                if not self._is_detached:
                    self._end = notice
                    self.session.end(f"Cluster {self.handle.record.id} has ended: {notice.reason}.")
                    self._release_ray()
