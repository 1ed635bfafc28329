"""A node's log files and a worker's output, as users get them."""

import re
from typing import Any

from ..wire.workers import WorkerRecord

Files = dict[str, str]
MAX_LINE_CHARS = 400
SHOWN_STDOUT_LINES = 4
SHOWN_STDERR_LINES = 12
# Python's stack at a crash has the user's frames first, and ends with a long list of modules.
_BELOW_THE_TASK = re.compile(r"(?m)^  File .*, line \d+ in main_loop\n(  File .*\n)*|^Extension modules: .*")
_ERROR_LINE = re.compile(r"(?m)^\[[\d :,-]+ [EC] .*")  # of Ray's daemons: severity Error or Critical


class NodeLogs(str):
    """A node's logs as one text. `files` maps each file's name to its part."""

    files: Files

    def __new__(cls, files: Files) -> "NodeLogs":
        parts = [f"==> {name} <==\n{text.rstrip()}\n\n" for name, text in files.items()]
        logs = super().__new__(cls, "".join(parts))
        logs.files = files
        return logs

    def __getnewargs__(self) -> tuple[Files]:  # type: ignore[override]
        return (self.files,)


class WorkerLogs(str):
    """A worker's last output as one text, under a line that says where it ran and how it ended.

    `worker` has the parts, such as `host`, `pid`, `ending`, `stdout` and `stderr`.
    """

    worker: WorkerRecord

    def __new__(cls, worker: WorkerRecord) -> "WorkerLogs":
        outputs = {"stdout": worker.stdout, "stderr": worker.stderr}
        text = NodeLogs({name: output for name, output in outputs.items() if output})
        logs = super().__new__(cls, f"{str(worker).rstrip('.')}.\n\n{text or 'It has printed nothing.'}")
        logs.worker = worker
        return logs

    def __getnewargs__(self) -> tuple[WorkerRecord]:  # type: ignore[override]
        return (self.worker,)

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """A notebook shows it as it would be printed."""
        printer.text(str(self))


def last_lines(worker: WorkerRecord) -> list[str]:
    outputs = worker.stdout, _BELOW_THE_TASK.sub("", worker.stderr)
    stdout, stderr = ([line for line in text.splitlines() if line.strip()] for text in outputs)
    return [line[:MAX_LINE_CHARS] for line in stdout[-SHOWN_STDOUT_LINES:] + stderr[-SHOWN_STDERR_LINES:]]


def last_output(files: Files, lines_per_file: int = 15) -> str:
    """Returns what Ray's daemons said of their errors, and the end of the node's own output."""
    lines_by_file = {}
    for name in ("gcs_server.out", "raylet.out"):
        lines_by_file[name] = _ERROR_LINE.findall(files.get(name, ""))
    for name in ("raylet.err", "gcs_server.err", "node.log"):
        lines_by_file[name] = files.get(name, "").splitlines()
    shown = []
    for name, lines in lines_by_file.items():
        shown += [f"  {name}| {line[:MAX_LINE_CHARS]}" for line in lines[-lines_per_file:] if line]
    return "\n".join(shown)
