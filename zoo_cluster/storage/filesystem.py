"""A program's files as PyArrow file systems, which work in every process that they are pickled to.

- DriverFolderHandler is `ctx.storage`. Its writes are atomic, and stay inside the folder.
- PlainPathHandler has the plain paths of a call to Ray Data. Where they are shared, its files are PyArrow's own.
- LocalOrServed has a plain path of Train or Tune. It is a LocalFileSystem, so Ray uses a checkpoint in place.
- HadoopHandler has a URI that goes through Spark's connector.

Stored runs name this module and its `unpickle` functions, so those must stay where they are.
A pickle holds no secret. Making one offers its paths to the cluster of the moment, so an old result works on a new one.
"""

import errno
import functools
import os
import socket
import sys
import uuid
from typing import Any

import pyarrow
from pyarrow.fs import LocalFileSystem, PyFileSystem

from ..wire.errors import ClusterError
from ..wire.messages.storage import (
    Endpoint,
)
from . import disks, program, writing
from .folder import Folder
from .grants import Grants
from .hadoop.folder import HadoopFolder
from .handler import FolderHandler
from .program import Address
from .remote import Route
from .writing import AnyFolder

PICKLE_VERSION = 2
FolderId = tuple[str, int, int]  # boot id, device and inode


class _Handler(FolderHandler):
    """Uses each path directly where this process shares it, and otherwise through its server.

    A relative path starts at `root`. The server is the cluster's driver, unless there is an `address`.
    """

    def __init__(self, root: str, address: Address | None, writable: bool, key: str) -> None:
        super().__init__(root)
        self._address = address
        self._writable = writable
        self._key = key  # copies of one file system share what is known of its paths
        if not program.is_beside_driver():
            writing.divert_to(FolderHandler)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handler) and (other._key, other._address) == (self._key, self._address)

    def __hash__(self) -> int:
        return hash(self._key)

    def _own_disk(self) -> Folder:
        return Folder(None)

    def _route(self) -> Route | None:
        endpoint = program.server_to_ask(self._address)
        if endpoint is None:
            return None
        return _route_of(tuple(endpoint.hosts), endpoint.port, endpoint.secret, self._key, self._writable)

    def _folder(self, *paths: str) -> AnyFolder:
        route = self._route()
        try:
            if route is None or all(route.is_shared(self._absolute(path), self._writable) for path in paths):
                return self._own_disk()
        except ConnectionError:
            # The task that named these paths has ended. Executors may all have a file, or mount its folder.
            is_usable = disks.is_on_network if self._writable else os.path.exists
            if self._address is None or not all(is_usable(self._absolute(path)) for path in paths):
                raise
            return self._own_disk()
        return route.remote

    def _folder_to_append(self, path: str) -> AnyFolder:
        route = self._route()  # also where the folder is shared: NFS loses appends that come from two hosts
        return self._own_disk() if route is None else route.remote


@functools.lru_cache(maxsize=256)
def _route_of(hosts: tuple[str, ...], port: int, secret: str, key: str, writable: bool) -> Route:
    return Route(Endpoint(list(hosts), port, secret))


class DriverFolderHandler(_Handler):
    """The folder of `ctx.storage`. It works before, between and after clusters."""

    def __init__(self, root: str, folder_id: FolderId | None = None) -> None:
        super().__init__(root, None, writable=True, key=root)
        self._folder_id = folder_id  # as the process that pickled it saw the folder

    def __reduce__(self) -> tuple[Any, ...]:
        program.offer([self._root], writable=True)
        if program.is_beside_driver() and not _in_spark_task():
            self._folder_id = _folder_id(self._root)
        return unpickle, (PICKLE_VERSION, self._root, self._folder_id)

    def _own_disk(self) -> Folder:
        return self._checked_folder

    @functools.cached_property
    def _checked_folder(self) -> Folder:
        _refuse_executors_disk(self._root, self._folder_id)
        return Folder(Grants(self._root))


def unpickle(version: int, root: str, *details: Any) -> DriverFolderHandler:
    """Tune's stored experiments name this function, so it must keep its name and its module."""
    _require_known(version)
    return DriverFolderHandler(root, *details)


class PlainPathHandler(_Handler):
    """The paths of one call to Ray Data."""

    def __init__(
        self, root: str, address: Address | None, writable: bool, paths: list[str], key: str | None = None
    ) -> None:
        super().__init__(root, address, writable, key or uuid.uuid4().hex)
        self._paths = paths  # they can be many, so the pickle leaves them out
        self._offered_to = program.driver()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._address is None and self._offered_to != program.driver():
            program.offer(self._paths, self._writable)
            self._offered_to = program.driver()
        return unpickle_paths, (PICKLE_VERSION, self._root, self._address, self._writable, self._key)

    def normalize_path(self, path: str) -> str:
        return LocalFileSystem().normalize_path(path)

    def _folder(self, *paths: str) -> AnyFolder:
        """A link in a shared folder may lead to a file that only the program has."""
        route = self._route()
        if route and not self._writable and not all(os.path.exists(self._absolute(path)) for path in paths):
            return route.remote
        return super()._folder(*paths)

    def _folder_to_list(self, base_dir: str, recursive: bool) -> AnyFolder:
        folder, route = self._folder(base_dir), self._route()
        if route and isinstance(folder, Folder) and disks.has_broken_link(base_dir, recursive):
            return route.remote
        return folder

    def open_input_file(self, path: str) -> pyarrow.NativeFile:
        if isinstance(self._folder(path), Folder):
            return LocalFileSystem().open_input_file(self._absolute(path))
        return super().open_input_file(path)

    def open_output_stream(self, path: str, metadata: object) -> pyarrow.NativeFile:
        if isinstance(self._folder(path), Folder):
            return pyarrow.OSFile(self._absolute(path), "w")
        return super().open_output_stream(path, metadata)


