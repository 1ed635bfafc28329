"""Gives a column that a user's function returns the type that it had, in Ray's workers.

NumPy, pandas and Python have fewer types than Spark. Ray infers new ones from each block's values, so blocks differ.
Here a column is compared with its *source*, the column of that name that the function got. It takes the source's type
wherever the function's own types had no way to say it, and no value changes. A type that the function chose stays.

So Python's numbers take the source's width if they fit, and other Decimals get 38 digits. Doubles that stood for
integers become those again, as timestamps at midnight become dates. A column of None keeps its type.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...wire.immutable import immutable
from . import arrays, nested
from .arrays import UnknowableValue
from .schemas import MAX_DECIMAL_DIGITS

_SAME_KINDS = (
    lambda kind: kind in (pa.string(), pa.large_string()),
    lambda kind: kind in (pa.binary(), pa.large_binary()),
    pa.types.is_duration,
    pa.types.is_time,
)


@immutable
class Shortfalls:
    """What the function's types could not say."""

    was_numpy: bool  # it got the column from `arrays`: without zones, and with floats for integers beside a null
    lacks_widths: bool  # it has returned Python's objects, which have one int and one float
    lacks_nulls: bool  # it has returned a Series, in which any NaN is a null


def restore(array: Any, source: Any, shortfalls: Shortfalls) -> Any:
    """`source` is None for a new column. Raises UnknowableValue."""
    kind = array.type
    if pa.types.is_floating(kind):
        array = _restore_nulls(array, source, shortfalls)
    if source is not None and array.null_count == len(array) and _says_no_type(array, source):
        return pa.nulls(len(array), source.type)
    restore_nested = {pa.ListType: _restore_lists, pa.MapType: _restore_maps, pa.StructType: _restore_structs}
    if type(kind) in restore_nested:
        is_alike = source is not None and source.type.id == kind.id
        return restore_nested[type(kind)](array, source if is_alike else None, replace(shortfalls, lacks_nulls=False))
    if source is not None and kind != source.type and _stands_for(array, source, shortfalls):
        with suppress(pa.ArrowInvalid):  # a value does not fit
            return array.cast(source.type)
    if pa.types.is_decimal128(kind) and shortfalls.lacks_widths and (source is None or kind != source.type):
        return array.cast(pa.decimal128(MAX_DECIMAL_DIGITS, kind.scale))  # the same in every block
    if pa.types.is_timestamp(kind) and source is not None and _has_lost_zone(kind, source.type, shortfalls):
        return array.cast(pa.timestamp(kind.unit, source.type.tz))
    return array


def _says_no_type(nulls: Any, source: Any) -> bool:
    """Ray's users get a column of voids as floats."""
    is_void = pa.types.is_null(source.type) and nulls.type == pa.float32()
    return is_void or pa.types.is_null(nulls.type) or not len(nulls)


def field_for(array: Any, field: Any, allowed_nulls: int = 0) -> Any:
    """Returns the source's field, with its metadata if the type is still the same."""
    field = field.with_nullable(field.nullable or array.null_count > allowed_nulls)
    return (field if field.type == array.type else field.remove_metadata()).with_type(array.type)


def _restore_lists(array: Any, source: Any, shortfalls: Shortfalls) -> Any:
    elements = restore(array.flatten(), None if source is None else source.flatten(), shortfalls)
    field = field_for(elements, (array if source is None else source).type.value_field)
    return nested.build_lists(nested.lengths_of(array), elements, nested.null_mask(array), pa.list_(field))


def _restore_maps(array: Any, source: Any, shortfalls: Shortfalls) -> Any:
    source_entries = None if source is None else nested.entries_of(source)
    entries = _restore_lists(nested.entries_of(array), source_entries, shortfalls)
    pairs = entries.flatten()
    keys, values = pairs.flatten()
    map_type = pa.map_(pairs.type.field(0), pairs.type.field(1))
    return nested.build_maps(nested.lengths_of(entries), keys, values, nested.null_mask(entries), map_type)


