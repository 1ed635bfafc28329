"""The Ray runner holds the ports of Ray's tools, and publishes them in the GCS from the node's start on.

So callers find the tools as on any Ray cluster. The first request on a port has its tool forked, and each connection is
then relayed to it. The runner itself answers only `get_actor`, and a request for a tool that cannot start. That takes
just the head of an HTTP request, and no server of Ray's, which plain Ray would lack.
"""

import hmac
import json
import os
import re
import socket
import threading
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qs

from ...wire import network
from ...wire.immutable import immutable
from ...wire.relay import relay
from ...wire.threaded_server import ThreadedServer
from .. import memory
from ..ray import public_start
from ..ray.options import HIDDEN_API_HOST, Options, flags_of
from . import process
from .process import AGENT_BY_ID_PREFIX, AGENT_BY_IP_PREFIX, NAMESPACE, PRIVATE_IP
from .tool import Surroundings, Tool, ToolSpec, Unavailable

REQUEST_TIMEOUT_S = 30.0
GCS_TIMEOUT_S = 30
_API_SERVER_KEYS = ("dashboard", "webui:url")
_ALL_INTERFACES = ("0.0.0.0", "::")

LOOKUP_TIMEOUT_S = 5
_ID_FIELDS = ["actor_id", "owner_id", "job_id", "node_id", "placement_group_id"]
_ACTOR_ID = re.compile("[0-9a-f]{32}")
_TIMEOUT_PARAMETERS = ("timeout", "server_timeout_multiplier")
_GET_BY_ID = {"filter_keys": ["actor_id"], "filter_predicates": ["="], "detail": ["True"]}

MAX_HEAD_BYTES = 2**16
_TLS_HANDSHAKE = b"\x16"
LINGER_S = 1.0


@immutable
class RequestHead:
    """The start of an HTTP request. A gRPC connection, with or without TLS, reads as one whose method is PRI."""

    method: str
    target: str
    headers: dict[str, str]  # by lower-case name
    received: bytes  # all that was read, which may go beyond the head

    @property
    def is_grpc(self) -> bool:
        return self.method == "PRI"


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
            argv=process.dashboard_agent_argv(self._agent_command, self._options["node-manager-port"], *ports),
            env={**os.environ, "RAY_NODE_ID": ray_node_id, "RAY_RAYLET_PID": str(raylet_pid)},
            footprint=memory.DASHBOARD_AGENT,
            log_file="dashboard_agent.log",
            is_api_server=False,
        )
        tool = Tool(spec, self._surroundings)
        _HeldPort(http_listener, tool).start()
        _HeldPort(grpc_listener, tool).start()
        self._publish(AGENT_BY_ID_PREFIX + ray_node_id, json.dumps([ip, *ports]))
        self._publish(AGENT_BY_IP_PREFIX + ip, json.dumps([ray_node_id, *ports]))

    def offer_api_server(self, at_once: bool = False) -> None:
        """`at_once` also starts it, in the background. Callers wait for that as for any start."""
        host = self._options["dashboard-host"]
        if host in _ALL_INTERFACES:  # that would take the port on PRIVATE_IP too
            host = self._surroundings.ip
        listener = _listen(host, self._options["dashboard-port"])
        port = listener.getsockname()[1]
        spec = ToolSpec(
            name="Ray's API server",
            argv=process.api_server_argv(self._agent_command, host, port),
            env=public_start.dashboard_environment(self._surroundings.node_dir, os.environ),
            footprint=memory.API_SERVER,
            log_file="dashboard.log",
            is_api_server=True,
        )
        tool = Tool(spec, self._surroundings)
        _ApiServerPort(listener, tool, self._gcs).start()
        if at_once:
            threading.Thread(target=_start_unasked, args=[tool], daemon=True).start()
        for key in _API_SERVER_KEYS:
            self._publish(key, network.join(self._surroundings.ip if host == HIDDEN_API_HOST else host, port))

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
        request = read_head(connection)
        if request:
            self._server.trust(connection)  # the tool checks the token
            self._answer(connection, request)

    def _answer(self, connection: socket.socket, request: RequestHead) -> None:
        try:
            # A gRPC caller learns only that its connection was closed, so then the drivers print the reason.
            self._tool.ensure_running(tell_drivers=request.is_grpc)
        except Unavailable as error:
            if not request.is_grpc:
                _refuse(connection, str(error))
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

    def _answer(self, connection: socket.socket, request: RequestHead) -> None:
        actor_id = requested_actor(request.target)
        if actor_id is None or request.method != "GET" or self._tool.is_running or not _has_token(request):
            super()._answer(connection, request)
            return
        try:
            description = describe_actor(self._gcs, actor_id)
        except Exception as error:
            _refuse(connection, f"The GCS did not describe the actor: {type(error).__name__}: {error}")
        else:
            send_json(connection, HTTPStatus.OK, "OK", description)


