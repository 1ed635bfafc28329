"""A small file for each worker, which tells whose log files are whose, and how that worker ended.

Ray names those files by an id that no user has seen. Its own records of tasks end with the GCS, and lack the last
second of a worker that crashed. So each process that knows a part appends it to `workers/PID`, as a line of JSON:

    the worker       who it is, and each task as it begins
    its reaper       the exit status
    the agent        that it killed the worker for its memory
    the Ray runner   whether Ray meant the worker to end, which only the GCS knows (`ray/post_mortem.py`)

The agent turns journals into `WorkerRecord`s, and removes a journal once it has sent its last.
"""

import json
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..wire.workers import CONSTRUCTOR, WorkerQuery, WorkerRecord
from .linux import procs
from .linux.node_dir import write_private

FOLDER_NAME = "workers"
KEPT_TASKS = 32  # a journal has a worker's last so many, and the last of each of so many names
MAX_NAME_CHARS = 200
TAIL_BYTES = 8 * 2**10  # of stdout, and of stderr
MAX_UNSENT_ENDINGS = 200
VERDICT_TIMEOUT_S = 6.0  # a busy host takes seconds to end a worker, and to tell the GCS
VERDICT_POLL_S = 0.02
_RAYS_MARKS = re.compile(r"(?m)^:(job_id|task_name|actor_name):.*\n")  # for its log monitor

Facts = dict[str, Any]  # all lines of a journal, merged


def folder_in(node_dir: str) -> str:
    return os.path.join(node_dir, FOLDER_NAME)


def path_of(node_dir: str, pid: int) -> str:
    return os.path.join(folder_in(node_dir), str(pid))


def journals_in(node_dir: str) -> dict[int, str]:
    """Returns their paths by pid."""
    with suppress(OSError):
        return {int(entry.name): entry.path for entry in os.scandir(folder_in(node_dir)) if entry.name.isdigit()}
    return {}


def append(node_dir: str, pid: int, **facts: object) -> None:
    """Does nothing for a process that has no journal, as one that has never run a task."""
    with suppress(OSError):
        descriptor = os.open(path_of(node_dir, pid), os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "wb", buffering=0) as file:
            file.write(_line(facts))


def read(path: str) -> Facts:
    """Returns nothing if it is gone. A line may be cut short, as by a full disk."""
    facts: Facts = {}
    tasks: dict[str, str] = {}
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError):
                facts |= json.loads(line)
                tasks |= facts.pop("tasks", {})
    return facts | {"tasks": tasks} if "id" in facts else {}


def _line(facts: Facts) -> bytes:
    return json.dumps(facts).encode() + b"\n"


class Journal:
    """A worker's own. It costs a task one small write. Any thread may call it, and it raises nothing."""

    def __init__(self, node_dir: str) -> None:
        self._node_dir = node_dir
        self._identity: Facts = {}
        self._tasks: dict[str, str] = {}
        self._descriptor: int | None = None
        self._lock = threading.Lock()

    def note_task(self, worker: Any, task_id: str, name: str) -> None:
        """`worker` is Ray's object for this process."""
        name = name[:MAX_NAME_CHARS]
        with self._lock, suppress(OSError):
            self._tasks[task_id] = name
            if self._descriptor is None or name.endswith(CONSTRUCTOR) or len(self._tasks) > 3 * KEPT_TASKS:
                self._rewrite(worker)
            else:
                os.write(self._descriptor, _line({"tasks": {task_id: name}, "time": time.time()}))

    def note_name(self, actor_name: str) -> None:
        with self._lock:
            self._identity["actor_name"] = actor_name
            append(self._node_dir, os.getpid(), actor_name=actor_name)

    def _rewrite(self, worker: Any) -> None:
        if "actor_id" not in self._identity:
            self._identity = _identity_of(worker)
        last_of_each_name = {name: task_id for task_id, name in self._tasks.items()}
        kept = {*list(self._tasks)[-KEPT_TASKS:], *list(last_of_each_name.values())[-KEPT_TASKS:]}
        self._tasks = {task_id: name for task_id, name in self._tasks.items() if task_id in kept}

        path = path_of(self._node_dir, os.getpid())
        with suppress(FileExistsError):
            os.mkdir(folder_in(self._node_dir))
        write_private(path, _line(self._identity | {"tasks": self._tasks, "time": time.time()}))
        replaced, self._descriptor = self._descriptor, os.open(path, os.O_WRONLY | os.O_APPEND)
        if replaced is not None:
            os.close(replaced)


