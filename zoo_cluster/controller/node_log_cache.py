"""The last output of each node, which the driver keeps for when the node is gone."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from ..wire.messages.launcher import KeptLogs
from ..wire.views import NodeView
from .log_folder import LogFolder

MAX_FILE_CHARS = 32 * 2**10
MAX_NODE_CHARS = 192 * 2**10
MAX_ENDED_NODES = 64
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
        kept = [
            KeptLogs(
                [name for name in (short_name(entry.node), node_id) if name is not None], False, self.files_of(node_id)
            )
            for node_id, entry in self._entries.items()
        ]
        return kept + [KeptLogs([name], True, files) for name, files in self._failures.items() if name is not None]

    def _entry_of(self, node: NodeView) -> _Entry:
        entry = self._entries.setdefault(node.id, _Entry(node))
        entry.node = node
        return entry

    def _copy_to_folder(self, node: NodeView, files: Files, *, overwrite: bool) -> None:
        if self._folder:
            subfolder = os.path.join(f"node-{short_name(node)}-{node.id}", f"start-{node.epoch}")
            self._folder.write_node_logs(subfolder, files, overwrite=overwrite)
