"""Sizes and times as people write them."""

import re
from decimal import Decimal

from .errors import ConfigError

KIB, MIB, GIB = 2**10, 2**20, 2**30
_QUANTITY = re.compile(r"\+?([0-9]+(?:_[0-9]+)*\.?[0-9]*(?:e\+?[0-9]{1,2})?|\.[0-9]+)\s*([a-z]*)")
_SIZES = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", 1):
    _SIZES |= {_letter: 1000**_power, f"{_letter}b": 1000**_power}
    _SIZES |= {f"{_letter}i": 1024**_power, f"{_letter}ib": 1024**_power}
_TIMES = {
    name: Decimal(seconds)
    for seconds, names in {
        "0.001": ["ms"],
        "1": ["", "s", "sec", "secs", "second", "seconds"],
        "60": ["m", "min", "mins", "minute", "minutes"],
        "3600": ["h", "hr", "hrs", "hour", "hours"],
        "86400": ["d", "day", "days"],
    }.items()
    for name in names
}


def _split(value: object) -> tuple[Decimal, str] | None:
    if isinstance(value, bool):
        return None
    match = _QUANTITY.fullmatch(f"{value:f}" if isinstance(value, float) else str(value).strip().lower())
    return (Decimal(match[1]), match[2]) if match else None


def parse_size(value: object) -> int:
    """Bytes. k, m, g and t are powers of 1000; KiB, MiB, GiB and TiB of 1024."""
    parts = _split(value)
    if parts is None or parts[1] not in _SIZES:
        raise ConfigError(f"{value!r} is not a size. Write bytes, or for example 250m, 1.5g, 2 GB or 512MiB")
    return int(parts[0] * _SIZES[parts[1]])


def parse_spark_size(text: str) -> int:
    """Bytes, by Spark's rule for memory: powers of 1024, and MiB without a unit."""
    parts = _split(text)
    letter = parts[1][:1] or "m" if parts else "?"
    if parts is None or letter not in "bkmgt":
        raise ConfigError(f"{text!r} is not a Spark memory size, such as 512m or 2g")
    return int(parts[0] * 1024 ** "bkmgt".index(letter))


def parse_time(value: object) -> float:
    """Seconds."""
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    parts = _split(value)
    if parts is None or parts[1] not in _TIMES:
        raise ConfigError(f"{value!r} is not a time. Write seconds, or for example 90s, 2m or 1.5h")
    return float(parts[0] * _TIMES[parts[1]])


def format_size(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def format_time(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
