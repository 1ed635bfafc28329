"""The root of a node's session: it imports Ray once, and forks every Python process of the node."""

import gc
import marshal
import os
import signal
import socket
import sys
from importlib import import_module

from ..adapters import ray_worker
from ..system import procs
from ..system.home import Home


def main(descriptor: int, agent: int, home: str, has_cpus: bool) -> None:
    def agent_died(*_: object) -> None:
        procs.kill_descendants()
        Home(home).remove()
        os._exit(1)

    procs.become_subreaper()
    signal.signal(signal.SIGUSR1, agent_died)
    procs.signal_on_parent_death(agent, signal.SIGUSR1)
    gc.disable()
    ray_worker.preload()
    gc.freeze()  # the children's collections would copy every page
    server, listener = os.getpid(), socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    later = ray_worker.FOR_TASKS if has_cpus else ()
    while True:
        link = listener.accept()[0]
        if os.fork() == 0:
            break
        link.close()
        if later:  # the first child starts Ray's daemons meanwhile
            ray_worker.import_if_present(later)
            later = ()
            gc.freeze()
    listener.close()
    for number in (signal.SIGCHLD, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    procs.signal_on_parent_death(server)
    gc.enable()
    _serve(link)


def _serve(link: socket.socket) -> None:
    """The request names a module of this package. The first two descriptors are for its output."""
    length, descriptors, *_ = socket.recv_fds(link, 8, 8)
    request = marshal.loads(link.recv(int.from_bytes(length, "big"), socket.MSG_WAITALL))
    for target, descriptor in enumerate(descriptors[:2], 1):
        os.dup2(descriptor, target)
        os.close(descriptor)
    for descriptor in descriptors[2:]:
        os.set_inheritable(descriptor, False)
    sys.path_importer_cache.pop(os.getcwd(), None)
    import_module(f"zoo_cluster.{request['job']}").run(request, link, descriptors[2:])
