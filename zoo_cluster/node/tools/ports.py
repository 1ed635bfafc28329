"""Holds the ports of Ray's tools, and publishes them in the GCS from the node's start on.

So callers find the tools as on any Ray cluster. A request starts its tool, and is then relayed to it.
"""

import hmac
import json
import os
import socket
from http import HTTPStatus
from typing import Any

from ...wire import network
from ...wire.relay import relay
from ...wire.threaded_server import ThreadedServer
from ..ray import public_start
from ..ray.options import Options
from ..ray.raylet_command import flags_of
from . import actor_lookup, commands, replies, tool_memory
from .process import AGENT_BY_ID_PREFIX, AGENT_BY_IP_PREFIX, NAMESPACE, PRIVATE_IP
from .tool import Surroundings, Tool, ToolSpec, Unavailable

REQUEST_TIMEOUT_S = 30.0
GCS_TIMEOUT_S = 30
_API_SERVER_KEYS = ("dashboard", "webui:url")
_ALL_INTERFACES = ("0.0.0.0", "::")


class ToolPorts:
    """The tools of one start of Ray. They end with the runner's other descendants."""

    def __init__(self, surroundings: Surroundings, options: Options, agent_command: list[str]) -> None:
        import ray

        self._surroundings = surroundings
        self._options = options
        self._agent_command = agent_command
        self._gcs = ray._raylet.GcsClient(address=flags_of(agent_command)["--gcs-address"])

    def offer_dashboard_agent(self, ray_node_id: str, raylet_pid: int) -> None:
        ip = self._surroundings.ip
        http_listener = _listen(ip, self._options["dashboard-agent-listen-port"])
        grpc_listener = _listen(ip, self._options["dashboard-agent-grpc-port"])
        ports = [http_listener.getsockname()[1], grpc_listener.getsockname()[1]]
        spec = ToolSpec(
            name="Ray's dashboard agent",
            argv=commands.dashboard_agent(self._agent_command, self._options["node-manager-port"], *ports),
            env={**os.environ, "RAY_NODE_ID": ray_node_id, "RAY_RAYLET_PID": str(raylet_pid)},
            footprint=tool_memory.DASHBOARD_AGENT,
            log_file="dashboard_agent.log",
            is_api_server=False,
        )
        tool = Tool(spec, self._surroundings)
        _HeldPort(http_listener, tool).start()
        _HeldPort(grpc_listener, tool).start()
        self._publish(AGENT_BY_ID_PREFIX + ray_node_id, json.dumps([ip, *ports]))
        self._publish(AGENT_BY_IP_PREFIX + ip, json.dumps([ray_node_id, *ports]))

    def offer_api_server(self) -> None:
        host = self._options["dashboard-host"]
        if host in _ALL_INTERFACES:  # that would take the port on PRIVATE_IP too
            host = self._surroundings.ip
        listener = _listen(host, self._options["dashboard-port"])
        port = listener.getsockname()[1]
        spec = ToolSpec(
            name="Ray's API server",
            argv=commands.api_server(self._agent_command, host, port),
            env=public_start.dashboard_environment(self._surroundings.node_dir, os.environ),
            footprint=tool_memory.API_SERVER,
            log_file="dashboard.log",
            is_api_server=True,
        )
        _ApiServerPort(listener, Tool(spec, self._surroundings), self._gcs).start()
        for key in _API_SERVER_KEYS:
            self._publish(key, network.join(host, port))

    def _publish(self, key: str, value: str) -> None:
        self._gcs.internal_kv_put(key.encode(), value.encode(), True, NAMESPACE, GCS_TIMEOUT_S)


class _HeldPort:
    """One port of a tool. A connection that sends no request starts nothing."""

    def __init__(self, listener: socket.socket, tool: Tool) -> None:
        self._tool = tool
        self._server = ThreadedServer(listener, self._serve, "zoo_cluster-tool")

    def start(self) -> None:
        self._server.start()

    def _serve(self, connection: socket.socket) -> None:
        connection.settimeout(REQUEST_TIMEOUT_S)
        request = replies.read_head(connection)
        if request:
            self._server.trust(connection)  # the tool checks the token
            self._answer(connection, request)

    def _answer(self, connection: socket.socket, request: replies.RequestHead) -> None:
        try:
            self._tool.ensure_running()
        except Unavailable as error:
            _refuse(connection, request, str(error))
            return
        connection.settimeout(None)
        with socket.create_connection((PRIVATE_IP, self._server.port)) as tool_connection:
            tool_connection.sendall(request.received)
            relay(connection, tool_connection)


class _ApiServerPort(_HeldPort):
    """Answers `get_actor` by itself for as long as the API server does not run."""

    def __init__(self, listener: socket.socket, tool: Tool, gcs_client: Any) -> None:
        super().__init__(listener, tool)
        self._gcs = gcs_client

    def _answer(self, connection: socket.socket, request: replies.RequestHead) -> None:
        actor_id = actor_lookup.requested_actor(request.target)
        if actor_id is None or request.method != "GET" or self._tool.is_running or not _has_token(request):
            super()._answer(connection, request)
            return
        try:
            description = actor_lookup.describe_actor(self._gcs, actor_id)
        except Exception as error:
            _refuse(connection, request, f"The GCS did not describe the actor: {type(error).__name__}: {error}")
        else:
            replies.send_json(connection, HTTPStatus.OK, "OK", description)


def _listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=network.family(host))


def _has_token(request: replies.RequestHead) -> bool:
    if os.environ["RAY_AUTH_MODE"] != "token":
        return True
    given = request.headers.get("authorization", "").encode("latin-1")
    return hmac.compare_digest(given, b"Bearer " + os.environb[b"RAY_AUTH_TOKEN"])


def _refuse(connection: socket.socket, request: replies.RequestHead, message: str) -> None:
    if request.is_grpc:
        replies.refuse_grpc(connection, request, message)
    else:
        # Ray's state client shows the body, and its job client the reason phrase.
        body = json.dumps({"result": False, "msg": message, "data": {}})
        replies.send_json(connection, HTTPStatus.SERVICE_UNAVAILABLE, message, body)
