"""The package's one kind of record: frozen dataclasses that are cheap to define.

`dataclass(frozen=True)` compiles six methods for each class. Every agent and every Ray runner defines some sixty
messages as it starts, which made a cluster's start a tenth slower. These classes share one set of methods instead.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):  # Python 3.10 lacks it, and only type checkers read it
        return lambda function: function


Class = TypeVar("Class", bound=type)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def immutable(cls: Class) -> Class:
    """Does what `dataclass(frozen=True)` does, for a class without `__post_init__`."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # dataclass() would inspect the class to make one
    dataclasses.dataclass(init=False, repr=False, eq=False)(cls)
    for name, method in _SHARED_METHODS.items():
        setattr(cls, name, method)
    return cls


def _initialize(self: Any, /, *positional: Any, **named: Any) -> None:
    fields = self.__dataclass_fields__
    if len(positional) > len(fields):
        raise TypeError(f"{type(self).__name__} has only {len(fields)} fields")
    values = self.__dict__
    if not positional and named.keys() == fields.keys():  # as in each decoded message
        values.update(named)
        return
    values.update(zip(fields, positional, strict=False))
    if len(positional) == len(fields) and not named:
        return
    for name, field in fields.items():
        if name in values:
            continue
        if name in named:
            values[name] = named.pop(name)
        elif field.default is not dataclasses.MISSING:
            values[name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            values[name] = field.default_factory()
        else:
            raise TypeError(f"{type(self).__name__} needs {name}")
    if named:
        raise TypeError(f"{type(self).__name__} has no field, or two values, for {', '.join(named)}")


def _values(self: Any) -> tuple[Any, ...]:
    return tuple(getattr(self, name) for name in self.__dataclass_fields__)


def _equals(self: Any, other: object) -> bool:
    if type(other) is not type(self):
        return NotImplemented
    return _values(self) == _values(other)


def _hash(self: Any) -> int:
    return hash(_values(self))


def _describe(self: Any) -> str:
    shown = [f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr]
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse_change(self: Any, name: str, *_: object) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot change field {name!r}")


_SHARED_METHODS = {
    "__init__": _initialize,
    "__eq__": _equals,
    "__hash__": _hash,
    "__repr__": _describe,
    "__setattr__": _refuse_change,
    "__delattr__": _refuse_change,
}


def known_fields(dataclass: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the items that are fields of the dataclass. Those that only a later release knows are left out."""
    return {field.name: stored[field.name] for field in fields(dataclass) if field.name in stored}
