"""What the benchmarks share."""

import os
import statistics
import sys
import time
from contextlib import suppress

import psutil
from support import apps

ROUNDS = int(os.environ.get("ROUNDS", 5))
MB = 10**6


def spread(values, digits=2):
    """The median, then the least and the greatest."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    print("", *(f"| {' | '.join(map(str, line))} |" for line in lines), "", sep="\n", flush=True)


def timed(work):
    begun = time.perf_counter()
    work()
    return time.perf_counter() - begun


def until(condition, limit=60, pause=0.02):
    """Returns whether it came true."""
    deadline = time.monotonic() + limit
    while not (true := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return bool(true)


def total(processes, measure):
    result = 0
    for each in processes:
        with suppress(psutil.Error):
            result += measure(each)
    return result


def pss(processes):
    return total(processes, lambda each: each.memory_full_info().pss) / MB


def spark_with_executors_up(master=None, python=sys.executable, **conf):
    """After one small job on each core."""
    sc = apps.get(master or os.environ["LAB_MASTER"], python, **conf)
    sc.parallelize(range(4), 4).barrier().mapPartitions(lambda rows: rows).count()
    return sc
