"""The file server of one cluster. It runs on threads of the controller's process, and does not depend on the head."""

import socket
from collections.abc import Callable
from functools import partial

from ..wire.messages.storage import HadoopAccess
from ..wire.threaded_server import ThreadedServer
from . import grants, location
from .folder import Folder
from .remote import StorageServer


class StorageService:
    """Serves the storage folder, and each path that a program on this host names. An unused one touches no file."""

    def __init__(
        self,
        where: str,
        driver_is_in_cluster: bool,
        port: socket.socket,
        grants_port: socket.socket,
        secret: str,
        hadoop_access: Callable[[str], HadoopAccess] | None = None,
    ) -> None:
        granted = grants.Grants(None if location.is_uri(where) else where, driver_is_in_cluster)
        self._servers = (
            StorageServer(Folder(granted), port, secret, hadoop_access),
            ThreadedServer(grants_port, partial(grants.answer, granted, secret), "zoo_cluster-grants"),
        )

    def start(self) -> None:
        for server in self._servers:
            server.start()

    def close(self) -> None:
        for server in self._servers:
            server.close()
