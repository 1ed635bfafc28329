"""A snapshot as text."""

from collections.abc import Sequence

from ..model.snapshot import NodeStatus, Snapshot
from ..model.units import format_size, format_time

NODE_COLUMNS = ("RANK", "ROLE", "HOST", "STATE", "CPUS", "GPUS", "MEMORY", "STORE", "LOAD", "RESTARTS")
CLIENT_COLUMNS = ("CLIENT", "SCRIPT", "ACTORS", "TIME")


class Status(Snapshot):
    """The cluster at one moment. It prints as a table, shows as a card in a notebook, and has `to_dict()`."""

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Status":
        return cls(**vars(snapshot))

    def __repr__(self) -> str:
        parts = [printable(headline(self) + (self.reason and f"\n{self.reason}"), keep="\n")]
        if self.nodes:
            parts.append(table(NODE_COLUMNS, [node_cells(node) for node in self.nodes]))
        if found := failures(self):
            parts.append("\n".join(map(printable, found)))
        if self.clients:
            parts.append(table(CLIENT_COLUMNS, client_rows(self)))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        from .card import card

        return card(self)


def headline(snapshot: Snapshot) -> str:
    return (
        f"Cluster {snapshot.id} is {snapshot.state}: {summary(snapshot)}" if snapshot.id else "No cluster is running."
    )


def summary(snapshot: Snapshot) -> str:
    low, high = snapshot.min_nodes, snapshot.max_nodes
    running = sum(node.rank is not None and node.state == "RUNNING" for node in snapshot.nodes)
    parts = [
        f"{running} of {low if low == high else f'{low}:{high}'} nodes",
        f"{snapshot.used_cpus:g} CPUs used, {snapshot.vacant_cpus:g} vacant",
        snapshot.address and f"head at {snapshot.address}",
        snapshot.isolated and f"isolated: {' '.join(snapshot.isolated)}",
        f"up {format_time(snapshot.uptime)}",
    ]
    return ", ".join(str(part) for part in parts if part)


def failures(snapshot: Snapshot) -> list[str]:
    return [
        f"The {node.role} node on {node.host} has failed: {node.failure}" for node in snapshot.nodes if node.failure
    ][:5]


def node_cells(node: NodeStatus) -> list[str]:
    return [
        "-" if node.rank is None else str(node.rank),
        node.role,
        node.host,
        str(node.state),
        f"{node.used_cpus:g}/{node.cpus:g}",
        f"{node.used_gpus:g}/{len(node.gpus)}" if node.gpus else "-",
        f"{format_size(node.used_memory)} of {format_size(node.memory)}",
        f"{format_size(node.used_object_store)} of {format_size(node.object_store)}",
        f"{node.load[-1][1]:.2f}" if node.load else "-",
        str(node.restarts),
    ]


def client_rows(snapshot: Snapshot) -> list[list[str]]:
    return [[f"{c.host} (pid {c.pid})", c.script, str(c.actors), format_time(c.elapsed)] for c in snapshot.clients]


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [list(columns), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def printable(text: str, keep: str = "") -> str:
    """So that a host name, a path or a log line cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)
