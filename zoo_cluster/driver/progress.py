"""Shows a user how far init() has come."""

import sys
from contextlib import suppress
from typing import Any

from ..view.card import card
from ..view.text import headline
from ..wire.snapshot import Snapshot


def say(text: str) -> None:
    """Writes a line to stderr, unless that is closed or missing."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"zoo_cluster: {text}\n")


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class StartDisplay:
    """Shows a card that updates itself in a notebook. Elsewhere it is silent, unless the start has to wait."""

    def __init__(self) -> None:
        self._in_notebook = _in_notebook()
        self._display: Any = None
        self._shown_states: object = None
        self._last_said = ""

    def __call__(self, snapshot: Snapshot, waiting: str) -> None:
        if self._in_notebook:
            self._update_card(snapshot, waiting)
        elif waiting and waiting != self._last_said:
            self._last_said = waiting
            say(waiting)

    def _update_card(self, snapshot: Snapshot, waiting: str) -> None:
        from IPython.display import display

        node_states = [(node.id, node.state) for node in snapshot.nodes]
        states = (snapshot.state, waiting, node_states)
        if states == self._shown_states:
            return
        self._shown_states = states
        content = {"text/html": card(snapshot, waiting), "text/plain": headline(snapshot)}
        if self._display is None:
            self._display = display(content, raw=True, display_id=True)
        else:
            self._display.update(content, raw=True)
