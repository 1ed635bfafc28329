"""The agent's hold on the fork server, and on the processes that it asks of it."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..model.messages import Message
from ..system import bundle, fork_client, procs
from ..system.home import MARKER, Home, write_private
from ..system.lines import Lines
from ..system.loop import Loop

_SERVE = (
    "import sys;sys.path[0]=sys.argv[3]+'/code.zip';from zoo_cluster.agent.forkserver import main;"
    "main(int(sys.argv[1]),int(sys.argv[2]),sys.argv[3],sys.argv[4]!='0')"
)


class ForkServer:
    def __init__(self, home: Home, archive: bytes, env: dict[str, str], cores: int) -> None:
        write_private(home.file("code.zip"), archive)
        write_private(home.file("fork_client.py"), bundle.source(archive, "system.fork_client").encode())
        path = os.pathsep.join(filter(None, [home.file("code.zip"), env.get("PYTHONPATH")]))
        self._home, self._env = home, {**env, "PYTHONPATH": path, MARKER: home.path}
        self._cores = cores
        self.path = home.file("fork")
        self.process: subprocess.Popen[bytes] | None = None

    def ensure_running(self) -> None:
        if self.process and self.process.poll() is None:
            return
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        # Listening before it starts lets requests queue while it imports Ray.
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.path)
            listener.listen(1024)
            arguments = listener.fileno(), os.getpid(), self._home.path, self._cores
            self.process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, *map(str, arguments)],
                env=self._env,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )


class Child:
    """One forked process. `on_message` gets None when it has ended."""

    def __init__(
        self,
        loop: Loop,
        server: ForkServer,
        request: Message,
        on_message: Callable[[Message | None], None],
        descriptors: Sequence[int] = (),
    ) -> None:
        server.ensure_running()
        link = socket.socket(fileno=fork_client.ask(server.path, request, [1, 2, *descriptors]).detach())
        self._loop, self._on_message, self.lines = loop, on_message, Lines(link)
        loop.watch(link, self._read)

    def _read(self) -> None:
        messages = self.lines.read()
        if messages is None:
            self.close()
            self._on_message(None)
        for message in messages or ():
            if self.lines.socket.fileno() >= 0:
                self._on_message(message)

    def close(self) -> None:
        if self.lines.socket.fileno() >= 0:
            self._loop.forget(self.lines.socket)
            self.lines.socket.close()


class Hook:
    """A hook at work. One call that takes longer than `timeout` counts as an error, and is killed."""

    def __init__(
        self, loop: Loop, server: ForkServer, request: Message, timeout: float, on_outcome: Callable[[Message], None]
    ) -> None:
        self._timeout, self._interval, self._on_outcome = timeout, request["interval"], on_outcome
        self._process: tuple[int, int] | None = None
        self._deadline = float("inf")
        self.ended = False
        self._child = Child(loop, server, {"job": "agent.hook_runner", **request}, self._heard)

    def _heard(self, message: Message | None) -> None:
        if message is None:
            self.close()
            self._on_outcome({"error": "its process died"})
        elif "process" in message:
            self._process, self._deadline = tuple(message["process"]), time.monotonic() + self._timeout
        else:
            self._deadline = time.monotonic() + self._interval + self._timeout
            if not self._interval:
                self.close()
            self._on_outcome(message)

    def tick(self, now: float) -> None:
        if now > self._deadline and self._process and not self.ended:
            for proc in procs.below([self._process[0]], procs.scan()):
                procs.kill(*proc.identity)
            procs.kill(*self._process)
            self.close()
            self._on_outcome({"error": f"it took longer than hook_timeout ({self._timeout:g} s)"})

    def close(self) -> None:
        self.ended = True
        self._child.close()
