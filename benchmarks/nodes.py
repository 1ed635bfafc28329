"""The start of 1 to 16 real nodes on one host."""

import psutil
from measuring import ROUNDS, print_table, spark_with_executors_up, spread, timed, total
from support import work

from zoo_cluster import RayContext

COUNTS = (1, 2, 4, 8, 16)


def one_start(sc, count):
    ctx = RayContext(sc, num_ray_nodes=count, ray_node_cpu_cores=1)
    took, nodes = timed(ctx.init), work.members(ctx)
    guards = [psutil.Process(node.guard_pid) for node in nodes]  # in local mode its pids are ours
    trees = [each for guard in guards for each in (guard, *guard.children(recursive=True))]
    cpu = total(trees, lambda each: sum(each.cpu_times()[:4]))
    importing = total([psutil.Process(node.pgid) for node in nodes], lambda each: sum(each.cpu_times()[:2]))
    starting = {event.node: event.time for event in ctx.events() if event.state == "STARTING" and event.rank}
    running = {event.node: event.time for event in ctx.events() if event.state == "RUNNING" and event.rank}
    at_once = max((sum(starting[n] <= at < running[n] for n in starting) for at in starting.values()), default=0)
    return took, cpu / count, importing / count, at_once, timed(ctx.stop)


def main():
    sc, rows = spark_with_executors_up("local[16]"), []
    one_start(sc, 2)
    rounds = [[one_start(sc, count) for count in COUNTS] for _ in range(ROUNDS)]  # in turn: the machine's speed drifts
    for count, starts in zip(COUNTS, zip(*rounds, strict=True), strict=True):
        took, cpu, importing, at_once, stop = zip(*starts, strict=True)
        rows.append([count, spread(took), spread(cpu), spread(importing), max(at_once), spread(stop)])
    columns = ["Nodes", "Start, s", "CPU per node, s", "Of that, imports", "Most workers starting at once", "Stop, s"]
    print_table(columns, rows)


main()
