"""Check that the package's imports go one way, and that only its adapters touch Ray's or Spark's private parts."""

import ast
import sys
from pathlib import Path

PUBLIC = 4
LEVELS = {"model": 0, "system": 1, "policy": 1, "adapters": 2, "driver": 3, "agent": 3, "view": 3}
PRIVATE = {"_private", "_raylet", "_jvm", "_jsc", "_jrdd", "_jdf", "_gateway"}


def problems(package):
    for path in sorted(package.rglob("*.py")):
        home = path.relative_to(package).parts[:-1]
        layer = home[0] if home else ""
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for name in imported(node, (package.name, *home)):
                parts = name.split(".")
                target = parts[1] if parts[0] == package.name and len(parts) > 1 else None
                goes_up = LEVELS.get(target, PUBLIC) >= LEVELS.get(layer, PUBLIC + 1)
                if target and target != layer and goes_up:
                    yield f"{path}:{node.lineno}: {layer} may not import {target}"
                if PRIVATE.intersection(parts) and layer != "adapters":
                    yield f"{path}:{node.lineno}: only adapters may import {name}"
            if isinstance(node, ast.Attribute) and node.attr in PRIVATE and layer != "adapters":
                yield f"{path}:{node.lineno}: only adapters may use {node.attr}"


def imported(node, here):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = [*(here[: len(here) - node.level + 1] if node.level else ()), *filter(None, [node.module])]
        return [".".join([*base, alias.name]) for alias in node.names]
    return []


if __name__ == "__main__":
    sys.exit(
        "\n".join(problems(Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent.parent / "zoo_cluster"))) or 0
    )
