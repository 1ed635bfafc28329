"""The controller's clients: the owner, attached programs and the command line."""

from collections.abc import Callable

from ..wire.calls import Reply
from ..wire.connection import Connection
from ..wire.immutable import immutable
from ..wire.messages.client import ClientLeft, Notice, RayletLost, RayletReady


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


@immutable
class Subscription:
    own_node_id: str | None  # None: the client uses the driver's node
    block_prefix: str | None


class Subscribers:
    """The clients that get notices."""

    def __init__(self) -> None:
        self._subscriptions: dict[Client, Subscription] = {}
        self.on_notice: Callable[[Notice], None] = lambda notice: None  # for a listener in this process

    def add(self, client: Client, subscription: Subscription) -> None:
        self._subscriptions[client] = subscription

    def discard(self, client: Client) -> None:
        subscription = self._subscriptions.pop(client, None)
        if subscription and subscription.block_prefix:
            self.notify(ClientLeft(subscription.block_prefix))

    def notify(self, notice: Notice, client_node_id: str | None = None) -> None:
        """News of a raylet goes only to those who use it."""
        self.on_notice(notice)
        is_for_all = not isinstance(notice, (RayletReady, RayletLost))
        for client, subscription in list(self._subscriptions.items()):
            if is_for_all or subscription.own_node_id == client_node_id:
                client.deliver(notice)
