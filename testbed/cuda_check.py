"""Checks on a machine with a real GPU that workers forked by a node can use CUDA. It needs Ray and torch, not Spark.

    testbed/lab -- python testbed/cuda_check.py [--preload]

With `--preload`, torch is imported before the fork.

The controller, the agents and Ray are real. In Spark's place, this process offers itself as an executor with GPU 0.
"""

import os
import queue
import secrets
import socket
import sys
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

from zoo_cluster.driver.controller_process import ControllerProcess
from zoo_cluster.driver.discovery import ClusterRecord
from zoo_cluster.driver.launchers.base import Launcher
from zoo_cluster.driver.ray import driver, environment
from zoo_cluster.node import bundle, versions
from zoo_cluster.node.linux import procs
from zoo_cluster.node.ray import options
from zoo_cluster.wire import RELEASE, network
from zoo_cluster.wire.allocation import Allocation, Executor
from zoo_cluster.wire.channel import Channel
from zoo_cluster.wire.messages.client import GetEvents, RayletReady
from zoo_cluster.wire.messages.owner import AllocationChanged, ControllerOrders
from zoo_cluster.wire.messages.task import AgentSpawned, StartAgent, TaskOffer
from zoo_cluster.wire.specs import ClusterSpec

EXECUTOR = Executor("driver", socket.gethostname(), cores=2, gpus=("0",))
PRELOAD = "--preload" in sys.argv


class OwnProcessLauncher(Launcher):
    def _poll(self):
        allocation = Allocation(
            {EXECUTOR.id: EXECUTOR},
            local=True,
            expected_executors=1,
            executor_cores=EXECUTOR.cores,
            executor_gpus=len(EXECUTOR.gpus),
        )
        self._emit(AllocationChanged(allocation))
        return 3600

    def _submit_tasks(self, tasks, group, shape):
        spec = self._driver_cluster
        for request_id in tasks:
            with closing(Channel.connect(spec.driver_hosts, spec.driver_port, spec.secret, 10)) as channel:
                channel.send(TaskOffer(request_id, EXECUTOR.id, EXECUTOR.host, group=group))
                node = channel.receive(StartAgent, 10).node
                node = replace(node, parent=procs.identity(os.getpid()), ip=self._driver_ip)
                bundle.spawn_agent(bundle.archive(), spec, node, os.environ)
                channel.send(AgentSpawned())

    def _start_empty_tasks(self, count, shape):
        raise NotImplementedError("only dynamic allocation needs them")

    def _cancel_tasks(self, in_use):
        pass

    def _end_all_tasks(self):
        pass


def multiply_on_the_gpu():
    preloaded = "torch" in sys.modules
    import torch

    ones = torch.ones(512, 512, device="cuda")
    return {
        "forked": "zoo_cluster.node.forkserver" in sys.modules,
        "preloaded": preloaded,
        "pid": os.getpid(),
        "visible": os.environ["CUDA_VISIBLE_DEVICES"],
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "sum": (ones @ ones).sum().item(),
    }


def await_preload():
    import ray

    has_torch = ray.remote(max_calls=1)(lambda: "torch" in sys.modules)
    deadline = time.monotonic() + 60
    while not ray.get(has_torch.remote()):
        assert time.monotonic() < deadline, "torch was not preloaded"
        time.sleep(0.2)


def check_workers():
    import ray

    class Model:
        def run(self):
            return multiply_on_the_gpu()

    task = ray.remote(num_gpus=1)(multiply_on_the_gpu)
    results = {"a task": ray.get(task.remote()), "the next task": ray.get(task.remote())}
    actors = [ray.remote(num_gpus=0.5)(Model).remote() for _ in range(2)]
    for number, actor in enumerate(actors):
        results[f"actor {number} of two that share it"] = ray.get(actor.run.remote())
    for name, result in results.items():
        print(f"{name}: {result}")
        assert (result["forked"], result["visible"], result["sum"]) == (True, "0", 512**3)
        assert result["preloaded"] == PRELOAD
    print(f"Forked workers of Ray {ray.__version__} can use CUDA.")


def main():
    listener = socket.create_server(("127.0.0.1", 0))
    ray_version = versions.ray_version()
    token = environment.choose_token({})
    port = listener.getsockname()[1]
    spec = ClusterSpec("cuda", ["127.0.0.1"], port, secrets.token_hex(32), token=token, ray_version=ray_version)
    if PRELOAD:
        spec = replace(spec, preload=["torch"])
    launcher = OwnProcessLauncher(
        SimpleNamespace(conf={}, dynamic=False), spec, network.own_address(socket.gethostname())
    )
    handle = ControllerProcess(ClusterRecord("cuda", os.getpid(), port, spec.secret, RELEASE), launcher)
    handle.start(ControllerOrders(spec, {}, procs.identity(os.getpid()), {}), {"port": listener})
    handle.start_launcher()
    notices = queue.SimpleQueue()
    handle.subscribe(notices.put)
    try:
        handle.wait_until(lambda progress: progress.state == "RUNNING", 120, "The cluster did not start")
        os.environ.update(options.auth_environment(token))
        while not isinstance(notice := notices.get(), RayletReady):
            pass
        driver.connect(notice.raylet, {})
        if PRELOAD:
            await_preload()
        check_workers()
    except BaseException:
        print(*handle.request(GetEvents()).events, sep="\n")
        raise
    finally:
        driver.disconnect()
        handle.stop("the check is over")


if __name__ == "__main__":
    main()
