"""Finds this user's running clusters whose driver is on this host."""

import os
from dataclasses import dataclass, field

from ..node.linux import node_dir, procs
from ..wire.errors import ClusterError, ClusterGone

LOOPBACK = ("127.0.0.1",)


@dataclass(frozen=True)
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
