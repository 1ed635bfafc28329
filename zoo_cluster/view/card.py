"""A snapshot as HTML, for notebooks and the status page. It has no script, and all text in it is escaped."""

import time
from collections.abc import Iterable, Sequence
from html import escape

from ..model.snapshot import NodeStatus, Snapshot
from .status import CLIENT_COLUMNS, NODE_COLUMNS, client_rows, failures, node_cells, summary

MOST_NODES = 200
_TONES = {"RUNNING": "good", "FAILED": "bad", "LOST": "bad", "DEGRADED": "bad", "PROTECTED": "bad", "STOPPED": "off"}
# It takes the text colour of its surroundings, and tints with transparency, so that it suits any theme.
STYLE = """
.zoo{font:13px/1.5 system-ui,sans-serif;border:1px solid #8885;border-radius:8px;padding:12px 16px;overflow-x:auto}
.zoo h3{font-size:15px;margin:0 0 2px;color:inherit}
.zoo p{margin:2px 0;overflow-wrap:anywhere}
.zoo a{color:#3b8eea}
.zoo .dim{opacity:.7;font-weight:400}
.zoo table{border-collapse:collapse;margin:10px 0 0;width:100%;color:inherit;font-size:inherit;table-layout:auto}
.zoo table tr{background:none!important}
.zoo table th,.zoo table td{text-align:left;padding:3px 14px 3px 0;border:0;border-top:1px solid #8883}
.zoo table th{font-size:11px;letter-spacing:.04em;opacity:.7;border-top:0}
.zoo .nodes td{white-space:nowrap;font-variant-numeric:tabular-nums}
.zoo .state{border-radius:9px;padding:1px 8px;font-size:11px;font-weight:600;background:#e5a00d55}
.zoo .good{background:#2ea04355}.zoo .bad{background:#f8514966}.zoo .off{background:#8884}
.zoo svg{vertical-align:middle;margin-right:6px}
.zoo polyline{fill:none;stroke:#3b8eea;stroke-width:1.5;stroke-linejoin:round}
"""


def card(snapshot: Snapshot, waiting: str = "") -> str:
    name = f' <span class="dim">{escape(snapshot.name)} {escape(snapshot.id)}</span>'
    parts = [f"<h3>Ray on Spark {_badge(snapshot.state)}{name}</h3>"]
    parts += [
        f"<p>{escape(text)}</p>"
        for text in (snapshot.id and summary(snapshot), snapshot.reason, waiting, *failures(snapshot))
        if text
    ]
    if snapshot.dashboard_url:
        parts.append(f'<p><a href="{escape(snapshot.dashboard_url)}" target="_blank">Ray dashboard</a></p>')
    nodes = snapshot.nodes
    if len(nodes) > MOST_NODES:
        nodes = sorted(nodes, key=lambda node: node.state == "RUNNING")[:MOST_NODES]
        parts.append(
            f'<p class="dim">{MOST_NODES} of {len(snapshot.nodes)} nodes are shown, those in trouble first.</p>'
        )
    events = [
        (time.strftime("%H:%M:%S", time.localtime(e.time)), e.message[:300]) for e in snapshot.recent_events[::-1]
    ]
    parts += [
        _table("nodes", NODE_COLUMNS, [_node_row(node) for node in nodes]),
        _table("clients", CLIENT_COLUMNS, [map(escape, row) for row in client_rows(snapshot)]),
        _table("events", ("TIME", "RECENT EVENTS"), [map(escape, row) for row in events[:6]]),
    ]
    return f'<div class="zoo"><style>{STYLE}</style>{"".join(parts)}</div>'


def _badge(state: object) -> str:
    return f'<span class="state {_TONES.get(str(state), "")}">{escape(str(state))}</span>'


def _node_row(node: NodeStatus) -> list[str]:
    cells = dict(zip(NODE_COLUMNS, map(escape, node_cells(node)), strict=True))
    cells["STATE"], cells["LOAD"] = _badge(node.state), _sparkline(node) + cells["LOAD"]
    return list(cells.values())


def _sparkline(node: NodeStatus) -> str:
    top = max([1.0, node.cpus, *(value for _, value in node.load)])
    points = " ".join(f"{1 + 7 * index},{17 - 16 * value / top:.1f}" for index, (_, value) in enumerate(node.load))
    return f'<svg width="66" height="18" role="img" aria-label="load"><polyline points="{points}"/></svg>'


def _table(name: str, columns: Sequence[str], rows: Sequence[Iterable[str]]) -> str:
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table class="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>' if rows else ""