def unpickle_paths(version: int, root: str, address: Address | None, writable: bool, key: str) -> PlainPathHandler:
    _require_known(version)
    return PlainPathHandler(root, address, writable, [], key)


class _FolderHandler(_Handler):
    """The folder of one run, or one checkpoint."""

    def __init__(self, root: str, address: Address | None, writable: bool, folder_id: FolderId | None) -> None:
        super().__init__(root, address, writable, key=root)
        self._folder_id = folder_id

    def _own_disk(self) -> Folder:
        _refuse_executors_disk(self._root, self._folder_id)
        return Folder(None)


class LocalOrServed(LocalFileSystem):
    """A folder that this process has. In a process that lacks it, the pickle opens as a ServedFolder."""

    def __init__(self, root: str, address: Address | None, writable: bool, folder_id: FolderId | None) -> None:
        super().__init__()
        self._details = (root, address, writable, folder_id)

    def __reduce__(self) -> tuple[Any, ...]:
        root, address, writable, folder_id = self._details
        if address is None:
            program.offer([root], writable)
        if program.is_beside_driver() and not _in_spark_task():
            folder_id = _folder_id(root)
        return _pickle_of_folder(root, address, writable, folder_id)

    def open_append_stream(self, path: str, *arguments: Any, **keywords: Any) -> pyarrow.NativeFile:
        return ServedFolder(*self._details).open_append_stream(path, *arguments, **keywords)


class ServedFolder(PyFileSystem):
    """A folder that this process lacks, or of which it cannot tell yet."""

    def __init__(self, root: str, address: Address | None, writable: bool, folder_id: FolderId | None) -> None:
        super().__init__(_FolderHandler(root, address, writable, folder_id))
        self._details = (root, address, writable, folder_id)

    def __reduce__(self) -> tuple[Any, ...]:
        return _pickle_of_folder(*self._details)


def open_folder(root: str, address: Address | None, writable: bool, folder_id: FolderId | None = None) -> Any:
    served = ServedFolder(root, address, writable, folder_id)
    try:
        is_at_hand = isinstance(served.handler._folder(root), Folder)
    except OSError:  # its first use raises that again, where an unpickler would hide it
        return served
    return LocalOrServed(root, address, writable, folder_id) if is_at_hand else served


def _pickle_of_folder(*details: Any) -> tuple[Any, ...]:
    """A run with a plain path must open with Ray alone, as on a laptop. A pickle that names our function would not."""
    opener = (
        f"__import__('{__name__}', fromlist=['*']).unpickle_folder(*details)"
        " if __import__('importlib.util').util.find_spec('zoo_cluster')"
        " else __import__('pyarrow.fs').fs.LocalFileSystem()"
    )
    return eval, (opener, {"details": (PICKLE_VERSION, *details)})


def unpickle_folder(version: int, *details: Any) -> Any:
    """Stored runs of Train and Tune name this function, so it must keep its name and its module."""
    _require_known(version)
    return open_folder(*details)


def _require_known(version: int) -> None:
    if version > PICKLE_VERSION:
        raise ClusterError(f"This storage was saved in format {version}. Upgrade zoo_cluster to read it.")


def _folder_id(root: str) -> FolderId | None:
    if not os.path.exists(root):
        return None
    stamp = disks.stamp_of(root)
    return stamp.boot_id, stamp.device, stamp.inode


def _in_spark_task() -> bool:
    tasks = sys.modules.get("pyspark.taskcontext")
    return tasks is not None and tasks.TaskContext.get() is not None


def _refuse_executors_disk(root: str, drivers_id: FolderId | None) -> None:
    """A Spark task has no way to the driver's server, because its pickle may be stored and so holds no secret."""
    if not _in_spark_task():
        return
    own_id = _folder_id(root)
    if own_id is None or not (own_id == drivers_id or disks.is_on_network(root)):
        raise OSError(
            f"This Spark task runs on {socket.gethostname()}, which does not share {root} with the driver. "
            "Use the file system in a Ray task or on the driver, or set `storage` to a URI."
        )


class HadoopHandler(FolderHandler):
    """All files under one root, such as hdfs://name, through Spark's connector."""

    def __init__(self, root: str) -> None:
        super().__init__("/")
        self._hadoop_root = root
        writing.divert_to(FolderHandler)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HadoopHandler) and other._hadoop_root == self._hadoop_root

    def __hash__(self) -> int:
        return hash(self._hadoop_root)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_hadoop, (PICKLE_VERSION, self._hadoop_root)

    def _folder(self, *paths: str) -> AnyFolder:
        return HadoopFolder(self._hadoop_root)

    def get_type_name(self) -> str:
        return self._hadoop_root

    def delete_root_dir_contents(self) -> None:
        raise PermissionError(errno.EACCES, "A whole file system cannot be emptied", self._hadoop_root)


def unpickle_hadoop(version: int, root: str) -> HadoopHandler:
    """Stored runs of Train and Tune name this function, so it must keep its name and its module."""
    _require_known(version)
    return HadoopHandler(root)
