"""Reads this host's processes with psutil. Agents lack psutil, and use node/linux/procs.py."""

import os
from contextlib import suppress

import psutil


def running_processes() -> list[psutil.Process]:
    running = []
    for pid in psutil.pids():  # not process_iter(), whose cache may hold an earlier process with the same pid
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if _is_running(process):
                running.append(process)
    return running


def running_children() -> list[psutil.Process]:
    """Returns the direct children of this process."""
    running = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if _is_running(child):
                running.append(child)
    return running


def pids_in_group(pgid: int) -> list[int]:
    pids = []
    for process in running_processes():
        with suppress(OSError):
            if os.getpgid(process.pid) == pgid:
                pids.append(process.pid)
    return sorted(pids)


def describe(process: psutil.Process) -> str:
    return f"{process.name()} (pid {process.pid})"


def _is_running(process: psutil.Process) -> bool:
    """A process shows as a zombie once its main thread has exited, even while its other threads run on."""
    has_exited = process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return not has_exited or process.num_threads() > 1
