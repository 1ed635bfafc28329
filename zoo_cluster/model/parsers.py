"""Turn an argument, or its text from a file, into a setting's value."""

import json
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .errors import ConfigError
from .units import parse_size, parse_time

Parser = Callable[[Any], Any]
RECOVERY_STEPS = ("wait", "restart", "reschedule", "scale_in")
MIN_OBJECT_STORE = 75 * 2**20  # Ray refuses less
MIN_PORTS = 32


class Range(NamedTuple):
    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}:{self.high}"


def suggestion(name: str, known: Iterable[str]) -> str:
    import difflib

    nearest = difflib.get_close_matches(name.lower(), list(known), 1, 0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def integer(least: int, most: int = 10**9) -> Parser:
    def parse(value: object) -> int:
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        match = re.fullmatch(r"\+?([0-9]{1,18})(\.0*)?", str(value).strip())
        if not match or not (whole or isinstance(value, (str, float))) or not least <= int(match[1]) <= most:
            bounds = f"of at least {least}" if most == 10**9 else f"from {least} to {most}"
            raise ConfigError(f"{value!r} is not a whole number {bounds}")
        return int(match[1])

    return parse


def seconds(least: float) -> Parser:
    def parse(value: object) -> float:
        if (time := parse_time(value)) < least:
            raise ConfigError(f"{value!r} is too short: the least is {least:g} s")
        return time

    return parse


def size(least: int) -> Parser:
    def parse(value: object) -> int:
        if (count := parse_size(value)) < least:
            raise ConfigError(f"{value!r} is {count} bytes, and Ray needs at least {least // 2**20}MiB")
        return count

    return parse


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ConfigError(f"{value!r} is neither true nor false")
    return word in ("true", "yes", "on", "1")


def choice(*words: str) -> Parser:
    def parse(value: object) -> str:
        word = str(value).strip().lower().replace("-", "_")
        if word not in words:
            raise ConfigError(f"{value!r} is not one of {', '.join(words)}.{suggestion(word, words)}")
        return word

    return parse


def text(value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ConfigError("it must be text that is not empty")
    return value


def path(value: object) -> str:
    return text(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _range(value: object, least: int, most: int, example: str) -> Range:
    ends = list(value) if isinstance(value, (tuple, list)) else [value]
    if isinstance(value, str):
        ends = re.split(r"(?<=[0-9])\s*[:\u2013-]\s*", value.strip())
    if not 1 <= len(ends) <= 2:
        raise ConfigError(f"{value!r} is not a range such as {example}")
    low, high = (integer(least, most)(end) for end in (ends[0], ends[-1]))
    if low > high:
        raise ConfigError(f"{value!r} runs backwards: write the smaller number first, as in {example}")
    return Range(low, high)


def node_range(value: object) -> Range:
    return _range(value, 1, 10**9, "2:8")


def port_range(value: object) -> Range:
    ports = _range(value, 1024, 65535, "20000:20999")
    if ports.high - ports.low + 1 < MIN_PORTS:
        raise ConfigError(f"{value!r} holds too few ports: every Ray worker needs one. Give at least {MIN_PORTS}")
    return ports


def steps(value: object) -> tuple[str, ...]:
    words = re.findall(r"[^\s,]+", value) if isinstance(value, str) else value
    if not isinstance(words, Iterable):
        raise ConfigError(f"{value!r} is not a list of steps from {', '.join(RECOVERY_STEPS)}")
    chosen = {choice(*RECOVERY_STEPS, "none")(word) for word in words}
    return tuple(step for step in RECOVERY_STEPS if step in chosen)


def mapping(value: object) -> dict[str, Any]:
    # The errors leave the value out, because it may hold secrets.
    try:
        table = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ConfigError(f"it is not a JSON object: {error}") from None
    if not isinstance(table, Mapping) or not all(isinstance(key, str) and key for key in table):
        raise ConfigError("it must be a dict whose keys are names")
    return dict(table)


def environment(value: object) -> dict[str, str]:
    table = mapping(value)
    for name, item in table.items():
        if "=" in name or "\0" in name:
            raise ConfigError(f"{name!r} cannot be the name of an environment variable")
        if not isinstance(item, (str, int, float, os.PathLike)) or "\0" in str(item):
            raise ConfigError(f"the value of {name} must be text or a number, without NUL")
    return {name: str(item) for name, item in table.items()}


def options(value: object) -> dict[str, Any]:
    table = {key.lstrip("-").replace("_", "-").lower(): item for key, item in mapping(value).items()}
    try:
        return dict(json.loads(json.dumps(table, default=os.fspath)))
    except (TypeError, ValueError):
        raise ConfigError("its values must be text, numbers, booleans or dicts of those") from None


def hook(value: object) -> object:
    words = isinstance(value, (list, tuple)) and value and all(isinstance(word, str) for word in value)
    if not (callable(value) or words or (isinstance(value, str) and value.strip())):
        raise ConfigError(f"{value!r} is neither a function, a shell command nor a list of arguments")
    return value
