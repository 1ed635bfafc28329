"""How a GCS comes back: the store that keeps its state, and its process. The head's Ray runner runs this.

The runner turns on Ray's RocksDB store, and reads the GCS's command line and environment from /proc, which works with
either way to start. It reports the GCS's death apart from a failure of the node, and the controller chooses. With a new
`gcs_attempt`, the runner launches the same command again, and raylets, actors and tasks go on. With a new epoch and
`resume_gcs`, the whole head starts on its old store and ports, which is Ray's own way to replace a head's raylet.
"""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial

from ...wire import network
from ...wire.messages.runner import GcsChanged
from ...wire.reports import GcsReport
from ..linux import procs
from . import patches
from .options import Options

FOLDER_NAME = "gcs-store"  # in Ray's temp folder
_USERS_VARIABLES = ("RAY_gcs_storage", "RAY_REDIS_ADDRESS")
_SESSION_FILE = "session_name"  # Ray writes it once the GCS has stored its first value
START_TIMEOUT_S = 30.0
POLL_INTERVAL_S = 0.005


def can_be_used(options: Options) -> bool:
    """Returns whether this Ray has the store, and the user has chosen no other. It imports Ray."""
    chosen_by_variable = any(name in os.environ for name in _USERS_VARIABLES)
    if chosen_by_variable or "gcs_storage" in options.get("system-config", {}):
        return False
    return patches.GCS_STORE.available()


def with_store(options: Options) -> Options:
    """Uses the system config, because tasks would inherit variables and pass them on to any Ray that they start."""
    store = {"gcs_storage": "rocksdb", "gcs_storage_path": _folder(options)}
    return options | {"system-config": options.get("system-config", {}) | store}


def never_worked(options: Options) -> bool:
    """Returns whether a GCS has made the store, but could keep nothing in it."""
    folder = _folder(options)
    return os.path.exists(folder) and not os.path.exists(os.path.join(folder, _SESSION_FILE))


def _folder(options: Options) -> str:
    return os.path.join(options["temp-dir"], FOLDER_NAME)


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
