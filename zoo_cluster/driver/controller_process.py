"""The owner's handle on its controller, which is a child process. This runs in the owner's process.

Beside calls and notices, this link carries the controller's orders to the launcher and the launcher's news back. It
also brings the events as they happen, for the `zoo_cluster` logger, and at the end the last status and logs. So
`status()`, `events()` and `logs()` still answer when the controller has exited, and a stop need leave no process.
"""

import json
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from ..node.linux import procs
from ..wire import codec
from ..wire.allocation import Shape
from ..wire.calls import Reply
from ..wire.channel import Channel
from ..wire.codec import Plain
from ..wire.errors import ClusterError, StartupError
from ..wire.events import Event, EventKind
from ..wire.messages import client as api
from ..wire.messages import owner as messages
from ..wire.specs import NodeSpec
from ..wire.worker import Outlet
from .discovery import ClusterRecord
from .handle import PATIENT_TIMEOUT_S, LastingHandle

# Without `site`, so that it starts quickly and runs none of the user's code. The package's folder comes last in the
# path, because it may be a site-packages with modules that are named like Python's own.
START = ";".join(
    [
        "import gc,sys",
        "gc.disable()",
        "sys.path[:]=[*sys.path[1:],sys.argv[1]]",
        "from zoo_cluster.controller.main import main",
        "main()",
    ]
)
EXIT_TIMEOUT_S = 2.0  # from the end of its link
END_POLL_S = 0.005
WARNING_KINDS = {
    EventKind.ERROR,
    EventKind.WARNING,
    EventKind.HOOK_ERROR,
    EventKind.CONFIG_ERROR,
    EventKind.HEAD_LOST,
    EventKind.OUT_OF_MEMORY,
    EventKind.DISK_FULL,
    EventKind.BOOTSTRAP_FAILURE,
    EventKind.INFEASIBLE,
}
FromController = Reply | api.Notice | messages.LauncherOrder | messages.Keepsake
logger = logging.getLogger("zoo_cluster")
logger.addHandler(logging.NullHandler())


class Placer(Protocol):
    """What the controller needs of a launcher. No method may block. `launchers/base.py` says what each does."""

    def start(self, emit: Callable[[messages.LauncherEvent], None]) -> None: ...
    def request(self, tasks: dict[str, str | None], group: str, shape: Shape) -> None: ...
    def cancel(self, in_use: set[str]) -> None: ...
    def note_released(self, request_id: str) -> None: ...
    def start_driver_agent(self, node: NodeSpec) -> None: ...
    def close(self) -> None: ...


class ControllerProcess(LastingHandle):
    """Runs a controller from `start` until the cluster ends. `stop` works at any time, also before `start`."""

    def __init__(self, record: ClusterRecord, launcher: Placer, *, verbose: bool = False) -> None:
        our_end, self._their_end = socket.socketpair()
        self._launcher = launcher
        self._verbose = verbose
        self._echo = Outlet("zoo_cluster-logging")  # a log handler or a terminal may block
        self._process: subprocess.Popen[bytes] | None = None
        self._stop_request: api.Stop | None = None
        self._has_started = False
        channel = Channel(our_end, messages.LINK_SECRET, caller=True)
        channel.wire.max_frame = messages.MAX_MESSAGE_BYTES
        super().__init__(record, channel, PATIENT_TIMEOUT_S)

    def start(self, orders: messages.ControllerOrders, sockets: dict[str, socket.socket]) -> None:
        """Passes down the `sockets` that `controller/main.py` lists. The caller closes its copies."""
        descriptors = {use: each.fileno() for use, each in {**sockets, "owner": self._their_end}.items()}
        package_parent = str(Path(__file__).parents[2])
        command = [sys.executable, "-S", "-c", START, package_parent, f"zoo_cluster-controller {self.record.id}"]
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=list(descriptors.values()),
                env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
                start_new_session=True,  # the terminal's Ctrl-C and Ctrl-Z are for the user's code
            )
            assert self._process.stdin
            with self._process.stdin as pipe:
                pipe.write(json.dumps(codec.to_plain(replace(orders, sockets=descriptors))).encode())
        except OSError as error:
            raise StartupError(f"The cluster's controller cannot start: {error}") from None
        self._their_end.close()
        self._has_started = True

    @property
    def has_died(self) -> bool:
        """Whether it is gone without having taken its nodes down."""
        return self._has_started and self._is_gone and self._final_state is None

    def start_launcher(self) -> None:
        self._launcher.start(self._send)

    def stop(self, reason: str, *, failed: bool = False, timeout_s: float = float("inf")) -> None:
        """Returns when the controller has ended the nodes and has exited, or at the timeout."""
        self._stop_request = self._stop_request or api.Stop(reason, failed)
        if not self._has_started:  # so there are no nodes, and it may never have got its orders
            self._kill()
            self._their_end.close()
        self._timeout_s = min(self._timeout_s, timeout_s)
        try:
            self.request(self._stop_request)
        except ClusterError:  # it is suspended or stuck, and the agents will end by themselves once it is gone
            self._kill()
        # Not Thread.join: an interrupted one marks a living thread as ended.
        deadline = time.monotonic() + timeout_s
        while not self._is_gone and time.monotonic() < deadline:
            time.sleep(END_POLL_S)
        self._echo.close()

    def _kill(self) -> None:
        if self._process:
            self._process.kill()

    # The rest runs on the connection's thread.

    def _run(self) -> None:
        self._echo.start()
        super()._run()
        self._echo.close()

    def _on_message(self, encoded: Plain) -> None:
        message: FromController = codec.decode(FromController, encoded)
        match message:
            case messages.RequestTasks():
                self._launcher.request(message.tasks, message.group, message.shape)
            case messages.WithdrawTasks():
                self._launcher.cancel(set(message.in_use))
            case messages.TaskReleased():
                self._launcher.note_released(message.request_id)
            case messages.StartDriverAgent():
                self._launcher.start_driver_agent(message.node)
            case messages.NewEvents():
                self._keep_events(message.events, message.count)
            case messages.KeptLogs():
                self._logs.update({(name, message.previous): message.files for name in message.names})
            case messages.KeptWorker():
                self._workers.append(message.record)
            case messages.FinalState():
                self._final_state = message
            case _:
                self._deliver(message)

    def _conclude(self) -> api.ClusterEnded:
        self._launcher.close()
        exit_code = self._reap()
        if self._final_state:
            last = self._final_state.progress
            return api.ClusterEnded(last.reason, last.failed, last.unreached_hosts)
        if self._end:
            return self._end
        if self._stop_request:
            end = api.ClusterEnded(self._stop_request.reason, self._stop_request.failed)
        else:
            end = api.ClusterEnded(f"The cluster's controller {procs.describe_exit(exit_code)}.", failed=True)
        kind = EventKind.ERROR if end.failed else EventKind.CLUSTER_STATE
        self._keep_events([Event(time.time(), kind, end.reason)], self._event_count + 1)
        return end

    def _reap(self) -> int:
        if self._process is None:
            return 0
        try:
            return self._process.wait(EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def _keep_events(self, events: list[Event], count: int) -> None:
        self._events.extend(events)
        self._event_count = count
        for event in events:
            self._echo.submit(partial(self._show, event))

    def _show(self, event: Event) -> None:
        logger.log(logging.WARNING if event.kind in WARNING_KINDS else logging.INFO, "%s", event.message)
        if not self._verbose:
            return
        try:
            print(f"zoo_cluster {event}", flush=True)
        except (OSError, ValueError):  # standard output is closed
            self._verbose = False
