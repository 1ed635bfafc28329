"""Hands out the cluster's storage, in a client or in a task, once it has proved that it can be used."""

import os

from ..wire.errors import ClusterError, ConfigError
from . import location, node_environment, program
from .folder import Folder
from .grants import Grants
from .location import Storage, StoreCheck


class ClusterStorage:
    """The folder on the driver or the URI that the setting `storage` names. It remembers the nodes that it checked."""

    def __init__(self, where: str, driver_is_in_cluster: bool = False) -> None:
        self._where = where
        self._driver_is_in_cluster = driver_is_in_cluster
        self._store_check = StoreCheck(where)

    def open(self, nodes_are_up: bool) -> Storage:
        storage = location.open_storage(self._where)
        if location.is_uri(self._where):
            if nodes_are_up:
                self._store_check.check_new_nodes()
        elif program.is_beside_driver():
            self._prepare_folder()
        else:  # the owner of a team's cluster may never have used it
            storage.filesystem.create_dir(storage.path)
        return storage

    def _prepare_folder(self) -> None:
        try:
            program.offer([self._where], writable=True)  # the server refuses a folder that ends with the application
            Folder(Grants(self._where, self._driver_is_in_cluster)).prepare(self._where)
        except OSError as error:
            raise ConfigError(
                f"storage: the driver cannot write to {self._where} ({error}). Set it to another folder or a URI."
            ) from None


def get_storage() -> Storage:
    """Returns the cluster's storage, in a task, an actor, an attached driver or a script under `zoo-cluster run`."""
    on_this_node = node_environment.read_location()
    return ClusterStorage(on_this_node or _ask_a_node()).open(nodes_are_up=on_this_node is None)


def _ask_a_node() -> str:
    import ray

    if not ray.is_initialized():
        raise ClusterError("get_storage() needs a connection to Ray. Call ray.init() or attach() first.")
    # By name, because the nodes of another cluster could not import this package.
    name = node_environment.LOCATION
    where: str | None = ray.get(ray.remote(num_cpus=0)(lambda: os.environ.get(name)).remote())
    if where is None:
        raise ClusterError("This Ray cluster has no storage, because zoo_cluster did not start it.")
    return where
