"""Reads Spark's properties format, which is Java's."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

from .errors import ConfigError

_NEWLINE = re.compile(r"\r\n|\r|\n")
_INVISIBLE = "\ufeff\u200b"  # left at the start of a line by joining files, or by pasting from a web page
_DOS_END_OF_FILE = "\x1a"
_SPACE_AFTER_KEY = re.compile(r"\A((?:\\.|[^\s=:\\])+)[^\S\n]+", re.DOTALL)
_BACKSLASH_BEFORE_PLAIN_U = re.compile(r"(?<!\\)((?:\\\\)*)\\(?=u(?!(?:(?:\\\n)*[0-9a-fA-F]){4}))")


class Entry(NamedTuple):
    """One property, and the line on which it starts."""

    line: int
    key: str
    value: str


def decode(data: bytes) -> str:
    """Returns the text of a file that was saved as UTF-16, UTF-8 or Windows-1252."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def parse(text: str) -> Iterator[Entry]:
    """Yields the properties in their order, repeated keys included."""
    # Imported here, because an agent lacks it, and so may a driver that was shipped this package alone.
    try:
        import javaproperties
    except ModuleNotFoundError:
        raise ConfigError(
            "Reading a properties file needs the package javaproperties. "
            "Run `pip install javaproperties` in the driver's environment."
        ) from None

    line = 1
    for element in javaproperties.parse(_as_strict_java(text)):
        if isinstance(element, javaproperties.KeyValue):
            # A no-break space may end the key, which Java would read as a part of it.
            key, value, _ = next(javaproperties.parse(_SPACE_AFTER_KEY.sub(r"\1 ", element.source)))
            value = _without_lone_surrogates(value).strip()  # Spark trims values too
            yield Entry(line, _without_lone_surrogates(key), value)
        line += element.source.count("\n")


def _as_strict_java(text: str) -> str:
    """Rewrites what a config file may hold and Java's format may not. Every line keeps its number."""
    lines = _NEWLINE.split(text.removesuffix(_DOS_END_OF_FILE))
    text = "\n".join(line.lstrip(_INVISIBLE).lstrip() for line in lines)
    return _BACKSLASH_BEFORE_PLAIN_U.sub(r"\1", text)  # dropped, as before any other letter


def _without_lone_surrogates(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
