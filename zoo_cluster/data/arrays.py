"""Arrow's columns as the NumPy arrays that a user's function gets, in Ray's workers.

They have the types that Ray's users expect, wherever those lose nothing. Two cases need more:

- NumPy writes a null as NaN, and a column may hold both. So a null is one particular NaN of the many that IEEE 754 has.
  It acts like any other, and its bits move with it when rows are dropped, reordered or copied. R's `NA` works so too.
- Integers beside a null are doubles, unless one is too large for that. Then they are Python's, and a null is None.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..wire.errors import ConfigError
from . import lists

MAX_EXACT_INTEGER = 2**53 - 1  # in a double
# A quiet NaN whose payload lies in the upper bits, so that it survives a cast between float and double.
_NULL_BITS: dict[int, Any] = {4: np.uint32(0x7FC5_A5A5), 8: np.uint64(0x7FF8_B4B4_A000_0000)}


def to_numpy(array: Any, *, writable: bool = False) -> np.ndarray:
    kind = array.type
    if lists.is_list(kind):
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
    ends = np.cumsum(lists.lengths_of(parents)).tolist()
    return _blanked([elements[start:end] for start, end in zip([0, *ends], ends, strict=False)], parents)


def _blanked(rows: list[Any], parents: Any) -> list[Any]:
    if parents.null_count:
        for index in np.flatnonzero(_to_bools(parents.is_null())):
            rows[index] = None
    return rows


def _to_python(array: Any, writable: bool) -> list[Any]:
    """As in Arrow's own conversion, a struct is a dict, a map is a list of pairs, and a list stays an array."""
    kind = array.type
    if lists.is_list(kind):
        return list(to_numpy(array, writable=writable))
    if pa.types.is_map(kind):
        entries = lists.entries_of(array)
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
