"""How other threads reach the controller's thread. It takes no lock, so a signal handler may use it."""

import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ..system.loop import Loop

T = TypeVar("T")
Outcome = tuple[Any, BaseException | None]


class Mailbox:
    def __init__(self, loop: Loop) -> None:
        self._letters: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        loop.watch(self._ear, lambda: self._ear.recv(4096))
        self._waiters: list[Callable[[], bool]] = []
        self.thread: threading.Thread | None = None
        self.closed = False

    def post(self, work: Callable[[], object]) -> None:
        self._letters.put(work)
        with suppress(OSError):
            self._bell.send(b"!")

    def call(self, work: Callable[[], T]) -> T:
        """Once the thread has ended nothing changes any more, and the caller does the work itself."""
        if self.closed or threading.current_thread() is self.thread:
            return work()
        return self.wait(lambda: (work(),), None)[0]  # type: ignore[index]

    def wait(self, check: Callable[[], T | None], timeout: float | None) -> T | None:
        """The first result of `check` that is not None. It is tried after each pass. None at the timeout."""
        reply: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        deadline, wanted = float("inf") if timeout is None else time.monotonic() + timeout, True

        def attempt() -> bool:
            try:
                value = check() if wanted else None
                if value is None and wanted and time.monotonic() < deadline:
                    return False
                reply.put((value, None))
            except Exception as error:
                reply.put((None, error))
            return True

        self.post(lambda: attempt() or self._waiters.append(attempt))  # type: ignore[func-returns-value]
        try:
            while not self.closed or not reply.empty():
                with suppress(queue.Empty):
                    value, error = reply.get(timeout=0.05)
                    if error:
                        raise error
                    return value
            return check()
        finally:
            wanted = False

    def letters(self) -> list[Callable[[], object]]:
        return [self._letters.get() for _ in range(self._letters.qsize())]

    def wake_waiters(self) -> None:
        self._waiters = [attempt for attempt in self._waiters if not attempt()]

    def close(self) -> None:
        self.closed = True
        self._bell.close()
        self._ear.close()
