"""The status page and /metrics. They only read."""

import hmac
import json
import secrets
import socket
from collections.abc import Callable, Sequence
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs

from ..model.snapshot import Snapshot
from ..system import network
from ..system.acceptor import Acceptor
from .card import card
from .metrics import metrics

_POLICY = "default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'"
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><title>zoo_cluster</title>
<body style="margin:24px auto;padding:0 16px;max-width:1080px;font-family:system-ui,sans-serif">
<p id="gone" hidden>The cluster does not answer. This is how it was last seen.</p>
<main>{card}</main>
<script nonce="{nonce}">
async function refresh() {{
  const reply = await fetch("card" + location.search).catch(() => null);
  document.getElementById("gone").hidden = Boolean(reply && reply.ok);
  if (reply && reply.ok) document.querySelector("main").innerHTML = await reply.text();
}}
setInterval(refresh, 2000);
</script></html>
"""


class StatusPage(Acceptor):
    """Ray's token opens it. So does a token of its own, which goes in links because it cannot run code."""

    def __init__(self, listener: socket.socket, snapshot: Callable[[], Snapshot], tokens: Sequence[str]) -> None:
        self.snapshot, own = snapshot, secrets.token_urlsafe(24)
        self._tokens = [token.encode() for token in (own, *tokens)]
        ip, port = listener.getsockname()[:2]
        host = socket.gethostname() if ip in ("0.0.0.0", "::") else ip
        self.url = f"http://{network.join(host, port)}/?token={own}"
        super().__init__(listener, "zoo_cluster-page")

    def admits(self, token: str) -> bool:
        return any(hmac.compare_digest(token.encode(errors="replace"), known) for known in self._tokens)

    def attend(self, link: socket.socket) -> None:
        _Request(link, ("", 0), self)  # type: ignore[arg-type]


class _Request(BaseHTTPRequestHandler):
    server: Any
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        scheme, _, bearer = self.headers.get("Authorization", "").partition(" ")
        given = [*parse_qs(query).get("token", ()), bearer.strip() if scheme.lower() == "bearer" else ""]
        nonce = secrets.token_hex(12)
        views: dict[str, tuple[str, Callable[[Snapshot], str]]] = {
            "/": ("text/html", lambda snapshot: _PAGE.format(card=card(snapshot), nonce=nonce)),
            "/card": ("text/html", card),
            "/status.json": ("application/json", lambda snapshot: json.dumps(snapshot.to_dict())),
            "/metrics": ("text/plain; version=0.0.4", metrics),
        }
        if not any(map(self.server.admits, given)):
            code, kind, text = 401, "text/plain", "Open ctx.status_url, or send its token as a bearer token.\n"
        elif path not in views:
            code, kind, text = 404, "text/plain", f"The pages are {', '.join(views)}.\n"
        else:
            code, kind, text = 200, views[path][0], views[path][1](self.server.snapshot())
        body = text.encode(errors="replace")
        self.send_response(code)
        for name, value in {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Content-Security-Policy": f"{_POLICY}; script-src 'nonce-{nonce}'",
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
            **({"WWW-Authenticate": "Bearer"} if code == 401 else {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line holds the token."""
