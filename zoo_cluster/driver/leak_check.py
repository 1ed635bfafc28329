"""Notes what a running cluster has on this host, to check afterwards that it is gone. The demo and pytest's fixture do.

It reads the processes with psutil, so that it does not share a mistake with the agents, which use node/linux/procs.py.
"""

import os
from collections.abc import Collection
from contextlib import suppress

import psutil

from ..node.linux import node_dir, procs
from ..wire.snapshot import Snapshot


class LeakCheck:
    """Remembers the folders and processes of a cluster's nodes on this host. Make it while the cluster runs."""

    def __init__(self, snapshot: Snapshot) -> None:
        this_host = os.uname().nodename
        agent_pids = {node.agent_pid for node in snapshot.nodes if node.host == this_host}
        self.folders: list[str] = []
        self.processes: set[psutil.Process] = set()  # psutil tells a process from a later one with its pid
        for folder in node_dir.own_node_dirs():
            owners = _living_owners(folder)
            if any(owner.pid in agent_pids for owner in owners):
                self.folders.append(folder)
                self._add_process_trees(owners)

    def _add_process_trees(self, roots: list[psutil.Process]) -> None:
        for root in roots:
            self.processes.add(root)
            with suppress(psutil.Error):
                self.processes.update(root.children(recursive=True))

    def left(self) -> list[str]:
        """Names the processes and folders that are still there, and later processes that carry a node's marker."""
        leaks = []
        for process in running_processes():
            if process in self.processes or _has_marker(process, self.folders):
                with suppress(psutil.Error):
                    leaks.append(describe(process))
        return leaks + [folder for folder in self.folders if os.path.lexists(folder)]

    def __str__(self) -> str:
        return f"{len(self.processes)} processes and {len(self.folders)} folders"


def _living_owners(folder: str) -> list[psutil.Process]:
    """Finds the processes that own a node's folder, by host id, pid and start time.

    The pid alone is not enough: another PID namespace may share this /tmp, and a dead owner's pid may be reused.
    """
    record = node_dir.read_record(os.path.join(folder, node_dir.OWNER_FILE))
    if record is None or record["host"] != procs.host_id():
        return []
    owners = []
    for pid, start_time in record["owners"]:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if procs.is_alive(pid, start_time):
                owners.append(process)
    return owners


def _has_marker(process: psutil.Process, folders: Collection[str]) -> bool:
    try:
        return process.environ().get(node_dir.MARKER) in folders
    except (psutil.Error, OSError):  # another user's, or a kernel thread
        return False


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
