"""The life cycle of one of Ray's tools, in the Ray runner: checked, forked, awaited, and started again if it dies."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from ...wire.events import EventKind
from ...wire.immutable import immutable
from ...wire.messages.agent import AgentEvent
from ...wire.messages.runner import ApiServerLaunched
from ...wire.specs import MemoryLimit
from .. import fork_client, fork_request, memory, versions
from ..linux import host, procs

START_TIMEOUT_S = 120.0
RETRY_DELAY_S = 5.0  # after a failed start; the callers that waited for it get its error


class Unavailable(Exception):
    """A tool cannot run. The text says why, and what to do."""


@immutable
class Surroundings:
    """What the tools of one node have in common."""

    ip: str
    node_dir: str
    agent_pid: int  # the node's processes are this one's descendants
    memory_limit: MemoryLimit | None
    tell_agent: Callable[[AgentEvent | ApiServerLaunched], None]


@immutable
class ToolSpec:
    """What tells the API server from a dashboard agent."""

    name: str
    argv: list[str]
    env: dict[str, str]
    footprint: memory.Footprint
    log_file: str
    is_api_server: bool


class Tool:
    """Any thread may call `ensure_running`. One start serves all who wait for it."""

    def __init__(self, spec: ToolSpec, surroundings: Surroundings) -> None:
        self._spec = spec
        self._surroundings = surroundings
        self._lock = threading.Lock()
        self._failure = ""
        self._retry_at = 0.0
        self._warned: set[bool] = set()  # by `tell_drivers`. Ray Data may call once per task, and one event says it all
        self.is_running = False

    def ensure_running(self, *, tell_drivers: bool) -> None:
        """Returns when the tool serves. Raises Unavailable, and reports the first such failure as an event."""
        with self._lock:
            if self.is_running:
                return
            try:
                self._check()
                self._start()
            except Unavailable as cause:
                text = f"{self._spec.name} cannot start on {self._surroundings.ip}: {cause}"
                if tell_drivers not in self._warned:
                    self._warned.add(tell_drivers)
                    self._surroundings.tell_agent(AgentEvent(EventKind.WARNING, text, tell_drivers))
                raise Unavailable(text) from None

    def _check(self) -> None:
        if time.monotonic() < self._retry_at:
            raise Unavailable(self._failure)
        if not versions.has_dashboard():
            raise Unavailable(f"{sys.executable} has only plain Ray. {versions.dashboard_remedy()}")
        processes = procs.below([self._surroundings.agent_pid], procs.scan())
        used = memory.Footprint(
            resident=sum(proc.rss for proc in processes),
            proportional=sum(map(procs.proportional_size, processes)),
        )
        _, available = host.memory()
        shortage = memory.shortage(self._spec.footprint, used, self._surroundings.memory_limit, available)
        if shortage:
            raise Unavailable(shortage)

    def _start(self) -> None:
        started_at = time.monotonic()
        try:
            self._launch()
        except (Unavailable, OSError) as error:
            self._failure = str(error)
            self._retry_at = time.monotonic() + RETRY_DELAY_S
            raise Unavailable(self._failure) from None
        self._warned.clear()
        self._report(f"{self._spec.name} has started in {time.monotonic() - started_at:.1f} s")

    def _launch(self) -> None:
        """Forks the tool and waits for it. `process.run` is the other end of the link."""
        server_path = os.path.join(self._surroundings.node_dir, fork_request.SOCKET_NAME)
        env = {os.fsencode(name): os.fsencode(value) for name, value in self._spec.env.items()}
        request = fork_client.request_fork(server_path, "node.tools.process", self._spec.argv, env, [])
        with socket.socket(fileno=request.detach()) as link:
            lines = link.makefile("rb")  # it keeps the link open
            link.settimeout(START_TIMEOUT_S)
            pid = int(self._read_line(lines))
            try:
                if self._spec.is_api_server:
                    self._surroundings.tell_agent(ApiServerLaunched(procs.identity(pid)))
                problem = self._read_line(lines)
                if problem:
                    raise Unavailable(problem)
            except BaseException:
                _kill_group(pid)
                raise
            link.settimeout(None)
        self.is_running = True
        threading.Thread(target=self._await_death, args=[lines, pid], daemon=True).start()

    def _read_line(self, lines: BinaryIO) -> str:
        advice = f"See {self._spec.log_file} and node.log in that node's logs."
        try:
            line = lines.readline()
        except TimeoutError:
            raise Unavailable(f"it was not ready after {START_TIMEOUT_S:g} s. {advice}") from None
        if not line:
            raise Unavailable(f"it ended while it started. {advice}")
        return line.decode(errors="replace").strip()

    def _await_death(self, lines: BinaryIO, pid: int) -> None:
        with lines, suppress(OSError):
            lines.read()
        _kill_group(pid)
        self.is_running = False
        self._report(f"{self._spec.name} has ended. The next call starts it again.")

    def _report(self, text: str) -> None:
        self._surroundings.tell_agent(AgentEvent(EventKind.TOOL, text))


def _kill_group(leader_pid: int) -> None:
    with suppress(OSError):
        os.killpg(leader_pid, signal.SIGKILL)
