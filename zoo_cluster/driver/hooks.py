"""Runs the user's on_save and on_change on the driver."""

import json
import queue
import threading
from collections.abc import Callable
from typing import Any

from ..node.linux import command, procs
from ..wire.calls import Requester
from ..wire.events import EventKind
from ..wire.messages.client import FinishSave, RecordEvent, SaveRequested
from ..wire.settings import Settings
from ..wire.snapshot import Snapshot
from ..wire.worker import Worker, get_within

SESSION_TIMEOUT_S = 120.0
STDERR_CHARS = 500


class DriverHooks:
    """Gives each call a thread. One that outlasts hook_timeout is reported and left, as a thread cannot be killed.

    `present` turns a snapshot into what the user's function gets. `await_session` waits until this process is
    connected to Ray in a generation, or for a timeout.
    """

    def __init__(
        self,
        settings: Settings,
        cluster: Requester,
        present: Callable[[Snapshot], Any],
        await_session: Callable[[int, float], bool],
    ) -> None:
        self._settings = settings
        self._cluster = cluster
        self._present = present
        self._await_session = await_session
        self._change_worker = Worker("zoo_cluster-changes")
        self._newest_change: Snapshot | None = None
        self._is_stopped = False

    def start(self) -> None:
        if self._settings.on_change is not None:
            self._change_worker.start()

    def stop(self) -> None:
        self._is_stopped = True
        self._change_worker.stop()

    def save(self, notice: SaveRequested) -> None:
        if self._settings.on_save is None:
            self._cluster.request(FinishSave(notice.save_id))
        else:
            threading.Thread(target=self._save, args=[notice], name="zoo_cluster-save", daemon=True).start()

    def membership_settled(self, snapshot: Snapshot) -> None:
        """Calls of on_change do not overlap, and of those that had to wait only the newest is made."""
        if self._settings.on_change is not None:
            self._newest_change = snapshot
            self._change_worker.submit(lambda: self._report_change(snapshot))

    def _save(self, notice: SaveRequested) -> None:
        self._call("on_save", notice.snapshot)
        self._cluster.request(FinishSave(notice.save_id))

    def _report_change(self, snapshot: Snapshot) -> None:
        self._await_session(snapshot.generation, SESSION_TIMEOUT_S)  # the hook may use Ray
        if snapshot is self._newest_change and not self._is_stopped:
            self._call("on_change", snapshot)

    def _call(self, name: str, snapshot: Snapshot) -> None:
        timeout_s = self._settings.hook_timeout
        outcome: queue.SimpleQueue[str | None] = queue.SimpleQueue()

        def run() -> None:
            outcome.put(self._run_hook(getattr(self._settings, name), snapshot))

        threading.Thread(target=run, name=f"zoo_cluster-{name}", daemon=True).start()
        try:
            error = get_within(outcome, timeout_s)
        except queue.Empty:
            error = f"it took longer than hook_timeout ({timeout_s:g} s)"
        if error:
            self._cluster.request(RecordEvent(EventKind.HOOK_ERROR, f"{name} failed: {error}"))

    def _run_hook(self, hook: Any, snapshot: Snapshot) -> str | None:
        """Returns why it failed, if it did."""
        try:
            if callable(hook):
                hook(self._present(snapshot))
                return None
            return self._run_command(hook, snapshot)
        except BaseException as error:
            return f"{type(error).__name__}: {error}"

    def _run_command(self, hook: Any, snapshot: Snapshot) -> str | None:
        status_json = json.dumps(snapshot.to_dict()).encode()
        ended = command.run(hook, None, self._settings.hook_timeout, status_json)
        if ended.code == 0:
            return None
        return f"the command {procs.describe_exit(ended.code)}: {ended.err[-STDERR_CHARS:].strip()}"
