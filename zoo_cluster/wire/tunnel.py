"""Carries connections to the ports on a node's loopback, for those with the secret.

A tunnel enters by the port of the node's block store, so that it takes no further port of `port_range`.
"""

import socket
from contextlib import ExitStack

from .calls import Call, Reply
from .channel import Channel
from .messages.tunnel import READY, OpenTunnel
from .relay import relay

CONNECT_TIMEOUT_S = 10.0
REPLY_TIMEOUT_S = 30.0
LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")


def serve(channel: Channel, call_id: int, request: OpenTunnel) -> None:
    """The node's end, for a caller that has proved itself. It connects to nothing but its own loopback."""
    with _connect_to_loopback(request.port) as local:
        channel.send(Reply.success(call_id))
        if channel.socket.recv(len(READY)) == READY:
            relay(channel.socket, local)


def _connect_to_loopback(port: int) -> socket.socket:
    errors = []
    for address in LOOPBACK_ADDRESSES:
        try:
            return socket.create_connection((address, port), CONNECT_TIMEOUT_S)
        except OSError as error:
            errors.append(error.strerror or str(error))
    raise ConnectionError(f"nothing answers at port {port} of its loopback ({errors[0]})")


def open_tunnel(server: tuple[str, int], secret: str, port: int) -> socket.socket:
    """Returns a connection to that port on the server's loopback. Every failure is an OSError."""
    server_ip, server_port = server
    channel = Channel.connect([server_ip], server_port, secret, CONNECT_TIMEOUT_S)
    with ExitStack() as on_failure:
        on_failure.callback(channel.close)
        channel.send(Call.of(0, OpenTunnel(port)))
        reply: Reply = channel.receive(Reply, REPLY_TIMEOUT_S)
        if reply.error is not None:
            raise ConnectionError(reply.error)
        channel.socket.setblocking(True)
        channel.socket.sendall(READY)
        on_failure.pop_all()
    return channel.socket
