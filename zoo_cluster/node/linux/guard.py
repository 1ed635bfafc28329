"""A parent that outlives a killed agent and finishes its job."""

import os
import signal
import traceback
from collections.abc import Callable
from typing import NoReturn

from . import procs

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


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
    signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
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
    while True:
        pid, status = os.waitpid(-1, os.WUNTRACED | os.WCONTINUED)
        if pid != child:  # an orphan that we have inherited
            continue
        if os.WIFSTOPPED(status):
            signal.setitimer(signal.ITIMER_REAL, max_stopped_s)
        elif os.WIFCONTINUED(status):
            signal.setitimer(signal.ITIMER_REAL, 0)
        else:
            return
