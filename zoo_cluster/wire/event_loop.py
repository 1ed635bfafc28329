"""Waits for many sockets, for timers, and for work that other threads post.

The controller, each agent and each port's server run one. Their state belongs to that one thread, so it needs no lock.
"""

import heapq
import itertools
import queue
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from .immutable import immutable

Callback = Callable[[], object]


class File(Protocol):
    def fileno(self) -> int: ...


@immutable
class _Watch:
    on_ready: Callback
    mask: int


class EventLoop:
    """All but `post` belongs to the one thread that calls `run_once`.

    This is not asyncio, whose import would add to every node's start and memory.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watches: dict[int, _Watch] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._timer_ids = itertools.count()
        self._posted: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        self._wake_writer, self._wake_reader = socket.socketpair()
        self._wake_writer.setblocking(False)
        self.watch(self._wake_reader, lambda: self._wake_reader.recv(4096))

    def watch(self, file: File, on_ready: Callback, *, read: bool = True, write: bool = False) -> None:
        """Calls `on_ready` whenever the file can be read or written, as asked, or has failed."""
        descriptor = file.fileno()
        mask = select.EPOLLIN if read else 0
        if write:
            mask |= select.EPOLLOUT
        earlier = self._watches.get(descriptor)
        if earlier is None:
            self._epoll.register(descriptor, mask)
        elif earlier.mask != mask:
            self._epoll.modify(descriptor, mask)
        elif earlier.on_ready == on_ready:
            return
        self._watches[descriptor] = _Watch(on_ready, mask)

    def forget(self, file: File) -> None:
        """Stops watching a file. Call this before it is closed."""
        if self._watches.pop(file.fileno(), None):
            self._epoll.unregister(file.fileno())

    def call_later(self, delay_s: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._timer_ids), callback))

    def post(self, callback: Callback) -> None:
        """Runs `callback` on the loop's thread. It takes no lock, so any thread or signal handler may call it."""
        self._posted.put(callback)
        with suppress(OSError):  # the loop is awake already, or closed
            self._wake_writer.send(b"!")

    def run_once(self, timeout_s: float) -> None:
        """Waits until something is due, and runs it. If a callback raises, the rest are run by the next call."""
        if not self._posted.empty():
            timeout_s = 0
        if self._timers:
            timeout_s = min(timeout_s, self._timers[0][0] - time.monotonic())
        polled = self._epoll.poll(max(0, timeout_s))
        ready = [(descriptor, self._watches[descriptor]) for descriptor, _ in polled]
        for descriptor, watch in ready:
            # An earlier callback may have closed this file, and its number may be in use again.
            if self._watches.get(descriptor) is watch:
                watch.on_ready()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            _, _, callback = heapq.heappop(self._timers)
            callback()
        for _ in range(self._posted.qsize()):
            self._posted.get()()

    def close(self) -> None:
        self._watches.clear()
        self._timers.clear()
        self._epoll.close()
        self._wake_writer.close()
        self._wake_reader.close()
