"""The controller's links to Spark tasks, which offer executors and hold their slots."""

from functools import partial

from ..wire import codec
from ..wire.codec import Plain
from ..wire.connection import Connection
from ..wire.messages.task import AgentSpawned, StartAgent, TaskOffer
from ..wire.specs import NodeSpec
from .core.observations import Observations


class TaskLinks:
    """Keeps one connection for each request whose task has called."""

    def __init__(self, observe: Observations) -> None:
        self._observe = observe
        self._connections: dict[str, Connection] = {}

    @property
    def request_ids(self) -> set[str]:
        return set(self._connections)

    def greet(self, connection: Connection, offer: TaskOffer) -> None:
        request_id = offer.request_id
        if request_id in self._connections:  # a speculative copy
            connection.close()
            return
        self._connections[request_id] = connection
        connection.on_message = partial(self._on_message, request_id)
        connection.on_close = partial(self._on_close, request_id)
        self._observe.task_offered(offer)

    def assign(self, request_id: str, node: NodeSpec) -> None:
        if connection := self._connections.get(request_id):
            connection.send(StartAgent(node))

    def release(self, request_id: str) -> None:
        if connection := self._connections.pop(request_id, None):
            connection.close()

    def _on_message(self, request_id: str, encoded: Plain) -> None:
        spawned: AgentSpawned = codec.decode(AgentSpawned, encoded)
        self._observe.agent_spawned(request_id, spawned.error)

    def _on_close(self, request_id: str) -> None:
        del self._connections[request_id]
        self._observe.task_left(request_id)
