"""Notes what a running cluster has on this host, to check afterwards that it is gone."""

import os
from collections.abc import Collection
from contextlib import suppress

import psutil

from ..node.linux import node_dir, procs
from ..wire.snapshot import Snapshot
from .process_table import describe, running_processes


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
