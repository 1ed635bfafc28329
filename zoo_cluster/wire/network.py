"""Addresses, ports and what the kernel knows of a link, for every process.

Liveness is judged at the level of TCP: a paused process's kernel still answers, a dead process's resets the link, and
a lost host says nothing. `keep_alive` and `silence` make those three cases visible.
"""

import errno
import os
import socket
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

FIREWALL = "Set port_range to ports that the firewall lets through."
LAST_RESORT_IP = "127.0.0.2"  # Ray rewrites 127.0.0.1
LISTEN_BACKLOG = 4096
FIRST_DAEMON_PORT = 20000
UNPRIVILEGED_PORTS = range(1024, 65536)
MIN_DEFAULT_DAEMON_PORTS = 2000
USUAL_FIRST_EPHEMERAL_PORT = 32768
MIN_DAEMON_PORTS = 16  # of a range that the user has set
MAX_WORKER_PORTS = 4000
_MAX_USER_TIMEOUT_MS = 2**31 - 1
_TCP_INFO_BYTES = 104
_LAST_ACK_MS = struct.Struct("=56xI")  # tcpi_last_ack_recv in struct tcp_info
_SIOCGIFADDR = 0x8915
_IFREQ_ADDRESS = slice(20, 24)  # sin_addr in struct ifreq
_DEFAULT_ROUTE = "00000000"
_SHARED_POD_NAME_END = "-exec-execid"


def host_name() -> str:
    """Returns what this host is called in a cluster.

    Spark's deployment allocator gives all its pods one hostname, so those go by their addresses.
    """
    name = socket.gethostname()
    if name.endswith(_SHARED_POD_NAME_END):
        return os.environ.get("SPARK_EXECUTOR_POD_IP", name)
    return name


def family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def join(ip: str, port: int) -> str:
    if family(ip) == socket.AF_INET6:
        return f"[{ip}]:{port}"
    return f"{ip}:{port}"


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
        socket.create_connection((ip, port), timeout=1).close()
    except OSError:
        return False
    return True


def own_address(*names: str | None) -> str:
    """Returns an address of this host that others can use: the first of the names that is one, else an interface's."""
    for name in filter(None, names):
        for ip in _resolve(name):
            is_wildcard = ip in ("0.0.0.0", "::")
            if not is_wildcard and not is_loopback(ip) and can_bind(ip):
                return ip
    for ip in _interface_addresses():
        if not is_loopback(ip):
            return ip
    return LAST_RESORT_IP


def address_towards(host: str, port: int) -> str:
    """Returns this host's address on the route to a peer. Nothing is sent."""
    peer_family, _, _, _, peer = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(peer_family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return str(probe.getsockname()[0])


def _resolve(name: str) -> list[str]:
    """Returns the name's addresses, IPv4 first."""
    try:
        answers = socket.getaddrinfo(name.strip("[]"), 0, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return [str(address[0]) for *_, address in sorted(answers)]


def _interface_addresses() -> Iterator[str]:
    """Yields the IPv4 address of each interface, first of those that have a default route."""
    import fcntl

    with open("/proc/net/route") as file:
        routes = [line.split() for line in file]
    interfaces = [interface for interface, destination, *_ in routes if destination == _DEFAULT_ROUTE]
    interfaces += [interface for _, interface in socket.if_nameindex()]
    for interface in interfaces:
        try:
            with socket.socket() as probe:
                ifreq = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            continue
        yield socket.inet_ntoa(ifreq[_IFREQ_ADDRESS])


def begin_connect(ip: str, port: int) -> socket.socket:
    """Begins a non-blocking connect. Its outcome is in SO_ERROR once the socket is writable."""
    link = socket.socket(family(ip))
    link.setblocking(False)
    code = link.connect_ex((ip, port))
    if code not in (0, errno.EINPROGRESS):
        link.close()
        raise OSError(code, os.strerror(code))
    return link


def keep_alive(link: socket.socket, give_up: float) -> None:
    """Has the peer's kernel answer every second, whatever its process does. `give_up` silent seconds end the link."""
    give_up_ms = min(int(give_up * 1000), _MAX_USER_TIMEOUT_MS)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, give_up_ms)


def silence(link: socket.socket) -> float:
    """Returns the seconds since the peer's kernel last acknowledged anything."""
    tcp_info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES)
    (silence_ms,) = _LAST_ACK_MS.unpack_from(tcp_info)
    return float(silence_ms) / 1000


class Ports:
    """Picks free ports that no other cluster on this host will pick while they are held.

    A claim is an abstract Unix socket: all users see it, and the kernel drops it with its process.
    Daemons take the first quarter of a range, and Ray's workers the rest. No port in a range of `named` is picked.
    """

    def __init__(self, allowed: Sequence[int] | None, named: Iterable[Sequence[int]] = ()) -> None:
        self._named = [range(first, last + 1) for first, last in named]
        self._allowed: range | None = None
        if allowed:
            first, last = allowed
            self._allowed = range(first, last + 1)
        self._claims: dict[int, socket.socket] = {}

    def take(self) -> int:
        """Claims a port for a daemon."""
        pools = [self._daemon_ports()]
        if self._named:  # those may cover all of the usual pool
            pools.append(self._allowed or UNPRIVILEGED_PORTS)
        offset = int.from_bytes(os.urandom(4), "big")
        for ports in pools:
            for step in range(len(ports)):
                port = ports[(offset + step) % len(ports)]
                if not self._is_named(port) and self._claim(port):
                    return port
        remedy = "Widen port_range, or name fewer ports in extra_params" if self._named else "Widen port_range"
        raise OSError(errno.EADDRINUSE, f"no port from {ports[0]} to {ports[-1]} is free. {remedy}")

    def listen(self, ip: str, port: int = 0) -> socket.socket:
        """Listens on `port`, by default on any that is allowed."""
        if not port and (self._allowed or self._named):
            port = self.take()
        return socket.create_server((ip, port), family=family(ip), backlog=LISTEN_BACKLOG)

    def for_workers(self) -> list[int]:
        """Returns the workers' ports in a random order, so that raylets on one host seldom try the same one at once."""
        if not self._allowed:
            return []
        ports = [port for port in self._allowed[len(self._daemon_ports()) :] if not self._is_named(port)]
        shuffled = sorted(ports, key=lambda _: os.urandom(4))
        return shuffled[:MAX_WORKER_PORTS]

    def release(self, keep: Collection[int] = ()) -> None:
        for port in self._claims.keys() - keep:
            self._claims.pop(port).close()

    def _is_named(self, port: int) -> bool:
        return any(port in ports for ports in self._named)

    def _claim(self, port: int) -> bool:
        claim = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            claim.bind(f"\0zoo_cluster-port-{port}")
            if can_bind("0.0.0.0", port):
                self._claims[port] = claim
                return True
        claim.close()
        return False

    def _daemon_ports(self) -> range:
        if self._allowed:
            count = max(MIN_DAEMON_PORTS, len(self._allowed) // 4)
            return self._allowed[:count]
        # Below the ephemeral ports, where no outgoing connection can take one between our check and Ray's bind.
        with open("/proc/sys/net/ipv4/ip_local_port_range") as file:
            first_ephemeral = int(file.read().split()[0])
        ports = range(FIRST_DAEMON_PORT, first_ephemeral)
        if len(ports) > MIN_DEFAULT_DAEMON_PORTS:
            return ports
        return range(FIRST_DAEMON_PORT, USUAL_FIRST_EPHEMERAL_PORT)