def _start_unasked(tool: Tool) -> None:
    with suppress(Unavailable):  # the drivers print why
        tool.ensure_running(tell_drivers=True)


def _listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=network.family(host))


def _has_token(request: RequestHead) -> bool:
    if os.environ["RAY_AUTH_MODE"] != "token":
        return True
    given = request.headers.get("authorization", "").encode("latin-1")
    return hmac.compare_digest(given, b"Bearer " + os.environb[b"RAY_AUTH_TOKEN"])


# Just enough HTTP to answer while the real server does not run.


def read_head(connection: socket.socket) -> RequestHead | None:
    """Returns None if the peer hangs up, or does not speak HTTP."""
    received = b""
    while b"\r\n\r\n" not in received:
        data = connection.recv(MAX_HEAD_BYTES)
        if not data or len(received) > MAX_HEAD_BYTES:
            return None
        received += data
        if received.startswith(_TLS_HANDSHAKE):
            return RequestHead("PRI", "*", {}, received)
    first_line, *lines = received.partition(b"\r\n\r\n")[0].decode("latin-1").split("\r\n")
    words = first_line.split(" ")
    if len(words) != 3 or not words[2].startswith("HTTP/"):
        return None
    headers = {}
    for line in lines:
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    return RequestHead(words[0], words[1], headers, received)


def _refuse(connection: socket.socket, message: str) -> None:
    """Ray's state client shows the body, and its job client the reason phrase."""
    body = json.dumps({"result": False, "msg": message, "data": {}})
    send_json(connection, HTTPStatus.SERVICE_UNAVAILABLE, message, body)


def send_json(connection: socket.socket, status: int, reason: str, body: str) -> None:
    """Answers an HTTP request, and ends the connection."""
    content = body.encode()
    head = (
        f"HTTP/1.1 {status:d} {' '.join(reason.split())}\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n"
        "Connection: close\r\n\r\n"
    )
    connection.sendall(head.encode("ascii", "replace") + content)
    connection.shutdown(socket.SHUT_WR)
    # Closing with unread data would reset the connection, and the peer would lose the answer.
    connection.settimeout(LINGER_S)
    with suppress(TimeoutError):
        while connection.recv(MAX_HEAD_BYTES):
            pass


# Ray Train asks every second whether its controller lives. That alone is no reason to start the API server.


def requested_actor(target: str) -> str | None:
    """Returns the actor's id if `target` is the URL path and query that `get_actor` sends."""
    path, _, query = target.partition("?")
    parameters = parse_qs(query)
    for name in _TIMEOUT_PARAMETERS:
        parameters.pop(name, None)
    actor_ids = parameters.pop("filter_values", [])
    if path != "/api/v0/actors" or parameters != _GET_BY_ID or len(actor_ids) != 1:
        return None
    return actor_ids[0] if _ACTOR_ID.fullmatch(actor_ids[0]) else None


def describe_actor(gcs_client: Any, actor_id: str) -> str:
    """Returns the body of the answer. Its list is empty if there is no such actor."""
    import asyncio

    import ray
    from ray.util.state.common import ActorState, filter_fields, protobuf_message_to_dict

    async def ask() -> Any:
        return await gcs_client.async_get_all_actor_info(ray.ActorID.from_hex(actor_id), timeout=LOOKUP_TIMEOUT_S)

    actors = [protobuf_message_to_dict(message, _ID_FIELDS) for message in asyncio.run(ask()).values()]
    rows = [filter_fields(actor, ActorState, detail=True) for actor in actors]
    counts = dict.fromkeys(("total", "num_after_truncation", "num_filtered"), len(rows))
    return json.dumps({"result": True, "msg": "", "data": {"result": {**counts, "result": rows}}})
