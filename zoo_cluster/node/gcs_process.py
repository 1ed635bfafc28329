"""Starts a head's GCS again in place, with the command line and the environment of the first one."""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial

from ..wire import network
from ..wire.messages.runner import GcsChanged
from ..wire.reports import GcsReport
from .linux import procs

START_TIMEOUT_S = 30.0
POLL_INTERVAL_S = 0.005


class GcsProcess:
    """The GCS of one Ray runner. `tell_agent` hears when it has gone, and when a new one listens."""

    def __init__(self, pid: int, address: str, tell_agent: Callable[[GcsChanged], None]) -> None:
        self._command = procs.read(pid, "cmdline").split(b"\0")[:-1]
        if not self._command:
            raise RuntimeError("the GCS has ended")
        variables = procs.read(pid, "environ").split(b"\0")
        self._env = {name: value for name, _, value in (each.partition(b"=") for each in variables) if name}
        self._address = address
        self._tell_agent = tell_agent
        self._lock = threading.Lock()
        self._attempt = 0
        self._current: procs.Identity | None = procs.identity(pid)
        self._child: subprocess.Popen[bytes] | None = None  # if it were collected, Popen would reap the process

    def note_exit(self, pid: int, exit_code: int) -> None:
        """Takes the exit of any child of the runner, any number of times."""
        with self._lock:
            if self._current and self._current[0] == pid:
                self._current = None
                self._report_failure(f"its GCS {procs.describe_exit(exit_code)}")

    def restart(self, attempt: int) -> None:
        """Replaces the GCS, dead or frozen. The new one dies with the calling thread."""
        with self._lock:
            self._attempt = attempt
            if self._current:
                _kill_and_wait(self._current)
                self._current = None
            die_with_runner = partial(procs.signal_on_parent_death, os.getpid())
            try:
                self._child = subprocess.Popen(self._command, env=self._env, preexec_fn=die_with_runner)
            except (OSError, subprocess.SubprocessError) as error:
                self._report_failure(f"its GCS could not be launched: {error}")
                return
            self._current = procs.identity(self._child.pid)
            threading.Thread(target=self._await_port, args=[self._current], daemon=True).start()

    def _await_port(self, process: procs.Identity) -> None:
        """A GCS opens its port once it has loaded its state."""
        deadline = time.monotonic() + START_TIMEOUT_S
        listens = False
        while not listens and process == self._current and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_S)
            listens = network.is_listening(*network.split(self._address))
        with self._lock:
            if process != self._current:
                return
            if listens:
                self._tell_agent(GcsChanged(GcsReport(self._attempt), pid=process[0]))
            else:
                self._report_failure(f"its GCS did not open its port within {START_TIMEOUT_S:g} s")

    def _report_failure(self, reason: str) -> None:
        self._tell_agent(GcsChanged(GcsReport(self._attempt, reason)))


def _kill_and_wait(process: procs.Identity) -> None:
    """It holds the port and the store's lock to its end."""
    procs.kill_all(lambda table: [proc for proc in table if proc.identity == process])
