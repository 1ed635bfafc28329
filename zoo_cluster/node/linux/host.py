"""What this host and its cgroup have to give, in either version of cgroups. Any of our processes may ask."""

import os
import resource
from contextlib import suppress

from ...wire.immutable import immutable

CGROUP_ROOT = "/sys/fs/cgroup"
CGROUP_MEMBERSHIP = "/proc/self/cgroup"


@immutable
class _MemoryFiles:
    limit: str
    usage: str
    cache: tuple[str, ...]  # lines of memory.stat


_MEMORY_FILES = (  # of version 2 and version 1
    _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def memory() -> tuple[int, int]:
    """Returns the total and the available bytes."""
    sizes = {}
    with open("/proc/meminfo") as file:
        for line in file:
            name, _, value = line.partition(":")
            sizes[name] = int(value.split()[0]) * 1024
    return sizes["MemTotal"], sizes.get("MemAvailable", sizes["MemFree"])


def free_space(path: str) -> int:
    """Returns the bytes that we may still write there, or 0 if there is no such place."""
    try:
        status = os.statvfs(path)
    except OSError:
        return 0
    return status.f_bavail * status.f_frsize


def cgroup_memory_limit(root: str = CGROUP_ROOT, membership: str = CGROUP_MEMBERSHIP) -> int | None:
    """Returns the tightest limit in bytes, or None if none is below the host's memory."""
    total, _ = memory()
    limits = []
    for folder in _cgroup_folders("memory", root, membership):
        for files in _MEMORY_FILES:
            limit = _read_number(folder, files.limit)
            if limit and limit < total:
                limits.append(limit)
    return min(limits, default=None)


def cgroup_memory_left(limit: int, root: str = CGROUP_ROOT, membership: str = CGROUP_MEMBERSHIP) -> int | None:
    """Returns what is free in the innermost cgroup that has this limit. File cache counts as free."""
    for folder in reversed(_cgroup_folders("memory", root, membership)):
        for files in _MEMORY_FILES:
            if _read_number(folder, files.limit) == limit:
                used = _read_number(folder, files.usage) or 0
                statistics = _read_statistics(folder)
                return limit - used + sum(statistics.get(name, 0) for name in files.cache)
    return None


def _read_statistics(folder: str) -> dict[str, int]:
    with suppress(OSError), open(os.path.join(folder, "memory.stat")) as file:
        return {name: int(value) for name, value in map(str.split, file)}
    return {}


def cgroup_threads_left(root: str = CGROUP_ROOT, membership: str = CGROUP_MEMBERSHIP) -> int | None:
    """Returns how many more threads may start, or None if there is no limit."""
    remainders = []
    for folder in _cgroup_folders("pids", root, membership):
        limit = _read_number(folder, "pids.max")
        if limit:
            used = _read_number(folder, "pids.current") or 0
            remainders.append(limit - used)
    return min(remainders, default=None)


def _cgroup_folders(controller: str, root: str, membership: str) -> list[str]:
    """Returns our cgroup and its ancestors, in both versions of the hierarchy."""
    folders = []
    with suppress(OSError), open(membership) as file:
        for line in file:
            _, controllers, path = line.strip().split(":", 2)
            if controllers and controller not in controllers.split(","):  # version 2 names none
                continue
            parts = [part for part in path.split("/") if part]
            for depth in range(len(parts) + 1):
                folders.append(os.path.join(root, controllers, *parts[:depth]))
    return folders


def _read_number(folder: str, name: str) -> int | None:
    with suppress(OSError, ValueError), open(os.path.join(folder, name)) as file:
        return int(file.read())
    return None


def raise_limit(kind: int, enough: int | None = None) -> int | None:
    """Lifts a soft limit as far as is allowed or useful. Returns the result, None for unlimited."""
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY:
        return None
    if enough is None:
        target = hard
    elif hard == resource.RLIM_INFINITY:
        target = enough
    else:
        target = min(hard, enough)
    if target == resource.RLIM_INFINITY or target > soft:
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (target, hard))
    soft, _ = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY:
        return None
    return soft
