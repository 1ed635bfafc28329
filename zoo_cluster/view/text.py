"""Renders a snapshot as text."""

from collections.abc import Sequence

from ..wire.parsers import Range
from ..wire.snapshot import DeadWorker, NodeLibraries, NodeStatus, Snapshot
from ..wire.states import NodeState
from ..wire.units import format_clock, format_size, format_time

NODE_COLUMNS = ("RANK", "ROLE", "GROUP", "HOST", "STATE", "CPUS", "GPUS", "MEMORY", "STORE", "LOAD", "RESTARTS")
GROUP_COLUMNS = ("GROUP", "RUNNING", "WANTED", "MIN", "MAX", "CPUS EACH", "GPUS EACH")
CLIENT_COLUMNS = ("CLIENT", "SCRIPT", "ACTORS", "TIME")
MAX_FAILURES = 5
MAX_NAMED = 6
_NO_VALUE = "-"


def status_text(snapshot: Snapshot) -> str:
    """Returns the headline, the nodes, their failures and the clients, safe to print on a terminal."""
    heading = headline(snapshot)
    if snapshot.reason:
        heading += f"\n{snapshot.reason}"
    sections = [printable(heading, keep="\n")]
    if rows := group_rows(snapshot):
        sections.append(table(GROUP_COLUMNS, rows))
    if snapshot.nodes:
        columns = node_columns(snapshot)
        cells = map(node_cells, snapshot.nodes)
        sections.append(table(columns, [[each[column] for column in columns] for each in cells]))
    if library_lines := libraries(snapshot):
        sections.append("\n".join(printable(line) for line in library_lines))
    failure_lines = failures(snapshot)
    if failure_lines:
        sections.append("\n".join(printable(line) for line in failure_lines))
    if snapshot.dead_workers:
        sections.append("\n".join(printable(describe_death(worker)) for worker in snapshot.dead_workers))
    if snapshot.clients:
        sections.append(table(CLIENT_COLUMNS, client_rows(snapshot)))
    return "\n\n".join(sections)


def headline(snapshot: Snapshot) -> str:
    if not snapshot.id:
        return "No cluster is running."
    named = f"{snapshot.cluster_name} ({snapshot.id})" if snapshot.cluster_name else snapshot.id
    return f"Cluster {named} is {snapshot.state}: {summary(snapshot)}"


def summary(snapshot: Snapshot) -> str:
    running = sum(node.rank is not None and node.state == NodeState.RUNNING for node in snapshot.nodes)
    parts = [
        f"{running} of {Range(snapshot.min_nodes, snapshot.max_nodes)} nodes",
        f"{snapshot.used_cpus:g} CPUs used, {snapshot.vacant_cpus:g} vacant",
    ]
    if snapshot.address:
        parts.append(f"head at {snapshot.address}")
    if snapshot.isolated:
        parts.append(f"isolated: {' '.join(snapshot.isolated)}")
    parts.append(f"up {format_time(snapshot.uptime)}")
    return ", ".join(parts)


def failures(snapshot: Snapshot) -> list[str]:
    """Describes the first few failures that are known, and not yet acted on."""
    failed = [node for node in snapshot.nodes if node.failure]
    return [f"The {node.role} node on {node.host} has failed: {node.failure}" for node in failed[:MAX_FAILURES]]


def describe_death(worker: DeadWorker) -> str:
    return f"{format_clock(worker.time)} {worker.message}"


def libraries(snapshot: Snapshot) -> list[str]:
    """Says whose libraries the nodes run, in a line for all that run the same."""
    ranks: dict[str, list[str]] = {}
    for node in snapshot.nodes:
        if node.libraries and node.rank is not None:
            ranks.setdefault(describe_libraries(node.libraries), []).append(str(node.rank))
    if len(ranks) == 1:
        return [f"Every node runs {text}." for text in ranks]
    return [f"Rank {some(of_text)}: {text}." for text, of_text in list(ranks.items())[:MAX_NAMED]]


def describe_libraries(libraries: NodeLibraries) -> str:
    parts = [f"the {libraries.environment}'s libraries"]
    for title, versions in (("unlike the driver", libraries.differing), ("copied so far", libraries.copied)):
        if versions:
            parts.append(f"{title}: {some([f'{name} {version}'.strip() for name, version in versions.items()])}")
    return "; ".join(parts)


def some(names: list[str]) -> str:
    more = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more} more" if more > 0 else "")


def group_rows(snapshot: Snapshot) -> list[list[str]]:
    """Returns, for each group, a text for each of GROUP_COLUMNS. The headline says it all for a single group."""
    if len(snapshot.groups) <= 1:
        return []
    rows = []
    for group in snapshot.groups:
        numbers = (group.running_nodes, group.wanted_nodes, group.min_nodes, group.max_nodes, group.cpus, group.gpus)
        rows.append([group.name, *map(str, numbers)])
    return rows


def node_columns(snapshot: Snapshot) -> list[str]:
    return [column for column in NODE_COLUMNS if column != "GROUP" or len(snapshot.groups) > 1]


def node_cells(node: NodeStatus) -> dict[str, str]:
    """Returns a text for each of NODE_COLUMNS."""
    rank = _NO_VALUE if node.rank is None else str(node.rank)
    gpus = f"{node.used_gpus:g}/{len(node.gpus)}" if node.gpus else _NO_VALUE
    load = f"{node.load[-1][1]:.2f}" if node.load else _NO_VALUE
    cells = [
        rank,
        node.role,
        node.group or _NO_VALUE,
        node.host,
        str(node.state),
        f"{node.used_cpus:g}/{node.cpus:g}",
        gpus,
        f"{format_size(node.used_memory)} of {format_size(node.memory)}",
        f"{format_size(node.used_object_store)} of {format_size(node.object_store)}",
        load,
        str(node.restarts),
    ]
    return dict(zip(NODE_COLUMNS, cells, strict=True))


def client_rows(snapshot: Snapshot) -> list[list[str]]:
    """Returns, for each client, a text for each of CLIENT_COLUMNS."""
    return [
        [f"{client.host} (pid {client.pid})", client.script, str(client.actors), format_time(client.elapsed)]
        for client in snapshot.clients
    ]


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligns the rows under their headings."""
    all_rows = [list(columns)]
    for row in rows:
        all_rows.append([printable(cell) for cell in row])
    widths = [max(len(cell) for cell in column) for column in zip(*all_rows, strict=True)]
    lines = []
    for cells in all_rows:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def printable(text: str, keep: str = "") -> str:
    """Escapes control characters but those in `keep`, so that a name or a log line cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)
