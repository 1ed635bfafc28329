"""Prints docs/api.md, from the signatures and docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import zoo_cluster
from zoo_cluster import process, spark, utils
from zoo_cluster.attachment import Attachment
from zoo_cluster.environment.added_files import AddedFile
from zoo_cluster.storage.location import Storage
from zoo_cluster.wire.snapshot import DeadWorker, GroupStatus, NodeLibraries, NodeStatus
from zoo_cluster.wire.workers import WorkerRecord

HEADING = """# API reference

Start with [`RayContext`](#raycontext). Its keywords are the [settings](settings.md).
`scripts/api_reference.py` makes this page from the docstrings."""
RETURNED_BY_CALLS = [AddedFile, Attachment, DeadWorker, GroupStatus, NodeLibraries, NodeStatus, Storage, WorkerRecord]
INTERNAL = {"of", "from_stored", "ray_processesMonitor"}


def call_of(name: str, function: Any) -> str:
    """Returns the call with its defaults. The types are in the source, for editors."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"


def own_doc(value: Any) -> str:
    text = inspect.cleandoc(value.__doc__ or "")
    return re.sub(r"(?<!\n)\n(?!\n)", " ", text)


def members_of(cls: type) -> Iterator[str]:
    own_classes = [each for each in cls.__mro__ if each.__module__.startswith("zoo_cluster")]
    for name in dict.fromkeys(name for each in own_classes for name in vars(each)):
        member = inspect.getattr_static(cls, name)
        if name.startswith("_") or name in INTERNAL:
            continue
        if isinstance(member, property):
            yield f"- **`{name}`** {own_doc(member)}".replace("\n\n", " ")
        elif inspect.isroutine(member):
            function = getattr(cls, name)
            yield f"- **`{call_of(name, function)}`** {own_doc(function)}".replace("\n\n", " ")


def section_of(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    is_constructed = value in (zoo_cluster.RayContext, process.ProcessMonitor, process.ProcessInfo)
    if inspect.isfunction(value) or is_constructed:
        yield f"`{call_of(name, value)}`"
    yield own_doc(value)
    if not inspect.isclass(value):
        return
    if fields := [name for name in getattr(value, "__dataclass_fields__", ()) if not name.startswith("_")]:
        yield f"Fields: {', '.join(f'`{field}`' for field in fields)}."
    if words := list(getattr(value, "__members__", ())):
        yield f"Values: {', '.join(f'`{word}`' for word in words)}."
    yield "\n".join(line.rstrip() for line in members_of(value))


def paragraphs() -> Iterator[str]:
    yield HEADING
    seen = []
    for module in (zoo_cluster, spark, process, utils):
        yield f"## {module.__name__}"
        for name in sorted(module.__all__, key=lambda name: name != "RayContext"):
            value = getattr(module, name)
            if callable(value) and value not in seen:
                seen.append(value)
                yield from section_of(name, value)
    yield "## What calls return"
    for cls in RETURNED_BY_CALLS:
        yield from section_of(cls.__name__, cls)


print("\n\n".join(filter(None, paragraphs())))
