"""The paths that nodes may reach through a server, and how a program on the driver's host adds to them.

Nodes know the server's secret, so the secret cannot be what adds a path. A program asks over a Unix socket instead,
where the kernel tells its account: one that is the server's own could open those files anyway.
"""

import errno
import hashlib
import os
import socket
import struct
from collections.abc import Iterable

from ..wire.channel import Channel
from ..wire.messages.storage import Endpoint, Grant
from ..wire.stream import Done, Failed
from . import disks

PATHS_PER_GRANT = 200  # fits a frame even with the longest paths
PEER_CREDENTIALS = struct.Struct("3i")  # pid, uid and gid


class Grants:
    """Each grant covers a file, or a folder with all that is in it.

    Links in a folder to read are the user's, and are followed as `open()` would. A folder to write is never left
    through a link, because nodes can move links around in it.
    """

    def __init__(self, storage_folder: str | None = None, in_cluster: bool = False) -> None:
        self.storage_folder = storage_folder
        self._in_cluster = in_cluster
        self._to_read: set[str] = set()
        self._to_write: set[str] = set()
        self._is_storage_doomed = False
        if storage_folder is not None:
            self._to_write |= {storage_folder, os.path.realpath(storage_folder)}
            self._is_storage_doomed = disks.ends_with_application(storage_folder, in_cluster)

    def add(self, paths: Iterable[str], writable: bool) -> None:
        for path in map(os.path.normpath, paths):
            if not writable:
                self._to_read.add(path)
            elif disks.ends_with_application(path, self._in_cluster):
                raise disks.refusal_of_doomed(path)
            else:
                self._to_write.add(path)

    def root_of(self, path: str, writable: bool) -> str | None:
        """Returns the innermost grant that allows this use of a normal path."""
        for root in disks.path_and_parents(path):
            if root in self._to_write and disks.is_within(path, root):
                return None if writable and self._is_doomed(root) else root
            if root in self._to_read and not writable:
                return root
        return None

    def check(self, path: str, writable: bool) -> None:
        if self.root_of(path, writable) is not None:
            return
        root = self.root_of(path, writable=False)
        if root is None:
            storage = f"the storage folder {self.storage_folder} and " if self.storage_folder else ""
            raise PermissionError(errno.EACCES, f"This path is outside {storage}all that the program has named", path)
        if self._is_doomed(root):
            raise disks.refusal_of_doomed(path)
        raise PermissionError(errno.EACCES, "The program has named this path only for reading", path)

    def is_storage_folder(self, path: str) -> bool:
        return self.storage_folder is not None and os.path.realpath(path) == os.path.realpath(self.storage_folder)

    def _is_doomed(self, root: str) -> bool:
        return self._is_storage_doomed and self.is_storage_folder(root)


def open_listener(secret: str, use: str = "paths") -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(socket_name(secret, use))
    listener.listen()
    return listener


def is_own_account(link: socket.socket) -> bool:
    _, uid, _ = PEER_CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER_CREDENTIALS.size))
    return bool(uid == os.geteuid())


def answer(grants: Grants, secret: str, link: socket.socket) -> None:
    """Serves one connection of `request`."""
    if not is_own_account(link):
        return
    channel = Channel(link, secret, caller=False)
    while True:
        grant = channel.receive(Grant, None)
        try:
            grants.add(grant.paths, grant.writable)
        except PermissionError as error:
            channel.send(Failed(errno.EACCES, str(error.strerror), error.filename))
        else:
            channel.send(Done())


def request(endpoint: Endpoint, paths: list[str], writable: bool) -> None:
    """Has the driver serve these paths. It is for processes of the driver's host and account."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(socket_name(endpoint.secret, "paths"))
        channel = Channel(link, endpoint.secret, caller=True)
        for start in range(0, len(paths), PATHS_PER_GRANT):
            channel.send(Grant(paths[start : start + PATHS_PER_GRANT], writable))
            reply = channel.receive(Done | Failed, None)
            if isinstance(reply, Failed):
                raise OSError(reply.errno, reply.reason, reply.path)


def socket_name(secret: str, use: str) -> str:
    """An abstract name, which the kernel frees with the process."""
    return f"\0zoo_cluster-{use}-{hashlib.sha256((use + secret).encode()).hexdigest()[:16]}"
