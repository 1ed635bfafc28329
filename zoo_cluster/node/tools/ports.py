"""Holds the ports of Ray's tools, and publishes them in the GCS from the node's start on.

So callers find the tools as on any Ray cluster. A request starts its tool, and is then relayed to it.
"""

import hmac
import json
import os
import re
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qs, quote

from ...wire import network
from ...wire.relay import relay
from ...wire.threaded_server import ThreadedServer
from .. import memory
from ..ray import public_start
from ..ray.options import Options, flags_of
from . import process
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
            argv=process.dashboard_agent(self._agent_command, self._options["node-manager-port"], *ports),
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

    def offer_api_server(self) -> None:
        host = self._options["dashboard-host"]
        if host in _ALL_INTERFACES:  # that would take the port on PRIVATE_IP too
            host = self._surroundings.ip
        listener = _listen(host, self._options["dashboard-port"])
        port = listener.getsockname()[1]
        spec = ToolSpec(
            name="Ray's API server",
            argv=process.api_server(self._agent_command, host, port),
            env=public_start.dashboard_environment(self._surroundings.node_dir, os.environ),
            footprint=memory.API_SERVER,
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
        request = read_head(connection)
        if request:
            self._server.trust(connection)  # the tool checks the token
            self._answer(connection, request)

    def _answer(self, connection: socket.socket, request: RequestHead) -> None:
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

    def _answer(self, connection: socket.socket, request: RequestHead) -> None:
        actor_id = requested_actor(request.target)
        if actor_id is None or request.method != "GET" or self._tool.is_running or not _has_token(request):
            super()._answer(connection, request)
            return
        try:
            description = describe_actor(self._gcs, actor_id)
        except Exception as error:
            _refuse(connection, request, f"The GCS did not describe the actor: {type(error).__name__}: {error}")
        else:
            send_json(connection, HTTPStatus.OK, "OK", description)


def _listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=network.family(host))


def _has_token(request: RequestHead) -> bool:
    if os.environ["RAY_AUTH_MODE"] != "token":
        return True
    given = request.headers.get("authorization", "").encode("latin-1")
    return hmac.compare_digest(given, b"Bearer " + os.environb[b"RAY_AUTH_TOKEN"])


def _refuse(connection: socket.socket, request: RequestHead, message: str) -> None:
    if request.is_grpc:
        refuse_grpc(connection, request, message)
    else:
        # Ray's state client shows the body, and its job client the reason phrase.
        body = json.dumps({"result": False, "msg": message, "data": {}})
        send_json(connection, HTTPStatus.SERVICE_UNAVAILABLE, message, body)


# Answers `ray.util.state.get_actor` from the GCS, as Ray's API server would.
#
# Ray Train asks every second whether its controller lives. That alone is no reason to start the API server.


GCS_TIMEOUT_S = 5
_ID_FIELDS = ["actor_id", "owner_id", "job_id", "node_id", "placement_group_id"]
_ACTOR_ID = re.compile("[0-9a-f]{32}")
_TIMEOUTS = ("timeout", "server_timeout_multiplier")
_GET_BY_ID = {"filter_keys": ["actor_id"], "filter_predicates": ["="], "detail": ["True"]}


def requested_actor(target: str) -> str | None:
    """Returns the actor's id if `target` is the URL path and query that `get_actor` sends."""
    path, _, query = target.partition("?")
    parameters = parse_qs(query)
    for name in _TIMEOUTS:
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
        return await gcs_client.async_get_all_actor_info(ray.ActorID.from_hex(actor_id), timeout=GCS_TIMEOUT_S)

    actors = [protobuf_message_to_dict(message, _ID_FIELDS) for message in asyncio.run(ask()).values()]
    rows = [filter_fields(actor, ActorState, detail=True) for actor in actors]
    counts = dict.fromkeys(("total", "num_after_truncation", "num_filtered"), len(rows))
    return json.dumps({"result": True, "msg": "", "data": {"result": {**counts, "result": rows}}})


# Just enough HTTP and gRPC to answer on a port whose real server is not running.


MAX_HEAD_BYTES = 2**16
LINGER_S = 1.0

