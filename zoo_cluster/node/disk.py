"""The agent's use of the disk: the threads that touch it, and the log files that they read and trim.

The agent's loop never touches the disk. If that stalled, the controller would hear nothing, and give up a node whose
tasks may be running well.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ..wire.event_loop import EventLoop
from ..wire.immutable import immutable
from ..wire.messages.agent import LogChunk
from ..wire.worker import Worker
from .linux.node_dir import NodeDir

Result = TypeVar("Result")
MAX_BACKLOG = 4

OUTPUT = "node.log"
EXPLAIN_FAILURES = (OUTPUT, "raylet.err", "gcs_server.err", "raylet.out", "gcs_server.out")
MAX_OUTPUT_BYTES = 4 * 2**20
MAX_FOLDER_BYTES = 512 * 2**20
MAX_FILES = 4000


class DiskWorker(Worker):
    """A Worker whose results come back on the loop."""

    def __init__(self, loop: EventLoop, name: str) -> None:
        super().__init__(name)
        self._loop = loop

    @property
    def is_behind(self) -> bool:
        """Periodic work is left out meanwhile, so that it does not pile up behind a stalled disk."""
        return self.backlog >= MAX_BACKLOG

    def call(
        self,
        work: Callable[[], Result],
        on_result: Callable[[Result], object],
        on_error: Callable[[OSError], object] = lambda error: None,
    ) -> None:
        def run() -> None:
            try:
                result = work()
            except OSError as error:
                self._loop.post(partial(on_error, error))
            else:
                self._loop.post(partial(on_result, result))

        self.submit(run)


class Disk:
    """Has two threads, so that the removal of a large tree delays neither a log nor a start."""

    def __init__(self, loop: EventLoop) -> None:
        self.files = DiskWorker(loop, "zoo_cluster-files")  # small reads, writes and renames
        self.cleaner = DiskWorker(loop, "zoo_cluster-cleaner")  # removals
        self.files.start()
        self.cleaner.start()

    def log(self, text: str) -> None:
        """Adds a line to the node's output."""

        def write() -> None:
            with suppress(OSError):  # a full disk is reported elsewhere
                print(f"zoo_cluster: {text}", flush=True)

        self.files.submit(write)


# The logs.


@immutable
class ReadLimit:
    """How much one read may return, and from which files."""

    bytes_per_file: int
    bytes_in_all: int
    name_prefixes: tuple[str, ...] = ("",)


@immutable
class _LogFile:
    name: str
    path: str
    size: int
    modified_at: float


class Logs:
    """The agent's output and Ray's log folder. Every method touches the disk, so call it on a `DiskWorker`."""

    def __init__(self, node_dir: NodeDir) -> None:
        self._output = node_dir.file(OUTPUT)
        self._ray_folder = node_dir.file("ray/session_latest/logs")

    def read(self, offsets: dict[str, int], limit: ReadLimit) -> LogChunk:
        """Returns the end of what each file has beyond its offset, and the offsets for the next call."""
        texts = {}
        new_offsets = dict(offsets)
        bytes_left = limit.bytes_in_all
        for file in self._list_files():
            offset = offsets.get(file.name, 0)
            if file.size == offset or bytes_left <= 0 or not file.name.startswith(limit.name_prefixes):
                continue
            if file.size < offset:  # it was rotated or trimmed
                offset = 0
            start = max(offset, file.size - min(limit.bytes_per_file, bytes_left))
            with suppress(OSError), open(file.path, "rb") as stream:
                data = os.pread(stream.fileno(), file.size - start, start)
                gap = "[...]\n" if start > offset else ""
                texts[file.name] = gap + data.decode(errors="replace")
                new_offsets[file.name] = file.size
                bytes_left -= len(data) + len(file.name)
        return LogChunk(texts, new_offsets)

    def trim(self) -> None:
        """Bounds the logs' size. Ray rotates each file, but keeps those of every worker that ever ran."""
        self._trim_output()
        total_bytes = 0
        for index, file in enumerate(self._list_files()):
            total_bytes += file.size
            is_over_limit = total_bytes > MAX_FOLDER_BYTES or index > MAX_FILES
            if is_over_limit and _writer_has_ended(file.name):
                with suppress(OSError):
                    os.unlink(file.path)

    def _trim_output(self) -> None:
        """Cuts the file in place, because its writers keep it open."""
        with suppress(OSError), open(self._output, "r+b") as file:
            if os.fstat(file.fileno()).st_size > MAX_OUTPUT_BYTES:
                file.seek(-MAX_OUTPUT_BYTES // 4, os.SEEK_END)
                tail = file.read()
                file.truncate(0)
                os.pwrite(file.fileno(), tail, 0)

    def _list_files(self) -> list[_LogFile]:
        """Returns those that explain a failure first, then the newest."""
        paths = {OUTPUT: self._output}
        for folder in (self._ray_folder, os.path.join(self._ray_folder, "old")):
            with suppress(OSError):
                paths |= {entry.name: entry.path for entry in os.scandir(folder) if entry.is_file()}
        files = []
        for name, path in paths.items():
            with suppress(OSError):
                status = os.stat(path)
                files.append(_LogFile(name, path, status.st_size, status.st_mtime))
        return sorted(files, key=_importance)


def _importance(file: _LogFile) -> tuple[int, float]:
    if file.name in EXPLAIN_FAILURES:
        return EXPLAIN_FAILURES.index(file.name), 0
    return len(EXPLAIN_FAILURES), -file.modified_at


def _writer_has_ended(file_name: str) -> bool:
    """Reads the pid from a name like worker-ID-JOB-PID.out or python-core-worker-ID_PID.log."""
    stem = file_name.partition(".")[0]
    pid = stem.replace("_", "-").rpartition("-")[2]
    return pid.isdigit() and not os.path.exists(f"/proc/{pid}")
