"""What `ctx.add_file` returns, in any process of the cluster."""

import errno
import os
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..node import parcels
from ..node.depot import Address, Depot
from ..node.linux import procs
from ..storage import disks
from ..wire.errors import ClusterError
from ..wire.messages.environment import Found
from ..wire.parsers import without_query

_AT_URI = ""  # in place of a host's id
_COPY_BYTES = 4 * 2**20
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
                raise ClusterError(
                    f"{without_query(path)} was added to a cluster, and this process is not a part of that."
                )
            assert found.key
            if found.host_id == _AT_URI:
                folder = _depot.make_once(found.key, partial(_download, _depot, found))
            else:
                folder = _depot.fetch(found.key, path, self._address)
            path = os.path.join(folder, _name_of(found))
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
        path = without_query(self._found.path) if self._found.host_id == _AT_URI else self._found.path
        return f"<added file {os.path.join(path, self._within) if self._within else path}>"


def _name_of(found: Found) -> str:
    path = without_query(found.path).rstrip("/") if found.host_id == _AT_URI else found.path
    return os.path.basename(path)


# Each node reads a URI by itself, so the driver sends nothing.


def find_at_uri(uri: str) -> Found:
    _, _, key = _look_at(uri)
    return Found(uri, _AT_URI, key=key)


def _look_at(uri: str) -> tuple[Any, list[Any], str]:
    """Returns the file system, what is at the URI followed by all below it, and a key for that version."""
    from pyarrow.fs import FileSelector, FileType

    from ..storage.uris import open_uri

    filesystem, path = open_uri(uri)
    entries = [filesystem.get_file_info(path.rstrip("/") or "/")]
    if entries[0].type == FileType.NotFound:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), without_query(uri))
    if not entries[0].is_file:
        entries += filesystem.get_file_info(FileSelector(entries[0].path, recursive=True))
    top = entries[0].path
    files = sorted((entry.path.removeprefix(top), entry.size, entry.mtime_ns) for entry in entries if entry.is_file)
    return filesystem, entries, parcels.key_of(uri, files)


def _download(depot: Depot, found: Found, folder: str) -> None:
    try:
        filesystem, entries, _ = _look_at(found.path)
        os.mkdir(folder, 0o700)
        for entry in entries:
            within = os.path.relpath(entry.path, entries[0].path)
            if os.pardir in within.split("/"):  # an object's name may be any text
                raise OSError(errno.EINVAL, "This name leads out of its folder", entry.path)
            target = os.path.normpath(os.path.join(folder, _name_of(found), within))
            os.makedirs(os.path.dirname(target) if entry.is_file else target, exist_ok=True)
            if entry.is_file:
                with filesystem.open_input_stream(entry.path, compression=None) as source, open(target, "wb") as copy:
                    shutil.copyfileobj(source, copy, _COPY_BYTES)
        if _look_at(found.path)[2] != found.key:
            raise OSError(errno.ESTALE, "It has changed since it was added. Call add_file again")
    except OSError as error:
        raise depot.explain(without_query(found.path), error) from None
