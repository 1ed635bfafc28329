"""Turns an argument, or its text from a file, into a setting's value. Every parser raises ConfigError."""

import json
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .errors import ConfigError
from .units import MIB, parse_size, parse_time

Parser = Callable[[Any], Any]
RECOVERY_STEPS = ("wait", "restart", "reschedule", "scale_in")
MIN_OBJECT_STORE = 75 * MIB  # Ray refuses less
MIN_PORTS = 32
FIRST_UNPRIVILEGED_PORT = 1024
LAST_PORT = 65535

_NO_LIMIT = 10**9
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,18})(\.0*)?")
_RANGE_SEPARATOR = re.compile(r"(?<=[0-9])\s*[:\u2013-]\s*")


class Range(NamedTuple):
    """A range of node counts or of ports. Both ends belong to it. It is a tuple, because users compare it with one."""

    low: int
    high: int

    def __str__(self) -> str:
        if self.low == self.high:
            return str(self.low)
        return f"{self.low}:{self.high}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that names the nearest known word, to end an error with. It is empty if none is near."""
    import difflib

    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.5)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0]}?"


def setting_name(written: str, known: Iterable[str]) -> str:
    """Finds the setting that is meant, whatever the case and the punctuation between its words."""
    lowered = written.lower()
    letters = re.sub(r"[-_.]", "", lowered)
    return next((name for name in known if name.replace("_", "") == letters), lowered)


def integer(least: int, most: int = _NO_LIMIT) -> Parser:
    """Returns a parser of whole numbers within the bounds."""
    bounds = f"of at least {least}" if most == _NO_LIMIT else f"from {least} to {most}"

    def parse(value: object) -> int:
        number = _whole_number(value)
        if number is None or not least <= number <= most:
            raise ConfigError(f"{value!r} is not a whole number {bounds}")
        return number

    return parse


def _whole_number(value: object) -> int | None:
    if isinstance(value, bool) or not isinstance(value, (numbers.Integral, str, float)):
        return None
    match = _WHOLE_NUMBER.fullmatch(str(value).strip())
    return int(match[1]) if match else None


def seconds(least: float) -> Parser:
    """Returns a parser of times that are at least this many seconds long."""

    def parse(value: object) -> float:
        time_s = parse_time(value)
        if time_s < least:
            raise ConfigError(f"{value!r} is too short: the least is {least:g} s")
        return time_s

    return parse


def size(least: int) -> Parser:
    """Returns a parser of sizes that are at least this many bytes."""

    def parse(value: object) -> int:
        size_bytes = parse_size(value)
        if size_bytes < least:
            raise ConfigError(f"{value!r} is {size_bytes} bytes, and Ray needs at least {least // MIB}MiB")
        return size_bytes

    return parse


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word in _TRUE_WORDS:
        return True
    if word in _FALSE_WORDS:
        return False
    raise ConfigError(f"{value!r} is neither true nor false")


def choice(*words: str) -> Parser:
    """Returns a parser that takes one of the words, in any case."""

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


def cluster_name(value: object) -> str:
    """Letter case does not count. A name is safe in a shell command, and cannot be taken for a flag."""
    name = text(value).strip().lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name):
        raise ConfigError(f"{value!r} must be a letter or digit, and up to 62 more of those or of '.', '_' and '-'")
    return name


def path(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return text(value)


def storage(value: object) -> str:
    """Accepts a folder, or a URI without a password: Tune would store that with every experiment."""
    location = path(value)
    if re.match(r"[^/]*://[^/@]*:[^@?]*@", location):
        raise ConfigError("a URI may not hold a password. Put credentials in the driver's environment and in `env`")
    return location


def _range(value: object, least: int, most: int, example: str) -> Range:
    ends: list[object] = [value]
    if isinstance(value, str):
        ends = list(_RANGE_SEPARATOR.split(value.strip()))
    elif isinstance(value, (tuple, list)):
        ends = list(value)
    if len(ends) not in (1, 2):
        raise ConfigError(f"{value!r} is not a range such as {example}")
    parse_end = integer(least, most)
    low = parse_end(ends[0])
    high = parse_end(ends[-1])
    if low > high:
        raise ConfigError(f"{value!r} runs backwards: write the smaller number first, as in {example}")
    return Range(low, high)


def node_range(value: object) -> Range:
    return _range(value, 0, _NO_LIMIT, "2:8")


def port_range(value: object) -> Range:
    ports = _range(value, FIRST_UNPRIVILEGED_PORT, LAST_PORT, "20000:20999")
    if ports.high - ports.low + 1 < MIN_PORTS:
        raise ConfigError(f"{value!r} holds too few ports: every Ray worker needs one. Give at least {MIN_PORTS}")
    return ports


def steps(value: object) -> tuple[str, ...]:
    """Returns the chosen recovery steps, in the order in which they are tried."""
    words = re.findall(r"[^\s,]+", value) if isinstance(value, str) else value
    if not isinstance(words, Iterable):
        raise ConfigError(f"{value!r} is not a list of steps from {', '.join(RECOVERY_STEPS)}")
    parse_step = choice(*RECOVERY_STEPS, "none")
    chosen = {parse_step(word) for word in words}
    return tuple(step for step in RECOVERY_STEPS if step in chosen)


def modules(value: object) -> tuple[str, ...]:
    if isinstance(value, str) and value.strip().lower() in ("auto", "none"):
        return ("auto",) if value.strip().lower() == "auto" else ()
    names = re.findall(r"[^\s,]+", value) if isinstance(value, str) else value
    if not isinstance(names, (list, tuple)):
        raise ConfigError(f"{value!r} is not a list of modules, such as pandas,ray.data")
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
            raise ConfigError(f"{name!r} is not the name of a module")
    return tuple(dict.fromkeys(names))


def mapping(value: object) -> dict[str, Any]:
    """Takes a dict, or one as JSON. The errors leave the value out, because it may hold secrets."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ConfigError(f"it is not a JSON object: {error}") from None
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise ConfigError("it must be a dict whose keys are names")
    return dict(value)


def environment(value: object) -> dict[str, str]:
    variables = mapping(value)
    for name, item in variables.items():
        if "=" in name or "\0" in name:
            raise ConfigError(f"{name!r} cannot be the name of an environment variable")
        if not isinstance(item, (str, int, float, os.PathLike)) or "\0" in str(item):
            raise ConfigError(f"the value of {name} must be text or a number, without NUL")
    return {name: str(item) for name, item in variables.items()}


def options(value: object) -> dict[str, Any]:
    """Returns options of `ray start`, named as its flags but without leading dashes, with plain JSON values."""
    by_flag = {key.lstrip("-").replace("_", "-").lower(): item for key, item in mapping(value).items()}
    try:
        return dict(json.loads(json.dumps(by_flag, default=os.fspath)))
    except (TypeError, ValueError):
        raise ConfigError("its values must be text, numbers, booleans or dicts of those") from None


def hook(value: object) -> object:
    if callable(value):
        return value
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, (list, tuple)) and value and all(isinstance(word, str) for word in value):
        return value
    raise ConfigError(f"{value!r} is neither a function, a shell command nor a list of arguments")


def without_query(uri: str) -> str:
    """For messages, because a query may hold a signature."""
    return uri.partition("?")[0]


def switch(value: object) -> str:
    """Takes auto, on or off, and for the last two whatever means true or false."""
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return "on" if boolean(value) else "off"
    except ConfigError:
        raise ConfigError(f"{value!r} is not auto, on or off") from None
