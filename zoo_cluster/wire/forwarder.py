"""A port on loopback that leads somewhere else: to Ray's dashboard or API server, or to the port of a `forward()`.

Its callers prove nothing, so it asks the kernel whose they are. In some protocols the server speaks first. So the far
end is connected at once, by one of a few threads, and from then on the pair is relayed without any. Each connection
asks anew where to go, so a port keeps working when its node is replaced.
"""

import os
import socket
import struct
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from . import network
from .acceptor import hang_up
from .errors import ClusterError
from .threaded_server import Server

CONNECT_TIMEOUT_S = 10
MAX_CONNECTING = 16  # threads; it also keeps a crowd here from looking like one of strangers to the node
LOOPBACK = "127.0.0.1"
Target = tuple[str, int]

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFFFFFF  # state, or cookie
_HEADER = struct.Struct("=IHH8x")  # length, type and flags
_QUERY = struct.Struct("=BB2xI36s4xII")  # family, protocol, states, ports and addresses, and the cookie's halves
_ENDS = struct.Struct("!HH4s12x4s12x")
_ANSWER = struct.Struct("=64xII")  # uid and inode


def _connect_directly(target: Target) -> socket.socket:
    return socket.create_connection(target, CONNECT_TIMEOUT_S)


class Forwarder(Server):
    """Joins each caller to what `find_target` names at that moment. None, or an OSError, turns the caller away.

    With `on_stranger` it admits only this account, and calls that for any other caller.
    A connection lasts for as long as its two ends want, however many others there are.
    """

    def __init__(
        self,
        find_target: Callable[[], Target | None],
        connect: Callable[[Target], socket.socket] = _connect_directly,
        listener: socket.socket | None = None,
        on_stranger: Callable[[], None] | None = None,
    ) -> None:
        if listener is None:
            listener = socket.create_server((LOOPBACK, 0), backlog=network.LISTEN_BACKLOG)
        super().__init__(listener, "zoo_cluster-forwarder")
        self._find_target = find_target
        self._connect = connect
        self._on_stranger = on_stranger
        self._far_ends: weakref.WeakKeyDictionary[socket.socket, Target] = weakref.WeakKeyDictionary()
        self._callers: deque[tuple[socket.socket, bool]] = deque()  # who wait, and whether each is admitted
        self._connecting = 0  # threads
        self._lock = threading.Lock()  # for those three

    @property
    def address(self) -> str:
        return network.join(LOOPBACK, self.port)

    def disconnect(self, target: Target) -> None:
        """Ends the connections to a target that is gone. A host that went silent would never end them itself."""
        with self._lock:
            for far, far_target in list(self._far_ends.items()):
                if far_target == target:
                    hang_up(far)

    def _greet(self, connection: socket.socket) -> None:
        is_admitted = self._on_stranger is None or _is_own_account(connection)  # now, before it can close
        self.trust(connection)  # callers here have nothing to prove, and so none is ended to make room
        with self._lock, suppress(RuntimeError):  # no thread is left, so this caller waits for the next one's
            self._callers.append((connection, is_admitted))
            if self._connecting < MAX_CONNECTING:
                threading.Thread(target=self._connect_callers, name=self._name, daemon=True).start()
                self._connecting += 1

    def _connect_callers(self) -> None:
        while caller := self._next_caller():
            near, is_admitted = caller
            if self._on_stranger and not is_admitted:
                self._on_stranger()
            far = self._open_far_end() if is_admitted else None
            if far is None:
                self._drop(near)
            else:
                self.relay(near, far)

    def _next_caller(self) -> tuple[socket.socket, bool] | None:
        """None tells the thread to end."""
        with self._lock:
            if self._callers:
                return self._callers.popleft()
            self._connecting -= 1
            return None

    def _open_far_end(self) -> socket.socket | None:
        with suppress(OSError, ClusterError):
            if not self._is_closed and (target := self._find_target()):
                far = self._connect(target)
                with self._lock:
                    self._far_ends[far] = target
                return far
        return None


def _is_own_account(connection: socket.socket) -> bool:
    try:
        return _account_of_caller(connection) == os.geteuid()
    except OSError:
        return False


def _account_of_caller(connection: socket.socket) -> int | None:
    """Returns the uid that has the other end of an IPv4 connection on this host. None if that end is closed."""
    (own_ip, own_port), (peer_ip, peer_port) = connection.getsockname(), connection.getpeername()
    ends = _ENDS.pack(peer_port, own_port, socket.inet_aton(peer_ip), socket.inet_aton(own_ip))
    query = _QUERY.pack(socket.AF_INET, socket.IPPROTO_TCP, _ANY, ends, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + query)
        reply = kernel.recv(4096)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    uid, inode = _ANSWER.unpack_from(reply, _HEADER.size)
    return int(uid) if inode else None  # the kernel forgets whose a closed socket was, and says root
