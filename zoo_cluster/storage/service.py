"""The storage of one cluster, in the process that owns the cluster."""

import os
import socket
from collections.abc import Callable
from functools import partial

from ..wire.errors import ConfigError
from ..wire.messages.storage import Endpoint
from ..wire.threaded_server import ThreadedServer
from . import grants, location, node_environment
from .folder import Folder
from .location import Storage, StoreCheck
from .remote import StorageServer


class StorageService:
    """Serves the driver's files while the cluster runs, and hands out the Storage. An unused one touches no file."""

    def __init__(self, setting: str | None, driver_is_in_cluster: bool) -> None:
        self._location = location.resolve(setting)
        storage_folder = None if location.is_uri(self._location) else self._location
        self._grants = grants.Grants(storage_folder, driver_is_in_cluster)
        self._store_check = StoreCheck(self._location)
        self._servers: list[StorageServer | ThreadedServer] = []

    def listen(
        self,
        open_port: Callable[[], socket.socket],
        driver_hosts: list[str],
        secret: str,
        port_range: tuple[int, int] | None = None,
    ) -> dict[str, str]:
        """Opens the port, and returns the environment variables for the nodes."""
        server = StorageServer(Folder(self._grants), open_port(), secret)
        answer = partial(grants.answer, self._grants, secret)
        self._servers = [server, ThreadedServer(grants.open_listener(secret), answer, "zoo_cluster-grants")]
        endpoint = Endpoint(driver_hosts, server.port, secret, os.getcwd(), port_range)
        return node_environment.variables(self._location, endpoint)

    def start(self) -> None:
        for server in self._servers:
            server.start()

    def close(self) -> None:
        for server in self._servers:
            server.close()

    def open(self, nodes_are_up: bool) -> Storage:
        storage = location.open_storage(self._location)
        if not location.is_uri(self._location):
            self._prepare_folder()
        elif nodes_are_up:
            self._store_check.check_new_nodes()
        return storage

    def _prepare_folder(self) -> None:
        try:
            Folder(self._grants).prepare(self._location)
        except OSError as error:
            raise ConfigError(
                f"storage: the driver cannot write to {self._location} ({error}). Set it to another folder or a URI."
            ) from None
