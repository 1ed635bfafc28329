"""Who uses the CPU when, during one whole job: `timeline.py [PICTURE]` prints the sums, and draws them over time."""

import json
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from measuring import print_table

INTERVAL_S = 0.25
MIN_SHOWN_CPU_S = 0.25
OTHERS = "all others"
KINDS = {  # the first pattern that a command line has
    "CoarseGrainedExecutorBackend": "Spark's executors",
    "SparkSubmit": "Spark's driver",
    "pyspark.daemon|pyspark.worker": "Spark's Python workers",
    "whole_job.py": "the user's process",
    "^ray::IDLE|default_worker": "Ray's workers, between tasks",
    "forkserver": "fork servers, and workers that start",
    "/raylet |gcs_server": "raylets and the GCS",
    "zoo_cluster": "controller, agents and reapers",
}


def kind_of(process):
    command = " ".join(process.cmdline())
    for pattern, kind in KINDS.items():
        if re.search(pattern, command):
            return kind
    actor_or_task = re.match(r"ray::_?(\w+)", command)
    return actor_or_task[1] if actor_or_task else OTHERS


def sample(job):
    """Returns, for each interval, its end and the CPU seconds by kind of process."""
    samples = []
    used = {}
    while job.poll() is None:
        time.sleep(INTERVAL_S)
        by_kind = Counter()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                now = sum(process.cpu_times()[:2])
                if now > used.get(process, 0) and process != psutil.Process():
                    by_kind[kind_of(process)] += now - used.get(process, 0)
                used[process] = now
        samples.append((time.time(), by_kind))
    return samples


def draw(rows, times, steps, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    cores = [[seconds / INTERVAL_S for seconds in row] for row in rows.values()]
    mesh = axes.pcolormesh([0, *times], range(len(rows) + 1), cores, cmap="Blues", vmin=0, vmax=2)
    labels = [f"{kind}, {sum(row):.1f} s" for kind, row in rows.items()]
    axes.set(yticks=[row + 0.5 for row in range(len(rows))], yticklabels=labels, ylim=(len(rows), 0), xlabel="seconds")
    axes.tick_params(left=False)
    begun = 0
    for step, seconds in steps.items():
        axes.axvline(begun, color="#555", linewidth=0.8)
        axes.text(begun + seconds / 2, -0.2, step, ha="center")
        begun += seconds
    figure.colorbar(mesh, label="busy cores", pad=0.01)
    figure.savefig(path, dpi=100)


def main():
    command = [sys.executable, Path(__file__).with_name("whole_job.py"), "zoo_cluster"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        samples = sample(job)
        steps = json.loads(job.stdout.read().partition("FIGURES ")[2].splitlines()[0])
    begun, seconds = steps.pop("begun at"), steps.pop("all")
    steps.pop("driver's memory")
    during = [(at - begun, by_kind) for at, by_kind in samples if 0 < at - begun < seconds + INTERVAL_S]
    totals = sum((by_kind for _, by_kind in during), Counter())
    rows = defaultdict(lambda: [0.0] * len(during))  # in the order in which they first work
    for index, (_, by_kind) in enumerate(during):
        for kind, cpu_s in by_kind.items():
            rows[kind if totals[kind] >= MIN_SHOWN_CPU_S else OTHERS][index] += cpu_s
    print_table(["Step", "Seconds"], [[step, f"{each:.1f}"] for step, each in steps.items()])
    print_table(["Processes", "CPU seconds"], [[kind, f"{sum(row):.1f}"] for kind, row in rows.items()])
    print(f"{totals.total():.1f} CPU seconds in {seconds:.1f} s")
    if sys.argv[1:]:
        draw(rows, [at for at, _ in during], steps, sys.argv[1])


main()
