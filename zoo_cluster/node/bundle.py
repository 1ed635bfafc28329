"""Packs this package so that it can travel with a Spark task, and starts agents from that archive."""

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

from ..wire import codec
from ..wire.specs import ClusterSpec, NodeSpec

MAX_ERROR_CHARS = 2000
# The flag says "do not check this bytecode against its source", so the source's hash is left empty.
_UNCHECKED_PYC_HEADER = importlib.util.MAGIC_NUMBER + b"\1\0\0\0" + bytes(8)
# What a node needs to start travels as bytecode. The rest is there only for a task that imports it, and travels as
# source, which is a third of the size. PySpark sends a task of over 1 MiB by a slower way.
SHIPPED = ("node", "wire")
_RUN_AS_TEXT = ("zoo_cluster.node.loader", "zoo_cluster.node.fork_client")
_BOOTSTRAP = ";".join(
    [
        "import marshal,sys",
        "sys.path[:]=filter(None,sys.path)",  # a file in the current folder may be named like a module of Python's
        "loader,archive,module,arguments=marshal.loads(sys.stdin.buffer.read())",
        "exec(loader)",
        "start(archive,module,arguments)",
    ]
)


@functools.cache
def archive() -> bytes:
    """Returns a zip of the package. Bytecode is safe, because Spark itself insists on one minor version of Python."""
    folder = sys.modules["zoo_cluster"].__path__[0]
    finder: Any = pkgutil.get_importer(os.path.dirname(folder))  # not the package's own loader, which may be pytest's
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as files:
        for spec in [finder.find_spec("zoo_cluster"), *_module_specs([folder], "zoo_cluster")]:
            _add_module(files, spec)
    return buffer.getvalue()


def _module_specs(folders: list[str], package: str) -> Iterator[Any]:
    for module in pkgutil.iter_modules(folders, f"{package}."):
        spec = module.module_finder.find_spec(module.name, None)
        yield spec
        if spec and spec.submodule_search_locations:
            yield from _module_specs(list(spec.submodule_search_locations), module.name)


def _add_module(files: zipfile.ZipFile, spec: Any) -> None:
    stem = spec.name.replace(".", "/")
    if spec.submodule_search_locations:
        stem += "/__init__"
    _, _, inner_name = spec.name.partition(".")
    runs_on_nodes = not inner_name or any(_is_in_line(inner_name, name) for name in SHIPPED)
    contents = {}
    if runs_on_nodes:
        contents[f"{stem}.pyc"] = _UNCHECKED_PYC_HEADER + marshal.dumps(spec.loader.get_code(spec.name))
    if not runs_on_nodes or spec.name in _RUN_AS_TEXT:
        contents[f"{stem}.py"] = spec.loader.get_source(spec.name)
    for name, content in contents.items():
        files.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=4)


def _is_in_line(one: str, other: str) -> bool:
    """Returns whether two modules are the same, or one is a package above the other."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def source(packed: bytes, module: str) -> str:
    """Returns the text of a module that is run as text."""
    path = module.replace(".", "/")
    return zipfile.ZipFile(io.BytesIO(packed)).read(f"zoo_cluster/{path}.py").decode()


def portable(module: str, function: str, *bound: object) -> Callable[..., Any]:
    """Returns `function(archive, *bound, ...)` in a form that Spark can run where the package is not installed.

    Its arguments and its result must be plain values, because the package has another name there.
    """
    packed = archive()
    loader = source(packed, "node.loader")
    alias = f"_zoo_cluster_{hashlib.sha256(packed).hexdigest()[:12]}"

    def call(*arguments: object):  # type: ignore[no-untyped-def]  # pickled by value, annotations included
        scope: dict[str, Any] = {}
        exec(loader, scope)
        loaded = scope["load"](packed, alias, module)
        return getattr(loaded, function)(packed, *bound, *arguments)

    return call


def spawn_agent(packed: bytes, cluster: ClusterSpec, node: NodeSpec, env: Mapping[str, str]) -> None:
    """Starts an agent in a new interpreter, which detaches itself.

    The specs go through a pipe, so that no secret shows in a command line. Raises OSError with what
    the process wrote if it fails before it has detached.
    """
    specs = [codec.to_plain(cluster), codec.to_plain(node)]
    payload = marshal.dumps([source(packed, "node.loader"), packed, "node.entry", specs])
    command = [sys.executable, "-c", _BOOTSTRAP, f"zoo_cluster-agent {node.node_id}"]
    result = subprocess.run(command, input=payload, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    if result.returncode:
        last_output = os.fsdecode(result.stderr)[-MAX_ERROR_CHARS:]
        raise OSError(f"{sys.executable} exited with status {result.returncode}: {last_output}")
