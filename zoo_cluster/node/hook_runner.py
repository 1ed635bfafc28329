"""Runs the user's pre_hook or health_check, in a process of its own."""

import base64
import functools
import os
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from ..wire.errors import Evacuate
from ..wire.messages.runner import HookOutcome, HookStarted, RunHook
from ..wire.specs import HookSpec
from .fork_request import ForkRequest
from .linux import procs
from .runner_link import RunnerLink

MAX_REASON_CHARS = 500
MAX_ERROR_CHARS = 1000
HookFunction = Callable[[], object]


def run(request: ForkRequest) -> None:
    procs.become_subreaper()
    agent = RunnerLink(request.link)
    job: RunHook = agent.receive(RunHook)
    agent.send(HookStarted(procs.identity(os.getpid())))
    load = functools.cache(lambda: _load(job.hook))  # once, so that the function keeps its state between calls
    while True:
        outcome = _call(load, result_counts=job.interval_s is not None)
        sys.stdout.flush()
        procs.reap()
        agent.send(outcome)
        if job.interval_s is None:
            os._exit(0)
        time.sleep(job.interval_s)


def _call(load: Callable[[], HookFunction], *, result_counts: bool) -> HookOutcome:
    """Calls the hook. A failure to load it counts as its error."""
    try:
        function = load()
        result = function()
        if result_counts and result is not None and not result:
            return HookOutcome(error=f"it returned {result!r}")
    except Evacuate as reason:
        return HookOutcome(evacuate=str(reason)[:MAX_REASON_CHARS] or "no reason given")
    except BaseException as error:
        traceback.print_exc()
        return HookOutcome(error=f"{type(error).__name__}: {error}"[:MAX_ERROR_CHARS])
    return HookOutcome()


def _load(hook: HookSpec) -> HookFunction:
    if hook.pickled is not None:
        return pickle.loads(base64.b64decode(hook.pickled))
    return functools.partial(_run_command, hook.command)


def _run_command(command: Any) -> None:
    exit_code = subprocess.call(command, shell=isinstance(command, str))
    if exit_code:
        raise RuntimeError(f"the command {procs.describe_exit(exit_code)}")
