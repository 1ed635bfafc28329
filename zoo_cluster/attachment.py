"""Joins a cluster that another process owns: with `attach()`, or as the script of `zoo-cluster run`.

An error in such a client never stops the cluster or marks a node as failed. On the driver's host and account it uses
the driver's raylet. Elsewhere it starts the usual agent for a node without CPUs, from the spec in its connection file,
so that no secret crosses the network. That node ends with the client's link, and its agent also watches this process.
"""

import atexit
import os
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

from .cluster import Cluster, ClusterCalls, listen_for
from .driver import connection_file as files
from .driver import discovery, own_init
from .driver.discovery import ClusterRecord
from .driver.handle import PATIENT_TIMEOUT_S, LastingHandle
from .driver.ray import driver, environment, session_gates
from .driver.ray_session import Role
from .driver.spark import borrowing
from .driver.spark.application import Application
from .driver.spark.classic import SparkApp
from .node import bundle, executor
from .node.linux import procs
from .owner import OwnedCluster
from .storage import location, node_environment
from .wire import network
from .wire import settings as model
from .wire.errors import ClusterError, StartupError
from .wire.messages import client as api
from .wire.settings import Settings
from .wire.snapshot import Snapshot
from .wire.specs import ClusterSpec, NodeSpec

ATTACH_TIMEOUT_S = 120.0
LEAVE_RAY_TIMEOUT_S = 10.0
NODE_END_TIMEOUT_S = 15.0
DETACHED = "This process has detached from the cluster. Call attach() again."
_lock = threading.RLock()


class AttachedCluster(Cluster):
    """One attachment, until `detach`, the end of this process, or the cluster's end."""

    latest: ClassVar["AttachedCluster | None"] = None

    def __init__(self, record: ClusterRecord, own_node: ClusterSpec | None, init_keywords: Mapping[str, Any]) -> None:
        """With `own_node`, which comes from a connection file, it brings a node. Otherwise it uses the driver's."""
        handle = LastingHandle.connect(record, PATIENT_TIMEOUT_S)
        try:
            spec = own_node or handle.request(api.GetClientSpec())
            self._settings = model.from_plain(handle.request(api.GetSettings()))
        except BaseException:
            handle.close()
            raise
        role = Role.GUEST_WITH_NODE if own_node else Role.GUEST
        super().__init__(handle, spec, self._settings, role, init_keywords)
        self._node_id: str | None = None
        self._node_has_ended = threading.Event()
        self._release_claim = threading.Lock()
        self._is_detached = False
        self._has_seen_the_end = False

    @property
    def settings(self) -> Settings:
        with suppress(ClusterError):  # it has ended, and the last ones will do
            self._settings = model.from_plain(self.handle.request(api.GetSettings()))
        return self._settings

    def attach(self) -> None:
        """Returns when this process can use Ray. If it raises, nothing is left."""
        self.session.start()
        try:
            if self.session.has_own_node:
                self._start_node()
            else:
                self._follow()
            self.session.prepare()
            self.wait.until(lambda progress: True, ATTACH_TIMEOUT_S, "This process was not attached")
            atexit.register(self._at_exit)
            self.resources.callback(atexit.unregister, self._at_exit)
        except BaseException:
            self.detach()
            raise

    def detach_at_shutdown(self) -> None:
        self.resources.enter_context(session_gates.on_shutdown(self._after_shutdown))

    def detach(self) -> None:
        """Leaves Ray, and returns when this client's node is gone. It may be called again."""
        if self._is_detached or not self.is_ours:
            return
        self._is_detached = True
        self.streaming.close()
        self.session.end(DETACHED)
        self._release_ray()
        self.session.join(LEAVE_RAY_TIMEOUT_S)
        if self._node_id is not None:
            with suppress(ClusterError):  # the agent also ends with the cluster, and with this process
                self.handle.request(api.RemoveClientNode())
                self._node_has_ended.wait(NODE_END_TIMEOUT_S)
        self.handle.close(DETACHED)

    def snapshot(self) -> Snapshot:
        """It also answers after the cluster's end, but a process that has detached knows nothing of the cluster."""
        if self._is_detached and not self._has_seen_the_end:
            raise ClusterError(DETACHED)
        return super().snapshot()

    def _holds_the_nodes(self, app: Application) -> bool:
        return False

    def _start_node(self) -> None:
        link = self.handle.socket
        ip = network.own_address(link.getsockname()[0], socket.gethostname())
        self.own_hosts = [ip]
        self.program.serve_itself(listen_for(self.spec, [ip]), ip, self._progress_bar.show, self.resources)
        reached = replace(self.spec, driver_hosts=[link.getpeername()[0]])  # an agent calls only one address
        self._node_id = self.handle.request(api.AddClientNode(socket.gethostname(), self._pid))
        parent = procs.identity(self._pid)
        node = NodeSpec(node_id=self._node_id, cores=0, executor_cores=1, on_driver=True, parent=parent, ip=ip)
        # This process cannot open the owner's folder itself, so it finds the storage as a node does.
        variables = environment.Environment()
        self.resources.callback(variables.restore)
        variables.set({name: self.spec.env.get(name) for name in node_environment.NAMES})
        self._follow()  # before there is an agent, whose failure may be known at once
        try:
            bundle.spawn_agent(bundle.archive(), reached, node, executor.environment(reached.keep_env))
        except OSError as error:
            raise StartupError(f"This client's node cannot start: {error}") from None

    def _after_shutdown(self) -> None:
        if not self.session.is_on_own_thread:  # which leaves a lost raylet
            self.detach()

    def _at_exit(self) -> None:
        if self.is_ours:
            self.streaming.close()
            self.session.end(DETACHED, awaits_last_prints=True)
            self.detach()

    def _release_ray(self) -> None:
        """Only the calling thread may start a local Ray by accident afterwards. Others get the reason for the end."""
        if self._release_claim.acquire(blocking=False):
            self.resources.close()
            self.session.close()

    def _on_notice(self, notice: api.Notice) -> None:
        super()._on_notice(notice)
        match notice:
            case api.NodeEnded() if notice.node.id == self._node_id:
                self.session.node_ended()
                self._node_has_ended.set()
            case api.ClusterEnded():
                self._node_has_ended.set()
                if not self._is_detached:
                    self._has_seen_the_end = True
                    self._release_ray()


