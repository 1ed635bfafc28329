"""zoo_cluster beside ray.util.spark and plain `ray start`, in turn. With a path, it also draws the plot there."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from measuring import ROUNDS, print_table, spread

NAMES = ("zoo_cluster", "ray.util.spark", "ray start")
FIGURES = {
    "start": ("Start, s", 2),
    "dashboard": ("Start, until the dashboard has answered too, s", 2),
    "memory": ("Idle memory (PSS), MB", 0),
    "stop": ("Stop, until no process is left, s", 2),
    "left": ("Processes left 5 s after the stop", 0),
    "recovery": ("Killed raylet, until a task runs on its replacement, s", 2),
}


def one_round(name, options):
    command = [sys.executable, Path(__file__).with_name("contenders.py"), name, *options]
    ended = subprocess.run(command, capture_output=True, text=True)
    if "FIGURES " not in ended.stdout:
        sys.exit(f"{name} failed:\n{ended.stderr[-4000:]}")
    figures = json.loads(ended.stdout.partition("FIGURES ")[2].splitlines()[0])
    print(name, {key: round(value, 2) for key, value in figures.items() if key != "steps"}, file=sys.stderr)
    return figures


def plot(rounds, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.3), layout="constrained")
    panels = {"start": "Start (s)", "memory": "Idle memory (MB)", "recovery": "Replacing a killed raylet (s)"}
    for index, (axes, (key, title)) in enumerate(zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True)):
        for row, name in enumerate(NAMES):
            values = [each[key] for each in rounds[name] if key in each]
            if values:
                middle = median(values)
                whiskers = [[middle - min(values)], [max(values) - middle]]
                axes.barh(row, middle, 0.6, xerr=whiskers, color="#a8b0ba" if row else "#2a78d6", error_kw={"lw": 1})
            label = f" {middle:,.{0 if key == 'memory' else 1}f}" if values else " not replaced"
            axes.text(max(values, default=0), row, label, va="center")
        axes.set(title=title, xticks=[], yticks=range(3), yticklabels=NAMES, ylim=(2.5, -0.5))
        axes.margins(x=0.2)
        axes.tick_params(left=False, labelleft=not index)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def compare(title, *options):
    """Prints one table, and returns each contender's rounds."""
    rounds = {name: [] for name in NAMES}
    for _ in range(ROUNDS):
        for name in reversed(NAMES):
            rounds[name].append(one_round(name, options))
    rows = []
    for key, (label, digits) in FIGURES.items():
        ours, *others = series = [[each[key] for each in rounds[name] if key in each] for name in NAMES]
        ratios = [f"{median(ours) / median(other):.2f}" if other and median(other) else "" for other in others]
        rows.append([label, *(spread(values, digits) if values else "" for values in series), *ratios])
    print_table([title, *NAMES, *(f"Ratio to {name}" for name in NAMES[1:])], rows)
    return rounds


def main():
    rounds = compare("Without the dashboard")
    compare("With the dashboard", "--dashboard")
    middle = sorted(rounds["zoo_cluster"], key=lambda each: each["start"])[ROUNDS // 2]
    print_table(["Second", "The median start"], [[f"{at:.2f}", what] for at, what in middle["steps"]])
    if sys.argv[1:]:
        plot(rounds, sys.argv[1])


main()
