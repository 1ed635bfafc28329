"""Serves the status page and /metrics. They only read."""

import hmac
import json
import secrets
import socket
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs

from ..view.card import card
from ..wire.immutable import immutable
from ..wire.snapshot import Snapshot
from ..wire.threaded_server import ThreadedServer
from .metrics import exporters_of, metrics, ray_metrics

REQUEST_TIMEOUT_S = 10
_CONTENT_POLICY = "default-src 'none'; connect-src 'self'; style-src 'unsafe-inline'"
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


@immutable
class _Route:
    content_type: str
    render: Callable[[Snapshot, str], str]  # also takes the nonce that lets the page's script run


_ROUTES = {
    "/": _Route("text/html", lambda snapshot, nonce: _PAGE.format(card=card(snapshot), nonce=nonce)),
    "/card": _Route("text/html", lambda snapshot, _: card(snapshot)),
    "/status.json": _Route("application/json", lambda snapshot, _: json.dumps(snapshot.to_dict())),
    "/metrics": _Route("text/plain; version=0.0.4", lambda snapshot, _: metrics(snapshot)),
}
_RAY_METRICS_PATH = "/ray/metrics"


class StatusPage:
    """Serves snapshots on a listener, from its construction until `close`.

    Ray's token opens it. So does a token of its own, which goes in links because it cannot run code.
    """

    def __init__(
        self, listener: socket.socket, snapshot: Callable[[], Snapshot], own_token: str, ray_token: str | None
    ) -> None:
        self.snapshot = snapshot
        self.ray_token = ray_token
        self._tokens = [token.encode() for token in (own_token, ray_token) if token]
        self._server = ThreadedServer(listener, self._serve, "zoo_cluster-page")
        self._server.start()

    def admits(self, token: str) -> bool:
        given = token.encode(errors="replace")
        return any(hmac.compare_digest(given, known) for known in self._tokens)

    def close(self) -> None:
        self._server.close()

    def _serve(self, connection: socket.socket) -> None:
        _RequestHandler(connection, self)


class _RequestHandler(BaseHTTPRequestHandler):
    """Answers one connection, within its constructor."""

    timeout = REQUEST_TIMEOUT_S

    def __init__(self, connection: socket.socket, page: StatusPage) -> None:
        self._page = page
        self._nonce = secrets.token_hex(12)
        super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not any(self._page.admits(token) for token in self._given_tokens(query)):
            advice = "Open ctx.status_url, or send its token as a bearer token.\n"
            self._respond(HTTPStatus.UNAUTHORIZED, "text/plain", advice)
        elif path == _RAY_METRICS_PATH:
            self._respond_with_ray_metrics()
        elif path not in _ROUTES:
            paths = ", ".join([*_ROUTES, _RAY_METRICS_PATH])
            self._respond(HTTPStatus.NOT_FOUND, "text/plain", f"The pages are {paths}.\n")
        else:
            route = _ROUTES[path]
            self._respond(HTTPStatus.OK, route.content_type, route.render(self._page.snapshot(), self._nonce))

    def _respond_with_ray_metrics(self) -> None:
        exporters = exporters_of(self._page.snapshot())
        if exporters:
            self._respond(HTTPStatus.OK, "text/plain; version=0.0.4", ray_metrics(exporters, self._page.ray_token))
        else:
            advice = "No node exports Ray's metrics. They do on a running cluster that has include_webui=True.\n"
            self._respond(HTTPStatus.SERVICE_UNAVAILABLE, "text/plain", advice)

    def _given_tokens(self, query: str) -> list[str]:
        tokens = parse_qs(query).get("token", [])
        scheme, _, credentials = self.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            tokens.append(credentials.strip())
        return tokens

    def _respond(self, status: HTTPStatus, content_type: str, text: str) -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", f"{_CONTENT_POLICY}; script-src 'nonce-{self._nonce}'")
        self.send_header("Cache-Control", "no-store")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("X-Content-Type-Options", "nosniff")
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing, because a request's line holds the token."""
