"""Arrow arrays for what a user's function returns, and for the objects that Ray pickles when it finds no type.

Each value gets its own nearest type, so that a later step can tell whether a conversion would change it.
Arrow's inference alone knows neither maps nor arrays within each other, and it ends a string at its first zero byte.
"""

import math
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from . import lists

_EXTENSION_NAME = "ray.data.arrow_pickled_object"
PADDED_BYTES = (
    "NumPy's type S cannot tell zeros at the end of a byte string from padding. "
    "Return a list of bytes, or an array with dtype=object"
)
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1f]")


class UnknowableValue(ValueError):
    """The function has returned something that stands for more than one value."""


def is_pickled(arrow_type: Any) -> bool:
    return getattr(arrow_type, "extension_name", None) == _EXTENSION_NAME


def is_pandas(value: Any, class_name: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, class_name))


def first_present(values: Any) -> Any:
    """Returns the first value that is no null, in any of the spellings of Python and pandas."""
    return next((value for value in values if not _is_missing(value)), None)


def to_array(values: Any, hint: Any = None) -> Any:
    """Takes a list or an array. `hint` is an Arrow type, which only tells a map from a struct or a list of pairs."""
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, pa.ChunkedArray):
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if hasattr(values, "__array__") and not isinstance(values, np.ndarray):
        values = np.asarray(values)  # as from PyTorch
    if isinstance(values, np.ndarray) and (values.ndim > 1 or values.dtype != object):
        return _from_numpy(values, hint)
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
    return hint.value_type if lists.is_list(hint) else None


def _is_map(hint: Any) -> bool:
    return isinstance(hint, pa.MapType)


def _from_numpy(values: np.ndarray, hint: Any) -> Any:
    if values.ndim > 1:
        rows, width, *rest = values.shape
        return lists.build_lists(
            np.full(rows, width), to_array(values.reshape(rows * width, *rest), _element_hint(hint))
        )
    if values.dtype.kind == "S":
        return _from_padded_bytes(values)
    if values.dtype.kind in "UT":
        return pa.array(values.tolist(), pa.string())
    return pa.array(values)


def _from_padded_bytes(values: np.ndarray) -> Any:
    """NumPy pads with zeros, so a shorter string may have ended in zeros. A text does not, but a digest may."""
    strings = values.tolist()
    has_shorter = any(len(string) < values.itemsize for string in strings)
    if has_shorter and not _is_text(b"\n".join(strings)):
        raise UnknowableValue(PADDED_BYTES)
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
        return lists.build_lists(lengths, to_array(np.concatenate(filled), _element_hint(hint)), nulls)
    items = [item for row in filled for item in row]
    if hint is None and items and all(map(_is_pair, items)):
        return _from_pairs(rows, nulls, hint)
    return lists.build_lists(lengths, to_array(items, _element_hint(hint)), nulls)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and item[0] is not None


def _from_pairs(rows: list[Any], nulls: Any, hint: Any) -> Any:
    pairs = [pair for row in rows for pair in row]
    if not all(_is_sequence(pair) and len(pair) == 2 and pair[0] is not None for pair in pairs):
        raise TypeError("an entry of a map must be a key with a value")
    key_hint, value_hint = (hint.key_type, hint.item_type) if _is_map(hint) else (None, None)
    keys = to_array([key for key, _ in pairs], key_hint) if pairs else pa.array([], key_hint or pa.string())
    mapped = to_array([value for _, value in pairs], value_hint)
    return lists.build_maps([len(row) for row in rows], keys, mapped, nulls, pa.map_(keys.type, mapped.type))
