"""The user's pre_hook and health_check, as the agent and the hook runner see them.

A hook may hang, crash, or import anything, so it never runs in the agent. The runner calls it once, or at intervals,
and reports each outcome. The agent keeps the time.
"""

import base64
import functools
import os
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable

from ..wire.calls import refuse
from ..wire.errors import Evacuate
from ..wire.event_loop import EventLoop
from ..wire.messages.runner import FromHookRunner, HookOutcome, HookStarted, RunHook
from ..wire.specs import HookSpec
from .fork_request import ForkRequest
from .linux import procs
from .runner_link import RunnerHandle, RunnerLink

MAX_REASON_CHARS = 500
MAX_ERROR_CHARS = 1000
MAX_TIMER_DELAY_S = 2.0  # a timer that is later means that the agent was suspended, and the hook with it
HookFunction = Callable[[], object]


# In the agent.


class Hook:
    """Gives the job to the runner at `link`, and passes on each outcome. A call that outlasts `timeout_s` is killed."""

    def __init__(
        self,
        loop: EventLoop,
        link: socket.socket,
        job: RunHook,
        timeout_s: float,
        on_outcome: Callable[[HookOutcome], None],
    ) -> None:
        self._loop = loop
        self._interval_s = job.interval_s
        self._timeout_s = timeout_s
        self._on_outcome = on_outcome
        self._process = (0, 0)  # known before any timeout is set
        self._finished_calls = 0
        self.has_ended = False
        self._runner = RunnerHandle(loop, link, FromHookRunner, self._on_message, self._on_exit)
        self._runner.send(job)

    def close(self) -> None:
        self.has_ended = True
        self._runner.close()

    def _on_message(self, message: FromHookRunner) -> None:
        match message:
            case HookStarted():
                self._process = message.process
                self._expect_outcome_within(self._timeout_s)
            case HookOutcome():
                self._finished_calls += 1
                if self._interval_s is None:
                    self.close()
                else:
                    self._expect_outcome_within(self._interval_s + self._timeout_s)
                self._on_outcome(message)
            case _:
                refuse(message)

    def _on_exit(self) -> None:
        self._fail("its process died")

    def _expect_outcome_within(self, delay_s: float) -> None:
        due_at = time.monotonic() + delay_s
        self._loop.call_later(delay_s, functools.partial(self._kill_if_stuck, self._finished_calls, due_at))

    def _kill_if_stuck(self, finished_calls: int, due_at: float) -> None:
        if self.has_ended or self._finished_calls > finished_calls:
            return
        if time.monotonic() - due_at > MAX_TIMER_DELAY_S:
            self._expect_outcome_within(self._timeout_s)
            return
        pid, start_time = self._process
        for descendant in procs.below([pid], procs.scan()):
            procs.kill(*descendant.identity)
        procs.kill(pid, start_time)
        self._fail(f"it took longer than hook_timeout ({self._timeout_s:g} s)")

    def _fail(self, error: str) -> None:
        self.close()
        self._on_outcome(HookOutcome(error=error))


# In the hook runner.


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
        import pickle  # the agent has no use for it

        return pickle.loads(base64.b64decode(hook.pickled))
    assert hook.command is not None
    return functools.partial(_run_command, hook.command)


def _run_command(command: str | list[str]) -> None:
    exit_code = subprocess.call(command, shell=isinstance(command, str))
    if exit_code:
        raise RuntimeError(f"the command {procs.describe_exit(exit_code)}")
