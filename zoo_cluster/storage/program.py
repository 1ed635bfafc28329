"""This process as a program that names paths: who serves them to the nodes.

A program on the driver's host has the driver serve them, so they outlive it. A task, or a client on another host, has
files that the driver cannot see. It serves those itself, from the first that it names until it ends.
"""

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace

from ..wire import network
from ..wire.messages.storage import Endpoint
from . import file_apis, grants, node_environment
from .folder import Folder
from .remote import StorageServer

Address = tuple[str, int]

_driver: Endpoint | None = None  # while this process uses a cluster
_location: str | None = None
_offered: set[tuple[str, bool]] = set()  # Tune pickles its folder again for every trial
_own_server: "_OwnServer | None" = None
_lock = threading.Lock()


class _OwnServer:
    def __init__(self, driver: Endpoint) -> None:
        import ray

        ip = ray.util.get_node_ip_address()
        ports = network.Ports(driver.port_range)
        try:
            listener = ports.listen(ip)
        finally:
            ports.release()
        self.grants = grants.Grants()
        self.server = StorageServer(Folder(self.grants), listener, driver.secret)
        self.server.start()
        self.address = (ip, self.server.port)
        self.pid = os.getpid()


def join(node_variables: Mapping[str, str], undo: ExitStack) -> None:
    """Has Ray's libraries resolve plain paths for the cluster with these variables, until `undo` is closed."""
    global _driver, _location
    _driver = node_environment.read_endpoint(node_variables)
    _location = node_variables.get(node_environment.LOCATION)
    _offered.clear()
    undo.callback(_leave, _driver)
    file_apis.install(f"{__package__}.plain_paths")


def _leave(joined: Endpoint | None) -> None:
    global _driver, _own_server
    if _driver is not joined:  # the next cluster is here already
        return
    _driver = None
    if _own_server is not None:
        _own_server.server.close()
        _own_server = None


def driver() -> Endpoint | None:
    """Returns the server of the cluster's driver, or None while this process has no cluster."""
    return _driver or node_environment.read_endpoint()


def storage_location() -> str:
    location = node_environment.read_location() or _location
    assert location is not None
    return location


def is_beside_driver() -> bool:
    """Whether this process takes the driver's files for its own. That includes any process without a cluster."""
    return node_environment.read_location() is None


def offer(paths: list[str], writable: bool) -> None:
    """Has the driver serve these paths, if this is a program on its host."""
    if _driver is None or not is_beside_driver():
        return
    new_paths = [path for path in paths if (path, writable) not in _offered]
    if new_paths:
        with suppress(ConnectionRefusedError):  # the cluster has ended, which the next Ray call will say
            grants.request(_driver, new_paths, writable)
        _offered.update((path, writable) for path in new_paths)


def serve(paths: list[str], writable: bool) -> Address:
    """Serves these paths from this process."""
    global _own_server
    endpoint = driver()
    assert endpoint is not None
    with _lock:
        if _own_server is None or _own_server.pid != os.getpid():
            _own_server = _OwnServer(endpoint)
    _own_server.grants.add(paths, writable)
    return _own_server.address


def server_to_ask(address: Address | None) -> Endpoint | None:
    """Returns the way to the files that are served at this address, or by the driver. None means this host's disk."""
    endpoint = driver()
    if address is None:
        if is_beside_driver():
            return None
        if endpoint is None:
            raise OSError("This node has no way to the driver's files.")
        return endpoint
    if endpoint is None or (_own_server is not None and _own_server.address == address):
        return None
    return replace(endpoint, hosts=[address[0]], port=address[1])
