"""Packs the part of this package that runs on nodes, to travel with a Spark task, and starts agents from it.

The user's process packs, and executors need nothing installed. A Spark task imports from the archive in memory
(`loader.py`). An agent writes it into its node's folder, and puts that first on the path of Ray's workers.
`unshipped.py` answers for the rest of the package there.

Every Spark task carries the archive, and Spark warns of a task of over 1,000 KiB. So it holds only bytecode, without
docstrings and column numbers. Bytecode is safe, because Spark itself insists on one minor version of Python.

A function that the user's process sends to Ray is pickled by its name, so it must be in a module that is shipped.
"""

import functools
import hashlib
import importlib.util
import inspect
import io
import itertools
import marshal
import operator
import os
import pkgutil
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

from ..wire import codec
from ..wire.specs import ClusterSpec, NodeSpec

MAX_ERROR_CHARS = 2000
# The flag says "do not check this bytecode against its source", so the source's hash is left empty.
_UNCHECKED_PYC_HEADER = importlib.util.MAGIC_NUMBER + b"\1\0\0\0" + bytes(8)
# Modules and packages. `scripts/check_imports.py` reads this, and checks that they import nothing else.
SHIPPED = (
    "node",
    "wire",
    "data.frames.sealing",
    "data.frames.tasks",
    "data.ray.datasets",
    "data.ray.parquet",
    "data.streaming.actor",
    "data.streaming.task",
    "data.values",
    "environment.added_files",
    "environment.installed",
    "environment.libraries",
    "environment.own_code",
    "environment.sitecustomize",
    "environment.spark_habits",
    "environment.spark_tasks",
    "environment.startup",
    "environment.virtualenvs",
    "environment.worker_preload",
    "storage.disks",
    "storage.file_apis",
    "storage.filesystem",
    "storage.folder",
    "storage.grants",
    "storage.hadoop",
    "storage.handler",
    "storage.location",
    "storage.lookup",
    "storage.node_environment",
    "storage.overwriting",
    "storage.partition_names",
    "storage.plain_paths",
    "storage.program",
    "storage.remote",
    "storage.uris",
    "storage.worker_preload",
    "storage.writing",
    "view",  # a Status can be passed to a task
)
_INSTRUCTIONS_PER_ENTRY = 8
_LINE_ONLY, _NO_LINE = 0xE8, 0xF8  # how an entry of those two kinds begins
_RUN_AS_TEXT = ("zoo_cluster.node.loader", "zoo_cluster.node.fork_client", "zoo_cluster.node.ray.unconnected")
_SITECUSTOMIZE = "zoo_cluster.environment.sitecustomize"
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
    """Returns a zip of what is shipped."""
    folder = sys.modules["zoo_cluster"].__path__[0]
    finder: Any = pkgutil.get_importer(os.path.dirname(folder))  # not the package's own loader, which may be pytest's
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as files:
        for spec in [finder.find_spec("zoo_cluster"), *_module_specs([folder], "zoo_cluster")]:
            _add_module(files, spec)
    return buffer.getvalue()


def _module_specs(folders: list[str], package: str) -> Iterator[Any]:
    for module in pkgutil.iter_modules(folders, f"{package}."):
        if not any(_is_in_line(module.name, f"zoo_cluster.{name}") for name in SHIPPED):
            continue
        spec = module.module_finder.find_spec(module.name, None)
        yield spec
        if spec and spec.submodule_search_locations:
            yield from _module_specs(list(spec.submodule_search_locations), module.name)


def _add_module(files: zipfile.ZipFile, spec: Any) -> None:
    stem = spec.name.replace(".", "/")
    if spec.submodule_search_locations:
        stem += "/__init__"
    code = _trimmed(spec.loader.get_code(spec.name))
    contents: dict[str, bytes | str] = {f"{stem}.pyc": _UNCHECKED_PYC_HEADER + marshal.dumps(code)}
    if spec.name in _RUN_AS_TEXT:
        contents[f"{stem}.py"] = spec.loader.get_source(spec.name)
    if spec.name == _SITECUSTOMIZE:
        contents = {"sitecustomize.py": spec.loader.get_source(spec.name)}
    for name, content in contents.items():
        files.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=4)


