"""Runs the script of `zoo-cluster run`, under a parent that ends all that the script started."""

import os
import runpy
import signal
import sys
from typing import NoReturn

from ..attachment import ScriptCluster
from ..node.linux import procs

ORPHAN_STOP_TIMEOUT_S = 1.0  # once `zoo-cluster run` itself has died
_SHORTEST_TIMER_S = 0.001  # a timer of 0 never fires
_LONGEST_TIMER_S = 1e8  # a much longer one overflows
_SIGNAL_STATUS_BASE = 128  # a shell reports death by signal N as 128 + N


def main(command_pid: str, stop_timeout_s: str, *argv: str) -> None:
    """Forks. The child becomes the script, and the parent supervises it. `command_pid` is `zoo-cluster run`."""
    procs.become_subreaper()
    supervisor_pid = os.getpid()
    script_pid = os.fork()
    if script_pid:
        _supervise(script_pid, int(command_pid), float(stop_timeout_s))
    procs.signal_on_parent_death(supervisor_pid)
    ScriptCluster.join()
    script_path = argv[0]
    sys.argv = list(argv)
    sys.path[0] = os.path.dirname(os.path.realpath(script_path))
    runpy.run_path(script_path, run_name="__main__")


def _supervise(script_pid: int, command_pid: int, stop_timeout_s: float) -> NoReturn:
    """Waits for the script, kills what it left, and exits with its status."""
    _forward_stop_signals(script_pid, command_pid, stop_timeout_s)
    status = 1
    try:
        procs.signal_on_parent_death(command_pid, signal.SIGTERM)
        status = _wait_for(script_pid)
        signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        procs.kill_descendants()
        os._exit(status)


def _forward_stop_signals(script_pid: int, command_pid: int, stop_timeout_s: float) -> None:
    def terminate(*_: object) -> None:
        time_left_s, _interval_s = signal.getitimer(signal.ITIMER_REAL)
        if not time_left_s:  # a second signal neither interrupts the save nor extends it
            os.kill(script_pid, signal.SIGTERM)
            time_left_s = min(stop_timeout_s, _LONGEST_TIMER_S)
        if os.getppid() != command_pid:
            time_left_s = min(time_left_s, ORPHAN_STOP_TIMEOUT_S)
        signal.setitimer(signal.ITIMER_REAL, max(time_left_s, _SHORTEST_TIMER_S))

    def kill(*_: object) -> None:
        os.kill(script_pid, signal.SIGKILL)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the script as well
    signal.signal(signal.SIGALRM, kill)
    signal.signal(signal.SIGTERM, terminate)
    signal.signal(signal.SIGHUP, terminate)


def _wait_for(script_pid: int) -> int:
    """Reaps orphans until the script itself ends. Returns its status as a shell would."""
    while True:
        pid, wait_status = os.wait()
        if pid == script_pid:
            break
    exit_code = os.waitstatus_to_exitcode(wait_status)
    if exit_code < 0:
        return _SIGNAL_STATUS_BASE - exit_code
    return exit_code
