"""Has every node send its workers' last output to the drivers."""

from collections.abc import Callable

from ..wire.calls import Reply
from ..wire.messages.agent import FlushOutput
from ..wire.states import NodeState
from ..wire.views import NodeView
from .agent_links import AgentLinks

TIMEOUT_S = 0.25
_RUNS_WORKERS = (NodeState.RUNNING, NodeState.DRAINING)


def flush_output(nodes: list[NodeView], agents: AgentLinks, mark: str, respond: Callable[[int | None], None]) -> None:
    """Responds with the number of nodes that have flushed, or with None if one cannot. A silent one is left out."""
    node_ids = [node.id for node in nodes if node.state in _RUNS_WORKERS]
    replies: list[Reply] = []

    def respond_when_complete() -> None:
        if len(replies) == len(node_ids):
            results = [reply.result for reply in replies if reply.error is None]
            respond(len(results) if all(results) else None)

    def on_reply(reply: Reply) -> None:
        replies.append(reply)
        respond_when_complete()

    respond_when_complete()
    for node_id in node_ids:
        agents.call(node_id, FlushOutput(mark), TIMEOUT_S, on_reply)
