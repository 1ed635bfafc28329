"""What `ctx.add_file` returns, in any process of the cluster."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..node.depot import Address, Depot
from ..node.linux import procs
from ..storage import disks
from ..wire.errors import ClusterError
from ..wire.messages.environment import Found

_depot: Depot | None = None


def use(depot: Depot | None) -> None:
    """Names the depot of this process's node."""
    global _depot
    _depot = depot


def node_depot() -> Depot | None:
    return _depot


def is_at_hand(found: Found) -> bool:
    """Whether this process can read the very files that the program has, and so needs no copy."""
    witness = found.witness
    if not os.access(witness.path if witness else found.path, os.R_OK):
        return False
    return found.host_id == procs.host_id() or bool(witness and disks.has_same_file(witness))


@dataclass(frozen=True, repr=False)
class AddedFile(os.PathLike[str]):
    """A file or a folder of the driver's, as a path that works in every task and actor.

    `open()`, `os.fspath()` and `str()` give the copy on the caller's node, and fetch it if this is the first use there.
    So pass the object itself to a task. `added / "name"` is a path in an added folder, and travels likewise.
    It also has the methods of a `Path`, such as `read_text()`.
    """

    _found: Found
    _address: Address | None = None
    _within: str = ""

    def __fspath__(self) -> str:
        found = self._found
        path = found.path
        if not is_at_hand(found):
            if _depot is None:
                raise ClusterError(f"{path} was added to a cluster, and this process is not a part of that.")
            assert found.key
            path = os.path.join(_depot.fetch(found.key, path, self._address), os.path.basename(path))
        return os.path.join(path, self._within) if self._within else path

    def __str__(self) -> str:
        return self.__fspath__()

    def __truediv__(self, name: str | os.PathLike[str]) -> "AddedFile":
        return replace(self, _within=os.path.join(self._within, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Path, name):  # libraries look for `read` and the like
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(Path(self), name)

    def __repr__(self) -> str:
        return f"<added file {os.path.normpath(os.path.join(self._found.path, self._within))}>"