def _restore_structs(array: Any, source: Any, shortfalls: Shortfalls) -> Any:
    sources = {}
    if source is not None:
        sources = {field.name: (field, child) for field, child in zip(source.type, source.flatten(), strict=True)}
    fields = []
    children = []
    for own_field, child in zip(array.type, array.flatten(), strict=True):
        field, source_child = sources.get(own_field.name, (own_field, None))
        children.append(restore(child, source_child, shortfalls))
        fields.append(field_for(children[-1], field, allowed_nulls=array.null_count))
    if source is not None and pa.struct(fields) != source.type:
        fields = [field.remove_metadata() for field in fields]  # it is no longer a vector, say
    return nested.build_structs(array, children, pa.struct(fields))


def _restore_nulls(floats: Any, source: Any, shortfalls: Shortfalls) -> Any:
    restored = arrays.with_nulls(floats)
    nans = _count_nans(restored)
    if not nans:
        return restored
    source_nans = _count_nans(source) if source is not None and pa.types.is_floating(source.type) else 0
    if shortfalls.lacks_nulls and not source_nans:
        return _without_nans(restored)
    if source is None or not (shortfalls.was_numpy and source.null_count and _is_number(source.type)):
        return restored
    # Some steps, such as `np.sort`, write every NaN anew.
    has_lost_marks = not restored.null_count and nans > source_nans and _has_no_new_numbers(restored, source)
    if has_lost_marks and source_nans:
        raise UnknowableValue(
            "it had both nulls and NaN, and they can no longer be told apart. "
            "Select rows by an index or a mask, or use batch_format='pyarrow'"
        )
    return _without_nans(restored) if has_lost_marks else restored


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _count_nans(floats: Any) -> int:
    return int(pc.sum(pc.is_nan(floats), min_count=0).as_py())


def _without_nans(floats: Any) -> Any:
    return pc.if_else(pc.is_nan(floats), None, floats)


def _has_no_new_numbers(floats: Any, source: Any) -> bool:
    return _is_among(_without_nans(floats), source.cast(floats.type, safe=False))


def _is_among(array: Any, values: Any) -> bool:
    return bool(pc.all(pc.is_in(array.drop_null(), values), min_count=0).as_py())


def _stands_for(array: Any, source: Any, shortfalls: Shortfalls) -> bool:
    """Tells whether these values are how the function had to write the source's type."""
    kind = array.type
    wanted = source.type
    if pa.types.is_integer(wanted) and kind == pa.float64():
        return _stands_for_integers(array, source, shortfalls)
    if pa.types.is_integer(wanted):
        return kind == pa.int64() and shortfalls.lacks_widths
    if wanted == pa.float32():
        return kind == pa.float64() and shortfalls.lacks_widths and _fits_float32(array)
    if pa.types.is_decimal(wanted):
        return bool(pa.types.is_decimal(kind) and shortfalls.lacks_widths and kind.scale <= wanted.scale)
    if pa.types.is_timestamp(kind) and pa.types.is_timestamp(wanted):
        has_same_zone = kind.tz == wanted.tz or (kind.tz and wanted.tz and shortfalls.lacks_widths)
        return bool(has_same_zone) or _has_lost_zone(kind, wanted, shortfalls)
    if pa.types.is_timestamp(kind) and pa.types.is_date(wanted):  # pandas has no dates of NumPy's
        return kind.tz is None and shortfalls.was_numpy and _is_among(array, source.cast(kind, safe=False))
    return any(is_kind(kind) and is_kind(wanted) for is_kind in _SAME_KINDS)


def _stands_for_integers(floats: Any, source: Any, shortfalls: Shortfalls) -> bool:
    largest = pc.max(pc.abs(floats)).as_py() or 0
    if largest <= arrays.MAX_EXACT_INTEGER:
        return shortfalls.was_numpy and bool(source.null_count) and _has_no_new_numbers(floats, source)
    if _has_no_new_numbers(floats, source):
        raise UnknowableValue(
            "its integers have come back as floats, which round them. "
            "Keep their type, as with dtype=object or batch_format='pyarrow', or give the floats another name"
        )
    return False


def _fits_float32(doubles: Any) -> bool:
    numbers = _without_nans(doubles)
    return bool(pc.all(pc.equal(numbers.cast(pa.float32()), numbers), min_count=0).as_py())


def _has_lost_zone(kind: Any, wanted: Any, shortfalls: Shortfalls) -> bool:
    return bool(shortfalls.was_numpy and kind.tz is None and pa.types.is_timestamp(wanted) and wanted.tz)
