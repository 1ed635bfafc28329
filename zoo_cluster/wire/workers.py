"""What is known of a Ray worker, and how to find the one that a user asks for.

Agents, the controller, the owner after a stop, and the reader of a `log_dir` all hold such records, and all search them
with `WorkerQuery.best`. `node/worker_journal.py` says where the records come from.
"""

import re
from collections.abc import Iterable
from dataclasses import field

from .errors import ClusterError
from .immutable import immutable

FORMAT_VERSION = 1  # of a line in `workers.jsonl`
TASK_ID_CHARS = 48  # an object's id begins with that of its task
TRAIN_WORKER = "RayTrainWorker-{rank}"  # our name for one, which has none in Ray
CONSTRUCTOR = ".__init__"
MAX_SUGGESTED_NAMES = 12


@immutable
class WorkerRecord:
    """One worker process. `ending` says how it ended, and is None while it runs. `died` means that nobody meant it to.

    `tasks` has the names of its recent tasks by id, the latest last. `time` is that of its end, or of its latest task.
    """

    id: str
    pid: int
    ip: str
    time: float
    node_id: str = ""
    host: str = ""
    rank: int | None = None
    tasks: dict[str, str] = field(default_factory=dict)
    actor_id: str | None = None
    actor_class: str | None = None
    actor_name: str | None = None
    ending: str | None = None
    died: bool = False
    stdout: str = ""
    stderr: str = ""

    def __str__(self) -> str:
        place = f"pid {self.pid} on {self.host}" + ("" if self.rank is None else f", rank {self.rank}")
        if self.actor_id:
            subject = f"The worker of actor {self.actor_name or self.actor_class} ({place})"
        else:
            subject = f"The worker whose last task was {next(reversed(self.tasks.values()), '?')} ({place})"
        return f"{subject} {self.ending or 'is running'}"


@immutable
class WorkerQuery:
    """Has one of these. With none, it asks for a worker that died in a task."""

    task: str | None = None  # a name or an id
    actor: str | None = None  # a name, a class or an id
    process: tuple[str, int] | None = None  # ip and pid
    has_ended: bool | None = None  # if the caller's error tells

    def matches(self, record: WorkerRecord) -> bool:
        if self.task is not None:
            has_id = self.task.lower()[:TASK_ID_CHARS] in record.tasks
            return has_id or any(_is_called(name, self.task) for name in record.tasks.values())
        if self.actor is not None:
            is_named = self.actor == record.actor_name or self.actor.lower() == record.actor_id
            return is_named or _is_called(record.actor_class, self.actor)
        if self.process is not None:
            return self.process == (record.ip, record.pid)
        return record.died and record.actor_id is None

    def best(self, records: Iterable[WorkerRecord]) -> WorkerRecord | None:
        """Returns the latest of those that have died, or else the latest."""
        matches = filter(self.matches, records)
        return max(matches, key=lambda each: (each.died and self.has_ended is not False, each.time), default=None)

    def find_in(self, records: list[WorkerRecord]) -> WorkerRecord:
        """Raises if none matches, and names some that would."""
        if record := self.best(records):
            return record
        newest_first = sorted(records, key=lambda record: -record.time)
        if self.task is not None:
            missing = f"No worker is known to have run a task {self.task!r} lately. If it has failed, try logs(error)."
            names = [name for record in newest_first for name in record.tasks.values()]
        elif self.actor is not None:
            missing = f"No worker of an actor {self.actor!r} is known."
            names = [record.actor_name or record.actor_class or "" for record in newest_first]
        else:
            raise ClusterError("That worker is not known. If its node was lost, see logs(rank, previous=True).")
        known = ", ".join(list(dict.fromkeys(filter(None, names)))[:MAX_SUGGESTED_NAMES])
        raise ClusterError(f"{missing} The latest are: {known or 'none'}.")


def _is_called(full_name: str | None, name: str) -> bool:
    """Ray puts a module or a class before a name, and Ray Data writes `Read->MapBatches(name)`."""
    return bool(name and full_name and re.search(rf"(?<!\w){re.escape(name)}(?!\w)", full_name))
