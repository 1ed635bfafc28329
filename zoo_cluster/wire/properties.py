"""Reads a config file, in the user's process. Its format is that of Spark's properties files, which is Java's."""

import codecs
import io
import unicodedata
from collections.abc import Iterator

from .errors import ConfigError
from .immutable import immutable


@immutable
class PropertyLine:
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


def parse(text: str, file_name: str) -> Iterator[PropertyLine]:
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
    try:
        for element in javaproperties.parse(io.StringIO(text, newline=None)):
            if isinstance(element, javaproperties.KeyValue):
                yield PropertyLine(line, element.key, element.value.strip())  # Spark trims values too
            line += element.source.count("\n")
    except javaproperties.InvalidUEscapeError:
        raise ConfigError(
            f"{file_name}, line {line}: \\u must be followed by four hex digits. For a backslash, write \\\\"
        ) from None


def check_characters(entry: PropertyLine, where: str) -> None:
    """Refuses what cannot be seen. Java takes a pasted no-break space for a part of the key, and the value with it."""
    for character in entry.key:
        if not character.isprintable():
            name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
            raise ConfigError(f"{where}it has the invisible character {name}. Type the line again")
    if any(unicodedata.category(character) == "Cs" for character in entry.value):
        raise ConfigError(f"{where}a \\u escape gives only half of a surrogate pair. Write the character itself")
