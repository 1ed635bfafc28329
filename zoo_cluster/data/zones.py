"""Spark labels its timestamps with the session's zone, in Java's spelling. Arrow knows only some of those."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from . import conversion, lists

_OFFSET = re.compile(r"(?:GMT|UTC|UT)?([+-])(\d\d?)(?::?(\d\d))?")


def with_known_zones(batch: Any) -> Any:
    """Returns a RecordBatch with the same instants, in zones that Arrow, pandas and Python can all use."""
    fields = [field.with_type(lists.rewritten(field.type, _with_known_zone)) for field in batch.schema]
    return conversion.retype(batch, [field for field in fields if field != batch.field(field.name)])


def _with_known_zone(kind: Any) -> Any:
    if pa.types.is_timestamp(kind) and kind.tz:
        return pa.timestamp(kind.unit, known_zone(kind.tz))
    return kind


def known_zone(name: str) -> str:
    if offset := _OFFSET.fullmatch(name):  # first, because the zone database reads "GMT+8" as west of Greenwich
        sign, hours, minutes = offset.groups("00")
        return f"{sign}{int(hours):02}:{minutes}"
    if "/" in name or name == "UTC":
        return name
    try:
        pc.hour(pa.array([0], pa.timestamp("s", name)))
    except pa.ArrowInvalid:  # an abbreviation such as "PST", or a host without the database
        return "UTC"
    return name