class ScriptCluster(AttachedCluster):
    """The cluster of `zoo-cluster run`, in its script's process.

    The script was written for a laptop, so it decides when Ray connects: with its own `ray.init()`, or with its first
    call. It may shut Ray down and connect again. Its Spark application is the command's.
    """

    current: ClassVar["ScriptCluster | None"] = None

    @classmethod
    def join(cls) -> None:
        borrowing.borrow()
        cluster = cls.current = cls(discovery.find(None), None, {"namespace": None})  # as on a laptop
        cluster.session.hand_over()
        cluster.attach()
        # It is never undone: after the cluster's end, Ray's own init would start a local one.
        own_init.redirect(cluster.session, cluster.await_ray, lambda: {"namespace": None})

    def differences(self, given: Mapping[str, Any]) -> list[str]:
        """Names the parsed settings that this cluster does not meet. Those that may hold secrets are in its spec."""
        settings = self.settings
        names = model.differences(settings, model.from_plain(model.to_plain(replace(settings, **given))))
        if not given.get("env", {}).items() <= self.spec.env.items():
            names.append("env")
        if given.get("storage") and location.resolve(given["storage"]) != self.spec.env[node_environment.LOCATION]:
            names.append("storage")
        if given.get("extra_params"):  # no client is told of them
            names.append("extra_params")
        return names

    def await_ray(self) -> None:
        self.wait.until(lambda progress: True, self.settings.start_timeout, "Ray was not back")

    def _holds_the_nodes(self, app: Application) -> bool:
        return isinstance(app, SparkApp)


class Attachment(ClusterCalls, dict[str, Any]):
    """Ray's address info as it was when attach() returned, with the calls that every client has."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster.session.address_info)
        self._cluster = cluster

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def attach(
    cluster: str | None = None, *, connection_file: str | os.PathLike[str] | None = None, **ray_init_kwargs: Any
) -> Attachment:
    """Connect this process to a running cluster. Other keywords go to `ray.init`.

    `cluster` is the name or id of one of yours whose driver is on this host, needed only among several. From another
    host or account, give a `connection_file`. Returns Ray's address info, which also has the calls of a `RayContext`
    that watch, steer and move data. `ray.shutdown()` detaches. The cluster goes on, also after this process's end.
    """
    keywords = driver.copy_containers(ray_init_kwargs)
    with _lock:
        latest = AttachedCluster.latest
        if latest and (latest.session.end_reason or not driver.is_connected()):
            latest.detach()
        if driver.is_connected():
            raise ClusterError("Ray is already connected in this process. Call ray.shutdown() first.")
        record, own_node = files.locate(cluster, connection_file)
        for held in (OwnedCluster.latest, ScriptCluster.current):
            if held and held.is_ours and held.spec.cluster_id == record.id:  # a process has one Ray session
                held.session.renew(keywords)
                return Attachment(held)
        attached = AttachedCluster.latest = AttachedCluster(record, own_node, keywords)
        attached.attach()
        attached.detach_at_shutdown()
        return Attachment(attached)
