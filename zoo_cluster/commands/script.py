"""Runs the script of `zoo-cluster run`, under a parent that ends all that the script started."""

import os
import runpy
import signal
import sys
from typing import NoReturn

from ..adapters import ray_session
from ..client import prepare_to_attach
from ..system import procs

GRACE = 5


def _keep(script: int, launcher: int) -> NoReturn:
    def end(*_: object) -> None:
        os.kill(script, signal.SIGTERM)
        signal.alarm(GRACE if os.getppid() == launcher else 1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the script as well
    signal.signal(signal.SIGALRM, lambda *_: os.kill(script, signal.SIGKILL))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, end)
    code = 1
    try:
        procs.signal_on_parent_death(launcher, signal.SIGTERM)
        while (ended := os.wait())[0] != script:
            pass
        signal.alarm(0)
        code = os.waitstatus_to_exitcode(ended[1])
    finally:
        procs.kill_descendants()
        os._exit(code if code >= 0 else 128 - code)


def main(launcher: str, *argv: str) -> None:
    procs.become_subreaper()
    keeper = os.getpid()
    if script := os.fork():
        _keep(script, int(launcher))
    procs.signal_on_parent_death(keeper)
    ray_session.redirect_init(prepare_to_attach(None))
    sys.argv, sys.path[0] = list(argv), os.path.dirname(os.path.realpath(argv[0]))
    runpy.run_path(argv[0], run_name="__main__")
