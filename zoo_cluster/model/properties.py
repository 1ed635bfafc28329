"""Spark's properties format, which is Java's."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

_ENTRY = re.compile(r"((?:\\.|[^\s=:\\])*)\s*[=:]?\s*(.*)", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


class Entry(NamedTuple):
    line: int
    key: str
    value: str


def decode(data: bytes) -> str:
    """Text, however an editor saved it."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def parse(text: str) -> Iterator[Entry]:
    pending, first = "", 0
    for number, raw in enumerate([*re.split(r"\r\n|\r|\n", text.removesuffix("\x1a")), ""], 1):
        line = raw.lstrip("\ufeff\u200b").lstrip()
        if not pending:
            if not line or line[0] in "#!":
                continue
            first = number
        if (len(line) - len(line.rstrip("\\"))) % 2:
            pending += line[:-1]
            continue
        match = _ENTRY.fullmatch(pending + line)
        assert match is not None
        pending = ""
        yield Entry(first, _unescape(match[1]), _unescape(match[2]).strip())


def _unescape(text: str) -> str:
    plain = _ESCAPE.sub(lambda m: chr(int(m[1][1:], 16)) if len(m[1]) == 5 else _CONTROLS.get(m[1], m[1]), text)
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins escaped surrogate pairs
