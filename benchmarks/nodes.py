"""The start of 1 to 16 real nodes on one host."""

from measuring import ROUNDS, print_table, spark_with_executors_up, spread, timed, total
from support import lab, work

from zoo_cluster import RayContext


def one_start(sc, count):
    ctx = RayContext(sc, num_ray_nodes=count, ray_node_cpu_cores=1)
    took = timed(ctx.init)
    cpu = total([each for node in work.members(ctx) for each in lab.tree(node)], lambda each: sum(each.cpu_times()[:4]))
    starting = {event.node: event.time for event in ctx.events() if event.state == "STARTING" and event.rank}
    running = {event.node: event.time for event in ctx.events() if event.state == "RUNNING" and event.rank}
    at_once = max((sum(starting[n] <= at < running[n] for n in starting) for at in starting.values()), default=0)
    return took, cpu / count, at_once, timed(ctx.stop)


def main():
    sc, rows = spark_with_executors_up("local[16]"), []
    one_start(sc, 2)
    for count in (1, 2, 4, 8, 16):
        took, cpu, at_once, stop = zip(*(one_start(sc, count) for _ in range(ROUNDS)), strict=True)
        rows.append([count, spread(took), spread(cpu), max(at_once), spread(stop)])
    print_table(["Nodes", "Start, s", "CPU per node, s", "Most workers starting at once", "Stop, s"], rows)


main()
