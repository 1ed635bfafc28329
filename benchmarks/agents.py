"""The real controller with simulated tasks and agents, which run in another process and use real sockets."""

import multiprocessing
import resource
import socket
import time
from contextlib import suppress

from measuring import ROUNDS, print_table, spread, timed
from support.crowd import Crowd, CrowdLauncher

from zoo_cluster.controller.service import ControllerService
from zoo_cluster.controller.status import ClusterLabels
from zoo_cluster.driver.local_handle import LocalHandle
from zoo_cluster.wire.messages.client import GetEvents, Stop
from zoo_cluster.wire.settings import Settings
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


def measure(count):
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    port = listener.getsockname()[1]
    ours, theirs = multiprocessing.Pipe()
    crowd = multiprocessing.get_context("spawn").Process(target=run_crowd, args=[port, theirs], daemon=True)
    crowd.start()
    ours.recv()
    launcher = CrowdLauncher(count, lambda *request: ours.send(request))
    spec = ClusterSpec("simulated", ["127.0.0.1"], port, SECRET)
    service = ControllerService(spec, Settings(), ClusterLabels("simulated"), listener, launcher)
    handle = LocalHandle(service)

    def start():
        service.start()
        handle.wait_until(lambda progress: progress.state == "RUNNING", 120, "It did not start")

    def stop():
        handle.request(Stop("done"))
        service.join()

    cpu_before_s = time.process_time()
    start_s = timed(start)
    cpu_started_s = time.process_time()
    time.sleep(IDLE_S)
    cpu_idled_s = time.process_time()
    assert handle.progress().serving_nodes == count
    assert not [
        event for event in handle.request(GetEvents()).events if event.state == "SUSPECT" or event.kind == "error"
    ]
    stop_s = timed(stop)
    assert not handle.progress().unreached_hosts
    crowd.kill()
    start_cpu_ms = 1000 * (cpu_started_s - cpu_before_s) / count
    idle_percent = 100 * (cpu_idled_s - cpu_started_s) / IDLE_S
    return start_s, start_cpu_ms, idle_percent, stop_s


if __name__ == "__main__":
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    rounds = [[measure(count) for count in COUNTS] for _ in range(ROUNDS)]
    by_count = zip(COUNTS, zip(*rounds, strict=True), strict=True)
    print_table(COLUMNS, [[f"{count:,}", *map(spread, zip(*each, strict=True))] for count, each in by_count])
