"""One run's folder under `log_dir`: its events, the nodes' logs and the heartbeat."""

import errno
import os
import re
import time
from collections.abc import Callable
from functools import partial

from ..wire.errors import ConfigError
from ..wire.events import Event
from .outlet import Outlet

EVENTS_FILE = "events.jsonl"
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
        line = event.to_json().encode() + b"\n"
        self._submit(partial(self._append_event, line), len(line))

    def write_node_logs(self, subfolder: str, files: dict[str, str], *, overwrite: bool) -> None:
        size = sum(len(text) for text in files.values())
        self._submit(partial(self._write_node_logs, subfolder, files, overwrite), size)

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

    def _append_event(self, line: bytes) -> None:
        path = os.path.join(self.path, EVENTS_FILE)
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
