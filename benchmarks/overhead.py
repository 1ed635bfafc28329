"""What an idle cluster costs, and how quick the package and its command are."""

import subprocess
import sys
import time
from statistics import median

from measuring import MB, ROUNDS, print_table, pss, spark_with_executors_up, spread, timed, total
from support import lab, work

from zoo_cluster import RayContext

IDLE = 20


def import_time(statement):
    script = f"import time; begun = time.perf_counter(); {statement}; print(time.perf_counter() - begun)"
    return [1000 * float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(2 * ROUNDS)]


def main():
    sc = spark_with_executors_up()

    def spark_job():
        return timed(sc.parallelize(range(8), 8).map(lambda _: sum(n * n for n in range(8_000_000))).count)

    spark_job()
    alone, beside = [], []
    for _ in range(ROUNDS):
        alone += [spark_job(), spark_job()]
        with RayContext(sc):
            time.sleep(2)
            beside += [spark_job(), spark_job()]
    with RayContext(sc) as ctx:
        node = work.members(ctx)[0]
        pair = [lab.process(node.host, pid) for pid in (node.agent_pid, node.guard_pid)]
        time.sleep(3)
        before = total(pair, lambda each: sum(each.cpu_times()[:2]))
        time.sleep(IDLE)
        share = 100 * (total(pair, lambda each: sum(each.cpu_times()[:2])) - before) / IDLE
        memory = f"{pss(pair):.0f} PSS, {total(pair, lambda each: each.memory_info().rss) / MB:.0f} RSS"
        command = [timed(lambda: subprocess.check_output(["zoo-cluster", "status"])) for _ in range(2 * ROUNDS)]
    rows = [
        ["A Spark job without Ray, s", spread(alone)],
        [
            "The same beside an idle cluster in share mode, s",
            f"{spread(beside)}: {median(beside) / median(alone) - 1:+.0%}",
        ],
        [f"An idle agent with its guard, % of a core over {IDLE} s", f"{share:.2f}"],
        ["Their memory, MB", memory],
        ["`zoo-cluster status`, s", spread(command)],
        ["`import zoo_cluster`, ms", spread(import_time("import zoo_cluster"), 1)],
        ["`from zoo_cluster import RayContext`, ms", spread(import_time("from zoo_cluster import RayContext"), 0)],
    ]
    print_table(["Figure", "Value"], rows)


main()
