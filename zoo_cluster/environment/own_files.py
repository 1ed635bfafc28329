"""A program's modules and added files, as its source lists them. Links are followed, as `open()` would."""

import errno
import os
import stat
from collections.abc import Callable

from ..node import parcels
from ..node.parcels import Contents
from ..wire.units import format_size
from . import installed

MAX_PACKAGE_BYTES = 100 * 10**6
MAX_PACKAGE_FILES = 50_000
NAMED_FILES = 5


def walk(
    path: str, name: str, is_wanted: Callable[[str], bool] = lambda path: True, limit: float = float("inf")
) -> Contents:
    """Lists a file or a folder as `name`. It stops once there are more entries than the limit."""
    contents: Contents = {}
    pending: list[tuple[str, str, os.stat_result, frozenset[int]]] = [(path, name, os.stat(path), frozenset())]
    while pending and len(contents) <= limit:
        path, name, status, folders_above = pending.pop()
        identity = hash((status.st_dev, status.st_ino))
        if stat.S_ISREG(status.st_mode):
            contents[parcels.entry_of(name, status)] = path
        elif stat.S_ISDIR(status.st_mode) and identity not in folders_above:
            contents[parcels.entry_of(name, status)] = path
            for child in sorted(os.listdir(path), reverse=True):
                if os.path.exists(f"{path}/{child}") and is_wanted(f"{path}/{child}"):  # and is no broken link
                    child_status = os.stat(f"{path}/{child}")
                    pending.append((f"{path}/{child}", f"{name}/{child}", child_status, folders_above | {identity}))
    return contents


def of_added_file(path: str) -> Contents:
    contents = walk(path, os.path.basename(path))
    if not contents:
        raise OSError(errno.EINVAL, "This is neither a file nor a folder", path)
    for each in map(str, contents.values()):
        if not os.access(each, os.R_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), each)
    return contents


def of_module(path: str) -> Contents:
    """Leaves out dotfiles, which may hold secrets, stale bytecode, and what the program itself could not read."""

    def is_wanted(each: str) -> bool:
        name = os.path.basename(each)
        return not name.startswith(".") and name != "__pycache__" and os.access(each, os.R_OK)

    return walk(path, os.path.basename(path), is_wanted, MAX_PACKAGE_FILES)


def size_refusal(path: str, contents: Contents) -> str | None:
    size = parcels.size_of(contents)
    if len(contents) > MAX_PACKAGE_FILES:
        excess = f"it has more than {MAX_PACKAGE_FILES:,} files"
    elif size > MAX_PACKAGE_BYTES:
        excess = f"it has {format_size(size)}, and the limit is {MAX_PACKAGE_BYTES // 10**6} MB"
    else:
        return None
    largest = sorted(contents, key=lambda entry: -entry.size)[:NAMED_FILES]
    named = ", ".join(f"{entry.name} ({format_size(entry.size)})" for entry in largest if entry.size)
    return (
        f"{path} is not sent to the nodes, because {excess}. Its largest files are {named}. "
        "Move data out of the package, reload it, and pass the data with ctx.add_file()."
    )


def find_module(name: str, folders: list[str]) -> list[str]:
    """Returns the module's file or package, or else the folders of that namespace, as an import would choose."""
    portions = []
    for folder in folders:
        path = os.path.join(folder, name)
        if is_package(path):
            return [path]
        files = [entry.path for entry in installed.listing(folder) if installed.module_name(entry.name) == name]
        if files:
            return [min(files, key=lambda file: (not file.endswith(".so"), file.endswith(".pyc")))]
        if os.path.isdir(path):
            portions.append(path)
    return portions


def is_package(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "__init__.py"))


def is_namespace(paths: list[str]) -> bool:
    return bool(paths) and os.path.isdir(paths[0]) and not is_package(paths[0])
