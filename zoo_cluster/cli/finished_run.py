"""Reads what a cluster has left in its `log_dir`."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from ..controller.event_log import EVENTS_FILE, RUN_FILE, WORKERS_FILE
from ..node.linux import node_dir
from ..wire import codec, workers
from ..wire.errors import ClusterError, ConfigError
from ..wire.events import Event
from ..wire.immutable import immutable

_RUN_FOLDER = re.compile(r"\d{8}-\d{6}-(?P<id>[0-9a-f]+)")
_NODE_FOLDER = re.compile(r"node-(?P<rank>[^-]+)-(?P<id>.+?(?P<number>\d+))")
_START_FOLDER = re.compile(r"start-(?P<epoch>\d+)")


@immutable
class StoredEvents:
    events: list[Event]
    damaged_lines: list[str]  # each as "file, line N"


@immutable
class _Start:
    """One start of Ray on one node."""

    node_number: int
    epoch: int
    rank: str
    node_id: str
    folder: Path


def find(log_dir: str, cluster: str | None) -> Path:
    """Returns the newest run's folder, of those with this name or id. `log_dir` may also be that folder itself."""
    folder = Path(os.path.expanduser(log_dir))
    runs = [each for each in _children(folder) if _RUN_FOLDER.fullmatch(each.name)]
    if not runs and (folder / EVENTS_FILE).exists():
        runs = [folder]
    if not runs:
        raise ConfigError(f"{log_dir} holds no run. Give a cluster's log_dir, or one run's folder in it.")
    wanted = (cluster or "").strip().lower()
    named = [run for run in runs if _name_of(run) == wanted]
    matches = named or [run for run in runs if _id_of(run).startswith(wanted)]
    if not matches:
        known = ", ".join(dict.fromkeys(_name_of(run) or _id_of(run) for run in runs))
        raise ConfigError(f"{log_dir} holds no run of a cluster {wanted!r}. It has: {known}.")
    return matches[-1]


def read_events(run: Path) -> StoredEvents:
    """A line may be cut short, as by a power cut. The others are still worth reading."""
    stored = StoredEvents([], [])
    paths = _rotated(run / EVENTS_FILE)
    if not paths:
        raise ClusterError(f"{run} has no {EVENTS_FILE}: its cluster never began to start.")
    for path in paths:
        for number, line in enumerate(_read(path).split("\n"), 1):
            if not line.strip():
                continue
            if event := _parse_event(line):
                stored.events.append(event)
            else:
                stored.damaged_lines.append(f"{path}, line {number}")
    return stored


def read_workers(run: Path) -> list[workers.WorkerRecord]:
    records = []
    for path in _rotated(run / WORKERS_FILE):
        for line in _read(path).split("\n"):
            with suppress(ValueError, AttributeError, RecursionError, codec.ProtocolError):  # it is cut short
                stored = json.loads(line)
                if stored.get("version") == workers.FORMAT_VERSION:
                    records.append(codec.from_plain(workers.WorkerRecord, stored))
    return records


def read_logs(run: Path, node: str, previous: bool) -> dict[str, str]:
    """Returns the files of the last start of this rank or node, or with `previous` of the one before."""
    all_starts = _starts_in(run)
    starts = [start for start in all_starts if node in (start.rank, start.node_id)]
    if not starts:
        ranks = ", ".join(sorted({start.rank for start in all_starts})) or "none"
        raise ClusterError(f"{run} has no logs of rank {node!r}. It has: {ranks}.")
    if previous and len(starts) == 1:
        raise ClusterError(f"{run} has only one start of rank {node!r}. Leave out --previous.")
    start = starts[-2] if previous else starts[-1]
    return {str(path.relative_to(run)): _read(path) for path in _children(start.folder) if path.is_file()}


def _rotated(path: Path) -> list[Path]:
    """Returns those of a file and its predecessor that exist, the older first."""
    return [each for each in (Path(f"{path}.1"), path) if each.exists()]


def _parse_event(line: str) -> Event | None:
    with suppress(ValueError, TypeError, KeyError, AttributeError, OverflowError, OSError, RecursionError):
        event = Event.from_dict(json.loads(line))
        str(event)  # raises unless its time is one
        return event
    return None


def _starts_in(run: Path) -> list[_Start]:
    starts = []
    for node_folder in _children(run):
        node = _NODE_FOLDER.fullmatch(node_folder.name)
        if node is None or not node_folder.is_dir():
            continue
        for folder in _children(node_folder):
            if start := _START_FOLDER.fullmatch(folder.name):
                starts.append(_Start(int(node["number"]), int(start["epoch"]), node["rank"], node["id"], folder))
    return sorted(starts, key=lambda start: (start.node_number, start.epoch))


def _id_of(run: Path) -> str:
    match = _RUN_FOLDER.fullmatch(run.resolve().name)
    return match["id"] if match else ""


def _name_of(run: Path) -> str | None:
    record = node_dir.read_record(str(run / RUN_FILE)) or {}
    name = record.get("name")
    return name if isinstance(name, str) else None


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise ConfigError(f"cannot read {folder} ({error.strerror})") from None


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ClusterError(f"cannot read {path} ({error.strerror})") from None
