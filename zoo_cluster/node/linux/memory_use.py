"""The memory of processes as a container counts it: what the kernel cannot take back, so no file cache."""

import os
from contextlib import suppress
from typing import NamedTuple

from . import procs

_BLOCK_BYTES = 512
_OBJECT_STORE_PREFIX = "/dev/shm/plasma"


class Share(NamedTuple):
    """A process's bytes, with each shared page divided among those that share it."""

    anonymous: int
    shared_memory: int

    @property
    def total(self) -> int:
        return self.anonymous + self.shared_memory


def share_of(proc: procs.Proc) -> Share:
    """Dearer to read than `anonymous_size`, which stands in on kernels before 5.3."""
    words = procs.read(proc.pid, "smaps_rollup").split()
    if b"Pss_Anon:" not in words:
        return Share(anonymous_size(proc), 0)
    anonymous_kib, shared_kib = (int(words[words.index(name) + 1]) for name in (b"Pss_Anon:", b"Pss_Shmem:"))
    return Share(anonymous_kib * 1024, shared_kib * 1024)


def anonymous_size(proc: procs.Proc) -> int:
    """Returns the resident bytes that are neither a file's nor shared memory. A fork counts its parent's again."""
    pages = procs.read(proc.pid, "statm").split()
    if not pages:
        return 0
    return (int(pages[1]) - int(pages[2])) * procs.PAGE


class ObjectStore:
    """A raylet's store in /dev/shm. Its pages stay when their writer exits, and are then in no process's size."""

    def __init__(self, raylet_pid: int) -> None:
        self.raylet_pid = raylet_pid
        self._descriptor = _find_store_file(raylet_pid)

    def size(self) -> int:
        if self._descriptor:
            with suppress(OSError):
                return os.stat(self._descriptor).st_blocks * _BLOCK_BYTES
        return 0


def _find_store_file(raylet_pid: int) -> str | None:
    """Ray deletes the file at once, so only the raylet's descriptor leads to it."""
    with suppress(OSError):
        for entry in list(os.scandir(f"/proc/{raylet_pid}/fd")):
            with suppress(OSError):
                if os.readlink(entry.path).startswith(_OBJECT_STORE_PREFIX):
                    return entry.path
    return None
