"""The controller's clients: the owner, attached programs and the command line."""

from ..wire.calls import Reply
from ..wire.connection import Connection
from ..wire.messages.client import Notice, RayletLost, RayletReady


class Client:
    """Where one client's replies and notices go. Sending never blocks."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def deliver(self, message: Reply | Notice) -> None:
        try:
            self._connection.send(message)
        except ValueError as too_large:
            if not isinstance(message, Reply):
                raise
            self._connection.send(Reply.failure(message.id, too_large))


class Subscribers:
    """The clients that get notices."""

    def __init__(self) -> None:
        self._own_node_ids: dict[Client, str | None] = {}  # None: it uses the driver's node

    def add(self, client: Client, own_node_id: str | None = None) -> None:
        self._own_node_ids[client] = own_node_id

    def discard(self, client: Client) -> None:
        self._own_node_ids.pop(client, None)

    def notify(self, notice: Notice, client_node_id: str | None = None) -> None:
        """News of a raylet goes only to those who use it."""
        is_for_all = not isinstance(notice, (RayletReady, RayletLost))
        for client, own_node_id in list(self._own_node_ids.items()):
            if is_for_all or own_node_id == client_node_id:
                client.deliver(notice)
