"""The threads that touch the disk for the agent. If its loop stalled, the controller would give up the node."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ..wire.event_loop import EventLoop
from ..wire.worker import Worker

Result = TypeVar("Result")
MAX_BACKLOG = 4


class DiskWorker(Worker):
    """A Worker whose results come back on the loop."""

    def __init__(self, loop: EventLoop, name: str) -> None:
        super().__init__(name)
        self._loop = loop

    @property
    def is_behind(self) -> bool:
        """Periodic work is left out meanwhile, so that it does not pile up behind a stalled disk."""
        return self.backlog >= MAX_BACKLOG

    def call(
        self,
        work: Callable[[], Result],
        on_result: Callable[[Result], object],
        on_error: Callable[[OSError], object] = lambda error: None,
    ) -> None:
        def run() -> None:
            try:
                result = work()
            except OSError as error:
                self._loop.post(partial(on_error, error))
            else:
                self._loop.post(partial(on_result, result))

        self.submit(run)


class Disk:
    """Has two threads, so that the removal of a large tree delays neither a log nor a start."""

    def __init__(self, loop: EventLoop) -> None:
        self.files = DiskWorker(loop, "zoo_cluster-files")  # small reads, writes and renames
        self.cleaner = DiskWorker(loop, "zoo_cluster-cleaner")  # removals
        self.files.start()
        self.cleaner.start()

    def log(self, text: str) -> None:
        """Adds a line to the node's output."""

        def write() -> None:
            with suppress(OSError):  # a full disk is reported elsewhere
                print(f"zoo_cluster: {text}", flush=True)

        self.files.submit(write)
