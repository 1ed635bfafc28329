"""A thread that does blocking work, in order, for a thread that must not block. Any of our processes may have some."""

import math
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
Work = Callable[[], object]
WAIT_SLICE_S = 0.1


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
