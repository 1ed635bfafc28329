"""A request to the fork server, as the forked child reads it. `fork_client.py` is the caller's side.

Every kind of child loads this, each worker too, so it stays small.
"""

import marshal
import os
import runpy
import signal
import socket
import sys

from ..wire.immutable import immutable

SOCKET_NAME = "fork"  # both are in the node's folder
CLIENT_SCRIPT_NAME = "fork_client.py"
BACKLOG = 1024
MAX_DESCRIPTORS = 8
GIVE_UP_SIGNAL = signal.SIGUSR2  # from the agent to the server of `preload`


@immutable
class ForkRequest:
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


def run_script(argv: list[str]) -> None:
    """Runs one of Ray's scripts in this forked process, as `python script ...` would in a new one."""
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
