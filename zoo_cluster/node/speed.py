"""Short speed tests of this host."""

import os
import tempfile
import time
import zlib
from collections.abc import Callable

TEST_DURATION_S = 0.25
COMPRESSED_BYTES = 2**16
COPIED_BYTES = 2**24
WRITTEN_BYTES = 2**22


def measure(folder: str) -> dict[str, float]:
    """Returns MB/s for the CPU, the memory, and the disk that holds `folder`."""
    return {"cpu": _cpu_speed(), "memory": _memory_speed(), "disk": _disk_speed(folder)}


def _cpu_speed() -> float:
    noise = os.urandom(COMPRESSED_BYTES)
    return _best_rate(COMPRESSED_BYTES, lambda: zlib.compress(noise))


def _memory_speed() -> float:
    source = bytearray(COPIED_BYTES)
    target = bytearray(COPIED_BYTES)

    def copy() -> None:
        target[:] = source

    return _best_rate(COPIED_BYTES, copy)


def _disk_speed(folder: str) -> float:
    noise = os.urandom(WRITTEN_BYTES)
    with tempfile.TemporaryFile(dir=folder) as file:

        def write() -> None:
            os.pwrite(file.fileno(), noise, 0)
            os.fsync(file.fileno())

        return _best_rate(WRITTEN_BYTES, write)


def _best_rate(size: int, work: Callable[[], object]) -> float:
    """Returns the MB/s of the best round, so that a busy neighbour does not look like a slow host."""
    deadline = time.perf_counter() + TEST_DURATION_S
    durations_s: list[float] = []
    while not durations_s or time.perf_counter() < deadline:
        started_at = time.perf_counter()
        work()
        durations_s.append(time.perf_counter() - started_at)
    return size / min(durations_s) / 1e6