def _identity_of(worker: Any) -> Facts:
    identity = {
        "id": worker.worker_id.hex(),
        "process": procs.identity(os.getpid()),
        "ip": worker.node_ip_address,
        "outputs": [worker.get_out_file_path(), worker.get_err_file_path()],
    }
    if not worker.actor_id.is_nil():
        identity["actor_id"] = worker.actor_id.hex()
        identity["actor_class"] = worker.current_task_function_name.removesuffix(CONSTRUCTOR)[:MAX_NAME_CHARS]
        identity["actor_name"] = worker.actor_name[:MAX_NAME_CHARS] or None
    return identity


class JournalReader:
    """The agent's side. Every method touches the disk, so call it on one `DiskWorker`."""

    def __init__(self, node_dir: str) -> None:
        self._node_dir = node_dir
        self._sent: dict[str, tuple[float, list[int]]] = {}  # by path: when, and the sizes of its files then

    def news(self, max_chars: int) -> list[WorkerRecord]:
        """Returns the records that have changed: deaths first, and then those that have waited longest."""
        journals = dict(self._read_all())
        self._sent = {path: sent for path, sent in self._sent.items() if path in journals}
        ended = [path for path, facts in journals.items() if "died" in facts]
        for path in sorted(ended, key=lambda path: _importance(journals[path]))[:-MAX_UNSENT_ENDINGS]:
            _remove(path)

        def urgency(path: str) -> tuple[bool, float]:
            return not journals[path].get("died"), self._sent.get(path, (0,))[0]

        records = []
        for path in sorted(journals, key=urgency):
            facts = journals[path]
            sizes = [_size_of(each) for each in (path, *facts["outputs"])]
            is_news = "died" in facts or sizes != self._sent.get(path, (0, None))[1]
            if max_chars <= 0 or not is_news:
                continue
            self._sent[path] = time.monotonic(), sizes
            records.append(_with_output(_record(facts), facts))
            max_chars -= len(repr(records[-1]))
            if "died" in facts:
                _remove(path)
        return records

    def last_words(self, max_chars: int) -> list[WorkerRecord]:
        """Returns the deaths and then the latest, as Ray ends on this node, and forgets them all."""
        journals = dict(self._read_all())
        records = []
        for facts in sorted(journals.values(), key=_importance, reverse=True):
            if max_chars > 0:
                records.append(_with_output(_record(facts, otherwise="ended with its node"), facts))
                max_chars -= len(repr(records[-1]))
        for path in journals:
            _remove(path)
        return records

    def find(self, query: WorkerQuery) -> list[WorkerRecord]:
        """Returns the best match, if any. A caller may have its error before the journal says how the worker ended."""
        deadline = time.monotonic() + VERDICT_TIMEOUT_S
        while True:
            journals = {facts["id"]: facts for _, facts in self._read_all()}
            best = query.best(map(_record, journals.values()))
            is_ending = query.has_ended and best and not best.ending  # Ray tells the caller before it exits
            if not (is_ending or any(map(awaits_verdict, journals.values()))) or time.monotonic() > deadline:
                return [_with_output(best, journals[best.id])] if best else []
            time.sleep(VERDICT_POLL_S)

    def _read_all(self) -> Iterator[tuple[str, Facts]]:
        for _, path in sorted(journals_in(self._node_dir).items()):
            if facts := read(path):
                yield path, facts


def awaits_verdict(facts: Facts) -> bool:
    return bool(facts) and "died" not in facts and not procs.is_alive(*facts["process"])


def _importance(facts: Facts) -> tuple[bool, float]:
    return facts.get("died", False), facts["time"]


def _record(facts: Facts, otherwise: str | None = None) -> WorkerRecord:
    return WorkerRecord(
        id=facts["id"],
        pid=facts["process"][0],
        ip=facts["ip"],
        time=facts["time"],
        tasks=facts["tasks"],
        actor_id=facts.get("actor_id"),
        actor_class=facts.get("actor_class"),
        actor_name=facts.get("actor_name"),
        ending=_ending(facts) or otherwise,
        died=facts.get("died", False),
    )


def _with_output(record: WorkerRecord, facts: Facts) -> WorkerRecord:
    stdout, stderr = map(_tail_of, facts["outputs"])
    return replace(record, stdout=stdout, stderr=stderr)


def _ending(facts: Facts) -> str | None:
    # A worker that has told Ray its reason is then ended by Ray, so its exit status means nothing.
    if "exit_code" in facts and facts.get("died", True) and not facts.get("rays_reason"):
        ending = procs.describe_exit(facts["exit_code"])
    elif "died" in facts:
        ending = "died" if facts["died"] else "was ended by Ray"
    else:
        return None
    reason = facts.get("agents_reason") or facts.get("rays_reason")
    return f"{ending}: {reason}" if reason else ending


def _tail_of(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:
        start = max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES)
        text = os.pread(file.fileno(), TAIL_BYTES, start).decode(errors="replace")
        return ("[...]\n" if start else "") + _RAYS_MARKS.sub("", text)
    return ""


def _size_of(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_size
    return 0


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
