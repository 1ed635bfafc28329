"""The real controller with simulated tasks and agents, which run in another process and use real sockets."""

import multiprocessing
import resource
import socket
import time
from collections import deque
from contextlib import suppress

from measuring import ROUNDS, print_table, spread, timed

from zoo_cluster.driver.controller import Controller
from zoo_cluster.model import settings
from zoo_cluster.model.fleet import Allocation, Executor
from zoo_cluster.system.channel import Channel
from zoo_cluster.system.loop import Loop

SECRET, IDLE = "secret", 6
USAGE = {
    "pids": list(range(4000, 4012)),
    "load": 0.03,
    "used_memory": 10**8,
    "frozen": 0,
    "frozen_daemon": None,
    "pgid": 4000,
    "marks": [],
}
RESOURCES = {"CPU": 1.0, "memory": 1e9, "object_store_memory": 1e9, "node:10.0.0.1": 1.0}


class Crowd:
    """Every task and agent. They speak the real protocol, and start no Ray."""

    def __init__(self, port, pipe):
        self.port, self.pipe, self.loop = port, pipe, Loop()
        self.door = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.reports, self.due = {}, deque()
        self.loop.watch(self.door, lambda: self.door.accept()[0].close())
        self.loop.watch(pipe, self.take_request)
        while True:
            self.loop.run_once(0.01)
            while self.due and self.due[0][0] < time.monotonic():
                _, channel, interval = self.due.popleft()
                if channel in self.reports:
                    channel.send({"type": "report", **self.reports[channel]})
                    self.due.append((time.monotonic() + interval, channel, interval))

    def call(self, greeting, on_message):
        channel = Channel.call(["127.0.0.1"], self.port, SECRET, 10)

        def ready():
            try:
                channel.flush()
                for message in channel.read():
                    on_message(channel, message)
                self.loop.watch(channel.socket, ready, write=bool(channel.wire.outgoing))
            except OSError:
                self.loop.forget(channel.socket)
                channel.close()
                self.reports.pop(channel, None)

        channel.send(greeting)
        self.loop.watch(channel.socket, ready)

    def take_request(self):
        kind, what = self.pipe.recv()
        if kind == "agent":
            self.start_agent(what)
        for ticket, executor in what.items() if kind == "tasks" else ():
            offer = {
                "type": "offer",
                "ticket": ticket,
                "executor": executor,
                "host": f"host{executor}",
                "cores": 1,
                "gpus": [],
            }
            self.call(
                offer, lambda channel, message: [self.start_agent(message["seat"]), channel.send({"type": "spawned"})]
            )

    def start_agent(self, seat):
        info = {"ip": "127.0.0.1", "door": self.door.getsockname()[1], "home": "/nowhere"}
        self.call({"type": "hello", "node": seat["node"], "info": info, "report": {"epoch": 0}}, self.obey)

    def obey(self, channel, message):
        if message["type"] == "stop":
            raise ConnectionError
        if message["type"] == "order":
            order, name = message["order"], f"{id(channel):056x}"
            if channel not in self.reports:
                self.due.append(
                    (time.monotonic() + order["interval"] * (len(self.reports) % 97) / 97, channel, order["interval"])
                )
            up = {"ray_id": name, "head": "10.0.0.1:20000", "address": "10.0.0.1:20001", "shelf": "10.0.0.1:20002"}
            self.reports[channel] = {"epoch": order["epoch"], **USAGE, **(up if order["run"] else {})}
            channel.send({"type": "report", **self.reports[channel]})
        elif message["type"] == "ask":
            node = {"dead": False, "idle": 1.5, "working": False, "total": RESOURCES, "free": RESOURCES}
            survey = {"nodes": {report.get("ray_id"): node for report in self.reports.values()}}
            channel.send(
                {"type": "answer", "id": message["id"], "value": survey if message["what"] == "survey" else None}
            )


class Outside:
    """Stands in for Spark and for the driver's Ray session."""

    has_asked = True

    def __init__(self, pipe):
        self.launch = lambda requests, _: pipe.send(("tasks", requests))
        self.launch_here = lambda seat, _: pipe.send(("agent", seat))
        self.open = lambda _, done, __: done(None)
        self.end = lambda _, done, __: done()
        self.prepare = self.stop = self.withdraw = lambda *_: None


def measure(count):
    listener, (ours, theirs) = socket.create_server(("127.0.0.1", 0), backlog=4096), multiprocessing.Pipe()
    crowd = multiprocessing.get_context("spawn").Process(
        target=Crowd, args=[listener.getsockname()[1], theirs], daemon=True
    )
    crowd.start()
    time.sleep(1)
    controller = Controller(
        settings.Settings(), {"cluster": "simulated", "secret": SECRET, "token": None}, listener, None
    )
    controller.launcher = controller.session = Outside(ours)
    executors = {str(number): Executor(str(number), f"host{number}", 1) for number in range(count)}
    controller.intake.allocated(Allocation(executors, False, False, count, count, 1))
    cpu = [time.process_time()]
    start = timed(
        lambda: [controller.start(), controller.mailbox.wait(lambda: controller.fleet.state == "RUNNING" or None, 120)]
    )
    cpu.append(time.process_time())
    time.sleep(IDLE)
    cpu.append(time.process_time())
    assert (controller.fleet.state, controller.fleet.serving()) == ("RUNNING", count)
    assert not [event for event in controller.journal.events if event.state == "SUSPECT" or event.kind == "error"]
    stop = timed(lambda: [controller.stop("done"), controller.join()])
    assert not controller.unreached
    crowd.kill()
    return start, 1000 * (cpu[1] - cpu[0]) / count, 100 * (cpu[2] - cpu[1]) / IDLE, stop


if __name__ == "__main__":
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    columns = [
        "Agents",
        "Start, s",
        "Controller's CPU per agent for the start, ms",
        "Idle controller, % of a core",
        "Stop, s",
    ]
    counts = (250, 1000, 4000)
    rounds = [[measure(count) for count in counts] for _ in range(ROUNDS)]
    by_count = zip(counts, zip(*rounds, strict=True), strict=True)
    print_table(columns, [[f"{count:,}", *map(spread, zip(*each, strict=True))] for count, each in by_count])
