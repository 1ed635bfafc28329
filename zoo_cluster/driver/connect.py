"""Finds a running cluster, and opens the handle that its release understands."""

import os

from ..wire import codec
from ..wire.errors import ClusterError, ConfigError
from ..wire.specs import ClusterSpec
from . import connection_file, discovery
from .discovery import ClusterRecord
from .first_release_handle import FirstReleaseHandle
from .remote_handle import DEFAULT_TIMEOUT_S, RemoteHandle


def locate(cluster: str | None, file: str | os.PathLike[str] | None) -> tuple[ClusterRecord, ClusterSpec | None]:
    """Also returns the spec for a node of the client's own, unless this user runs the driver on this host."""
    if file is None:
        return discovery.find(cluster), None
    if cluster is not None:
        raise ConfigError("Give a cluster's name or a connection file, but not both.")
    content = connection_file.read(file)
    for record in discovery.running():
        if (record.id, record.secret) == (content.cluster.cluster_id, content.cluster.secret):
            return record, None
    return content.record, content.cluster


def open_handle(record: ClusterRecord, timeout_s: float = DEFAULT_TIMEOUT_S) -> RemoteHandle:
    if record.protocol is None:
        return FirstReleaseHandle(record, timeout_s)
    if record.protocol != codec.VERSION:
        raise ClusterError(f"Cluster {record.id} was started by a later release of zoo_cluster. Use that release.")
    return RemoteHandle(record, timeout_s)
