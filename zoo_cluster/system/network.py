"""Addresses, ports and what the kernel knows of a link."""

import errno
import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress

FIREWALL = "Set port_range to ports that the firewall lets through."
_LAST_ACK = struct.Struct("=56xI")  # tcpi_last_ack_recv in struct tcp_info


def family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def join(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def split(address: str) -> tuple[str, int]:
    ip, _, port = address.rpartition(":")
    return ip.strip("[]"), int(port)


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.") or ip == "::1"


def can_bind(ip: str, port: int = 0) -> bool:
    try:
        with socket.socket(family(ip)) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((ip, port))
    except OSError:
        return False
    return True


def is_listening(ip: str, port: int) -> bool:
    try:
        socket.create_connection((ip, port), 1).close()
    except OSError:
        return False
    return True


def own_address(*names: str | None) -> str:
    """An address of this host that others can use: the first of the names that is one, else an interface's."""
    for name in filter(None, names):
        with suppress(OSError):
            for *_, (ip, *_) in sorted(socket.getaddrinfo(name.strip("[]"), 0, type=socket.SOCK_STREAM)):
                if isinstance(ip, str) and ip not in ("0.0.0.0", "::") and not is_loopback(ip) and can_bind(ip):
                    return ip
    import fcntl

    with open("/proc/net/route") as routes:
        default = [line.split()[0] for line in routes if line.split()[1] == "00000000"]
    for interface in default + [name for _, name in socket.if_nameindex()]:
        with suppress(OSError), socket.socket() as probe:
            ip = socket.inet_ntoa(fcntl.ioctl(probe, 0x8915, struct.pack("256s", interface.encode()))[20:24])
            if not is_loopback(ip):
                return ip
    return "127.0.0.2"  # Ray rewrites 127.0.0.1


def begin_connect(ip: str, port: int) -> socket.socket:
    """A non-blocking connect. Its outcome is in SO_ERROR once the socket is writable."""
    link = socket.socket(family(ip))
    link.setblocking(False)
    if (code := link.connect_ex((ip, port))) not in (0, errno.EINPROGRESS):
        link.close()
        raise OSError(code, os.strerror(code))
    return link


def keep_alive(link: socket.socket, give_up: float) -> None:
    """Have the peer's kernel answer every second, whatever its process is doing."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(give_up * 1000), 2**31 - 1))


def silence(link: socket.socket) -> float:
    """Seconds since the peer's kernel last acknowledged anything."""
    return float(_LAST_ACK.unpack_from(link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104))[0]) / 1000


class Ports:
    """Picks free ports that no other cluster on this host will pick while they are held.

    A claim is an abstract Unix socket: all users see it, and the kernel drops it with its process.
    Daemons take the first quarter of a range, and Ray's workers the rest.
    """

    def __init__(self, allowed: Sequence[int] | None) -> None:
        self._allowed = range(allowed[0], allowed[1] + 1) if allowed else None
        self._claims: list[socket.socket] = []

    def _daemon_ports(self) -> range:
        if self._allowed:
            return self._allowed[: max(16, len(self._allowed) // 4)]
        # Below the ephemeral ports, where no outgoing connection can take one between our check and Ray's bind.
        with open("/proc/sys/net/ipv4/ip_local_port_range") as file:
            first_ephemeral = int(file.read().split()[0])
        return range(20000, first_ephemeral if first_ephemeral > 22000 else 32768)

    def take(self) -> int:
        ports = self._daemon_ports()
        offset = int.from_bytes(os.urandom(4), "big")
        for step in range(len(ports)):
            port, claim = ports[(offset + step) % len(ports)], socket.socket(socket.AF_UNIX)
            with suppress(OSError):
                claim.bind(f"\0zoo_cluster-port-{port}")
                if can_bind("0.0.0.0", port):
                    self._claims.append(claim)
                    return port
            claim.close()
        raise OSError(errno.EADDRINUSE, f"no port from {ports[0]} to {ports[-1]} is free. Widen port_range")

    def listen(self, ip: str, port: int = 0) -> socket.socket:
        port = port or (self.take() if self._allowed else 0)
        return socket.create_server((ip, port), family=family(ip), backlog=4096)

    def for_workers(self) -> list[int]:
        """In an order of its own, so that raylets on one host seldom try the same port at once."""
        ports = self._allowed[len(self._daemon_ports()) :] if self._allowed else ()
        return sorted(ports, key=lambda _: os.urandom(4))[:4000]

    def release(self) -> None:
        while self._claims:
            self._claims.pop().close()
