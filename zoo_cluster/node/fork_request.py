"""A request to the fork server, as the forked child reads it. `fork_client.py` is the caller's side."""

import marshal
import os
import socket
from typing import NamedTuple

SOCKET_NAME = "fork"  # both are in the node's folder
CLIENT_SCRIPT_NAME = "fork_client.py"
BACKLOG = 1024
MAX_DESCRIPTORS = 8


class ForkRequest(NamedTuple):
    job: str  # a module of this package that has `run(request)`
    argv: list[str]
    env: dict[bytes, bytes]
    link: socket.socket  # to the caller, who sees its end as the end of the job
    output: list[int]  # the caller's stdout and stderr
    extra_descriptors: list[int]


def receive(link: socket.socket) -> ForkRequest:
    """Reads the request. The reader is buffered, so a caller must send no more until the child has spoken."""
    _, descriptors, _, _ = socket.recv_fds(link, 1, MAX_DESCRIPTORS)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    with link.makefile("rb") as stream:
        job, argv, env = marshal.load(stream)
    return ForkRequest(job, argv, env, link, output=descriptors[:2], extra_descriptors=descriptors[2:])
