"""Where the controller's events go: a bounded list, from which the owner gets them, and the run's folder.

That folder lies under `log_dir`, and also gets the nodes' logs. It may be on a network disk that stalls, so a thread of
its own writes it. Up to 256 MiB wait for that thread, and more is dropped.
"""

import errno
import itertools
import json
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from ..wire import codec, workers
from ..wire.errors import ConfigError
from ..wire.events import MAX_KEPT_EVENTS, Event, EventKind
from ..wire.views import NodeView
from ..wire.worker import Outlet

MIN_SECRET_LENGTH = 8  # a shorter one would match ordinary words
EVENTS_FILE = "events.jsonl"
WORKERS_FILE = "workers.jsonl"
RUN_FILE = "run.json"  # of a cluster that has a name
MAX_EVENTS_FILE_BYTES = 16 * 2**20


def make_run_folder(log_dir: str, cluster_id: str) -> str:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{cluster_id}"
    path = os.path.join(os.path.abspath(os.path.expanduser(log_dir)), name)
    try:
        os.makedirs(path, 0o700)
    except OSError as error:
        raise ConfigError(f"log_dir: cannot make a folder in {log_dir} ({error.strerror}). Choose another.") from None
    return path


class LogFolder:
    """Writes without making its caller wait. The first write that fails or is dropped is kept in `first_error`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.first_error: OSError | None = None
        self._outlet = Outlet("zoo_cluster-log-dir")

    def start(self) -> None:
        self._outlet.start()

    def close(self) -> None:
        self._outlet.close()

    def append_event(self, event: Event) -> None:
        self._append(EVENTS_FILE, event.to_json())

    def append_worker(self, record: workers.WorkerRecord) -> None:
        self._append(WORKERS_FILE, json.dumps({"version": workers.FORMAT_VERSION, **codec.to_plain(record)}))

    def write_node_logs(self, subfolder: str, files: dict[str, str], *, overwrite: bool) -> None:
        size = sum(len(text) for text in files.values())
        self._submit(partial(self._write_node_logs, subfolder, files, overwrite), size)

    def _append(self, name: str, text: str) -> None:
        line = text.encode() + b"\n"
        self._submit(partial(self._append_line, name, line), len(line))

    def _submit(self, write: Callable[[], None], size: int) -> None:
        if not self._outlet.submit(partial(self._try, write), size):
            self._note_error(OSError("it has stalled, so events and logs are left out"))

    def _try(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            self._note_error(error)

    def _note_error(self, error: OSError) -> None:
        if self.first_error is None:
            self.first_error = error

    def _append_line(self, name: str, line: bytes) -> None:
        path = os.path.join(self.path, name)
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with open(descriptor, "wb", buffering=0) as file:
            size = os.fstat(descriptor).st_size
            if file.write(line) != len(line):
                file.truncate(size)  # half a line would spoil the next one too
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if size > MAX_EVENTS_FILE_BYTES:
            os.replace(path, f"{path}.1")

    def _write_node_logs(self, subfolder: str, files: dict[str, str], overwrite: bool) -> None:
        folder = os.path.join(self.path, subfolder)
        if not overwrite and os.path.isdir(folder):
            return
        os.makedirs(folder, 0o700, exist_ok=True)
        for name, text in files.items():
            safe_name = re.sub(r"[^\w.-]", "_", name)
            with open(os.path.join(folder, safe_name), "w", encoding="utf-8") as file:
                file.write(text)


class EventLog:
    """Records events with the secrets taken out. It never waits for a disk."""

    def __init__(self, folder: LogFolder | None, secrets: Iterable[str | None]) -> None:
        self._folder = folder
        # By line, because a secret may carry a key, and its line ends may be escaped where it is printed.
        lines = [line for secret in secrets if secret for line in secret.splitlines()]
        self._secrets = [line for line in lines if len(line) >= MIN_SECRET_LENGTH]
        self._events: deque[Event] = deque(maxlen=MAX_KEPT_EVENTS)
        self._folder_error_is_recorded = False
        self.count = 0

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    def record(
        self,
        kind: EventKind,
        message: str,
        node: NodeView | None = None,
        state: str | None = None,
        host: str | None = None,
    ) -> None:
        if node is None:
            event = Event(time.time(), kind, self.redact(message), state, host=host)
        else:
            event = Event(time.time(), kind, self.redact(message), state, node.id, node.last_rank, node.host)
        self._events.append(event)
        self.count += 1
        if self._folder:
            self._folder.append_event(event)

    def since(self, count: int) -> list[Event]:
        """Returns the events after the first `count`, as far as they are still kept."""
        wanted = max(0, self.count - count)
        newest_first = list(itertools.islice(reversed(self._events), wanted))
        return newest_first[::-1]

    def record_folder_error(self) -> None:
        """Makes one event of the first write under `log_dir` that failed."""
        if self._folder is None or self._folder_error_is_recorded:
            return
        error = self._folder.first_error
        if error is None:
            return
        self._folder_error_is_recorded = True
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        kind = EventKind.DISK_FULL if is_full else EventKind.WARNING
        self.record(kind, f"cannot write under log_dir: {error}")
