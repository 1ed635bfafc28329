"""The guard: a parent that outlives a killed agent and finishes its job. It is the first link of why nothing is left.

Guard, agent, fork server and worker reapers are subreapers, so no descendant escapes them, even by `setsid` or a double
fork. The guard cleans up when the agent dies, and each of the others kills its descendants when its parent dies. For
the case that all die at once, `node_dir.sweep` reads their record later.
"""

import os
import signal
import traceback
from collections.abc import Callable
from typing import NoReturn

from . import procs

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
TICK_S = 0.25


def guard(run: Callable[[], None], clean_up: Callable[[], None], max_stopped_s: float) -> NoReturn:
    """Runs `run` in a child. However that ends, kills all that descends from it, and cleans up.

    A child that stays stopped for `max_stopped_s` is killed.
    """
    procs.become_subreaper()
    child = os.fork()
    if child == 0:
        _run_child(run)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
    try:
        _wait_for_exit(child, max_stopped_s)
        for number in (*STOP_SIGNALS, signal.SIGALRM):
            signal.signal(number, signal.SIG_IGN)
    finally:
        try:
            procs.kill_descendants()
            procs.reap()
            clean_up()
        finally:
            os._exit(0)


def _run_child(run: Callable[[], None]) -> NoReturn:
    try:
        os.setpgid(0, 0)  # so that one signal to a group cannot take both
        procs.become_subreaper()
        run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _wait_for_exit(child: int, max_stopped_s: float) -> None:
    """Counts ticks, and sets no single alarm: time in which this process is stopped too, as all are, must not count."""
    stopped_s = 0.0

    def on_tick(*_: object) -> None:
        nonlocal stopped_s
        stopped_s += TICK_S
        if stopped_s >= max_stopped_s:
            os.kill(child, signal.SIGKILL)

    signal.signal(signal.SIGALRM, on_tick)
    while True:
        pid, status = os.waitpid(-1, os.WUNTRACED | os.WCONTINUED)
        if pid != child:  # an orphan that we have inherited
            continue
        stopped_s = 0.0
        tick_s = TICK_S if os.WIFSTOPPED(status) else 0
        signal.setitimer(signal.ITIMER_REAL, tick_s, tick_s)
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            return
