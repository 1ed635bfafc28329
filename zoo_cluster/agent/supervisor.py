"""The agent: it owns one Ray node, reports on it, and ends it when told, or when nobody is left to tell it."""

import os
import signal
import socket
import time
from contextlib import suppress

from ..model.errors import StartupError
from ..model.messages import Message, Plan, Seat
from ..model.units import format_size
from ..system import home as homes
from ..system import host, network, procs
from ..system.loop import Loop
from . import preflight
from .children import ForkServer
from .link import Link
from .logs import FIRST, Logs
from .node import RayNode, environment
from .usage import Usage

KIB, MIB = 2**10, 2**20
WATCH_PARENT = 0.25
STREAMED = (*FIRST, "worker-")


class Supervisor:
    def __init__(
        self,
        archive: bytes,
        plan: Plan,
        seat: Seat,
        home: homes.Home | None,
        trouble: str | None,
        guard: tuple[int, int],
    ) -> None:
        self._plan, self._seat, self._home, self._loop = plan, seat, home, Loop()
        self._guard = guard
        self._link = Link(self._loop, plan, self._hello, self._heard)
        self._usage, self._logs = Usage(None, False), Logs(home) if home else None
        self._node: RayNode | None = None
        self._server: ForkServer | None = None
        self._door: socket.socket | None = None  # lets the driver find out whether it can reach this host
        self._info: Message = {"agent_pid": os.getpid(), "guard_pid": self._guard[0], "ip": seat["ip"]}
        self._streamed: dict[str, int] = {}
        self._interval, self._disk_full = 1.0, False
        self._due = dict.fromkeys(("report", "memory", "logs", "chores"), time.monotonic() + 0.5)
        self._ending: str | None = None
        self._trouble = trouble
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._signalled)
        try:
            if home:
                self._prepare(archive, home)
        except (StartupError, OSError) as error:
            self._trouble = str(error)

    def _prepare(self, archive: bytes, home: homes.Home) -> None:
        plan, seat = self._plan, self._seat
        home.add_owner()
        budget = preflight.check(plan, seat, home)
        self._server = ForkServer(home, archive, environment(plan, seat), seat["cores"])
        self._server.ensure_running()
        self._door = network.Ports(plan["port_range"]).listen(seat["ip"])
        self._info |= {"home": home.path, "door": self._door.getsockname()[1]}
        self._info |= {"memory": budget.total, "object_store": budget.object_store}
        container = plan["container"]
        limited = (container or plan["memory"]) and not seat["on_driver"]
        self._usage = Usage(budget.total if limited else None, bool(container and container["counts_rss"]))
        self._node = RayNode(self._loop, plan, seat, home, budget, self._server, self._report, self._answer)

    def run(self) -> None:
        try:
            self._link.tick(time.monotonic())
            homes.sweep()
            while self._ending is None:
                self._loop.run_once(self._tick(time.monotonic()))
        except BaseException as error:
            self._ending = f"its agent failed with {error!r}"
            raise
        finally:
            self._finish()

    def _signalled(self, number: int, _: object) -> None:
        self._ending = f"its agent got {signal.Signals(number).name}"

    def _tick(self, now: float) -> float:
        """Returns how long it may wait."""
        wait = min(WATCH_PARENT, self._link.tick(now))
        if not procs.is_alive(*self._seat["parent"]):
            self._ending = "the driver has ended" if self._seat["on_driver"] else "its executor ended"
        elif os.getppid() != self._guard[0]:
            self._ending = "its guard was killed"
        self._ending = self._ending or self._link.verdict
        if self._ending:
            return 0
        if self._node:
            self._node.tick(now)
        for name, work, interval in (
            ("report", self._routine_report, self._interval),
            ("memory", self._watch_memory, self._usage.interval),
            ("logs", self._stream_logs, 3),
            ("chores", self._chores, 10),
        ):
            if now >= self._due[name]:
                self._due[name] = now + interval
                work()
        return min(wait, min(self._due.values()) - now)

    def _hello(self) -> Message:
        return {"type": "hello", "node": self._seat["node"], "info": self._info, "report": self._facts()}

    def _facts(self) -> Message:
        if self._node is None:
            return {"epoch": 0, "failure": self._trouble}
        now, marks, self._node.marks = time.monotonic(), self._node.marks, []
        usage = self._usage.sample(now, self._node.daemons)
        if self._home:
            self._home.note_processes([proc.identity for proc in self._usage.processes])
        pgid = self._server.process.pid if self._server and self._server.process else None
        return {**self._node.facts, **usage, "pgid": pgid, "marks": [(name, now - at) for name, at in marks]}

    def _routine_report(self) -> None:
        if self._server and self._server.process:
            self._server.process.poll()  # first, so that it sees its own child end
        procs.reap()
        if self._link.has_room:
            self._report()

    def _report(self) -> None:
        facts = self._facts()
        if "failure" in facts and self._streamed.get("/failure") != facts["epoch"] + 1:
            self._streamed = {"/failure": facts["epoch"] + 1}
            self._send_logs(whole=True)
        self._link.send({"type": "report", **facts})

    def _send_logs(self, *, whole: bool) -> None:
        if self._logs and whole:
            each, total = (MIB, 2 * MIB) if self._plan["keep_logs"] else (16 * KIB, 128 * KIB)
            self._link.send({"type": "logs", "files": self._logs.read({}, each, total), "whole": True})
        elif self._logs and (files := self._logs.read(self._streamed, 2 * KIB, 8 * KIB, STREAMED)):
            self._link.send({"type": "logs", "files": files, "whole": False})

    def _stream_logs(self) -> None:
        """So that the driver has something to show if this host vanishes."""
        if self._link.has_room and not (self._node and "failure" in self._node.facts):
            self._send_logs(whole=False)

    def _heard(self, message: Message) -> None:
        if message["type"] == "stop":
            self._ending = "the driver stopped it"
        elif message["type"] == "order" and self._node:
            self._interval = message["order"]["interval"]
            if self._door and message["order"]["run"]:
                self._door.close()
            self._node.obey(message["order"])
        elif message["type"] == "ask" and message["what"] == "logs":
            files = self._logs.read(message["cursor"], 256 * KIB, 2 * MIB) if self._logs else {}
            self._answer({"id": message["id"], "value": {"files": files, "cursor": message["cursor"]}})
        elif message["type"] == "ask" and self._node:
            self._node.ask(message)

    def _answer(self, answer: Message) -> None:
        self._link.send({"type": "answer", **answer})

    def _watch_memory(self) -> None:
        if found := self._usage.culprit():
            proc, size, total = found
            container = self._plan["container"]
            setting = container["setting"] if container and not self._plan["memory"] else "ray_node_memory"
            text = (
                f"out of memory: it used {format_size(total)} of its {format_size(self._info['memory'])}, so its "
                f"largest worker (pid {proc.pid}, {format_size(size)}) was killed. Raise {setting}."
            )
            self._link.send({"type": "event", "kind": "out_of_memory", "text": text})
            procs.kill(*proc.identity)
            print(f"zoo_cluster: {text}", flush=True)

    def _chores(self) -> None:
        if self._home and self._logs and self._node:
            self._logs.trim()
            folders = (self._home.file(name) for name in ("ray", "spill"))
            full = [os.path.realpath(folder) for folder in folders if host.free_space(folder) < preflight.DISK]
            if full and not self._disk_full:
                self._link.send({"type": "event", "kind": "disk_full", "text": f"the disk of {full[0]} is full"})
            self._disk_full = bool(full)

    def _finish(self) -> None:
        """The link closes last, so that its end tells the driver that nothing is left."""
        self._link.send({"type": "leaving", "reason": self._ending})
        procs.kill_descendants()
        procs.reap()
        with suppress(OSError):
            print(f"zoo_cluster: the node ended, because {self._ending}", flush=True)
        self._send_logs(whole=True)
        if self._home:
            self._home.remove()
        if not self._link.verdict:
            self._link.flush(2 if self._plan["keep_logs"] else 0.3)
        procs.kill(*self._guard)
        deadline = time.monotonic() + 1
        while os.getppid() == self._guard[0] and time.monotonic() < deadline:
            time.sleep(0.001)
