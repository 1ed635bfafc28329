"""A second fork server, which imports for all workers of its node. They come from it once it listens.

It first imports what the setting `preload` names. It is apart from the first server, so that a node's start
never waits for those. After that it learns which of `worker.SAFE_TO_PRELOAD` the job needs:

- What the driver has imported, at its start and at its first `from_spark`, the server imports in the background.
  A node that lacks some of the driver's libraries leaves that out, so none is fetched that no task has imported.
- What a worker has begun to import, the server imports just before its next fork. So a node that starts no further
  worker pays nothing.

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
MARK_POLL_MS = 200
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
    worker.instead_of_new_interpreter = partial(_pass_on, first_server, bool(job.modules))
    with suppress(FileNotFoundError):
        os.unlink(first_server + fork_client.PRELOADED_SUFFIX)
    listener.bind(first_server + fork_client.PRELOADED_SUFFIX)
    listener.listen(fork_request.BACKLOG)
    forkserver.serve(listener, partial(_learn, imports, listener))


def _learn(imports: ForkableImports, listener: socket.socket) -> None:
    """Returns when there is a caller. That would most likely import what earlier workers have."""
    callers = select.poll()
    callers.register(listener, select.POLLIN)
    while not callers.poll(MARK_POLL_MS):
        _import_marked(imports, [worker.EXPECTED])
    _import_marked(imports, [worker.EXPECTED, worker.IMPORTED])


def _import_marked(imports: ForkableImports, kinds: list[str]) -> None:
    missing = [name for name in worker.SAFE_TO_PRELOAD if name not in sys.modules]
    modules = [name for name in missing if any(worker.has_mark(kind, name) for kind in kinds)]
    if not modules:
        return
    if set(modules) & set(worker.RAY_LIBRARIES):  # their actors import these too, and the driver's node has not
        worker.import_if_present(worker.TASK_IMPORTS)
        modules.append("ray.dag")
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