def _trimmed(code: CodeType) -> CodeType:
    """Edits Python's cached bytecode. Compiling with `-OO` would drop the asserts too, and slow every start."""
    constants = [_trimmed(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    place = _place_of_docstring(code)
    if place is not None:
        constants[place] = ""
    if (3, 11) <= sys.version_info < (3, 15):  # Python 3.10 has no columns, and a later one may store them otherwise
        code = code.replace(co_linetable=_lines_without_columns(code))
    return code.replace(co_consts=tuple(constants))


def _place_of_docstring(code: CodeType) -> int | None:
    texts = [place for place, constant in enumerate(code.co_consts) if isinstance(constant, str)]
    if code.co_name == "<module>":
        return texts[0] if "__doc__" in code.co_names[:2] else None
    if not code.co_flags & inspect.CO_NEWLOCALS:  # the body of a class, whose first text is its name
        return texts[1] if "__doc__" in code.co_names else None
    if sys.version_info >= (3, 14):
        return 0 if code.co_flags & inspect.CO_HAS_DOCSTRING else None
    # A function without one has None in its place. A comprehension has no such place.
    return 0 if texts[:1] == [0] and not code.co_name.startswith("<") else None


def _lines_without_columns(code: CodeType) -> bytes:
    """Columns are a quarter of the archive, and serve only to underline source text, which a node does not have.

    The format is that of "the locations table" in CPython's InternalDocs/code_objects.md.
    """
    table = []
    last_line = code.co_firstlineno
    for line, group in itertools.groupby(code.co_lines(), key=operator.itemgetter(2)):
        spans = list(group)
        instructions = (spans[-1][1] - spans[0][0]) // 2
        table.append(_entries(instructions, None if line is None else line - last_line))
        last_line = last_line if line is None else line
    return b"".join(table)


@functools.cache
def _entries(instructions: int, line_step: int | None) -> bytes:
    """Encodes a run of instructions on one line, or on none."""
    entries = bytearray()
    for done in range(0, instructions, _INSTRUCTIONS_PER_ENTRY):
        count = min(instructions - done, _INSTRUCTIONS_PER_ENTRY)
        entries.append((_NO_LINE if line_step is None else _LINE_ONLY) + count - 1)
        if line_step is not None:
            entries += _signed_varint(0 if done else line_step)
    return bytes(entries)


def _signed_varint(number: int) -> bytes:
    """The sign is the lowest bit. A byte holds six bits, and the seventh says that another follows."""
    rest = 2 * abs(number) + (number < 0)
    encoded = bytearray()
    while rest >= 64:
        rest, low = divmod(rest, 64)
        encoded.append(64 + low)
    return bytes([*encoded, rest])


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


def as_text(module: str, function: str) -> Callable[..., Any]:
    """Like `portable`, for a module that is run as text, and so travels without the archive."""
    text = source(archive(), module)

    def call(*arguments: object):  # type: ignore[no-untyped-def]
        scope: dict[str, Any] = {"__name__": "zoo_cluster_text"}
        exec(text, scope)
        return scope[function](*arguments)

    return call


def spawn_agent(packed: bytes, cluster: ClusterSpec, node: NodeSpec, env: Mapping[str, str]) -> None:
    spawn(packed, "node.entry", cluster, node, f"agent {node.node_id}", env)


def spawn(packed: bytes, module: str, cluster: ClusterSpec, node: NodeSpec, title: str, env: Mapping[str, str]) -> str:
    """Runs the module's `main` in a new interpreter, which detaches itself. Returns the last line that it has printed.

    The specs go through a pipe, so that no secret shows in a command line. Raises OSError with what
    the process wrote if it fails before it has detached.
    """
    specs = [codec.to_plain(cluster), codec.to_plain(node)]
    payload = marshal.dumps([source(packed, "node.loader"), packed, module, specs])
    command = [sys.executable, "-c", _BOOTSTRAP, f"zoo_cluster-{title}"]
    result = subprocess.run(command, input=payload, env=env, capture_output=True)
    if result.returncode:
        last_output = os.fsdecode(result.stderr)[-MAX_ERROR_CHARS:]
        raise OSError(f"{sys.executable} exited with status {result.returncode}: {last_output}")
    return os.fsdecode(result.stdout).rpartition("\n")[2]
