"""Keeps two clusters of one user on one host from having the same name."""

import errno
import os
import socket

from ..wire.errors import StartupError


def claim(name: str) -> socket.socket:
    """Returns an abstract Unix socket, which holds the name until it is closed in every process that has it."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0zoo_cluster-name-{os.geteuid()}-{name}")
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        raise StartupError(
            f"A cluster named {name} already runs on this host. Choose another name, "
            f"or end that one with `zoo-cluster stop -c {name}`."
        ) from None
    return holder


def require_free(name: str | None) -> None:
    if name is not None:
        claim(name).close()
