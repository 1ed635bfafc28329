"""The start on empty executors against the other ways to get an environment there, and the time of a reload.

Each start has a new driver process, and the ways take turns. PYTORCH_FOLDER holds an installed PyTorch.
"""

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict

from measuring import ROUNDS, print_table, spread
from support import EMPTY_PYTHON, ROOT, apps, drivers

WARM = "sc.parallelize(range(4), 4).barrier().mapPartitions(lambda rows: rows).count()\n"
START = """
began = time.perf_counter()
ctx = RayContext(sc, environment=os.environ.get("SETTING", "auto")); ctx.init()
say("start", time.perf_counter() - began)
if "RELOADS" in os.environ:
    import importlib, pathlib, ray
    pathlib.Path("helper.py").write_text("N = 0")
    import helper
    task = ray.remote(lambda: helper.N)
    for number in (1, 22, 333):
        pathlib.Path("helper.py").write_text(f"N = {number}")
        began = time.perf_counter()
        importlib.reload(helper)
        assert ray.get(task.remote()) == number
        say("reload", time.perf_counter() - began)
began = time.perf_counter(); ctx.stop(); say("stop", time.perf_counter() - began)
"""
BARE_PYTHON = f"{ROOT}/.venv/bare/bin/python"
WITH_TORCH = {"PYTHONPATH": os.environ["PYTORCH_FOLDER"]}
WAYS = {
    "installed": {"PYSPARK_PYTHON": sys.executable},
    "installed, environment=executor": {"PYSPARK_PYTHON": sys.executable, "SETTING": "executor"},
    "only Ray installed": {"PYSPARK_PYTHON": BARE_PYTHON},
    "only Ray installed, environment=executor": {"PYSPARK_PYTHON": BARE_PYTHON, "SETTING": "executor"},
    "empty": {"PYSPARK_PYTHON": EMPTY_PYTHON},
    "empty, with an unused PyTorch": {"PYSPARK_PYTHON": EMPTY_PYTHON, **WITH_TORCH},
}
PACKED = "venv-pack, --archives and a new session"
RATIOS = [
    ("empty", "installed", 2.5),
    ("empty", PACKED, 0.1),
    ("empty, with an unused PyTorch", "empty", 1.1),
    ("installed", "installed, environment=executor", 1.05),
    ("only Ray installed", "only Ray installed, environment=executor", ""),
]


def run(sc, variables):
    """Returns the seconds that the driver has printed, by name."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", drivers.script(sc, WARM + START)]
        env = drivers.environment(sc) | variables
        output = subprocess.run(command, env=env, cwd=folder, check=True, capture_output=True, text=True).stdout
    seconds = defaultdict(list)
    for _, name, value in (line.split() for line in output.splitlines() if line.startswith("SAY")):
        seconds[name].append(float(value))
    return seconds


def packed_start():
    from zoo_cluster import RayContext

    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(["venv-pack", "-q", "-p", sys.prefix, "-o", f"{folder}/env.tar.gz"], check=True)
        packed_s = time.perf_counter() - began
        sc = apps.get(os.environ["LAB_MASTER"], "./env/bin/python", spark__archives=f"{folder}/env.tar.gz#env")
        with RayContext(sc, environment="executor"):
            seconds = time.perf_counter() - began
        apps.stop()
    print(f"{PACKED}: {seconds:.1f} s, of which packing {packed_s:.1f} s", flush=True)
    return seconds


def main():
    size = subprocess.check_output(["du", "-sm", sysconfig.get_path("purelib")], text=True).split()[0]
    print(f"The driver's site-packages has {size} MiB, with PySpark.")
    sc = apps.get(os.environ["LAB_MASTER"], sys.executable)
    starts, stops = defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        for way, variables in WAYS.items():
            seconds = run(sc, variables)
            starts[way] += seconds["start"]
            stops[way] += seconds["stop"]
    reloads = [run(sc, {**WAYS["empty"], "RELOADS": "1"})["reload"] for _ in range(ROUNDS)]
    print_table(["Executors", "Start, s", "Stop, s"], [[way, spread(starts[way]), spread(stops[way])] for way in WAYS])
    first, later = [each[0] for each in reloads], [seconds for each in reloads for seconds in each[1:]]
    print(f"From a reload to a task's result: the first {spread(first)} s, later ones {spread(later)} s.", flush=True)
    starts[PACKED] = [packed_start()] if "--without-packing" not in sys.argv else [float("nan")]
    median = {way: statistics.median(seconds) for way, seconds in starts.items()}
    rows = [[one, other, f"{median[one] / median[other]:.2f}", target] for one, other, target in RATIOS]
    print_table(["Start", "Against", "Ratio", "Target"], rows)


main()
