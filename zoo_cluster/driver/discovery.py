"""Finds this user's running clusters whose driver is on this host. Any of the user's processes may run this.

Each controller keeps `cluster.json` in the folder of the driver's node, so the record goes when that node does. A name
is reserved by binding an abstract Unix socket, which the kernel frees with the last process that has it.
"""

import errno
import os
import socket
from dataclasses import field

from ..node.linux import node_dir, procs
from ..wire.errors import ClusterError, ClusterGone, StartupError
from ..wire.immutable import immutable

LOOPBACK = ("127.0.0.1",)


@immutable
class ClusterRecord:
    """What `cluster.json` says of how to reach a controller."""

    id: str
    pid: int
    port: int
    secret: str = field(repr=False)
    release: str | None = None  # None: one that did not record it
    name: str | None = None
    hosts: tuple[str, ...] = LOOPBACK
    lease_ttl: float | None = None  # from a connection file: how long the driver's host may be silent


def running() -> list[ClusterRecord]:
    records = {}
    this_host = procs.host_id()
    for folder in node_dir.own_node_dirs():
        stored = node_dir.read_record(os.path.join(folder, node_dir.CLUSTER_FILE))
        if stored is None or stored["host"] != this_host:
            continue
        pid, start_time = stored["driver"]
        if procs.is_alive(pid, start_time):
            record = ClusterRecord(
                stored["id"], pid, stored["port"], stored["secret"], stored.get("release"), stored.get("name")
            )
            records[record.id] = record
    return sorted(records.values(), key=lambda record: record.pid)


def find(name_or_id: str | None) -> ClusterRecord:
    """Returns the cluster with this name, or whose id starts so. By default: ZOO_CLUSTER_ID, or the only one."""
    prefix = name_or_id or os.environ.get("ZOO_CLUSTER_ID", "")
    prefix = prefix.strip().lower()
    records = running()
    named = [record for record in records if record.name == prefix]
    matches = named or [record for record in records if record.id.startswith(prefix)]
    if not matches:
        which = f"cluster {prefix!r}" if prefix else "cluster"
        raise ClusterGone(f"No {which} of yours has its driver on this host.")
    if len(matches) > 1:
        ids = ", ".join(record.name or record.id for record in matches)
        raise ClusterError(f"Several clusters run here. Name one of {ids}.")
    return matches[0]


def claim(name: str) -> socket.socket:
    """Returns an abstract Unix socket, which holds the name until it is closed in every process that has it."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0zoo_cluster-name-{os.geteuid()}-{name}")
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        raise StartupError(
            f"A cluster named {name} already runs on this host. Choose another name, "
            f"or end that one with `zoo-cluster stop -c {name}`."
        ) from None
    return holder


def require_free(name: str | None) -> None:
    if name is not None:
        claim(name).close()
