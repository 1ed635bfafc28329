"""Draws the progress of copies to the nodes on stderr. Terminals and notebooks redraw a line at a carriage return."""

import sys
from contextlib import suppress

from ..wire.messages.client import Copying
from ..wire.units import format_size
from .text import printable

BAR_CHARS = 30


class ProgressBar:
    def __init__(self) -> None:
        self._width = 0

    def show(self, copying: Copying) -> None:
        filled = BAR_CHARS * copying.done // max(1, copying.total)
        sizes = f"{format_size(copying.done)} of {format_size(copying.total)}"
        line = f"zoo_cluster: [{'#' * filled:-<{BAR_CHARS}}] {sizes} to the nodes: {printable(copying.label)}"
        padded = line.ljust(self._width)
        self._width = 0 if copying.is_over else len(line)
        with suppress(OSError, ValueError, AttributeError):  # stderr is closed or missing
            print(f"\r{padded}", end="\n" if copying.is_over else "", file=sys.stderr, flush=True)
