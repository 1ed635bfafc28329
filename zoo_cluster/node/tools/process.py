"""The process of Ray's API server or of a dashboard agent: Ray's own script, forked, behind ports that the node holds.

A tool binds its usual port numbers, but on a loopback address. So the addresses that it publishes are the held ones.
Ray has no option for that, nor a sign that the tool is ready, so both come from wrappers of aiohttp and gRPC.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from importlib import import_module
from typing import Any

from .. import versions
from ..fork_request import ForkRequest, run_script
from ..ray import patches
from ..ray.options import flags_of
from ..ray.worker import reread_environment

PRIVATE_IP = "127.0.0.3"  # never a node's own address
READY = b"\n"

# Where the GCS keeps the agents' addresses.
NAMESPACE = b"dashboard"
AGENT_BY_ID_PREFIX = "DASHBOARD_AGENT_ADDR_NODE_ID_PREFIX:"
AGENT_BY_IP_PREFIX = "DASHBOARD_AGENT_ADDR_IP_PREFIX:"
WAKE_INTERVAL_S = 5.0
WAKE_TIMEOUT_S = 2.0

API_SERVER_SCRIPT = "dashboard.py"
_SHARED_FLAGS = (
    "--temp-dir",
    "--log-dir",
    "--session-dir",
    "--logging-rotate-bytes",
    "--logging-rotate-backup-count",
    "--gcs-address",
    "--cluster-id-hex",
    "--node-ip-address",
)
_RAYLET_PORT_PLACEHOLDER = "RAY_NODE_MANAGER_PORT_PLACEHOLDER"


# In the Ray runner. Both command lines derive from the one that Ray gives a raylet for its dashboard agent.


def dashboard_agent_argv(agent_command: list[str], raylet_port: int, http_port: int, grpc_port: int) -> list[str]:
    """Returns the script and its arguments for a full agent that exports no metrics."""
    words = agent_command[_script_index(agent_command) :]
    argv = [word.replace(_RAYLET_PORT_PLACEHOLDER, str(raylet_port)) for word in words if word != "--minimal"]
    return [*argv, f"--listen-port={http_port}", f"--grpc-port={grpc_port}", "--disable-metrics-collection"]


def api_server_argv(agent_command: list[str], host: str, port: int) -> list[str]:
    """Returns the script and its arguments."""
    flags = flags_of(agent_command)
    folder = os.path.dirname(agent_command[_script_index(agent_command)])
    return [
        os.path.join(folder, API_SERVER_SCRIPT),
        f"--host={host}",
        f"--port={port}",
        "--port-retries=0",
        *(f"{name}={flags[name]}" for name in _SHARED_FLAGS),
    ]


def _script_index(command: list[str]) -> int:
    return next(index for index, word in enumerate(command) if word.endswith(".py"))


# In the tool's process.


def run(request: ForkRequest) -> None:
    """Sends two lines on the link: its pid, and then READY or what keeps it from starting."""
    link = request.link
    os.setpgid(0, 0)
    link.sendall(b"%d\n" % os.getpid())
    os.environb.clear()
    os.environb.update(request.env)
    reread_environment()
    try:
        import_module("ray.dashboard.optional_deps")
    except ImportError as error:  # Ray would go on, and serve nothing
        cause = " ".join(str(error).split())
        link.sendall(f"an import fails ({cause}). {versions.dashboard_remedy()}\n".encode(errors="replace"))
        return
    if not patches.PRIVATE_TOOL_PORTS.available():
        link.sendall(f"{patches.PRIVATE_TOOL_PORTS.without}\n".encode())
        return
    if os.path.basename(request.argv[0]) == API_SERVER_SCRIPT:
        _adapt_api_server(link, os.environ["RAY_ADDRESS"])
    else:
        _adapt_agent(link)
        _appear_as_child_of(int(os.environ["RAY_RAYLET_PID"]))
    run_script(request.argv)


def _adapt_api_server(link: socket.socket, gcs_address: str) -> None:
    from aiohttp import web

    site_class = web.TCPSite
    runner_class = web.AppRunner
    waker = _AgentWaker(gcs_address)

    class PrivateSite(site_class):  # type: ignore[misc,valid-type]
        def __init__(self, runner: Any, host: str, port: int) -> None:
            super().__init__(runner, PRIVATE_IP, port)

        async def start(self) -> None:
            await super().start()
            link.sendall(READY)

    @web.middleware
    async def wake_agents(request: Any, handler: Any) -> Any:
        # The dashboard's tables of nodes and actors show what the agents measure, but never call them.
        if request.path.startswith(("/nodes", "/logical/actors")):
            waker.wake_all()
        return await handler(request)

    def runner_that_wakes_agents(app: Any, **keywords: Any) -> Any:
        app.middlewares.append(wake_agents)  # last, so after the check of the token
        return runner_class(app, **keywords)

    web.TCPSite = PrivateSite
    web.AppRunner = runner_that_wakes_agents


def _adapt_agent(link: socket.socket) -> None:
    from aiohttp import web
    from grpc.aio._server import Server  # type: ignore[import-untyped]

    site_class = web.TCPSite
    wait_for_termination = Server.wait_for_termination
    bound_ports: dict[str, int] = {}

    def private_site(runner: Any, host: str, port: int) -> Any:
        return site_class(runner, PRIVATE_IP, port, reuse_port=True)  # it asks twice, for two addresses

    def privately(add_port: Any) -> Any:
        def add_private_port(server: Any, address: str, *credentials: Any) -> Any:
            port = address.rpartition(":")[2]
            if port not in bound_ports:  # some releases ask twice here too
                bound_ports[port] = add_port(server, f"{PRIVATE_IP}:{port}", *credentials)
            return bound_ports[port]

        return add_private_port

    async def report_and_wait(server: Any) -> Any:
        # The agent listens earlier, but its gRPC services are registered only by now.
        link.sendall(READY)
        return await wait_for_termination(server)

    web.TCPSite = private_site
    Server.add_insecure_port = privately(Server.add_insecure_port)
    Server.add_secure_port = privately(Server.add_secure_port)
    Server.wait_for_termination = report_and_wait


def _appear_as_child_of(raylet_pid: int) -> None:
    """The agent takes its parent for the raylet."""
    import psutil  # Ray ships it

    parent_of = psutil.Process.parent

    def parent(process: Any) -> Any:
        if process.pid == os.getpid():
            return psutil.Process(raylet_pid)
        return parent_of(process)

    psutil.Process.parent = parent  # type: ignore[method-assign,assignment]


class _AgentWaker:
    """Starts the dashboard agents of all nodes, by sending a request to each one's port."""

    def __init__(self, gcs_address: str) -> None:
        self._gcs_address = gcs_address
        self._due = 0.0

    def wake_all(self) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + WAKE_INTERVAL_S
            threading.Thread(target=self._call_agents, daemon=True).start()

    def _call_agents(self) -> None:
        import ray

        gcs = ray._raylet.GcsClient(address=self._gcs_address)
        keys = gcs.internal_kv_keys(AGENT_BY_ID_PREFIX.encode(), NAMESPACE)
        for value in gcs.internal_kv_multi_get(keys, NAMESPACE).values():
            ip, http_port, _ = json.loads(value)
            with suppress(OSError), socket.create_connection((ip, http_port), WAKE_TIMEOUT_S) as connection:
                connection.sendall(b"GET /api/local_raylet_healthz HTTP/1.0\r\n\r\n")
