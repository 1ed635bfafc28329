"""A thread that does blocking work, in order, for a thread that must not block. Any of our processes may have some."""

import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Work = Callable[[], object]
WAIT_SLICE_S = 0.1
MAX_BACKLOG_BYTES = 256 * 2**20
ITEM_OVERHEAD_BYTES = 2**12
STALL_TIMEOUT_S = 1.0
CLOSE_TIMEOUT_S = 30.0


def get_within(items: "queue.SimpleQueue[Item]", timeout_s: float) -> Item:
    """Returns the next item, or raises queue.Empty. It waits in slices, so a pause of this process does not count."""
    for _ in range(math.ceil(timeout_s / WAIT_SLICE_S)):
        with suppress(queue.Empty):
            return items.get(timeout=WAIT_SLICE_S)
    raise queue.Empty


class Worker:
    """Runs submitted functions one by one on a daemon thread.

    Unlike a ThreadPoolExecutor it takes work while Python exits, and one that is stuck does not hold up the exit.
    `poll` is called whenever no work has come for as long as its last call returned, in seconds.
    """

    def __init__(self, name: str, poll: Callable[[], float] | None = None) -> None:
        self._poll = poll
        self._queue: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._queue.qsize()

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, work: Work) -> None:
        """Never blocks, and takes no lock."""
        self._queue.put(work)

    def stop(self) -> None:
        """Lets the thread end after the work that was submitted so far."""
        self._queue.put(None)

    def join(self, timeout_s: float) -> bool:
        """Returns whether the thread has ended."""
        if self._thread.is_alive() and not self.is_current_thread:
            self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _run(self) -> None:
        poll_interval_s = self._run_poll()
        while True:
            try:
                work = self._queue.get(timeout=poll_interval_s)
            except queue.Empty:
                poll_interval_s = self._run_poll()
                continue
            if work is None:
                return
            self._call(work)

    def _run_poll(self) -> float | None:
        if self._poll is None:
            return None
        interval_s = self._call(self._poll)
        return interval_s if isinstance(interval_s, (int, float)) else 1.0

    def _call(self, work: Work) -> object:
        """Reports an exception as Python does for a thread, but keeps the thread for the work that follows."""
        try:
            return work()
        except BaseException as error:  # also a sys.exit() in a user's hook or log handler
            threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, self._thread)))
            return None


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
