"""attach(): joins a cluster that another process runs."""

import os
import threading
from typing import Any

from .driver import connect
from .driver.attach import prepare_to_attach
from .driver.attached_cluster import AttachedCluster
from .driver.discovery import ClusterRecord
from .driver.ray import driver
from .storage.location import Storage
from .storage.lookup import get_storage
from .view.status import Status
from .wire import groups, parsers, settings
from .wire.calls import Request, Result
from .wire.errors import ClusterError
from .wire.events import Event
from .wire.messages import client as api
from .wire.specs import DEFAULT_GROUP

_lock = threading.RLock()
_latest: AttachedCluster | None = None


class Attachment(dict[str, Any]):
    """Ray's address info as it was when attach() returned, with the calls that a client has."""

    def __init__(self, address_info: dict[str, Any], record: ClusterRecord, cluster: AttachedCluster | None) -> None:
        super().__init__(address_info)
        self._record = record
        self._cluster = cluster

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def status(self) -> Status:
        """The cluster now. After its end, this says why it has ended."""
        if self._cluster is None:
            return Status.of(self._request(api.GetStatus()))
        return Status.of(self._cluster.snapshot())

    def events(self) -> list[Event]:
        """What has happened, oldest first: the last 10,000 events."""
        return self._request(api.GetEvents()).events

    def scale(self, nodes: int | str | tuple[int, int], group: str = DEFAULT_GROUP) -> None:
        """Change a group's `num_ray_nodes` to N or "MIN:MAX", for every client. It does not wait."""
        min_nodes, max_nodes = settings.parse_value("num_ray_nodes", nodes)
        self._request(api.Scale(min_nodes, max_nodes, groups.parse_name(group)))

    def wait_for_nodes(
        self, n: int | None = None, timeout: float | str | None = None, group: str | None = None
    ) -> Status:
        """Wait until at least `n` nodes run, and this process is connected. As `RayContext.wait_for_nodes`."""
        count = None if n is None else parsers.integer(0)(n)
        timeout_s = None if timeout is None else parsers.seconds(0)(timeout)
        name = None if group is None else groups.parse_name(group)
        if self._cluster is None:
            raise ClusterError("wait_for_nodes() is not for a cluster of this process, or of zoo_cluster 0.1.0.")
        self._require_attached()
        self._cluster.wait.for_nodes(count, timeout_s, name)
        return self.status()

    @property
    def storage(self) -> Storage:
        """Where the cluster keeps checkpoints and results. As `RayContext.storage`."""
        self._require_attached()
        return get_storage()

    def _require_attached(self) -> None:
        if self._cluster and self._cluster.session.end_reason:
            raise ClusterError(self._cluster.session.end_reason)

    def _request(self, request: Request[Result]) -> Result:
        self._require_attached()
        if self._cluster:
            return self._cluster.handle.request(request)
        with connect.open_handle(self._record) as handle:
            return handle.request(request)


def attach(
    cluster: str | None = None, *, connection_file: str | os.PathLike[str] | None = None, **ray_init_kwargs: Any
) -> Attachment:
    """Connect this process to a running cluster. Other keywords go to `ray.init`.

    `cluster` is the name or id of one of yours whose driver is on this host, needed only among several. From another
    host or account, give a `connection_file`. Returns Ray's address info, which also has `status()`, `scale()` and
    `storage`. `ray.shutdown()` detaches, and neither that nor the end of this process stops the cluster.
    """
    global _latest
    with _lock:
        if _latest and (_latest.session.end_reason or not driver.is_connected()):
            _latest.detach()
        if driver.is_connected():
            raise ClusterError("Ray is already connected in this process. Call ray.shutdown() first.")
        record, own_node = connect.locate(cluster, connection_file)
        is_first_release = record.protocol is None
        is_ours = own_node is None and record.pid == os.getpid()  # its RayContext has a session already
        if is_first_release or is_ours:
            return Attachment(driver.connect(prepare_to_attach(record.id), ray_init_kwargs), record, None)
        _latest = AttachedCluster(record, own_node, driver.copy_containers(ray_init_kwargs))
        _latest.attach()
        return Attachment(_latest.session.address_info, record, _latest)
