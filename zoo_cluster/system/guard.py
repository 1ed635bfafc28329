"""A parent that outlives a killed agent and finishes its job."""

import os
import signal
import traceback
from collections.abc import Callable
from typing import NoReturn

from . import procs


def guard(run: Callable[[], None], clean_up: Callable[[], None], patience: float) -> NoReturn:
    """Run `run` in a child. However that ends, kill all that descends from it, and clean up.

    A child that stays stopped for `patience` seconds is killed.
    """
    procs.become_subreaper()
    child = os.fork()
    if child == 0:
        try:
            os.setpgid(0, 0)  # so that one signal to a group cannot take both
            procs.become_subreaper()
            run()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
    signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
    try:
        while True:
            pid, status = os.waitpid(-1, os.WUNTRACED | os.WCONTINUED)
            if pid == child and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                break
            if pid == child:
                signal.setitimer(signal.ITIMER_REAL, patience if os.WIFSTOPPED(status) else 0)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM):
            signal.signal(number, signal.SIG_IGN)
    finally:
        try:
            procs.kill_descendants()
            procs.reap()
            clean_up()
        finally:
            os._exit(0)
