"""A small server with a thread for each link, which can be closed at once."""

import os
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

MOST_LINKS = 128
_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_copies() -> None:
    for listener in list(_open):
        listener.close()


os.register_at_fork(after_in_child=_close_copies)


class Acceptor:
    def __init__(self, listener: socket.socket, name: str) -> None:
        self._listener, self._name = listener, name
        self._links: dict[socket.socket, None] = {}  # oldest first
        self.port: int = listener.getsockname()[1]
        _open.add(listener)
        self._thread = threading.Thread(target=self._accept, name=name, daemon=True)
        self._thread.start()

    def attend(self, link: socket.socket) -> None:
        raise NotImplementedError

    def _accept(self) -> None:
        with suppress(OSError, RuntimeError), self._listener:
            while True:
                link = self._listener.accept()[0]
                _hang_up(list(self._links)[:-MOST_LINKS])
                self.spawn(link, self.attend)

    def spawn(self, link: socket.socket, work: Callable[[socket.socket], None]) -> None:
        def run() -> None:
            try:
                with suppress(OSError), link:
                    work(link)
            finally:
                del self._links[link]

        self._links[link] = None
        threading.Thread(target=run, name=self._name, daemon=True).start()

    def close(self) -> None:
        _hang_up([self._listener])
        self._thread.join(1)
        _hang_up(list(self._links))


def _hang_up(links: list[socket.socket]) -> None:
    for link in links:
        with suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
