"""A second fork server, which has the modules of `preload`. Workers come from it once it listens."""

import gc
import os
import socket
from contextlib import suppress

from ..wire.events import EventKind
from ..wire.messages.agent import AgentEvent
from ..wire.messages.runner import Preload
from . import fork_client, fork_request, forkserver
from .ray import preloaded
from .runner_link import RunnerLink

MAX_REASON_CHARS = 1000


def run(request: fork_request.ForkRequest) -> None:
    agent = RunnerLink(request.link)
    job: Preload = agent.receive(Preload)
    gc.disable()
    if obstacle := preloaded.import_for_forking(job.modules):
        text = f"workers start without preload: {obstacle}"[:MAX_REASON_CHARS]
        agent.send(AgentEvent(EventKind.WARNING, text, tell_drivers=True))
        os._exit(0)
    gc.freeze()
    request.link.close()
    path = os.path.join(job.node_dir, fork_request.SOCKET_NAME) + fork_client.PRELOADED_SUFFIX
    with suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(fork_request.BACKLOG)
    forkserver.serve(listener)
