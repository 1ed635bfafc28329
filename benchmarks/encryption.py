"""The start and the whole job with and without encryption, in turn. Each has a new driver process."""

import statistics
import subprocess
import sys

import whole_job
from measuring import ROUNDS, print_table, spark_with_executors_up, spread
from support import apps, drivers

START = """
began = time.perf_counter()
with RayContext(sc, encryption=sys.argv[1]):
    say(time.perf_counter() - began)
"""
STARTS_PER_ROUND = 4


def start_s(sc, encryption):
    command = [sys.executable, "-c", drivers.script(sc, START), encryption]
    output = subprocess.run(command, env=drivers.environment(sc), check=True, capture_output=True, text=True).stdout
    return float(output.partition("SAY")[2])


def row(name, rounds):
    plain, encrypted = zip(*rounds, strict=True)
    return [name, spread(plain), spread(encrypted), f"{statistics.median(encrypted) / statistics.median(plain):.2f}"]


sc = spark_with_executors_up()
starts = [(start_s(sc, "off"), start_s(sc, "on")) for _ in range(ROUNDS * STARTS_PER_ROUND)]
apps.stop()
jobs = [[whole_job.in_new_process(name)["all"] for name in ("zoo_cluster", "encrypted")] for _ in range(ROUNDS)]
print_table(["Seconds", "Plain", "Encrypted", "Ratio"], [row("start", starts), row("whole job", jobs)])
