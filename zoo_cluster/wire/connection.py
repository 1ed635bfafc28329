"""A Channel that an event loop drives."""

import os
import weakref
from collections.abc import Callable

from . import codec
from .acceptor import hang_up
from .channel import Channel
from .codec import Message, Plain, ProtocolError
from .event_loop import EventLoop

MAX_UNSENT_BYTES = 64 * 2**20  # a peer that lets more pile up does not read, and is dropped
_open_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def _close_inherited_channels() -> None:
    """A forked child's copies would keep the connections open after its parent has died."""
    for channel in list(_open_channels):
        channel.close()


os.register_at_fork(after_in_child=_close_inherited_channels)


class Connection:
    """Calls `on_message` with each encoded message, and `on_close` when the peer has gone or broken the protocol.

    Whoever takes the connection over sets both. `close` calls neither.
    """

    def __init__(self, loop: EventLoop, channel: Channel) -> None:
        self.channel = channel
        self.on_message: Callable[[Plain], None] = lambda encoded: None
        self.on_close: Callable[[], None] = lambda: None
        self.closed = False
        self._loop = loop
        self._is_writing = bool(channel.wire.outgoing)
        loop.watch(channel.socket, self._on_ready, write=self._is_writing)
        _open_channels.add(channel)

    def send(self, message: Message) -> None:
        if not self.closed:
            self.channel.wire.send(codec.encode(message))
            self.channel.flush()
            self._update_watch()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.forget(self.channel.socket)
        hang_up(self.channel.socket)
        self.channel.close()

    def _update_watch(self) -> None:
        has_unsent_bytes = bool(self.channel.wire.outgoing)
        if has_unsent_bytes != self._is_writing:
            self._is_writing = has_unsent_bytes
            self._loop.watch(self.channel.socket, self._on_ready, write=has_unsent_bytes)

    def _on_ready(self) -> None:
        try:
            messages = self._exchange()
        except OSError:
            self._end()
            return
        try:
            for encoded in messages:
                if not self.closed:
                    self.on_message(encoded)
        except ProtocolError:
            self._end()

    def _exchange(self) -> list[Plain]:
        self.channel.flush()
        messages = self.channel.read()
        if len(self.channel.wire.outgoing) > MAX_UNSENT_BYTES:
            raise ConnectionError("the peer does not read")
        self._update_watch()
        return messages

    def _end(self) -> None:
        self.close()
        self.on_close()
