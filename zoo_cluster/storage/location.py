"""Turns the setting `storage` into a path and a PyArrow file system, in any process that asks for the storage.

A *location* is a folder on the driver, which is served to the nodes, or a URI, which each process opens by itself
(`uris.py`). So a URI is tried from every node before it is handed out.
"""

import os
import re
import socket
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..wire.errors import ConfigError
from ..wire.parsers import without_query
from .disks import DEFAULT_FOLDER

CHECK_TIMEOUT_S = 60.0
HOSTS_TO_NAME = 5
_WITHOUT_AUTHORITY = re.compile(r"^([a-zA-Z][a-zA-Z0-9+.-]+):/(?!/)")


class Storage(Mapping[str, Any]):
    """The keywords for `RunConfig(**storage)`, in Train and in Tune. Ray Data takes `path` and `filesystem`."""

    def __init__(self, path: str, filesystem: Any) -> None:
        self.path = path
        self.filesystem = filesystem

    def _keywords(self) -> dict[str, Any]:
        return {"storage_path": self.path, "storage_filesystem": self.filesystem}

    def __getitem__(self, keyword: str) -> Any:
        return self._keywords()[keyword]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keywords())

    def __len__(self) -> int:
        return len(self._keywords())

    def __repr__(self) -> str:
        return f"<Storage: {self.path} on {self.filesystem.type_name}>"


def is_uri(location: str) -> bool:
    return not os.path.isabs(location)


def as_uri(text: str) -> str | None:
    """Returns None for a plain path. Hadoop prints a URI without an authority as `hdfs:/path`."""
    full = _WITHOUT_AUTHORITY.sub(r"\1:///", text)
    return full if "://" in full else None


def resolve(setting: str | None) -> str:
    """Returns a location: a URI, or the absolute path of a folder on the driver."""
    if setting is not None and (uri := as_uri(setting)):
        return uri
    return os.path.abspath(os.path.expanduser(setting or DEFAULT_FOLDER))


def open_storage(location: str) -> Storage:
    try:
        import pyarrow.fs
    except ImportError:
        raise ConfigError("storage needs pyarrow. Install ray[train] on the driver.") from None
    if not is_uri(location):
        from .filesystem import DriverFolderHandler

        return Storage(location, pyarrow.fs.PyFileSystem(DriverFolderHandler(location)))
    from .uris import open_uri

    try:
        filesystem, path = open_uri(location)
    except ConfigError as error:
        raise ConfigError(f"storage: {error}") from None
    return Storage(path, filesystem)


class StoreCheck:
    """Proves that this process and the nodes all read and write the same store.

    It checks each node once, so that a store which fails costs seconds instead of the first checkpoint.
    """

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._passed_node_ids: set[str] = set()

    def check_new_nodes(self) -> None:
        """Raises ConfigError with the hosts that cannot use the store. This process must be connected to Ray."""
        import ray

        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in self._passed_node_ids]
        if not nodes:
            return
        storage = open_storage(self._uri)
        probe_name = f".zoo_cluster-check-{uuid.uuid4().hex}"
        probe_dir = f"{storage.path.rstrip('/')}/{probe_name}"
        try:
            storage.filesystem.create_dir(probe_dir)
            _write_probe(storage.filesystem, f"{probe_dir}/driver")
        except OSError as error:
            raise ConfigError(
                f"storage: the driver cannot write to {without_query(self._uri)}: {error}\n"
                "Check the URI, and the driver's credentials."
            ) from None
        try:
            failures = self._probe_from(nodes, probe_name)
        finally:
            with suppress(OSError):
                storage.filesystem.delete_dir(probe_dir)
        if failures:
            lines = [f"  {host}: {reason}" for host, reason in sorted(failures.items())[:HOSTS_TO_NAME]]
            raise ConfigError(
                f"storage: {len(failures)} of the cluster's hosts cannot use {without_query(self._uri)}:\n"
                + "\n".join(lines)
                + "\nPass credentials to the nodes with the setting `env`, or set `storage` to a folder on the driver."
            )

    def _probe_from(self, nodes: list[dict[str, Any]], probe_name: str) -> dict[str, str]:
        """Returns what went wrong, by host."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        task = ray.remote(num_cpus=0, max_retries=0)(_probe)
        probes = {}
        for node in nodes:
            on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            probes[task.options(scheduling_strategy=on_node).remote(self._uri, probe_name)] = node
        answered, silent = ray.wait(list(probes), num_returns=len(probes), timeout=CHECK_TIMEOUT_S)
        failures = {}
        for probe in silent:
            ray.cancel(probe, force=True)
            failures[probes[probe]["NodeManagerHostname"]] = f"no answer within {CHECK_TIMEOUT_S:g} s"
        for probe in answered:
            node = probes[probe]
            try:
                ray.get(probe)
            except ray.exceptions.RayTaskError as error:
                failures[node["NodeManagerHostname"]] = str(error.cause)
            except ray.exceptions.RayError:
                continue  # the node is lost or leaving, which says nothing of the store
            else:
                self._passed_node_ids.add(node["NodeID"])
        return failures


def _probe(uri: str, probe_name: str) -> None:
    """Runs on a node, which may open the URI in another way than the driver, and so spell its paths otherwise."""
    storage = open_storage(uri)
    filesystem = storage.filesystem
    probe_dir = f"{storage.path.rstrip('/')}/{probe_name}"
    try:
        with filesystem.open_input_stream(f"{probe_dir}/driver") as file:
            file.read()
    except FileNotFoundError:
        raise OSError("it does not see a file that the driver has just written there") from None
    _write_probe(filesystem, f"{probe_dir}/{uuid.uuid4().hex}")


def _write_probe(filesystem: Any, path: str) -> None:
    with filesystem.open_output_stream(path) as file:
        file.write(socket.gethostname().encode())
