"""Arrow's columns as the NumPy arrays that a user's function gets, and what it returns as Arrow's. It runs in workers.

On the way in, arrays have the types that Ray's users expect, wherever those lose nothing. Two cases need more:

- NumPy writes a null as NaN, and a column may hold both. So a null is one particular NaN of the many that IEEE 754 has.
  It acts like any other, and its bits move with it when rows are dropped, reordered or copied. R's `NA` works so too.
- Integers beside a null are doubles, unless one is too large for that. Then they are Python's, and a null is None.

On the way out, each value gets its own nearest type, so that a later step can tell whether a conversion would change
it. Arrow's inference alone knows neither maps nor arrays within each other, and it ends a string at its first zero.
"""

import math
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...wire.errors import ConfigError
from . import nested

MAX_EXACT_INTEGER = 2**53 - 1  # in a double
# A quiet NaN whose payload lies in the upper bits, so that it survives a cast between float and double.
_NULL_BITS: dict[int, Any] = {4: np.uint32(0x7FC5_A5A5), 8: np.uint64(0x7FF8_B4B4_A000_0000)}
_PICKLED_TYPE = "ray.data.arrow_pickled_object"
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def to_numpy(array: Any, *, writable: bool = False) -> np.ndarray:
    """Returns one row for each of an Arrow array's. A list is an array within an array of objects."""
    kind = array.type
    if nested.is_list(kind):
        return object_array(_split(to_numpy(array.flatten(), writable=writable), array))
    if pa.types.is_nested(kind):
        return object_array(_to_python(array, writable))
    if array.null_count and pa.types.is_integer(kind):
        if has_large_integers(array):
            return object_array(array.to_pylist())
        array = array.cast(pa.float64())
    values: np.ndarray = array.to_numpy(zero_copy_only=False, writable=writable)
    if array.null_count and array.type in (pa.float32(), pa.float64()):
        null_bits = _NULL_BITS[values.itemsize]
        values.view(null_bits.dtype)[_to_bools(array.is_null())] = null_bits
    return values


def needs_care(kind: Any) -> bool:
    """Tells whether Arrow's own conversion to NumPy or pandas can change a value of this type."""
    return bool(pa.types.is_nested(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind))


def has_large_integers(array: Any) -> bool:
    extremes = pc.min_max(array).as_py()
    return extremes["max"] is not None and bool(max(-extremes["min"], extremes["max"]) > MAX_EXACT_INTEGER)


def with_nulls(floats: Any) -> Any:
    """Returns an Arrow array of floats with a null for each NaN that `to_numpy` made of one."""
    if floats.type not in (pa.float32(), pa.float64()) or not pc.any(pc.is_nan(floats)).as_py():
        return floats
    # Arithmetic may flip a NaN's sign.
    values = np.abs(floats.to_numpy(zero_copy_only=False))
    null_bits = _NULL_BITS[values.itemsize]
    return pc.if_else(pa.array(values.view(null_bits.dtype) == null_bits), None, floats)


def object_array(values: list[Any]) -> np.ndarray:
    """`np.array` would make lists of one length into a second dimension."""
    return np.fromiter(values, object, len(values))


def _to_bools(array: Any) -> np.ndarray:
    bools: np.ndarray = array.to_numpy(zero_copy_only=False)
    return bools


def _split(elements: Any, parents: Any) -> list[Any]:
    """Returns the slice of `elements` for each list of `parents`."""
    ends = np.cumsum(nested.lengths_of(parents)).tolist()
    return _blanked([elements[start:end] for start, end in zip([0, *ends], ends, strict=False)], parents)


def _blanked(rows: list[Any], parents: Any) -> list[Any]:
    if parents.null_count:
        for index in np.flatnonzero(_to_bools(parents.is_null())):
            rows[index] = None
    return rows


def _to_python(array: Any, writable: bool) -> list[Any]:
    """As in Arrow's own conversion, a struct is a dict, a map is a list of pairs, and a list stays an array."""
    kind = array.type
    if nested.is_list(kind):
        return list(to_numpy(array, writable=writable))
    if pa.types.is_map(kind):
        entries = nested.entries_of(array)
        keys, values = (_to_python(child, writable) for child in entries.flatten().flatten())
        return _split(list(zip(keys, values, strict=True)), entries)
    if pa.types.is_struct(kind):
        if len({field.name for field in kind}) < kind.num_fields:
            raise ConfigError(f"A dict cannot hold {kind}, where two fields have one name. Rename one.")
        rows: list[Any] = [{} for _ in range(len(array))]
        for field, child in zip(kind, array.flatten(), strict=True):
            name = field.name
            for row, value in zip(rows, _to_python(child, writable), strict=True):
                row[name] = value
        return _blanked(rows, array)
    try:
        return list(array.to_pylist())
    except OverflowError:  # a year after 9999
        return _blanked(list(to_numpy(array)), array)


# The way out. It also takes the objects that Ray pickles when it finds no type.


class UnknowableValue(ValueError):
    """The function has returned something that stands for more than one value."""


def is_pickled(arrow_type: Any) -> bool:
    return getattr(arrow_type, "extension_name", None) == _PICKLED_TYPE


def is_pandas(value: Any, class_name: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, class_name))


def first_present(values: Any) -> Any:
    """Returns the first value that is no null, in any of the spellings of Python and pandas."""
    return next((value for value in values if not _is_missing(value)), None)


