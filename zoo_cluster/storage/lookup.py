"""Finds the cluster's storage where there is no RayContext."""

import os

from ..wire.errors import ClusterError
from . import location, node_environment, program
from .folder import Folder
from .location import Storage, StoreCheck


def get_storage() -> Storage:
    """Returns the cluster's storage, in a task, an actor, an attached driver or a script under `zoo-cluster run`."""
    on_this_node = node_environment.read_location()
    if on_this_node is not None:
        storage = location.open_storage(on_this_node)
        if not location.is_uri(on_this_node):  # the owner of a team's cluster may never have used it
            storage.filesystem.create_dir(storage.path)
        return storage
    where = _ask_a_node()
    if location.is_uri(where):
        StoreCheck(where).check_new_nodes()
    else:
        program.offer([where], writable=True)
        Folder(None).prepare(where)
    return location.open_storage(where)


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
