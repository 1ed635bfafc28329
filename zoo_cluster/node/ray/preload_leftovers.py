"""What imports have left in the server of `preload` that a fork would lose, or share with all other workers.

It is read from /proc, so it covers native code too. A file that is open for reading is opened again in each worker.
Anything else rules out forking: only another import could make a worker its own thread, socket or shared memory.
"""

import fcntl
import os
import stat
from contextlib import suppress

_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_ALLOCATOR_THREAD = "jemalloc_bg_thd"  # PyArrow and Polars start it, and jemalloc does without it after a fork


class Leftovers:
    """Make it before the imports."""

    def __init__(self) -> None:
        self._earlier_descriptors = set(_open_files().items())
        self._earlier_memory = _shared_memory()
        self._offsets: dict[int, int] = {}  # by descriptor

    def obstacle(self) -> str | None:
        """Returns what the imports so far did that a forked worker cannot inherit."""
        opened = dict(_open_files().items() - self._earlier_descriptors)
        if any(path.startswith("/dev/nvidia") for path in opened.values()):
            return "initializes CUDA, which a forked worker could not use"
        if _has_other_threads():
            return "starts a thread, which a forked worker would lack"
        self._offsets = {}
        for descriptor, path in opened.items():
            if _is_file_for_reading(descriptor):
                self._offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
            elif path not in _STATELESS_DEVICES:
                return f"keeps {path} open, which forked workers would share"
        if _shared_memory() - self._earlier_memory:
            return "maps shared memory, which forked workers would all write to"
        return None

    def reopen_files(self) -> None:
        """Gives a forked child offsets of its own."""
        for descriptor, offset in self._offsets.items():
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(own)


def _open_files() -> dict[int, str]:
    paths = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # the listing's own
            paths[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return paths


def _is_file_for_reading(descriptor: int) -> bool:
    is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY
    return is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode)


def _shared_memory() -> set[bytes]:
    with open("/proc/self/maps", "rb") as maps:
        return {line for line in maps if line.split()[1] == b"rw-s"}


def _has_other_threads() -> bool:
    if _count_threads() == 1:
        return False
    # A library that knows of forks, such as OpenBLAS, ends its threads at one, and starts them again when it needs to.
    child = os.fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return _count_threads() > 1


def _count_threads() -> int:
    count = 0
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as name:
            count += name.read().strip() != _ALLOCATOR_THREAD
    return count
