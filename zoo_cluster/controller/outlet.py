"""Output that may stall, such as a log handler or a network folder, kept away from the controller's thread."""

import time
from collections.abc import Callable
from functools import partial

from ..wire.worker import Worker

MAX_BACKLOG_BYTES = 256 * 2**20
ITEM_OVERHEAD_BYTES = 2**12
STALL_TIMEOUT_S = 1.0
CLOSE_TIMEOUT_S = 30.0


class Outlet:
    """Runs writes in order on a thread of its own. While too much is waiting, further ones are dropped."""

    def __init__(self, name: str) -> None:
        self._worker = Worker(name)
        self._submitted_bytes = 0
        self._written_bytes = 0  # only the worker's thread changes this

    def start(self) -> None:
        self._worker.start()

    @property
    def is_idle(self) -> bool:
        return self._written_bytes == self._submitted_bytes

    def submit(self, write: Callable[[], None], size: int = 0) -> bool:
        """Returns False if the write was dropped."""
        size += ITEM_OVERHEAD_BYTES
        if self._submitted_bytes - self._written_bytes + size > MAX_BACKLOG_BYTES:
            return False
        self._submitted_bytes += size
        self._worker.submit(partial(self._write, write, size))
        return True

    def close(self) -> None:
        """Waits for the backlog, for as long as it keeps shrinking, up to a limit."""
        self._worker.stop()
        deadline = time.monotonic() + CLOSE_TIMEOUT_S
        while time.monotonic() < deadline:
            written_before = self._written_bytes
            has_ended = self._worker.join(STALL_TIMEOUT_S)
            if has_ended or self._written_bytes == written_before:
                return

    def _write(self, write: Callable[[], None], size: int) -> None:
        try:
            write()
        finally:
            self._written_bytes += size
