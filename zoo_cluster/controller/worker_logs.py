"""The workers' last output, as the controller keeps and serves it. All of this runs on its thread, and never waits.

Agents send the records of their workers all along, so that there is something to show when a host has vanished.
A question goes to the agents as well, because theirs are fresher.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ..view.logs import last_lines
from ..wire.calls import Reply
from ..wire.errors import ClusterError
from ..wire.messages.agent import FindWorker
from ..wire.snapshot import DeadWorker
from ..wire.views import NodeView
from ..wire.workers import WorkerQuery, WorkerRecord
from .event_log import LogFolder
from .links import AgentLinks

MAX_RECORDS = 1000
MAX_DEATHS = 100  # kept apart, so that busy workers do not crowd them out
SHOWN_DEATHS = 3
FIND_TIMEOUT_S = 8.0  # longer than an agent waits to learn how a worker ended


class WorkerLogCache:
    """Holds the latest records. `log_dir` gets each death at once, and the others at the end."""

    def __init__(self, folder: LogFolder | None, redact: Callable[[str], str]) -> None:
        self._folder = folder
        self._redact = redact
        self._has_new_deaths = False
        self._records: dict[str, WorkerRecord] = {}  # by id, the last heard of last
        self._deaths: deque[WorkerRecord] = deque(maxlen=MAX_DEATHS)

    def add(self, node: NodeView, records: list[WorkerRecord]) -> None:
        for sent in records:
            if any(death.id == sent.id for death in self._deaths):
                continue
            record = self._placed_and_redacted(sent, node)
            earlier = self._records.pop(record.id, None)
            if earlier and not (record.stdout or record.stderr):  # a restart of its node has removed the files
                record = replace(record, stdout=earlier.stdout, stderr=earlier.stderr)
            if record.died:
                self._deaths.append(record)
                self._store(record)
                self._has_new_deaths = True
            else:
                self._records[record.id] = record
        while len(self._records) > MAX_RECORDS:
            del self._records[next(iter(self._records))]

    def take_new_deaths(self) -> bool:
        """Returns whether any worker has died since the last call."""
        has_any, self._has_new_deaths = self._has_new_deaths, False
        return has_any

    def note_end(self, node: NodeView) -> None:
        """A host that vanishes takes its workers along without a word."""
        for record in list(self._records.values()):
            if record.ending is None and record.node_id == node.id:
                self._records[record.id] = replace(record, ending="was lost with its node")

    def all(self) -> list[WorkerRecord]:
        return [*self._records.values(), *self._deaths]

    def recent_deaths(self) -> list[DeadWorker]:
        return [DeadWorker(each.time, str(each), last_lines(each)) for each in list(self._deaths)[-SHOWN_DEATHS:]]

    def find(
        self,
        query: WorkerQuery,
        nodes: list[NodeView],
        agents: AgentLinks,
        respond: Callable[[WorkerRecord | ClusterError], None],
    ) -> None:
        question = FindWorker(query)

        def on_replies(replies: dict[str, Reply]) -> None:
            for node in nodes:
                if replies[node.id].error is None:
                    self.add(node, replies[node.id].result_of(question))
            try:
                respond(query.find_in(self.all()))
            except ClusterError as error:
                respond(error)

        agents.call_each([node.id for node in nodes], question, FIND_TIMEOUT_S, on_replies)

    def store_the_rest(self) -> None:
        for record in self._records.values():
            self._store(record)

    def _store(self, record: WorkerRecord) -> None:
        if self._folder:
            self._folder.append_worker(record)

    def _placed_and_redacted(self, record: WorkerRecord, node: NodeView) -> WorkerRecord:
        return replace(
            record,
            node_id=node.id,
            host=node.host,
            rank=node.last_rank,
            ending=record.ending and self._redact(record.ending),
            stdout=self._redact(record.stdout),
            stderr=self._redact(record.stderr),
        )
