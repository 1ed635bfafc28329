"""Decides whose file a plain path means, in the process that gives it to one of Ray's libraries.

It is that process's own file, as for `open()`. One exception keeps a laptop's habits working: in a task, a path that
the driver's program has named means the driver's file. `storage/file_apis.py` calls this module.
"""

import errno
import functools
import os
import re
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow.fs

from ..node.linux.node_dir import MARKER
from ..wire.messages.storage import Endpoint, Stat
from . import disks, location, overwriting, partition_names, program, uris
from .filesystem import LocalOrServed, PlainPathHandler, open_folder
from .remote import RemoteFolder

LOCAL_SCHEME = re.compile("^local:(//)?")
OTHER_SCHEME = re.compile("^(file:|[a-zA-Z][a-zA-Z0-9+.-]*://|[a-zA-Z][a-zA-Z0-9+.-]+:/)")  # as in hdfs:/data


for_uri = uris.for_library
readable_by_spark = partition_names.readable_by_spark
refuse_own_input = overwriting.refuse_own_input


def for_data(named: Any, writable: bool) -> tuple[Any, Any]:
    """Returns the path or paths for Ray Data, with their file system. That is None for what is left to Ray.

    Relative paths stay so, because they show in `include_paths` and must match a partitioning's `base_dir`.
    """
    paths = [_plain(path) for path in (named if isinstance(named, list) else [named])]
    plain_paths = [path for path in paths if path is not None]
    if program.driver() is None or not paths or len(plain_paths) < len(paths):
        return named, None
    spelled = plain_paths if isinstance(named, list) else plain_paths[0]
    place = _place(plain_paths, writable)
    if place is None:
        return spelled, None
    base, address = place
    return spelled, pyarrow.fs.PyFileSystem(PlainPathHandler(base, address, writable, _absolute(base, plain_paths)))


def for_run(named: Any, writable: bool = True) -> tuple[Any, Any]:
    """Returns the absolute path of a folder for Train or Tune, with its file system. Both are as given for a URI."""
    path = _plain(named)
    driver = program.driver()
    if driver is None or path is None:
        return named, None
    is_in_container = _is_task() or driver.is_in_cluster  # whose home is not the user's
    if is_in_container and path == os.path.expanduser(location.DEFAULT_FOLDER):
        storage = program.storage_location()
        if location.is_uri(storage):
            return storage, None
        path = storage
    place = _place([path], writable)
    if place is None:
        return path, None
    base, address = place
    [root] = _absolute(base, [path])
    return root, open_folder(root, address, writable)


def for_checkpoint(path: str) -> tuple[str, Any]:
    """Returns what a checkpoint on this process's disk becomes as it is pickled. A task's own stays as it is."""
    if _is_task() or not os.path.exists(path):
        return path, None
    return for_run(path, writable=False)


def for_own_io(named: Any) -> tuple[Any, Callable[[str], None] | None]:
    """For a format whose library writes files by itself. Returns the path, and what a node must call before a write."""
    path, filesystem = for_run(named)
    if filesystem is None:
        return path, None
    filesystem.create_dir(path)
    return path, functools.partial(_require_shared, filesystem, path)


def _require_shared(filesystem: Any, path: str, format_name: str) -> None:
    if not isinstance(filesystem, LocalOrServed):
        raise _not_shared(path, format_name)


def require_folder(named: Any, format_name: str) -> None:
    """Runs in a write's task, for a folder that the program has."""
    path = _plain(named)
    if path is not None and _is_task() and not os.path.isdir(path):
        raise _not_shared(path, format_name)


def _not_shared(path: str, format_name: str) -> OSError:
    return OSError(
        f"{format_name} writes its files by itself, and {socket.gethostname()} does not share {path} with the "
        "program. Use a URI such as s3://..., or a folder that all hosts mount."
    )


def check_unresolved_write(named: Any, folder: str, filesystem: Any) -> None:
    """Runs in a write's task. The driver has made the folder, so a node that lacks it has another disk."""
    is_unresolved = type(filesystem) is pyarrow.fs.LocalFileSystem and _plain(named) is not None
    if is_unresolved and _is_task() and not os.path.isdir(folder):
        raise OSError(
            f"{socket.gethostname()} does not share {folder} with the program, so the files would be lost. "
            "Connect with zoo_cluster.attach(), or write to a URI or through zoo_cluster.get_storage().filesystem."
        )


def absolute(named: Any) -> Any:
    path = _plain(named)
    return named if path is None or program.driver() is None else os.path.abspath(path)


def _plain(named: Any) -> str | None:
    """Returns the path without `local://` and `~`. None stands for a URI, and for what Ray should refuse."""
    if not isinstance(named, (str, os.PathLike)):
        return None
    path = LOCAL_SCHEME.sub("", os.fsdecode(named))
    if not path or OTHER_SCHEME.match(path):
        return None
    path = os.path.expanduser(path)
    if ".." in path and os.path.realpath(path) != os.path.realpath(os.path.normpath(path)):
        return os.path.realpath(path)  # `..` after a link
    return path


def _absolute(base: str, paths: list[str]) -> list[str]:
    return [os.path.normpath(os.path.join(base, path)) for path in paths]


def _is_task() -> bool:
    return MARKER in os.environ


def _place(paths: list[str], writable: bool) -> tuple[str, program.Address | None] | None:
    """Has the paths served. Returns where relative ones start, and their server unless it is the driver.

    It returns None for paths to read that are not here. The executors may have them.
    """
    driver = program.driver()
    assert driver is not None
    base = os.getcwd()
    own_paths = _absolute(base, paths)
    is_here = any(map(os.path.exists, own_paths))
    if _is_task():
        # On a laptop a worker starts in the driver's folder.
        for drivers_base in [base] if is_here else [base, driver.working_dir]:
            if _driver_serves(driver, _absolute(drivers_base, paths), writable):
                return drivers_base, None
    if not writable and not is_here:
        return None
    if program.is_beside_driver():
        program.offer(own_paths, writable)
        return base, None
    if writable and _is_task():
        _check_tasks_write(driver, paths[0])
    return base, program.serve(own_paths, writable)


def _driver_serves(driver: Endpoint, paths: list[str], writable: bool) -> bool:
    folder = RemoteFolder(driver)
    with suppress(PermissionError):
        if not writable:
            return bool(folder.run(Stat(paths[:1])) and folder.run(Stat(paths[-1:])))
        with folder.locating(paths[0], writable):
            return True
    return False


def _check_tasks_write(driver: Endpoint, path: str) -> None:
    """A task may write to scratch space, and to a lasting folder that its host has. Anything else is a mistake."""
    if driver.hosts == ["127.0.0.1"]:  # the application has one host
        return
    has_parent = os.path.isdir(os.path.dirname(os.path.abspath(path)))
    is_scratch = any(disks.is_within(path, folder) for folder in (tempfile.gettempdir(), os.environ[MARKER]))
    if disks.is_on_network(path) or (has_parent and is_scratch):
        return
    is_in_executors_folder = not os.path.isabs(path) and os.getcwd() != driver.working_dir
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    if has_parent and not is_in_executors_folder and not disks.ends_with_application(path, in_pod):
        return
    reason = (
        f"In a task this path means the disk of the executor on {socket.gethostname()}, where the files would be lost. "
        "Write below zoo_cluster.get_storage().path, below a path that the driver writes to, or to a URI"
    )
    raise PermissionError(errno.EACCES, reason, path)
