"""Ends the calls to a lost host, so that Ray retries its tasks. The agent lists; drivers and workers act.

Ray does not fail a call that is under way when its node is marked dead. Quicker gRPC pings would, but the peer process
itself must answer those, so calls to a process that is only suspended would fail too. Instead:

1. The controller lists an address in every `DesiredState` for two minutes, once it has declared a node there lost and
   Ray has marked that node dead. Any earlier, Ray would use up its retries on the same address.
2. The agent writes the list to lost-hosts.json, with the time at which it learned of each address.
3. A thread in each driver and worker reads that file every second. That costs about 20 KB and 0.02% of a core.
4. The thread shuts down Ray's sockets to such an address that have been silent since then, or whose attempt to connect
   has had no answer for a second. It tells them from the user's sockets by their TCP_USER_TIMEOUT.
"""

import ipaddress
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .linux.node_dir import read_record, write_record

FILE_NAME = "lost-hosts.json"
LostHosts = dict[str, float]  # an address, and the `time.monotonic()` at which the agent heard of its loss

# gRPC makes it the TCP_USER_TIMEOUT of each socket that Ray connects, and by that we know them.
TIMEOUT_VARIABLE = "RAY_grpc_client_keepalive_timeout_ms"
IDLE_INTERVAL_S = 1.0
BUSY_INTERVAL_S = 0.5

_SO_PEERNAME = 28  # unlike getpeername(), it also answers while the socket connects
_ADDRESS_LAYOUTS: dict[int, struct.Struct] = {
    socket.AF_INET: struct.Struct("4x4s8x"),  # sin_addr in struct sockaddr_in
    socket.AF_INET6: struct.Struct("8x16s4x"),  # sin6_addr in struct sockaddr_in6
}
_TCP_INFO = struct.Struct("=BxB49xII")  # tcpi_state, tcpi_retransmits, tcpi_last_data_recv and tcpi_last_ack_recv
_ESTABLISHED = 1
_SYN_SENT = 2

_watchers: dict[str, threading.Thread] = {}  # by the node's folder


def write(node_dir: str, hosts: LostHosts) -> None:
    path = os.path.join(node_dir, FILE_NAME)
    with suppress(OSError):  # a full disk is reported elsewhere
        if hosts:
            write_record(path, {"hosts": hosts})
        else:
            os.unlink(path)


def read(node_dir: str) -> LostHosts:
    record = read_record(os.path.join(node_dir, FILE_NAME))
    return record["hosts"] if record else {}


def watch(node_dir: str) -> None:
    """Follows the list of lost hosts in a node's folder, on a thread that ends when that folder is gone."""
    timeout_ms = os.environ.get(TIMEOUT_VARIABLE, "")
    for folder, earlier in list(_watchers.items()):
        if not earlier.is_alive():
            _watchers.pop(folder, None)
    if node_dir in _watchers or not timeout_ms.isdecimal():
        return
    thread = threading.Thread(target=_follow, args=[node_dir, int(timeout_ms)], name="zoo_cluster-lost", daemon=True)
    _watchers[node_dir] = thread
    thread.start()


def _follow(node_dir: str, timeout_ms: int) -> None:
    while os.path.isdir(node_dir):
        hosts = read(node_dir)
        if hosts:
            with suppress(OSError):  # such as a lack of descriptors
                shut_down(hosts, timeout_ms)
        time.sleep(BUSY_INTERVAL_S if hosts else IDLE_INTERVAL_S)


def shut_down(hosts: LostHosts, user_timeout_ms: int) -> None:
    """Takes only sockets with exactly this TCP_USER_TIMEOUT, which tells one library's from all others."""
    lost_at = {_normalized(ip): since for ip, since in hosts.items()}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # it is no TCP socket, or has been closed
            with _borrowed(int(name)) as link:
                if not _is_dead(link, lost_at, user_timeout_ms):
                    continue
            # Its owner may close it, and open another under that number. A duplicate stays what it is.
            duplicate = os.dup(int(name))
            try:
                with _borrowed(duplicate) as link:
                    if _is_dead(link, lost_at, user_timeout_ms):
                        link.shutdown(socket.SHUT_RDWR)
            finally:
                os.close(duplicate)


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.SocketType]:
    # With SOCK_NONBLOCK, Python leaves the socket's mode alone. Otherwise it would apply the default timeout.
    link = socket.SocketType(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor)
    try:
        yield link
    finally:
        link.detach()


def _is_dead(link: socket.SocketType, lost_at: LostHosts, user_timeout_ms: int) -> bool:
    """A connection that was answered after the loss leads to a new owner of the address."""
    if link.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) != user_timeout_ms:
        return False
    since = lost_at.get(_peer_ip(link))
    if since is None:
        return False
    tcp_info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    state, retransmits, since_data_ms, since_ack_ms = _TCP_INFO.unpack(tcp_info)
    if state == _SYN_SENT:
        return bool(retransmits)  # it has had a second for an answer
    heard_at = time.monotonic() - min(since_data_ms, since_ack_ms) / 1000
    return bool(state == _ESTABLISHED and heard_at < since)


def _peer_ip(link: socket.SocketType) -> str:
    layout = _ADDRESS_LAYOUTS.get(link.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN))
    if layout is None:
        return ""
    (packed,) = layout.unpack(link.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, layout.size))
    return _normalized(packed)


def _normalized(ip: str | bytes) -> str:
    """gRPC reaches an IPv4 host through an IPv6 socket, by a mapped address."""
    address = ipaddress.ip_address(ip)
    return str(getattr(address, "ipv4_mapped", None) or address)
