"""A node's log files, as users get them."""

import re

Files = dict[str, str]
MAX_LINE_CHARS = 400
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
