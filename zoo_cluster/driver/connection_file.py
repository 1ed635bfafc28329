"""The file with which another host or account joins a cluster. It holds the cluster's secrets."""

import json
import os
import tempfile
from contextlib import suppress

from ..wire import codec
from ..wire.errors import ConfigError
from ..wire.immutable import immutable
from ..wire.parsers import LAST_PORT
from ..wire.specs import ClusterSpec
from . import discovery
from .discovery import ClusterRecord

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20
_REMEDY = "Have the cluster's owner write it again with `zoo-cluster connection-file`."


@immutable
class ConnectionFile:
    cluster: ClusterSpec  # as a client's node gets it
    driver_pid: int
    name: str | None = None
    release: str | None = None

    @property
    def record(self) -> ClusterRecord:
        cluster = self.cluster
        return ClusterRecord(
            id=cluster.cluster_id,
            pid=self.driver_pid,
            port=cluster.driver_port,
            secret=cluster.secret,
            release=self.release,
            name=self.name,
            hosts=tuple(cluster.driver_hosts),
            lease_ttl=cluster.lease_ttl,
        )


def locate(cluster: str | None, file: str | os.PathLike[str] | None) -> tuple[ClusterRecord, ClusterSpec | None]:
    """Finds a running cluster. It also returns the spec for a node, unless this user runs the driver on this host."""
    if file is None:
        return discovery.find(cluster), None
    if cluster is not None:
        raise ConfigError("Give a cluster's name or a connection file, but not both.")
    content = read(file)
    for record in discovery.running():
        if (record.id, record.secret) == (content.cluster.cluster_id, content.cluster.secret):
            return record, None
    return content.record, content.cluster


def write(path: str, content: ConnectionFile) -> None:
    """Replaces the file in one step, with one that only this user can read. It overwrites nothing else."""
    path = os.path.expanduser(path)
    if os.path.lexists(path) and not _may_replace(path):
        raise ConfigError(f"{path} exists, and is no connection file. Remove it, or choose another name.")
    text = json.dumps({"version": FORMAT_VERSION, **codec.to_plain(content)}, indent=2)
    try:
        descriptor, partial = tempfile.mkstemp(dir=os.path.dirname(path) or ".")  # its mode is 0600
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(f"{text}\n")
            os.replace(partial, path)
        except BaseException:
            os.unlink(partial)
            raise
    except OSError as error:
        raise ConfigError(f"cannot write {path} ({error.strerror})") from None


def _may_replace(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with suppress(ConfigError):
        return os.path.getsize(path) == 0 or bool(read(path))
    return False


def read(path: str | os.PathLike[str]) -> ConnectionFile:
    """Its errors quote nothing of the file."""
    path = os.path.expanduser(path)
    try:
        with open(path, "rb") as file:
            stored = json.loads(file.read(MAX_FILE_BYTES))
    except OSError as error:
        raise ConfigError(f"cannot read the connection file {path} ({error.strerror})") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is no connection file: line {error.lineno} is not valid JSON. {_REMEDY}") from None
    except (ValueError, RecursionError):
        raise ConfigError(f"{path} is no connection file: it is not valid JSON. {_REMEDY}") from None
    version = stored.get("version") if isinstance(stored, dict) else None
    if type(version) is not int:
        raise ConfigError(f"{path} is no connection file: its version is not a whole number. {_REMEDY}")
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"{path} has version {version}, and this release reads {FORMAT_VERSION}. Upgrade zoo_cluster."
        )
    try:
        content: ConnectionFile = codec.from_plain(ConnectionFile, stored)
    except codec.ProtocolError as error:
        raise ConfigError(f"{path} is damaged: it is {error}. {_REMEDY}") from None
    cluster = content.cluster
    if not cluster.driver_hosts or not 0 < cluster.driver_port <= LAST_PORT:
        raise ConfigError(f"{path} is damaged: it has no valid address. {_REMEDY}")
    return content
