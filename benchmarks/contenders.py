"""One round of one contender, in a new driver process: `contenders.py NAME` prints its figures as JSON.

With `--on-request` it stays up, and measures each figure that a line of its input names. With `--dashboard`
it runs Ray's dashboard.
"""

import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from statistics import median

NAME = sys.argv[1]
if NAME == "ray.util.spark":
    os.environ["RAY_AUTH_MODE"] = "disabled"  # it does not start otherwise
elif NAME == "ray start":
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}

import new_workers  # noqa: E402
import psutil  # noqa: E402
import ray  # noqa: E402
from measuring import MB, pss, spark_with_executors_up, timed, until  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402
from support import lab  # noqa: E402

STOP_LIMIT, RECOVERY_LIMIT = 5, 60
DASHBOARD = "--dashboard" in sys.argv
PRELOAD = sys.argv[sys.argv.index("--preload") + 1].split(",") if "--preload" in sys.argv else []


class Ours:
    def __init__(self):
        from zoo_cluster import RayContext

        self.sc, self.make = spark_with_executors_up(), RayContext

    def start(self):
        self.ctx = self.make(self.sc, preload=PRELOAD or "auto", include_webui=DASHBOARD)
        self.ctx.init()

    def stop(self):
        self.ctx.stop()


class RayOnSpark:
    def __init__(self):
        import ray.util.spark  # noqa: F401
        from pyspark.sql import SparkSession

        self.spark = SparkSession(spark_with_executors_up(spark__executorEnv__RAY_AUTH_MODE="disabled"))

    def start(self):
        ray.util.spark.setup_ray_cluster(
            max_worker_nodes=2,
            num_cpus_worker_node=2,
            num_gpus_worker_node=0,
            head_node_options={"include_dashboard": DASHBOARD},
        )
        ray.init()

    def stop(self):
        ray.util.spark.shutdown_ray_cluster()


class ByHand:
    """The same layout as ours: the head on one host, then a worker and the driver's node side by side."""

    stop = None

    def start(self):
        def ray_start(host, *options):
            enter = ["nsenter", "-t", str(lab.init_of(host)), "-m", "-u", "-n", "-p"]
            return subprocess.Popen(
                [*enter, "ray", "start", "--disable-usage-stats", *options], stdout=subprocess.DEVNULL
            )

        head = "10.77.0.11:6379"
        dashboard = f"--include-dashboard={DASHBOARD}"
        assert ray_start("host1", "--head", dashboard, "--num-cpus=2", "--node-ip-address=10.77.0.11").wait() == 0
        others = [
            ray_start(host, f"--address={head}", f"--num-cpus={cpus}", f"--node-ip-address={ip}")
            for host, cpus, ip in (("host2", 2, "10.77.0.12"), ("driver", 0, "10.77.0.1"))
        ]
        assert [each.wait() for each in others] == [0, 0]
        ray.init(head, _node_ip_address="10.77.0.1")


def workers():
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}


def on(node_id, function, *arguments):
    return function.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)).remote(*arguments)


nothing = ray.remote(lambda: None)


def start(contender):
    contender.start()
    assert until(lambda: len(workers()) == 2, 120)
    ray.get([on(node_id, nothing) for node_id in workers()])


def fetch_dashboard(ctx):
    """Ours returns from its start before the dashboard is up."""
    urllib.request.urlopen(ctx.status().dashboard_url, timeout=60).close()


def tasks_per_second():
    return 1500 / timed(lambda: ray.get([nothing.remote() for _ in range(1500)]))


def transfer_speed():
    import numpy

    make_block, read_block = ray.remote(lambda: numpy.ones(100 * MB, "u1")), ray.remote(lambda data: len(data))
    one, other = sorted(workers(), key=lambda name: "node:__internal_head__" not in workers()[name]["Resources"])
    speeds = []
    for _ in range(3):
        ray.wait([block := on(one, make_block)], fetch_local=False)
        speeds.append(100 / timed(lambda block=block: ray.get(on(other, read_block, block))))
    return median(speeds)


def recovery():
    before = workers()
    node_id = next(name for name, node in before.items() if "node:__internal_head__" not in node["Resources"])
    raylet = next(
        each
        for each, line in lab.processes().items()
        if lab.name_of(each) == "raylet" and f"--node_id={node_id}" in line
    )
    raylet.kill()
    if until(lambda: workers().keys() - before.keys(), RECOVERY_LIMIT):
        ray.get(on(min(workers().keys() - before.keys()), nothing))


def measure(figure, modules=""):
    runtime_env = {"env_vars": {"ROUND": secrets.token_hex(4)}}
    return {
        "tasks": tasks_per_second,
        "transfer": transfer_speed,
        "actors": new_workers.start_actors,
        "env_vars": lambda: new_workers.start_actors(runtime_env=runtime_env),
        "imports": lambda: new_workers.start_actors(modules.split(","), runtime_env=runtime_env),
        "fit": new_workers.empty_fit,
    }[figure]()


def main():
    contender = {"zoo_cluster": Ours, "ray.util.spark": RayOnSpark, "ray start": ByHand}[NAME]()
    baseline = lab.Baseline()
    try:
        figures = {"start": timed(lambda: start(contender))}
        if "--on-request" in sys.argv:
            if PRELOAD:
                new_workers.await_preload(PRELOAD)
            print("READY", flush=True)
            for line in sys.stdin:
                print("FIGURE", measure(*line.split()), flush=True)
            return
        if NAME == "zoo_cluster" and DASHBOARD:
            figures["dashboard"] = figures["start"] + timed(lambda: fetch_dashboard(contender.ctx))
        if NAME == "zoo_cluster":
            figures["steps"] = contender.ctx._cluster.startup.timeline()
        time.sleep(3)
        figures["memory"] = pss(baseline.processes())
        if contender.stop:
            figures["recovery"] = timed(recovery)
            figures["stop"] = timed(lambda: [contender.stop(), until(lambda: not baseline.processes(), STOP_LIMIT)])
            figures["left"] = len(baseline.processes())
        print("FIGURES", json.dumps(figures), flush=True)
    finally:
        ray.shutdown()
        for each in baseline.processes():
            with suppress(psutil.Error):
                each.kill()


main()
