"""Reads and prints sizes and times as people write them."""

import re
import time
from decimal import Decimal

from .errors import ConfigError
from .immutable import immutable

KIB = 2**10
MIB = 2**20
GIB = 2**30
TIB = 2**40

_NUMBER = r"[0-9]+(?:_[0-9]+)*\.?[0-9]*(?:e\+?[0-9]{1,2})?|\.[0-9]+"
_QUANTITY = re.compile(rf"\+?(?P<number>{_NUMBER})\s*(?P<unit>[a-z]*)")
_BYTES_PER_UNIT = {
    **dict.fromkeys(["", "b", "byte", "bytes"], 1),
    **dict.fromkeys(["k", "kb"], 10**3),
    **dict.fromkeys(["m", "mb"], 10**6),
    **dict.fromkeys(["g", "gb"], 10**9),
    **dict.fromkeys(["t", "tb"], 10**12),
    **dict.fromkeys(["ki", "kib"], KIB),
    **dict.fromkeys(["mi", "mib"], MIB),
    **dict.fromkeys(["gi", "gib"], GIB),
    **dict.fromkeys(["ti", "tib"], TIB),
}
_BYTES_PER_SPARK_UNIT = {"": MIB, "b": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}  # by the unit's first letter
_SECONDS_PER_UNIT = {
    "ms": Decimal("0.001"),
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], Decimal(1)),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], Decimal(60)),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], Decimal(3600)),
    **dict.fromkeys(["d", "day", "days"], Decimal(86400)),
}


@immutable
class _Quantity:
    number: Decimal
    unit: str


def _read_quantity(value: object) -> _Quantity | None:
    if isinstance(value, bool):
        return None
    if isinstance(value, float):
        value = f"{value:f}"  # without an exponent
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if match is None:
        return None
    return _Quantity(Decimal(match["number"]), match["unit"])


def parse_size(value: object) -> int:
    """Returns bytes. k, m, g and t are powers of 1000; KiB, MiB, GiB and TiB of 1024."""
    quantity = _read_quantity(value)
    if quantity is None or quantity.unit not in _BYTES_PER_UNIT:
        raise ConfigError(f"{value!r} is not a size. Write bytes, or for example 250m, 1.5g, 2 GB or 512MiB")
    return int(quantity.number * _BYTES_PER_UNIT[quantity.unit])


def parse_spark_size(text: str) -> int:
    """Returns bytes, by Spark's rule for memory: powers of 1024, and MiB without a unit."""
    quantity = _read_quantity(text)
    if quantity is None or quantity.unit[:1] not in _BYTES_PER_SPARK_UNIT:
        raise ConfigError(f"{text!r} is not a Spark memory size, such as 512m or 2g")
    return int(quantity.number * _BYTES_PER_SPARK_UNIT[quantity.unit[:1]])


def parse_time(value: object) -> float:
    """Returns seconds, for a number, a text or a timedelta."""
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    quantity = _read_quantity(value)
    if quantity is None or quantity.unit not in _SECONDS_PER_UNIT:
        raise ConfigError(f"{value!r} is not a time. Write seconds, or for example 90s, 2m or 1.5h")
    return float(quantity.number * _SECONDS_PER_UNIT[quantity.unit])


def format_size(size: float) -> str:
    if size >= GIB:
        return f"{size / GIB:.1f} GiB"
    return f"{size / MIB:.0f} MiB"


def format_time(seconds: float) -> str:
    """Returns a duration as H:MM:SS."""
    minutes, whole_seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole_seconds:02}"


def format_clock(timestamp: float) -> str:
    """Returns the local time of day as HH:MM:SS."""
    return time.strftime("%H:%M:%S", time.localtime(timestamp))
