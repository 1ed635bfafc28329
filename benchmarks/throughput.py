"""Ray's own speed on our cluster and on one from `ray start`. Both are up, and take turns, so that drift cancels."""

import math
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, stdev

from measuring import ROUNDS, print_table, spread
from support.drivers import Program

NAMES = ("zoo_cluster", "ray start")
FIGURES = {"tasks": "Empty tasks per second", "transfer": "Objects of 100 MB between hosts, MB/s"}
WARM_UP, PAIRS = 4, 10 * ROUNDS


def ask(program, figure):
    print(figure, file=program.process.stdin, flush=True)
    return float(program.expect("FIGURE "))


def main():
    rows, programs = [], []
    with ExitStack() as stack:
        for name in NAMES:
            command = [sys.executable, Path(__file__).with_name("contenders.py"), name, "--on-request"]
            programs.append(stack.enter_context(Program(command)))
            programs[-1].expect("READY")
        for figure, title in FIGURES.items():
            pairs = []
            for number in range(WARM_UP + PAIRS):
                order = 1 if number % 2 else -1
                pairs.append([ask(program, figure) for program in programs[::order]][::order])
            ours, theirs = zip(*pairs[WARM_UP:], strict=True)
            logs = [math.log(one / other) for one, other in zip(ours, theirs, strict=True)]
            middle, error = fmean(logs), 2 * stdev(logs) / PAIRS**0.5
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(*map(math.exp, (middle, middle - error, middle + error)))
            rows.append([title, spread(ours, 0), spread(theirs, 0), ratio])
        for program in reversed(programs):  # each ends all that came after it
            program.process.stdin.close()
            program.wait()
            program.lines.clear()
    print_table(["", *NAMES, "Mean ratio, 95% interval"], rows)


main()
