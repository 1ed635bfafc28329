"""The commands for a cluster that another process runs."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable

from ..model.errors import ClusterError
from ..model.events import Event
from ..model.settings import parse_value
from ..model.units import format_time
from ..system import home, registry
from ..view.status import Status, printable, table


def _status_of(entry: registry.Entry, timeout: float = 10) -> Status:
    return Status(**Status.fields_from(entry.call("status", timeout)))


def _repeat(entry: registry.Entry, show: Callable[[], None], again: bool) -> None:
    def show_now() -> None:
        show()
        sys.stdout.flush()

    show_now()
    if again:
        end = entry.await_end(show_now, 1)
        text = printable(f"Cluster {entry.id} has {'failed' if end['failed'] else 'stopped'}: {end['reason']}")
        if end["failed"]:
            raise ClusterError(text)
        print(text, file=sys.stderr)


def ls(options: Namespace) -> None:
    rows = []
    for entry in registry.running():
        row = {"id": entry.id, "pid": entry.pid, "state": "NO ANSWER", "nodes": None, "uptime": None, "name": ""}
        try:
            now = _status_of(entry, 2)
            row |= {"state": now.state.value, "nodes": now.membership.size, "uptime": now.uptime, "name": now.name}
        except registry.Gone:
            continue
        except ClusterError:
            pass
        rows.append(row)
    if options.json:
        print(json.dumps(rows))
        return
    for row in rows:
        row["uptime"] = format_time(row["uptime"]) if isinstance(row["uptime"], float) else None
    cells = [["-" if cell is None else str(cell) for cell in row.values()] for row in rows]
    print(table(("ID", "DRIVER", "STATE", "NODES", "UP", "APPLICATION"), cells))


def status(options: Namespace) -> None:
    entry = registry.find(options.cluster)
    clear = "\033[H\033[2J" if options.watch and sys.stdout.isatty() else ""

    def show() -> None:
        print(json.dumps(entry.call("status")) if options.json else f"{clear}{_status_of(entry)}")

    _repeat(entry, show, options.watch)


def events(options: Namespace) -> None:
    entry, count = registry.find(options.cluster), 0

    def show() -> None:
        nonlocal count
        news = entry.call("events", since=count)
        count = news["count"]
        for event in map(Event.from_dict, news["events"]):
            print(event.to_json() if options.json else printable(str(event)))

    _repeat(entry, show, options.follow)


def logs(options: Namespace) -> None:
    entry, word = registry.find(options.cluster), options.rank.strip().lower()
    rank = int(word) if word.isdecimal() else word
    cursors: dict[str, object] = {}

    def show() -> None:
        nonlocal cursors
        news = entry.call("logs", rank=rank, previous=options.previous, cursors=cursors)
        cursors = news["cursors"]
        for name, text in news["files"].items():
            print(printable(f"==> {name} <==\n{text.rstrip()}\n", keep="\n\t"))

    _repeat(entry, show, options.follow)


def scale(options: Namespace) -> None:
    nodes = parse_value("num_ray_nodes", options.nodes)
    entry = registry.find(options.cluster)
    entry.call("scale", nodes=str(nodes))
    print(f"Cluster {entry.id} scales to {nodes} nodes.")


def stop(options: Namespace) -> None:
    entry = registry.find(options.cluster)
    unreached = entry.call("stop", 60)
    print(f"Cluster {entry.id} has stopped.")
    if unreached:
        print(printable(f"No answer from {', '.join(unreached)}. Ray there ends by itself within lease_ttl."))


def sweep(options: Namespace) -> None:
    swept = home.sweep()
    print(f"Removed {len(swept.processes)} processes and {len(swept.folders)} folders of dead clusters.")
