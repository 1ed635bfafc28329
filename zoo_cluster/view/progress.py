"""Draws progress bars on stderr. Terminals and notebooks redraw a line at a carriage return."""

import sys
import time
from contextlib import suppress

from ..wire.messages.client import Copying
from ..wire.units import format_size
from .text import printable

BAR_CHARS = 30
SHOW_AFTER_S = 2.0
REDRAW_INTERVAL_S = 0.25


class ProgressBar:
    def __init__(self) -> None:
        self._width = 0

    def draw(self, done: int, total: int, text: str, is_over: bool) -> None:
        filled = BAR_CHARS * done // max(1, total)
        line = f"zoo_cluster: [{'#' * filled:-<{BAR_CHARS}}] {printable(text)}"
        padded = line.ljust(self._width)
        self._width = 0 if is_over else len(line)
        with suppress(OSError, ValueError, AttributeError):  # stderr is closed or missing
            print(f"\r{padded}", end="\n" if is_over else "", file=sys.stderr, flush=True)

    def show(self, copying: Copying) -> None:
        sizes = f"{format_size(copying.done)} of {format_size(copying.total)}"
        self.draw(copying.done, copying.total, f"{sizes} to the nodes: {copying.label}", copying.is_over)


class TaskBar:
    """Counts the tasks of one step, as a `with` block. A step that ends within SHOW_AFTER_S shows nothing."""

    def __init__(self, step: str) -> None:
        self._step = step
        self._bar = ProgressBar()
        self._draw_at = time.monotonic() + SHOW_AFTER_S
        self._counts = (0, 0)
        self._drawn: tuple[int, int] | None = None

    def __enter__(self) -> "TaskBar":
        return self

    def update(self, done: int, total: int) -> None:
        self._counts = done, total
        if total and self._counts != self._drawn and time.monotonic() >= self._draw_at:
            self._draw_at = time.monotonic() + REDRAW_INTERVAL_S
            self._draw(done, total, is_over=False)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        done, total = self._counts
        if self._drawn:
            self._draw(done if error_type else total, total, is_over=True)

    def _draw(self, done: int, total: int, is_over: bool) -> None:
        self._drawn = done, total
        self._bar.draw(done, total, f"{done} of {total} tasks to {self._step}", is_over)
