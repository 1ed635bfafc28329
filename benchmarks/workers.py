"""How fast new workers start, beside plain `ray start`: `workers.py [MODULES]`. Those go into `preload`."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from measuring import ROUNDS, print_table, spread

MODULES = sys.argv[1] if sys.argv[1:] else "pandas,pyarrow,ray.data"
FIGURES = {
    "actors": "12 new actors",
    "env_vars": "the same with a `runtime_env` of `env_vars`",
    "imports": f"the same, importing {MODULES}",
    "fit": "an empty `fit()` with two workers",
}


def measure(name, figures, *options):
    """Returns the seconds of each figure in each round, on one cluster."""
    command = [sys.executable, Path(__file__).with_name("contenders.py"), name, "--on-request", *options]
    requests = "".join(f"{figure} {MODULES}\n" for figure in figures * ROUNDS)
    ended = subprocess.run(command, input=requests, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{name} failed:\n{ended.stderr[-4000:]}")
    seconds = [json.loads(line.split()[1]) for line in ended.stdout.splitlines() if line.startswith("FIGURE ")]
    return {figure: seconds[index :: len(figures)] for index, figure in enumerate(figures)}


theirs = measure("ray start", list(FIGURES), "--dashboard")  # without it, each fit() waits for the state API
ours = measure("zoo_cluster", list(FIGURES), *(["--preload", MODULES] if sys.argv[1:] else []))
rows = [
    [title, spread(ours[key]), spread(theirs[key]), f"{median(ours[key]) / median(theirs[key]):.2f}"]
    for key, title in FIGURES.items()
]
print_table(["Seconds", "zoo_cluster", "`ray start`", "Ratio"], rows)
