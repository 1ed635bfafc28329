"""Turns dataclasses into plain JSON values and back, by their type annotations.

Both ends of a link are the same release: a message of any other is refused. Stored files are read with `from_plain`
too, so that ignores a field which it does not know.
"""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from enum import Enum
from typing import Any

from . import RELEASE

Plain = dict[str, Any]
Decoder = Callable[[Any], Any]
_SCALARS = frozenset({str, int, float, bool, type(None)})


class ProtocolError(OSError):
    """The peer is not who it must be, or does not speak the protocol."""


class Message:
    """The base of the dataclasses that travel on their own. The name of the class is its name on the wire."""


def encode(message: Message) -> Plain:
    return {"release": RELEASE, "type": type(message).__name__, "fields": to_plain(message)}


def decode(expected: Any, encoded: Plain) -> Any:
    """Returns a message of the class, or of one class of the union, that is expected. Raises ProtocolError."""
    if encoded.get("release") != RELEASE:
        raise ProtocolError(f"this is zoo_cluster {RELEASE}, and the other end is another release")
    name = encoded.get("type")
    message_type = _types_by_name(expected).get(str(name))
    if message_type is None:
        raise ProtocolError(f"the message {name!r} is not expected here")
    return from_plain(message_type, encoded.get("fields"))


def to_plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, (str, int, float)):  # a subclass, such as NumPy's, which the other side may lack
        return json.loads(json.dumps(value))
    return {name: to_plain(getattr(value, name)) for name in _field_names(type(value))}  # type: ignore[arg-type]


def from_plain(annotation: Any, plain: Any) -> Any:
    """Builds a value of the annotated type. Raises ProtocolError if `plain` has another form."""
    try:
        return _decoder(annotation)(plain)
    except (TypeError, ValueError) as error:
        name = getattr(annotation, "__name__", annotation)
        raise ProtocolError(f"a malformed {name}: {error}") from None


@functools.cache
def _types_by_name(expected: Any) -> dict[str, type]:
    members = typing.get_args(expected) or (expected,)
    return {member.__name__: member for member in members}


@functools.cache
def _field_names(dataclass: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(dataclass))


@functools.cache
def _decoder(annotation: Any) -> Decoder:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if annotation is Any:
        return lambda plain: plain
    if origin in (types.UnionType, typing.Union):
        return _union_decoder(arguments)
    if origin is list:
        return _list_decoder(arguments[0])
    if origin is tuple:
        return _tuple_decoder(arguments)
    if origin is dict:
        return _dict_decoder(arguments[1])
    if dataclasses.is_dataclass(annotation):
        return _dataclass_decoder(annotation)
    if issubclass(annotation, Enum):
        return lambda plain: annotation(_checked(plain, str))
    if annotation is float:
        return lambda plain: _checked(plain, (int, float))
    return lambda plain: _checked(plain, annotation)


def _checked(plain: Any, expected: Any) -> Any:
    if not isinstance(plain, expected):
        raise TypeError(f"a {type(plain).__name__} is out of place")  # not the value, which may be a secret
    return plain


def _union_decoder(members: tuple[Any, ...]) -> Decoder:
    """Handles `X | None`, and unions of scalars."""
    others = [member for member in members if member is not type(None)]
    if len(others) > 1:
        return lambda plain: _checked(plain, members)
    decode_value = _decoder(others[0])
    return lambda plain: None if plain is None else decode_value(plain)


def _list_decoder(item_type: Any) -> Decoder:
    decode_item = _decoder(item_type)
    return lambda plain: [decode_item(item) for item in _checked(plain, list)]


def _tuple_decoder(item_types: tuple[Any, ...]) -> Decoder:
    if item_types[-1] is Ellipsis:
        decode_list = _list_decoder(item_types[0])
        return lambda plain: tuple(decode_list(plain))
    decoders = [_decoder(item_type) for item_type in item_types]

    def decode_tuple(plain: Any) -> tuple[Any, ...]:
        pairs = zip(decoders, _checked(plain, list), strict=True)
        return tuple(decode_item(item) for decode_item, item in pairs)

    return decode_tuple


def _dict_decoder(item_type: Any) -> Decoder:
    decode_item = _decoder(item_type)
    return lambda plain: {key: decode_item(item) for key, item in _checked(plain, dict).items()}


def _dataclass_decoder(dataclass: Any) -> Decoder:
    annotations: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(dataclass)}
    decoders = {name: _decoder(annotation) for name, annotation in annotations.items()}

    def decode_dataclass(plain: Any) -> Any:
        given = _checked(plain, dict)
        values = {name: decode_field(given[name]) for name, decode_field in decoders.items() if name in given}
        return dataclass(**values)

    return decode_dataclass
