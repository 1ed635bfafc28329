"""Prints all that users may rely on, one promise to a line: names, parameters, subcommands, flags and settings.

An addition changes no line. So a release keeps its output as tests/released/VERSION/names.txt, and every later
one must still print each of those lines.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
from collections.abc import Callable, Iterator

from zoo_cluster import ClusterMonitor, RayContext, cli

PUBLIC_MODULES = ["zoo_cluster", "zoo_cluster.process", "zoo_cluster.spark", "zoo_cluster.utils"]
INTERNAL_METHODS = {"of"}
MADE_BY_THE_PACKAGE = [ClusterMonitor]  # so their constructors are no promise


def signature_lines(name: str, function: Callable[..., object]) -> Iterator[str]:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in
        return
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name not in ("self", "cls")]
    for position, parameter in enumerate(parameters):
        yield from parameter_lines(name, parameter, position)


def parameter_lines(function_name: str, parameter: inspect.Parameter, position: int) -> list[str]:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return [f"{function_name}(*)"]
    if parameter.kind is parameter.VAR_KEYWORD:
        return [f"{function_name}(**)"]
    line = f"{function_name}({parameter.name})"
    lines = [line]
    if parameter.kind is not parameter.KEYWORD_ONLY:
        lines.append(f"{line} at {position}")
    if parameter.default is not parameter.empty:
        lines.append(f"{line} is optional")
    return lines


def class_lines(name: str, cls: type) -> Iterator[str]:
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            yield f"{name}.{field.name}"
    elif cls not in MADE_BY_THE_PACKAGE:
        yield from signature_lines(name, cls)
    for attribute in dir(cls):
        if attribute.startswith("_") or attribute in INTERNAL_METHODS:
            continue
        yield f"{name}.{attribute}"
        value = getattr(cls, attribute)
        if inspect.isroutine(value):
            yield from signature_lines(f"{name}.{attribute}", value)


def value_lines(name: str, value: object) -> Iterator[str]:
    yield name
    if not inspect.isclass(value):
        if callable(value):
            yield from signature_lines(name, value)
    elif issubclass(value, enum.Enum):
        for member in value:
            yield f"{name}.{member.name} = {member.value}"
    elif issubclass(value, BaseException):
        for base in value.__mro__:
            if base not in (value, BaseException, object):
                yield f"{name} is a {base.__name__}"
    else:
        yield from class_lines(name, value)


def python_lines() -> Iterator[str]:
    for module_name in PUBLIC_MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            yield from value_lines(f"{module_name}.{name}", getattr(module, name))


def command_lines() -> Iterator[str]:
    (subparsers,) = [action for action in cli.parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for name, command in subparsers.choices.items():
        yield f"zoo-cluster {name}"
        for action in command._actions:
            for flag in action.option_strings:
                yield f"zoo-cluster {name} {flag}"


def setting_lines() -> Iterator[str]:
    defaults = RayContext().settings
    for field in dataclasses.fields(defaults):
        yield f"setting {field.name} = {getattr(defaults, field.name)!r}"


if __name__ == "__main__":
    lines = {*python_lines(), *command_lines(), *setting_lines()}
    print("\n".join(sorted(lines)))
