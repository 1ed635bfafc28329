"""On a node, chooses between its own view of a path and the server of the program that named the path.

A folder of the same name proves nothing, so the server names a file that the node must see: a fresh probe in a folder
to write, and the first file of a folder to read, which is left untouched. Each process asks for itself at first use,
so nodes that join later are checked like the others.
"""

import os

from ..wire.messages.storage import Endpoint, Located
from . import disks
from .remote_folder import RemoteFolder


class Route:
    """The answers for one file system, by granted path."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.remote = RemoteFolder(endpoint)
        self._trees: dict[str, bool] = {}
        self._folders_of_files: dict[str, bool] = {}  # one answer serves a list of a million images

    def is_shared(self, path: str, writable: bool) -> bool:
        """Whether this process may use the path directly. What the server would refuse is left to it to refuse."""
        path = os.path.normpath(path)
        known = self._known(path)
        if known is not None:
            return known
        try:
            with self.remote.locating(path, writable) as located:
                is_shared = _sees_witness(located)
        except PermissionError:
            return False
        if located.witness is None:  # nothing is there yet
            return False
        if located.is_dir:
            self._trees[located.root] = is_shared
        else:
            self._folders_of_files[os.path.dirname(located.root)] = is_shared
        return is_shared

    def _known(self, path: str) -> bool | None:
        for root in disks.path_and_parents(path):
            if root in self._trees:
                return self._trees[root]
        siblings_are_shared = self._folders_of_files.get(os.path.dirname(path))
        if siblings_are_shared and not os.path.isfile(path):  # a folder may be a mount, and a link may lead anywhere
            return None
        return siblings_are_shared


def _sees_witness(located: Located) -> bool:
    if located.witness is None:
        return False
    if located.is_probe:  # its name is new, so no cache of NFS can answer for it
        return os.path.exists(located.witness.path) and os.access(located.root, os.W_OK)
    return disks.has_same_file(located.witness) and os.access(located.witness.path, os.R_OK)
