"""Serves the clients that call from other processes: the command line, and attach()."""

from functools import partial

from ..wire import codec, network
from ..wire.calls import Call, Reply
from ..wire.codec import Plain
from ..wire.connection import Connection
from ..wire.messages.client import Notice
from .requests import RequestHandler


class _RemoteClient:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def deliver(self, message: Reply | Notice) -> None:
        try:
            self._connection.send(message)
        except ValueError as too_large:
            if not isinstance(message, Reply):
                raise
            self._connection.send(Reply.failure(message.id, too_large))


class ControlServer:
    """Passes each connection's calls to the same handler that serves this process."""

    def __init__(self, requests: RequestHandler, lease_ttl: float) -> None:
        self._requests = requests
        self._lease_ttl = lease_ttl

    def greet(self, connection: Connection, first_call: Call) -> None:
        client = _RemoteClient(connection)
        if not network.is_loopback(connection.channel.socket.getsockname()[0].removeprefix("::ffff:")):
            network.keep_alive(connection.channel.socket, self._lease_ttl)  # its host may vanish without a word
        connection.on_message = partial(self._on_message, client)
        connection.on_close = partial(self._requests.forget, client)
        self._requests.handle(client, first_call)

    def _on_message(self, client: _RemoteClient, encoded: Plain) -> None:
        self._requests.handle(client, codec.decode(Call, encoded))