def to_array(values: Any, hint: Any = None, source: Any = None) -> Any:
    """Takes a list or an array. Raises UnknowableValue.

    `hint` is an Arrow type, which only tells a map from a struct or a list of pairs. `source` is the column that the
    function got under this name.
    """
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, pa.ChunkedArray):
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if hasattr(values, "__array__") and not isinstance(values, np.ndarray):
        values = np.asarray(values)  # as from PyTorch
    if isinstance(values, np.ndarray) and (values.ndim > 1 or values.dtype != object):
        return _from_numpy(values, hint, source)
    first = first_present(values)
    if isinstance(first, Mapping):
        return _from_dicts(values, hint)
    if _is_sequence(first):
        return _from_sequences(values, hint)
    if isinstance(first, (np.datetime64, np.timedelta64)):  # Arrow takes these only as an array
        return pa.array(np.array([type(first)("NaT") if _is_missing(value) else value for value in values]))
    return _from_scalars(values)


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _null_mask(values: Any) -> Any:
    return pa.array([_is_missing(value) for value in values], pa.bool_())


def _element_hint(hint: Any) -> Any:
    return hint.value_type if nested.is_list(hint) else None


def _is_map(hint: Any) -> bool:
    return isinstance(hint, pa.MapType)


def _from_numpy(values: np.ndarray, hint: Any, source: Any) -> Any:
    if values.ndim > 1:
        rows, width, *rest = values.shape
        elements = to_array(values.reshape(rows * width, *rest), _element_hint(hint), source)
        return nested.build_lists(np.full(rows, width), elements)
    if values.dtype.kind == "S":
        return _from_padded_bytes(values, source)
    if values.dtype.kind in "UT":
        return pa.array(values.tolist(), pa.string())
    return pa.array(values)


def _from_padded_bytes(values: np.ndarray, source: Any) -> Any:
    """NumPy pads with zeros, so a shorter string may have ended in zeros. A text does not, but a digest may."""
    strings = values.tolist()
    may_have_had_zeros = any(len(string) < values.itemsize for string in strings) and not _is_text(b"\n".join(strings))
    had_zeros = source is not None and source.type == pa.binary() and pc.any(pc.ends_with(source, "\0")).as_py()
    if had_zeros or may_have_had_zeros:
        raise UnknowableValue(
            "NumPy's type S cannot tell zeros at the end of a byte string from padding. "
            "Return a list of bytes, or an array with dtype=object"
        )
    return pa.array(strings, pa.binary())


def _is_text(data: bytes) -> bool:
    return not _CONTROL_CHARACTER.search(data) and data.decode(errors="ignore").encode() == data


def _from_scalars(values: Any) -> Any:
    array = pa.array(values, from_pandas=True)  # beside anything but numbers, NaN is how pandas writes a null
    if array.null_count and (array.type in (pa.null(), pa.int64()) or pa.types.is_floating(array.type)):
        with suppress(pa.ArrowInvalid):  # an integer that no float holds
            return pa.array([None if type(value).__name__ in ("NAType", "NaTType") else value for value in values])
    if pa.types.is_binary(array.type) and any(isinstance(value, str) for value in values):
        raise TypeError("it mixes texts and bytes")
    return array


def _from_dicts(values: Any, hint: Any) -> Any:
    rows: list[Any] = [{} if _is_missing(value) else value for value in values]
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError("it mixes dicts and other values")
    names = list(dict.fromkeys(name for row in rows for name in row))
    if _is_map(hint) or not all(isinstance(name, str) for name in names):
        return _from_pairs([list(row.items()) for row in rows], _null_mask(values), hint)
    if not names:
        return pa.array([None if _is_missing(value) else {} for value in values])
    hints = {field.name: field.type for field in hint} if isinstance(hint, pa.StructType) else {}
    children = [to_array([row.get(name) for row in rows], hints.get(name)) for name in names]
    return pa.StructArray.from_arrays(children, names, mask=_null_mask(values))


def _from_sequences(values: Any, hint: Any) -> Any:
    present = [value for value in values if not _is_missing(value)]
    if not all(map(_is_sequence, present)):
        raise TypeError("it mixes lists and other values")
    nulls = _null_mask(values) if len(present) < len(values) else None
    rows = present if nulls is None else [() if _is_missing(value) else value for value in values]
    if _is_map(hint):
        return _from_pairs(rows, nulls, hint)
    lengths = [len(row) for row in rows]
    filled = [row if isinstance(row, (list, tuple)) else np.asarray(row) for row in present if len(row)]
    layouts = {(row.dtype, row.shape[1:]) if isinstance(row, np.ndarray) else None for row in filled}
    if len(layouts) == 1 and None not in layouts:  # of mixed types, NumPy would round the integers
        return nested.build_lists(lengths, to_array(np.concatenate(filled), _element_hint(hint)), nulls)
    items = [item for row in filled for item in row]
    if hint is None and items and all(map(_is_pair, items)):
        return _from_pairs(rows, nulls, hint)
    return nested.build_lists(lengths, to_array(items, _element_hint(hint)), nulls)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and item[0] is not None


def _from_pairs(rows: list[Any], nulls: Any, hint: Any) -> Any:
    pairs = [pair for row in rows for pair in row]
    if not all(_is_sequence(pair) and len(pair) == 2 and pair[0] is not None for pair in pairs):
        raise TypeError("an entry of a map must be a key with a value")
    key_hint, value_hint = (hint.key_type, hint.item_type) if _is_map(hint) else (None, None)
    keys = to_array([key for key, _ in pairs], key_hint) if pairs else pa.array([], key_hint or pa.string())
    mapped = to_array([value for _, value in pairs], value_hint)
    return nested.build_maps([len(row) for row in rows], keys, mapped, nulls, pa.map_(keys.type, mapped.type))
