"""Ray's runtime-env agent, started only when a raylet first calls it."""

import os
import select
import socket
import sys
import time
from typing import Any

from .. import fork_client
from ..fork_request import ForkRequest
from .worker import run_script

RESTART_DELAY_S = 0.5
_PORT_FLAG = "--runtime-env-agent-port="


def start_on_demand(listener: socket.socket, fork_server: str, command: list[str]) -> None:
    """Holds the agent's port for ever, and has the agent forked whenever a connection waits and none is running."""
    script_index = next(index for index, word in enumerate(command) if word.endswith(".py"))
    argv = [f"{_PORT_FLAG}0" if word.startswith(_PORT_FLAG) else word for word in command[script_index:]]
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll():
        link = fork_client.request_fork(fork_server, "node.ray.runtime_env_agent", argv, {}, [listener.fileno()])
        link.recv(1)  # returns when the agent has died
        link.close()
        time.sleep(RESTART_DELAY_S)


def run(request: ForkRequest) -> None:
    """Runs the agent on the listener that came with the request."""
    folder = os.path.dirname(request.argv[0])
    sys.path[:0] = [folder, os.path.join(folder, "thirdparty_files")]  # Ray ships its own aiohttp there
    from aiohttp import web

    listener = socket.socket(fileno=request.extra_descriptors[0])
    run_app = web.run_app

    def run_on_our_listener(app: object, *, loop: Any = None, **_: object) -> None:
        run_app(app, sock=listener, loop=loop)

    web.run_app = run_on_our_listener
    os.environ["RAY_RAYLET_PID"] = str(os.getppid())  # it exits when its parent is not this process
    run_script(request.argv)
