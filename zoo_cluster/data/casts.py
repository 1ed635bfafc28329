"""Casts between Arrow's flat types that raise ValueError rather than change a value. Arrow's safe casts let some by."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_SIGNIFICAND_BITS = {pa.float32(): 24, pa.float64(): 53}
_WIDEST_INTEGER = pa.decimal128(38, 0)


def cast(array: Any, target: Any) -> Any:
    source = array.type
    if _is_time(source) != _is_time(target) and not (_is_text(source) or _is_text(target)):
        raise ValueError(f"{source} has no conversion to {target}")
    if pa.types.is_floating(source) and pa.types.is_floating(target):
        return _between_floats(array, target)
    if pa.types.is_floating(source) and pa.types.is_integer(target):
        _check_exact_integers(array)
    if pa.types.is_integer(source) and pa.types.is_integer(target):
        return array.cast(target)
    if source.id == target.id and (pa.types.is_timestamp(source) or pa.types.is_duration(source)):
        return _between_units(array, target)
    if pa.types.is_string(source) and _is_time(target):
        return _parse_time(array, target)
    result = _cast(array, target)
    _check_same(array, pc.equal(_cast(result, source), array))
    return result


def _between_units(array: Any, target: Any) -> Any:
    """Arrow takes a timestamp without a zone as UTC."""
    try:
        return array.cast(target)
    except pa.ArrowInvalid as error:
        if array.type.unit != "ns":
            raise
        raise ValueError(
            f"it has nanoseconds, and Spark keeps microseconds ({error}). "
            "Round them, as with `.dt.floor('us')`, or cast the column to int64"
        ) from None


def _is_time(arrow_type: Any) -> bool:
    return bool(pa.types.is_temporal(arrow_type))


def _is_text(arrow_type: Any) -> bool:
    return bool(pa.types.is_string(arrow_type))


def _cast(array: Any, target: Any) -> Any:
    if pa.types.is_integer(array.type) and pa.types.is_decimal(target):
        array = array.cast(_WIDEST_INTEGER)  # or Arrow would judge by the integer's type, and not by its value
    elif pa.types.is_decimal(array.type) and pa.types.is_floating(target):
        array = array.cast(pa.string())  # the direct cast does not always give the nearest float
    return array.cast(target)


def _check_same(array: Any, is_same: Any) -> None:
    changed = array.filter(pc.invert(is_same))
    if len(changed):
        raise ValueError(f"the value {str(changed[0])[:80]} would change")


def _between_floats(array: Any, target: Any) -> Any:
    """Rounds, since that is what a narrower float means. A value may not become infinite or zero."""
    result = array.cast(target)
    _check_same(array, pc.equal(pc.is_inf(array), pc.is_inf(result)))
    _check_same(array, pc.equal(pc.equal(array, 0), pc.equal(result, 0)))
    return result


def _check_exact_integers(array: Any) -> None:
    too_large = array.filter(pc.greater_equal(pc.abs(array), 2.0 ** _SIGNIFICAND_BITS[array.type]))
    if len(too_large):
        raise ValueError(
            f"the {array.type} {too_large[0]} is too large to be an exact integer. "
            "Compute it in integers, as with batch_format='pyarrow'"
        )


def _parse_time(texts: Any, target: Any) -> Any:
    """Arrow reads only texts with an offset into a zoned type, and only those without into any other."""
    if not pa.types.is_timestamp(target) or target.tz is None:
        return texts.cast(target)
    has_offset = pc.match_substring_regex(texts, r"[T ].*[Z+-]")
    zoned = pc.if_else(has_offset, texts, None).cast(target)
    in_utc = pc.if_else(has_offset, None, texts).cast(pa.timestamp(target.unit)).cast(target)
    return pc.coalesce(zoned, in_utc)
