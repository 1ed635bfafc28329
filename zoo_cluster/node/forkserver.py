"""The fork server, the root of a node's session: it imports Ray once, and forks every Python process of the node.

Most of Ray's start-up time goes to imports. The server makes them while the node waits for the head, and then the Ray
runner and each worker cost only a fork. It must have no thread and no open channel, because a fork would lose those.

A request names a module of this package, and the child calls that module's `run(request)`. The server itself reads
nothing from a caller, so no request can stall or break it. If the agent dies, it kills the node and removes its folder.
"""

import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from ..wire.errors import SupplyError
from . import fork_request
from .linux import procs
from .linux.node_dir import NodeDir
from .ray import worker

RETRY_DELAY_S = 0.05


def main(listener_descriptor: int, agent_pid: int, node_dir: str, runs_tasks: bool) -> None:
    def on_agent_death(*_: object) -> None:
        procs.kill_descendants()
        NodeDir(node_dir).remove()
        os._exit(1)

    procs.become_subreaper()
    signal.signal(signal.SIGUSR1, on_agent_death)
    procs.signal_on_parent_death(agent_pid, signal.SIGUSR1)
    gc.disable()
    with suppress(ImportError, SupplyError):  # the Ray runner meets it again, and can tell the agent
        worker.preload()
    gc.freeze()  # the children's collections would copy every page
    late_imports = iter([(), worker.TASK_IMPORTS if runs_tasks else ()])  # while the first child starts Ray's daemons
    serve(socket.socket(fileno=listener_descriptor), lambda: _import_late(next(late_imports, ())))


def _import_late(modules: tuple[str, ...]) -> None:
    if modules:
        worker.import_if_present(modules)
        gc.freeze()


def serve(listener: socket.socket, before_each: Callable[[], None]) -> None:
    """Forks a child for each caller, and runs that caller's job in it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server_pid = os.getpid()
    with listener:
        link = fork_for_each_caller(listener, before_each)

    # Only children come here.
    for number in (signal.SIGCHLD, signal.SIGUSR1, fork_request.GIVE_UP_SIGNAL):
        signal.signal(number, signal.SIG_DFL)
    procs.signal_on_parent_death(server_pid)
    gc.enable()
    _run_job(fork_request.receive(link))


def fork_for_each_caller(listener: socket.socket, before_each: Callable[[], None]) -> socket.socket:
    """Serves for ever. It returns only in a child, with the link to that child's caller."""
    while True:
        before_each()
        link = _accept(listener)
        try:
            if os.fork() == 0:
                return link
        except OSError as error:  # only this request fails: the server's end would kill every worker
            with suppress(OSError):
                print(f"zoo_cluster: a process could not be forked: {error}", file=sys.stderr, flush=True)
        link.close()


def _accept(listener: socket.socket) -> socket.socket:
    while True:
        try:
            return listener.accept()[0]
        except OSError:  # such as a lack of descriptors; the caller stays in the queue
            time.sleep(RETRY_DELAY_S)


def _run_job(request: fork_request.ForkRequest) -> None:
    for target, descriptor in enumerate(request.output, start=1):
        os.dup2(descriptor, target)
        os.close(descriptor)
    with suppress(FileNotFoundError):  # the driver's working folder may be deleted under its node
        sys.path_importer_cache.pop(os.getcwd(), None)
    import_module(f"zoo_cluster.{request.job}").run(request)
