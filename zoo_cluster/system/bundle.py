"""Pack this package so that it can travel with a Spark task, and start detached processes from it."""

import functools
import hashlib
import importlib.util
import io
import marshal
import os
import pkgutil
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..model.messages import Plan, Seat

# Without the current folder, where a file may be named like a module of Python's.
_START = (
    "import marshal,sys;sys.path[:]=filter(None,sys.path);"
    "text,code,name,x=marshal.loads(sys.stdin.buffer.read());exec(text);start(code,name,x)"
)


def _modules(paths: list[str], prefix: str) -> Iterator[Any]:
    for found in pkgutil.iter_modules(paths, f"{prefix}."):
        spec = found.module_finder.find_spec(found.name, None)
        yield spec
        if found.ispkg and spec and spec.submodule_search_locations:
            yield from _modules(list(spec.submodule_search_locations), found.name)


@functools.cache
def archive() -> bytes:
    """A zip of the sources with their bytecode. Spark itself insists on one minor version of Python."""
    folder = sys.modules["zoo_cluster"].__path__[0]
    finder: Any = pkgutil.get_importer(os.path.dirname(folder))  # not the package's own loader, which may be pytest's
    unchecked_header = importlib.util.MAGIC_NUMBER + b"\1\0\0\0" + bytes(8)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as files:
        for spec in [finder.find_spec("zoo_cluster"), *_modules([folder], "zoo_cluster")]:
            stem = spec.name.replace(".", "/") + ("/__init__" if spec.submodule_search_locations else "")
            code = unchecked_header + marshal.dumps(spec.loader.get_code(spec.name))
            for name, data in ((f"{stem}.py", spec.loader.get_source(spec.name)), (f"{stem}.pyc", code)):
                files.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def source(packed: bytes, module: str) -> str:
    return zipfile.ZipFile(io.BytesIO(packed)).read(f"zoo_cluster/{module.replace('.', '/')}.py").decode()


def portable(module: str, function: str, *bound: object) -> Callable[..., Any]:
    """`function(archive, *bound, ...)` in a form that Spark can run where the package is not installed."""
    packed = archive()
    loader, alias = source(packed, "system.loader"), f"_zoo_cluster_{hashlib.sha256(packed).hexdigest()[:12]}"

    def call(*arguments: object):  # type: ignore[no-untyped-def]  # pickled by value, annotations included
        scope: dict[str, Any] = {}
        exec(loader, scope)
        return getattr(scope["load"](packed, alias, module), function)(packed, *bound, *arguments)

    return call


def spawn_agent(packed: bytes, plan: Plan, seat: Seat, env: Mapping[str, str]) -> None:
    """Start an agent in a new interpreter, which detaches itself.

    The plan goes through a pipe, so that no secret shows in a command line. Raises OSError with what
    the process wrote if it fails before it has detached.
    """
    payload = marshal.dumps([source(packed, "system.loader"), packed, "agent.entry", (dict(plan), dict(seat))])
    command = [sys.executable, "-c", _START, f"zoo_cluster-agent {seat['node']}"]
    done = subprocess.run(command, input=payload, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if done.returncode:
        raise OSError(f"{sys.executable} exited with status {done.returncode}: {os.fsdecode(done.stderr)[-2000:]}")
