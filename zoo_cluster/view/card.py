"""Renders a snapshot as HTML, for notebooks and the status page. It has no script, and all text in it is escaped."""

from collections.abc import Sequence
from html import escape

from ..wire.snapshot import DeadWorker, NodeStatus, Snapshot
from ..wire.states import NodeState
from ..wire.units import format_clock
from . import links
from .text import (
    CLIENT_COLUMNS,
    GROUP_COLUMNS,
    client_rows,
    describe_death,
    failures,
    group_rows,
    libraries,
    node_cells,
    node_columns,
    summary,
)

MAX_NODES = 200
MAX_EVENTS = 6
MAX_EVENT_CHARS = 300
_SPARKLINE_STEP_PX = 7
_SPARKLINE_HEIGHT_PX = 16
_CSS_CLASS_OF_STATE = {
    "RUNNING": "good",
    "FAILED": "bad",
    "LOST": "bad",
    "DEGRADED": "bad",
    "PROTECTED": "bad",
    "STOPPED": "off",
}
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
.zoo .death{border-left:3px solid #f85149;margin:10px 0 0;padding-left:10px}
.zoo pre{font-size:11px;margin:0;background:none;color:inherit;white-space:pre-wrap;overflow-wrap:anywhere}
.zoo svg{vertical-align:middle;margin-right:6px}
.zoo polyline{fill:none;stroke:#3b8eea;stroke-width:1.5;stroke-linejoin:round}
"""


def card(snapshot: Snapshot, waiting: str = "", status_url: str | None = None) -> str:
    """Returns the card. `waiting` says what a start is waiting for."""
    parts = [
        _heading(snapshot),
        *_paragraphs(snapshot, waiting),
        _links({"Ray dashboard": snapshot.dashboard_url, "Status page": status_url and links.for_browser(status_url)}),
        *map(_death, reversed(snapshot.dead_workers)),
        _text_table("groups", GROUP_COLUMNS, group_rows(snapshot)),
        _nodes_table(snapshot.nodes, node_columns(snapshot)),
        *(f'<p class="dim">{escape(line)}</p>' for line in libraries(snapshot)),
        _text_table("clients", CLIENT_COLUMNS, client_rows(snapshot)),
        _text_table("events", ("TIME", "RECENT EVENTS"), _event_rows(snapshot)),
    ]
    return f'<div class="zoo"><style>{STYLE}</style>{"".join(parts)}</div>'


def _heading(snapshot: Snapshot) -> str:
    name = f'<span class="dim">{escape(snapshot.name)} {escape(snapshot.id)}</span>'
    return f"<h3>Ray on Spark {_badge(snapshot.state)} {name}</h3>"


def _paragraphs(snapshot: Snapshot, waiting: str) -> list[str]:
    texts = [snapshot.reason, waiting, *failures(snapshot)]
    if snapshot.id:
        texts.insert(0, summary(snapshot))
    return [f"<p>{escape(text)}</p>" for text in texts if text]


def _links(urls_by_title: dict[str, str | None]) -> str:
    urls = {title: url for title, url in urls_by_title.items() if url}
    parts = [f'<a href="{escape(url)}" target="_blank">{title}</a>' for title, url in urls.items()]
    if advice := links.tunnel_advice(list(urls.values())):
        parts.append(f'<span class="dim">{escape(advice)}</span>')
    return f"<p>{' &middot; '.join(parts)}</p>" if parts else ""


def _death(worker: DeadWorker) -> str:
    lines = escape("\n".join(worker.last_lines))
    return f'<div class="death"><p>{escape(describe_death(worker))}</p><pre>{lines}</pre></div>'


def _badge(state: object) -> str:
    css_class = _CSS_CLASS_OF_STATE.get(str(state), "")
    return f'<span class="state {css_class}">{escape(str(state))}</span>'


def _nodes_table(nodes: list[NodeStatus], columns: list[str]) -> str:
    note = ""
    if len(nodes) > MAX_NODES:
        note = f'<p class="dim">{MAX_NODES} of {len(nodes)} nodes are shown, those in trouble first.</p>'
        nodes = sorted(nodes, key=lambda node: node.state == NodeState.RUNNING)[:MAX_NODES]
    return note + _table("nodes", columns, [_node_row(node, columns) for node in nodes])


def _node_row(node: NodeStatus, columns: list[str]) -> list[str]:
    cells = {column: escape(text) for column, text in node_cells(node).items()}
    cells["STATE"] = _badge(node.state)
    cells["LOAD"] = _sparkline(node) + cells["LOAD"]
    return [cells[column] for column in columns]


def _sparkline(node: NodeStatus) -> str:
    loads = [busy_cores for _, busy_cores in node.load]
    full_load = max(1.0, node.cpus, *loads)
    points = []
    for index, load in enumerate(loads):
        x = 1 + _SPARKLINE_STEP_PX * index
        y = 1 + _SPARKLINE_HEIGHT_PX * (1 - load / full_load)
        points.append(f"{x},{y:.1f}")
    return f'<svg width="66" height="18" role="img" aria-label="load"><polyline points="{" ".join(points)}"/></svg>'


def _event_rows(snapshot: Snapshot) -> list[list[str]]:
    newest_first = reversed(snapshot.recent_events[-MAX_EVENTS:])
    return [[format_clock(event.time), event.message[:MAX_EVENT_CHARS]] for event in newest_first]


def _text_table(css_class: str, columns: Sequence[str], rows: list[list[str]]) -> str:
    escaped_rows = [[escape(cell) for cell in row] for row in rows]
    return _table(css_class, columns, escaped_rows)


def _table(css_class: str, columns: Sequence[str], html_rows: list[list[str]]) -> str:
    if not html_rows:
        return ""
    head = _row("th", columns)
    body = "".join(_row("td", row) for row in html_rows)
    return f'<table class="{css_class}"><thead>{head}</thead><tbody>{body}</tbody></table>'


def _row(tag: str, cells: Sequence[str]) -> str:
    content = "".join(f"<{tag}>{cell}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"
