"""The nodes' output, as the controller serves it: from an agent if that answers, and else from a cache.

Agents send the ends of their log files all along, and a longer tail after a failure, so that there is something to
show when a host has vanished. All of this runs on the controller's thread, and never waits for an agent.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ..wire.calls import Reply
from ..wire.errors import ClusterError
from ..wire.messages.agent import FlushOutput, ReadLogs
from ..wire.messages.client import GetLogs, LogPage
from ..wire.messages.owner import KeptLogs
from ..wire.states import NodeState
from ..wire.views import NodeView
from .core.queries import Queries
from .event_log import LogFolder
from .links import AgentLinks

MAX_FILE_CHARS = 32 * 2**10
MAX_NODE_CHARS = 192 * 2**10
MAX_ENDED_NODES = 64
READ_TIMEOUT_S = 3.0
FLUSH_TIMEOUT_S = 1.0  # a busy node's last prints are lost after this, and a silent node delays a stop by it
_RUNS_WORKERS = (NodeState.RUNNING, NodeState.DRAINING)
Respond = Callable[[LogPage | ClusterError], None]
Files = dict[str, str]
NodeName = int | str | None  # a rank, "driver", or a node's id


@dataclass
class _Entry:
    node: NodeView
    files: Files = field(default_factory=dict)  # the newest and the most telling come last, and stay longest


def short_name(node: NodeView) -> NodeName:
    """Returns what users call a node: its rank, "driver" or "client"."""
    if node.is_client:
        return "client"
    if node.executor is None:
        return "driver"
    return node.last_rank


class NodeLogCache:
    """Holds a bounded tail of each log file in memory, and copies complete tails to the run's folder."""

    def __init__(self, folder: LogFolder | None, redact: Callable[[str], str]) -> None:
        self._folder = folder
        self._redact = redact
        self._entries: dict[str, _Entry] = {}
        self._failures: dict[NodeName, Files] = {}  # by short name, and by id
        self._ended_ids: list[str] = []
        self._last_failed_id: str | None = None

    def add(self, node: NodeView, files: Files, *, complete: bool) -> None:
        files = {name: self._redact(text) for name, text in files.items()}
        kept = self._entry_of(node).files
        for name, text in reversed(files.items()):
            earlier_text = kept.pop(name, "")
            if not complete:
                text = earlier_text + text
            kept[name] = text[-MAX_FILE_CHARS:]
        while sum(len(text) for text in kept.values()) > MAX_NODE_CHARS:
            del kept[next(iter(kept))]
        if complete:
            self._copy_to_folder(node, files, overwrite=True)

    def note_failure(self, node: NodeView) -> None:
        files = self.files_of(node.id)
        self._failures[short_name(node)] = files
        self._failures[node.id] = files
        self._last_failed_id = node.id

    def note_end(self, node: NodeView) -> None:
        entry = self._entry_of(node)
        del self._entries[node.id]
        self._entries[node.id] = entry  # last, so that `find` takes it for the newest of its rank
        self._ended_ids.append(node.id)
        if len(self._ended_ids) > MAX_ENDED_NODES:
            oldest_id = self._ended_ids.pop(0)
            self._failures.pop(oldest_id, None)
            self._entries.pop(oldest_id, None)
        self._copy_to_folder(node, self.files_of(node.id), overwrite=False)

    def files_of(self, node_id: str | None) -> Files:
        entry = self._entries.get(node_id or "")
        if entry is None:
            return {}
        return dict(reversed(entry.files.items()))

    def of_last_failed_node(self) -> Files:
        return self.files_of(self._last_failed_id)

    def at_last_failure(self, name: NodeName) -> Files | None:
        return self._failures.get(name)

    def find(self, name: NodeName) -> Files | None:
        """Returns the files of the newest node that had this name."""
        for entry in reversed(self._entries.values()):
            if name in (short_name(entry.node), entry.node.id):
                return self.files_of(entry.node.id)
        return None

    def keepsakes(self) -> list[KeptLogs]:
        """Returns all that `find` and `at_last_failure` can give, oldest first."""
        kept = []
        for node_id, entry in self._entries.items():
            names = [name for name in (short_name(entry.node), node_id) if name is not None]
            kept.append(KeptLogs(names, previous=False, files=self.files_of(node_id)))
        for name, files in self._failures.items():
            if name is not None:
                kept.append(KeptLogs([name], previous=True, files=files))
        return kept

    def _entry_of(self, node: NodeView) -> _Entry:
        entry = self._entries.setdefault(node.id, _Entry(node))
        entry.node = node
        return entry

    def _copy_to_folder(self, node: NodeView, files: Files, *, overwrite: bool) -> None:
        if self._folder:
            subfolder = os.path.join(f"node-{short_name(node)}-{node.id}", f"start-{node.epoch}")
            self._folder.write_node_logs(subfolder, files, overwrite=overwrite)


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
        advice = f"The ranks are {ranks}, and 'driver'. A worker is found by its task or its actor."
        return ClusterError(f"No node has or had rank {request.node!r}. {advice}")

    def _cached_files(self, request: GetLogs, node: NodeView | None) -> Files | None:
        if request.previous:
            return self._cache.at_last_failure(request.node)
        if node:
            return self._cache.files_of(node.id)
        return self._cache.find(request.node)


def _cursor_key(node: NodeView) -> str:
    """Each start of Ray has new log files."""
    return f"{node.id}/{node.epoch}"


def flush_output(nodes: list[NodeView], agents: AgentLinks, mark: str, respond: Callable[[int | None], None]) -> None:
    """Has every node send its workers' last output to the drivers.

    Responds with the number of nodes that have, or with None if one cannot. A silent one is left out.
    """
    node_ids = [node.id for node in nodes if node.state in _RUNS_WORKERS]

    def on_replies(replies: dict[str, Reply]) -> None:
        results = [reply.result for reply in replies.values() if reply.error is None]
        respond(len(results) if all(results) else None)

    agents.call_each(node_ids, FlushOutput(mark), FLUSH_TIMEOUT_S, on_replies)
