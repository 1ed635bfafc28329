"""The agent's hold on a running pre_hook or health_check."""

from collections.abc import Callable
from functools import partial

from ..wire.calls import refuse
from ..wire.event_loop import EventLoop
from ..wire.messages.runner import FromHookRunner, HookOutcome, HookStarted, RunHook
from .children import Child, Forker
from .linux import procs


class Hook:
    """Runs a hook in a runner, and passes on each call's outcome. A call that outlasts `timeout_s` is killed."""

    def __init__(
        self,
        loop: EventLoop,
        server: Forker,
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
        self._runner = Child(loop, server.fork("node.hook_runner"), FromHookRunner, self._on_message, self._on_exit)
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
        self._loop.call_later(delay_s, partial(self._kill_if_stuck, self._finished_calls))

    def _kill_if_stuck(self, finished_calls: int) -> None:
        if self.has_ended or self._finished_calls > finished_calls:
            return
        pid, start_time = self._process
        for descendant in procs.below([pid], procs.scan()):
            procs.kill(*descendant.identity)
        procs.kill(pid, start_time)
        self._fail(f"it took longer than hook_timeout ({self._timeout_s:g} s)")

    def _fail(self, error: str) -> None:
        self.close()
        self._on_outcome(HookOutcome(error=error))
