"""Answers a client's request for a node's logs: from its agent if that answers, and else from the cache."""

from collections.abc import Callable
from functools import partial

from ..wire.calls import Reply
from ..wire.errors import ClusterError
from ..wire.messages.agent import ReadLogs
from ..wire.messages.client import GetLogs, LogPage
from ..wire.states import NodeState
from ..wire.views import NodeView
from .agent_links import AgentLinks
from .core.queries import Queries
from .node_log_cache import Files, NodeLogCache

READ_TIMEOUT_S = 3.0
Respond = Callable[[LogPage | ClusterError], None]


class LogReader:
    """Never waits: `read` responds later, when the agent has."""

    def __init__(self, query: Queries, agents: AgentLinks, cache: NodeLogCache, redact: Callable[[str], str]) -> None:
        self._query = query
        self._agents = agents
        self._cache = cache
        self._redact = redact

    def read(self, request: GetLogs, respond: Respond) -> None:
        node = None if request.previous else self._find_node(request.node)
        if node is None or node.state is NodeState.SUSPECT or request.cached:
            respond(self._from_cache(request, node))
            return
        question = ReadLogs(request.cursors.get(_cursor_key(node), {}))
        on_reply = partial(self._on_reply, request, node, question, respond)
        self._agents.call(node.id, question, READ_TIMEOUT_S, on_reply)

    def _find_node(self, name: int | str) -> NodeView | None:
        for node in self._query.nodes():
            short_name = "driver" if node.executor is None else node.rank
            if name in (node.id, short_name):
                return node
        return None

    def _on_reply(self, request: GetLogs, node: NodeView, question: ReadLogs, respond: Respond, reply: Reply) -> None:
        if reply.error is not None:
            respond(self._from_cache(request, node))
            return
        chunk = reply.result_of(question)
        files = {name: self._redact(text) for name, text in chunk.files.items()}
        respond(LogPage(files, {_cursor_key(node): chunk.offsets}))

    def _from_cache(self, request: GetLogs, node: NodeView | None) -> LogPage | ClusterError:
        if request.cursors:  # a follower has seen what there is
            return LogPage({}, request.cursors)
        files = self._cached_files(request, node)
        if files is not None:
            return LogPage(files, {"cache": {}})
        if request.previous:
            return ClusterError(f"No node of rank {request.node!r} has failed.")
        ranks = sorted(each.rank for each in self._query.nodes() if each.rank is not None)
        return ClusterError(f"No node has or had rank {request.node!r}. The ranks are {ranks}, and 'driver'.")

    def _cached_files(self, request: GetLogs, node: NodeView | None) -> Files | None:
        if request.previous:
            return self._cache.at_last_failure(request.node)
        if node:
            return self._cache.files_of(node.id)
        return self._cache.find(request.node)


def _cursor_key(node: NodeView) -> str:
    """Each start of Ray has new log files."""
    return f"{node.id}/{node.epoch}"
