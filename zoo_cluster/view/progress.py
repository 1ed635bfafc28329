"""What a user sees while init() runs."""

import sys
from contextlib import suppress
from typing import Any

from ..model.snapshot import Snapshot
from .card import card
from .status import headline


def say(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"zoo_cluster: {text}\n")


class Progress:
    """A card that updates itself in a notebook. Elsewhere it is silent, unless the start has to wait."""

    def __init__(self) -> None:
        ipython = sys.modules.get("IPython")
        self._in_notebook = hasattr(ipython and ipython.get_ipython(), "kernel")
        self._display: Any = None
        self._shown: object = None
        self._said = ""

    def __call__(self, snapshot: Snapshot, waiting: str) -> None:
        if not self._in_notebook:
            if waiting and waiting != self._said:
                self._said = waiting
                say(waiting)
            return
        essence = snapshot.state, waiting, [(node.id, node.state) for node in snapshot.nodes]
        if essence != self._shown:
            from IPython.display import display

            self._shown, content = essence, {"text/html": card(snapshot, waiting), "text/plain": headline(snapshot)}
            if self._display is None:
                self._display = display(content, raw=True, display_id=True)
            else:
                self._display.update(content, raw=True)
