"""Short speed tests of this host, in MB/s."""

import os
import tempfile
import time
import zlib
from collections.abc import Callable


def _best_rate(size: int, work: Callable[[], object], duration: float = 0.25) -> float:
    """The best round counts, so that a busy neighbour does not look like a slow host."""
    best, end = float("inf"), time.perf_counter() + duration
    while (begun := time.perf_counter()) < end or best == float("inf"):
        work()
        best = min(best, time.perf_counter() - begun)
    return size / best / 1e6


def measure(folder: str) -> dict[str, float]:
    noise, source, target = os.urandom(2**16), bytearray(2**24), bytearray(2**24)

    def copy() -> None:
        target[:] = source

    with tempfile.TemporaryFile(dir=folder) as file:

        def write() -> None:
            os.pwrite(file.fileno(), noise * 64, 0)
            os.fsync(file.fileno())

        return {
            "cpu": _best_rate(len(noise), lambda: zlib.compress(noise)),
            "memory": _best_rate(len(source), copy),
            "disk": _best_rate(len(noise) * 64, write),
        }