_GRPC_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct("!BHBBI")  # the length's high byte and low bytes, type, flags, stream
_HEADERS_FRAME = 1
_SETTINGS_FRAME = 4
_GOAWAY_FRAME = 7
_NO_ERROR = 0
_END_STREAM_AND_HEADERS = 5
_ACK = 1
_GRPC_UNAVAILABLE = "14"


@dataclass(frozen=True)
class RequestHead:
    """The start of an HTTP request. The preface of a gRPC connection reads as one whose method is PRI."""

    method: str
    target: str
    headers: dict[str, str]  # by lower-case name
    received: bytes  # all that was read, which may go beyond the head

    @property
    def is_grpc(self) -> bool:
        return self.method == "PRI"


def read_head(connection: socket.socket) -> RequestHead | None:
    """Returns None if the peer hangs up, or does not speak HTTP."""
    received = b""
    while b"\r\n\r\n" not in received:
        data = connection.recv(MAX_HEAD_BYTES)
        if not data or len(received) > MAX_HEAD_BYTES:
            return None
        received += data
    first_line, *lines = received.partition(b"\r\n\r\n")[0].decode("latin-1").split("\r\n")
    words = first_line.split(" ")
    if len(words) != 3 or not words[2].startswith("HTTP/"):
        return None
    headers = {}
    for line in lines:
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    return RequestHead(words[0], words[1], headers, received)


def send_json(connection: socket.socket, status: int, reason: str, body: str) -> None:
    """Answers an HTTP request, and ends the connection."""
    content = body.encode()
    head = (
        f"HTTP/1.1 {status:d} {' '.join(reason.split())}\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n"
        "Connection: close\r\n\r\n"
    )
    _send_last(connection, head.encode("ascii", "replace") + content)


def refuse_grpc(connection: socket.socket, head: RequestHead, message: str) -> None:
    """Fails the first call on a gRPC connection with UNAVAILABLE and `message`, and ends the connection."""
    connection.sendall(_frame(_SETTINGS_FRAME, 0, 0) + _frame(_SETTINGS_FRAME, _ACK, 0))
    stream = _first_call(connection, head.received)
    if stream is None:
        return
    headers = {
        ":status": "200",
        "content-type": "application/grpc",
        "grpc-status": _GRPC_UNAVAILABLE,
        "grpc-message": quote(message),
    }
    # GOAWAY comes first, so that the client's next call is made on a new connection.
    go_away = _frame(_GOAWAY_FRAME, 0, 0, struct.pack("!II", stream, _NO_ERROR))
    failure = _frame(_HEADERS_FRAME, _END_STREAM_AND_HEADERS, stream, _header_block(headers))
    _send_last(connection, go_away + failure)


def _send_last(connection: socket.socket, data: bytes) -> None:
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)
    # Closing with unread data would reset the connection, and the peer would lose the answer.
    connection.settimeout(LINGER_S)
    with suppress(TimeoutError):
        while connection.recv(MAX_HEAD_BYTES):
            pass


def _first_call(connection: socket.socket, received: bytes) -> int | None:
    """Reads HTTP/2 frames until one opens a stream, and returns that stream's number."""
    frame_start = len(_GRPC_PREFACE)
    while True:
        while len(received) >= frame_start + _FRAME.size:
            high, low, kind, _, stream = _FRAME.unpack_from(received, frame_start)
            if kind == _HEADERS_FRAME:
                return int(stream)
            frame_start += _FRAME.size + (high << 16) + low
        data = connection.recv(MAX_HEAD_BYTES)
        if not data or len(received) > MAX_HEAD_BYTES:
            return None
        received += data


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(0, len(payload), kind, flags, stream) + payload


def _header_block(headers: dict[str, str]) -> bytes:
    """Encodes headers as HPACK's plain literals, which need no table on either side."""
    return b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers.items())


def _literal(text: str) -> bytes:
    """Puts the length first, as HPACK's integer with a prefix of 7 bits."""
    if len(text) < 127:
        return bytes([len(text)]) + text.encode()
    length = [127]
    rest = len(text) - 127
    while rest >= 128:
        length.append(128 + rest % 128)
        rest //= 128
    return bytes([*length, rest]) + text.encode()
