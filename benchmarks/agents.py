"""The real controller, in its process, with simulated tasks and agents. They use real sockets, from another process."""

import multiprocessing
import os
import resource
import socket
import time
from contextlib import suppress

from measuring import ROUNDS, print_table, spread, timed
from support import lab
from support.controller import start_controller
from support.crowd import Crowd, CrowdLauncher

from zoo_cluster.wire.messages.client import GetEvents
from zoo_cluster.wire.specs import ClusterSpec

SECRET = "secret"
IDLE_S = 12
COUNTS = (250, 1000, 4000, 10_000)
COLUMNS = [
    "Agents",
    "Start, s",
    "Controller's CPU per agent for the start, ms",
    "Idle controller, % of a core",
    "Stop, s",
]


def run_crowd(port, pipe):
    crowd = Crowd(port, SECRET)

    def take_request():
        method, argument = pipe.recv()
        getattr(crowd, method)(argument)

    crowd.loop.watch(pipe, take_request)
    pipe.send("ready")
    crowd.run()


def cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


def measure(count):
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    port = listener.getsockname()[1]
    ours, theirs = multiprocessing.Pipe()
    crowd = multiprocessing.get_context("spawn").Process(target=run_crowd, args=[port, theirs], daemon=True)
    crowd.start()
    ours.recv()
    launcher = CrowdLauncher(count, lambda *request: ours.send(request))
    spec = ClusterSpec("simulated", ["127.0.0.1"], port, SECRET)
    began = time.monotonic()
    handle = start_controller(spec, listener, launcher)
    controller = lab.controller_of(os.getpid())
    handle.wait_until(lambda progress: progress.state == "RUNNING", 120, "It did not start")
    start_s = time.monotonic() - began
    cpu_started_s = cpu_seconds(controller)
    time.sleep(IDLE_S)
    cpu_idled_s = cpu_seconds(controller)
    assert handle.progress().serving_nodes == count
    assert not [
        event for event in handle.request(GetEvents()).events if event.state == "SUSPECT" or event.kind == "error"
    ]
    stop_s = timed(lambda: handle.stop("done"))
    assert not handle.progress().unreached_hosts
    crowd.kill()
    crowd.join()
    start_cpu_ms = 1000 * cpu_started_s / count
    idle_percent = 100 * (cpu_idled_s - cpu_started_s) / IDLE_S
    return start_s, start_cpu_ms, idle_percent, stop_s


if __name__ == "__main__":
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    rounds = [[measure(count) for count in COUNTS] for _ in range(ROUNDS)]
    by_count = zip(COUNTS, zip(*rounds, strict=True), strict=True)
    print_table(COLUMNS, [[f"{count:,}", *map(spread, zip(*each, strict=True))] for count, each in by_count])
