"""Kill a random process at a random moment, again and again: `soak.py [ROUNDS] [FIRST_SEED]`.

Unless the driver is the victim, its job must give the right answers on a whole cluster. Nothing may ever be left.
"""

import argparse
import json
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from measuring import print_table, spark_with_executors_up, until
from pyspark.sql import SparkSession
from support import apps, lab
from support.drivers import driver

KILL_WITHIN_S = 3.2
KILL_WITHIN_DATASET_ROUND_S = 4.5
STALLED_AFTER_S = 45  # from the kill
DATASET_SHARE = 0.4  # of the rounds in which Spark has free slots. Ray Data's imports make such a round longer
WEIGHTS = {"driver": 0.4, "executor": 0.4, "Spark's Python": 0.4}  # or these, which always run, would be half of all
JOB = f"""
sys.path.append({str(Path(__file__).parent)!r})
import soak_job
soak_job.serve(sc)
"""
ENDS = ("passed", "retried", "failed")


def kind_of(process, line):
    with suppress(psutil.Error):
        parent = " ".join((process.parent() or process).cmdline())
        if "zoo_cluster-controller" in line:
            return "controller"
        if "zoo_cluster-agent" in line:
            return "agent" if "zoo_cluster-agent" in parent else "guard"
        if "forkserver" in line:
            return "Ray runner or new worker" if "forkserver" in parent else "fork server"
    names = {
        "ExecutorBackend": "executor",
        "pyspark.daemon": "Spark's Python",
        "worker_reaper": "worker reaper",
        "ray::": "Ray worker",
    }
    by_name = lab.name_of(process) if lab.name_of(process) in ("raylet", "gcs_server") else None
    return by_name or next((kind for word, kind in names.items() if word in line), None)


def kill_a_victim(program, chance):
    """Returns its kind, which is drawn from those that run now."""
    victims = {"driver": [psutil.Process(program.pid)]}
    for process, line in lab.processes().items():
        if process.pid != program.pid and (kind := kind_of(process, line)):
            victims.setdefault(kind, []).append(process)
    kinds = sorted(victims)
    (kind,) = chance.choices(kinds, [WEIGHTS.get(kind, 1) for kind in kinds])
    with suppress(psutil.NoSuchProcess):
        chance.choice(victims[kind]).kill()
    return kind


def tell(program, line):
    with suppress(BrokenPipeError):  # it has ended, which `await_end` reports
        print(line, file=program.process.stdin, flush=True)


def await_end(program):
    """Returns what went wrong, if anything. A driver that has stalled is made to print its stacks."""

    def has_ended():
        return "SAY ends" in program.output or program.process.poll() is not None

    tell(program, "go on")
    if not until(has_ended, STALLED_AFTER_S):
        program.process.send_signal(signal.SIGUSR1)
        time.sleep(1)
        return f"it stalled for {STALLED_AFTER_S} s"
    if program.process.poll() is not None:
        return f"the driver's process ended with status {program.process.returncode}"
    if "SAY ends well" not in program.output:
        return "the job raised an error"
    return None


def find_leaks(baseline):
    """Returns what is left, if anything, and ends it so that the next round starts clean."""
    if until(lambda: not baseline.left(), 10, pause=0.05):
        return None
    left = baseline.left()
    for process in baseline.processes():
        with suppress(psutil.Error):
            process.kill()
    return f"it left {left}"


class Soak:
    """One driver process runs round after round. It is replaced when it is the victim, or has failed."""

    def __init__(self):
        self._sc = spark_with_executors_up()
        self._sc.setLogLevel("OFF")  # it would print a stack for each killed driver
        first_query = SparkSession(self._sc).range(2, numPartitions=2).mapInArrow(lambda batches: batches, "id long")
        first_query.count()  # it is slow
        self._program = None

    def run_round(self, seed):
        """Returns the victim's kind, one of ENDS, and the seconds from the kill to the end."""
        chance = random.Random(seed)
        slots = chance.choice(["share", "reserve"])
        has_dataset = slots == "share" and chance.random() < DATASET_SHARE
        modes = {"slots": slots, "head": chance.choice(["executor", "driver"]), "dataset": has_dataset}
        program = self._prepare()
        baseline = lab.Baseline()

        tell(program, json.dumps(modes))
        time.sleep(chance.uniform(0, KILL_WITHIN_DATASET_ROUND_S if has_dataset else KILL_WITHIN_S))
        kind = kill_a_victim(program, chance)
        killed_at = time.monotonic()
        fault = None if kind == "driver" else await_end(program)
        output = program.output
        if fault or kind == "driver":
            self.end_driver()
        faults = [each for each in (fault, find_leaks(baseline)) if each]

        end = "retried" if "SAY retries" in output else "passed"
        if faults:
            end = "failed"
            print(f"seed {seed}, {modes}, {kind}: {', and '.join(faults)}. Its output:\n{output}", flush=True)
        return kind, end, time.monotonic() - killed_at

    def _prepare(self):
        """Waits until Spark has replaced a killed executor, and returns a driver that is ready."""
        if not until(lambda: len(set(apps.hosts_of(self._sc))) == len(lab.HOSTS)):
            sys.exit("Spark has not replaced an executor")
        if self._program is None:
            self._program = driver(self._sc, JOB)
            self._program.expect("SAY ready")
        self._program.lines.clear()
        return self._program

    def end_driver(self):
        if self._program is not None:
            self._program.process.kill()
            self._program.wait()
            with suppress(BrokenPipeError):
                self._program.process.stdin.close()
            self._program = None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", type=int, nargs="?", default=100)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()

    soak, outcomes, slowest = Soak(), Counter(), {}
    try:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.rounds):
            begun = time.monotonic()
            kind, end, took = soak.run_round(seed)
            outcomes[kind, end] += 1
            slowest[kind] = max(took, slowest.get(kind, 0))
            whole = time.monotonic() - begun
            print(f"seed {seed}: {kind}, {end}, {took:.1f} s after the kill, {whole:.1f} s in all", flush=True)
    finally:
        soak.end_driver()
        rows = [[kind, *(outcomes[kind, end] for end in ENDS), f"{slowest[kind]:.0f}"] for kind in sorted(slowest)]
        columns = ["Victim", "Unharmed", "Right after an error and a retry", "Failed", "Longest after the kill, s"]
        print_table(columns, rows)
    sys.exit(any(end == "failed" for _, end in outcomes))


if __name__ == "__main__":
    main()
