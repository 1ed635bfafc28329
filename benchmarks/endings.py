"""How soon nothing is left after each kind of death, and how soon a killed raylet is noticed and replaced."""

import signal
import time

import psutil
import ray
from measuring import ROUNDS, print_table, spark_with_executors_up, spread, timed, until
from support import apps, lab, work
from support.drivers import driver

from zoo_cluster import RayContext

UP = """
from support import work
ctx = RayContext(sc); ctx.init()
import ray
actors = [work.actor_on(node) for node in work.members(ctx)]
ray.get([actor.call.remote(work.leave_stubborn_children) for actor in actors])
time.sleep(1); say("up"); exec(input()); time.sleep(600)
"""


def until_gone(processes, folders, event):
    begun = time.perf_counter()
    event()
    assert until(
        lambda: not any(map(lab.is_alive, processes)) and not any(each.exists() for each in folders), pause=0.01
    )
    return time.perf_counter() - begun


def driver_ends(sc, how):
    baseline = lab.Baseline()
    with driver(sc, UP) as program:
        program.expect("SAY up")
        program.lines.clear()
        cluster = set(baseline.processes()) - {psutil.Process(program.pid)}

        def event():
            if isinstance(how, str):
                print(how, file=program.process.stdin, flush=True)
            else:
                program.process.send_signal(how)

        return until_gone(cluster, lab.folders() - baseline.folders, event)


def node_loses(victim):
    with RayContext(spark_with_executors_up()) as ctx:
        node = work.members(ctx)[1]
        ray.get((actor := work.actor_on(node)).call.remote(work.leave_stubborn_children))
        target = lab.executor(node) if victim == "executor" else lab.process(node.host, getattr(node, f"{victim}_pid"))
        took = until_gone(lab.tree(node), lab.folders([node.host]), target.kill)
        del actor
        return took


def raylet_dies(sc):
    with RayContext(sc) as ctx:
        node = work.members(ctx)[1]
        raylet, seen = lab.daemon(node, "raylet"), len(ctx.events())
        time.sleep(1)
        killed = time.time()
        raylet.kill()
        until(lambda: work.members(ctx)[1].ray_node_id not in (None, node.ray_node_id), pause=0.01)
        ray.get(work.on(work.members(ctx)[1], work.hostname, num_cpus=1))
        replaced = time.time() - killed
        until(lambda: any(each["NodeID"] == node.ray_node_id and not each["Alive"] for each in ray.nodes()))
        return ctx.events()[seen].time - killed, replaced, time.time() - killed, timed(ctx.stop)


def main():
    sc, rows = spark_with_executors_up(), []
    noticed, replaced, dead, stop = zip(*(raylet_dies(sc) for _ in range(ROUNDS)), strict=True)
    endings = {
        "Normal exit": "sys.exit()",
        "SIGTERM": signal.SIGTERM,
        "SIGINT": signal.SIGINT,
        "SIGKILL": signal.SIGKILL,
    }
    rows += [["`stop()` returns", spread(stop)]]
    rows += [
        [f"Driver: {name}", spread([driver_ends(sc, how) for _ in range(ROUNDS)])] for name, how in endings.items()
    ]
    rows += [
        [f"Killed {victim}", spread([node_loses(victim) for _ in range(ROUNDS)])]
        for victim in ("agent", "guard", "executor")
    ]
    apps.stop()
    for name, how in {"`sc.stop()`": "sc.stop()", "Killed driver JVM": "sc._gateway.proc.kill()"}.items():
        rows.append([name, spread([driver_ends(None, how) for _ in range(max(1, ROUNDS // 2))])])
    print_table(["Event", "Seconds until nothing is left"], rows)
    after_kill = {
        "The controller knows": noticed,
        "A task has run on the replacement": replaced,
        "Ray calls the old node dead, at the latest": dead,
    }
    print_table(
        ["After a raylet is killed", "Seconds"], [[name, spread(values, 3)] for name, values in after_kill.items()]
    )


main()
