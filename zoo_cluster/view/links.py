"""Makes the driver's loopback pages reachable for a browser on another machine.

A Jupyter server that has jupyter-server-proxy serves its host's ports under its own address. Without that, the way is
a tunnel, and users are shown the command for it.
"""

import functools
import getpass
import json
import os
import shlex
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..wire import network

PROBE_TIMEOUT_S = 1.0


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def for_browser(url: str) -> str:
    """Returns a loopback URL as a path on the Jupyter server, if that has the proxy."""
    parts = urlsplit(url)
    base = _base_with_proxy() if network.is_loopback(parts.hostname or "") else None
    if base is None:
        return url
    return f"{base.rstrip('/')}/proxy/{parts.port}/" + (f"?{parts.query}" if parts.query else "")


def tunnel_advice(urls: list[str]) -> str | None:
    """Returns how another machine reaches those of the URLs that are on this host's loopback."""
    local = [parts for parts in map(urlsplit, urls) if parts.hostname and network.is_loopback(parts.hostname)]
    if not local:
        return None
    login = socket.gethostname()
    with suppress(KeyError, OSError):  # a container's account may have no name
        login = f"{getpass.getuser()}@{login}"
    tunnels = [word for parts in local for word in ("-L", f"{parts.port}:{parts.netloc}")]
    return f"From another machine, first run: {shlex.join(['ssh', '-N', *tunnels, login])}"


def _base_with_proxy() -> str | None:
    server = _own_server()
    if server is None:
        return os.environ.get("JUPYTERHUB_SERVICE_PREFIX") or None  # it cannot be asked, and most hubs have the proxy
    token = os.environ.get("JUPYTERHUB_API_TOKEN") or server["token"]
    return str(server["base_url"]) if _has_proxy(server["url"], token) else None


def _own_server() -> dict[str, Any] | None:
    """Returns what the server that started this kernel has written about itself."""
    if in_notebook():
        with suppress(ImportError, KeyError, OSError, ValueError):
            from jupyter_core.paths import jupyter_runtime_dir

            record = Path(jupyter_runtime_dir(), f"jpserver-{os.environ['JPY_PARENT_PID']}.json")
            return dict(json.loads(record.read_bytes()))
    return None


@functools.cache
def _has_proxy(server_url: str, token: str) -> bool:
    from urllib import request

    probe = request.Request(f"{server_url}server-proxy/servers-info", headers={"Authorization": f"token {token}"})
    try:
        request.build_opener(request.ProxyHandler({})).open(probe, timeout=PROBE_TIMEOUT_S).close()
    except OSError:
        return False
    return True
