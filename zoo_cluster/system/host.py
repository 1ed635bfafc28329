"""What this host and its cgroup have to give."""

import os
import resource
from contextlib import suppress


def memory() -> tuple[int, int]:
    """Total and available bytes."""
    with open("/proc/meminfo") as file:
        sizes = {line.split(":")[0]: int(line.split()[1]) * 1024 for line in file}
    return sizes["MemTotal"], sizes.get("MemAvailable", sizes["MemFree"])


def free_space(path: str) -> int:
    try:
        found = os.statvfs(path)
    except OSError:
        return 0
    return found.f_bavail * found.f_frsize


def _cgroup_folders(controller: str, root: str, membership: str) -> list[str]:
    """Our cgroup and its ancestors, in both versions of the hierarchy."""
    folders = []
    with suppress(OSError), open(membership) as file:
        for line in file:
            _, controllers, path = line.strip().split(":", 2)
            if not controllers or controller in controllers.split(","):
                parts = [part for part in path.split("/") if part]
                folders += [os.path.join(root, controllers, *parts[:depth]) for depth in range(len(parts) + 1)]
    return folders


def _number(folder: str, name: str) -> int | None:
    with suppress(OSError, ValueError), open(os.path.join(folder, name)) as file:
        return int(file.read())
    return None


def cgroup_memory_limit(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int | None:
    folders, total = _cgroup_folders("memory", root, membership), memory()[0]
    limits = [_number(folder, name) for folder in folders for name in ("memory.max", "memory.limit_in_bytes")]
    return min((limit for limit in limits if limit and limit < total), default=None)


def cgroup_threads_left(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int | None:
    folders = _cgroup_folders("pids", root, membership)
    pairs = [(_number(folder, "pids.max"), _number(folder, "pids.current")) for folder in folders]
    return min((most - (used or 0) for most, used in pairs if most), default=None)


def raise_limit(kind: int, enough: int | None = None) -> int | None:
    """Lift a soft limit as far as is allowed or useful. Returns the result, None for unlimited."""
    soft, hard = resource.getrlimit(kind)
    target = hard if enough is None else enough if hard == resource.RLIM_INFINITY else min(hard, enough)
    if soft != resource.RLIM_INFINITY and (target == resource.RLIM_INFINITY or target > soft):
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (target, hard))
    soft = resource.getrlimit(kind)[0]
    return None if soft == resource.RLIM_INFINITY else soft
