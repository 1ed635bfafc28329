"""A second fork server, which imports for all workers of its node. They come from it once it listens.

It first imports what the setting `preload` names. It is apart from the first server, so that a node's start
never waits for those. After that it learns: once a worker has begun to import one of `worker.SAFE_TO_PRELOAD`, the
server imports it too, just before its next fork. So a node that starts no further worker pays nothing, and no library
is fetched that no task has imported.

It gives up if an import rules out forking, or if the agent wants its memory. Workers then come from the first server.
"""

import gc
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import NoReturn

from ...wire.events import EventKind
from ...wire.messages.agent import AgentEvent
from ...wire.messages.runner import Preload, PreloadStarted
from .. import fork_client, fork_request, forkserver
from ..linux import procs
from ..runner_link import RunnerLink
from . import runtime_env, worker
from .forkable_imports import ForkableImports

MAX_REASON_CHARS = 1000
_WAIT_FOR_EVER = "import signal; signal.pause()"


def run(request: fork_request.ForkRequest) -> None:
    agent = RunnerLink(request.link)
    job: Preload = agent.receive(Preload)
    signal.signal(fork_request.GIVE_UP_SIGNAL, _give_up)
    agent.send(PreloadStarted(os.getpid()))
    gc.disable()
    listener = socket.socket(socket.AF_UNIX)
    imports = ForkableImports()
    if obstacle := imports.add(job.modules):
        text = f"workers start without preload: {obstacle}"[:MAX_REASON_CHARS]
        agent.send(AgentEvent(EventKind.WARNING, text, tell_drivers=True))
        os._exit(0)
    request.link.close()
    first_server = os.path.join(job.node_dir, fork_request.SOCKET_NAME)
    worker.after_fork.append(imports.repair_child)
    worker.instead_of_new_interpreter.append(partial(_pass_on, first_server, bool(job.modules)))
    with suppress(FileNotFoundError):
        os.unlink(first_server + fork_client.PRELOADED_SUFFIX)
    listener.bind(first_server + fork_client.PRELOADED_SUFFIX)
    listener.listen(fork_request.BACKLOG)
    forkserver.serve(listener, partial(_learn, imports, listener))


def _learn(imports: ForkableImports, listener: socket.socket) -> None:
    """Waits for a caller, and then imports what workers have. That caller would most likely import the same."""
    callers = select.poll()
    callers.register(listener, select.POLLIN)
    callers.poll()
    modules = [name for name in worker.SAFE_TO_PRELOAD if name not in sys.modules and worker.has_imported(name)]
    if not modules:
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an import may wait for a child of its own
    obstacle = imports.add(modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    procs.reap()
    if obstacle:
        print(f"zoo_cluster: workers start without preload: {obstacle}", file=sys.stderr, flush=True)
        _give_up()


def _give_up(*_: object) -> NoReturn:
    """Frees the memory and closes the socket. The process must stay, because its workers would end with it."""
    signal.signal(fork_request.GIVE_UP_SIGNAL, signal.SIG_IGN)
    os.execv(sys.executable, [sys.executable, "-IS", "-c", _WAIT_FOR_EVER])


def _pass_on(first_server: str, was_asked_for: bool, request: fork_request.ForkRequest, reason: str) -> NoReturn:
    """The first server has imported less, so it may still be able to fork this worker."""
    if was_asked_for:
        runtime_env.say_once(reason)
    fork_client.request_fork(first_server, request.job, request.argv, request.env, []).recv(1)
    os._exit(0)
