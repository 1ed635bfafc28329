"""Runs the user's pre_hook or health_check, in a process of its own."""

import base64
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable

from ..model.errors import Evacuate
from ..model.messages import Message
from ..system import procs
from ..system.lines import Lines


def run(request: Message, link: socket.socket, descriptors: list[int]) -> None:
    agent, call = Lines(link), None
    procs.become_subreaper()
    agent.send(process=procs.identity(os.getpid()))
    while True:
        outcome: Message = {"error": None}
        try:
            call = call or _load(request["hook"])
            if not (result := call()) and request["interval"] and result is not None:
                outcome["error"] = f"it returned {result!r}"
        except Evacuate as wish:
            outcome["evacuate"] = str(wish)[:500] or "no reason given"
        except BaseException as error:
            traceback.print_exc()
            outcome["error"] = f"{type(error).__name__}: {error}"[:1000]
        sys.stdout.flush()
        procs.reap()
        agent.send(**outcome)
        if not request["interval"]:
            os._exit(0)
        time.sleep(request["interval"])


def _load(hook: Message) -> Callable[[], object]:
    if "pickle" in hook:
        return pickle.loads(base64.b64decode(hook["pickle"]))

    def run_command() -> None:
        if code := subprocess.call(hook["command"], shell=isinstance(hook["command"], str)):
            raise RuntimeError(f"the command {procs.describe_exit(code)}")

    return run_command
