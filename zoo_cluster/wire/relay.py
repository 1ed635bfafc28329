"""Copies bytes both ways between two connections."""

import socket
import threading

from .acceptor import hang_up

CHUNK_BYTES = 2**16


def relay(client: socket.socket, server: socket.socket) -> None:
    """Returns when both have ended their side, or one has failed. The caller then closes both.

    One that has finished sending still gets all that the other sends, however long that takes.
    """
    for connection in (client, server):
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:  # the two ends have decided already what is worth a packet
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    upstream = threading.Thread(target=_copy, args=[client, server], name="zoo_cluster-relay", daemon=True)
    upstream.start()
    _copy(server, client)
    upstream.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    try:
        while data := source.recv(CHUNK_BYTES):
            if not _send(target, data):
                # The other direction sees that failure too, once it has passed on the target's last bytes.
                return
        target.shutdown(socket.SHUT_WR)
    except OSError:
        hang_up(source)
        hang_up(target)


def _send(target: socket.socket, data: bytes) -> bool:
    try:
        target.sendall(data, socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True
