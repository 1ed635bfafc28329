"""Take Arrow's lists, maps and structs apart, and put them together, without copying their elements."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

_MAX_ELEMENTS = 2**31 - 1
_LIST_TYPES = ("ListType", "LargeListType", "FixedSizeListType", "ListViewType", "LargeListViewType")


def is_list(arrow_type: Any) -> bool:
    """Tells whether a type is any of Arrow's five kinds of list. Older releases lack some of their classes."""
    return type(arrow_type).__name__ in _LIST_TYPES


def lengths_of(array: Any) -> Any:
    """Returns the length of each list, and 0 for a null."""
    return array.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def null_mask(array: Any) -> Any:
    return array.is_null() if array.null_count else None


def build_lists(lengths: Any, elements: Any, nulls: Any = None, list_type: Any = None) -> Any:
    """Returns lists of these lengths. `nulls` marks those that are null."""
    if len(elements) > _MAX_ELEMENTS:
        raise ValueError(f"one batch has {len(elements):,} elements, which is more than Spark can take")
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    validity = None
    if nulls is not None:
        validity = pa.array(~nulls.to_numpy(zero_copy_only=False)).buffers()[1]
    buffers = [validity, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(list_type or pa.list_(elements.type), len(lengths), buffers, children=[elements])


def build_maps(lengths: Any, keys: Any, values: Any, nulls: Any, map_type: Any) -> Any:
    entries = pa.StructArray.from_arrays([keys, values], fields=[map_type.key_field, map_type.item_field])
    return build_lists(lengths, entries, nulls, map_type)


def entries_of(maps: Any) -> Any:
    """Returns each map as a list of structs. A MapArray's own `keys` and `items` ignore that it is a slice."""
    entries = maps.values
    buffers = maps.buffers()[:2]
    return pa.Array.from_buffers(pa.list_(entries.type), len(maps), buffers, offset=maps.offset, children=[entries])


def build_structs(original: Any, children: list[Any], struct_type: Any) -> Any:
    """Returns structs of these children, which are null where the original is."""
    validity = original.is_valid().buffers()[1] if original.null_count else None
    return pa.Array.from_buffers(struct_type, len(original), [validity], children=children)


def rewritten(arrow_type: Any, rewrite: Callable[[Any], Any]) -> Any:
    """Applies `rewrite` to a type and to every type within it."""

    def rewritten_field(field: Any) -> Any:
        # Spark says of `array()` that it holds voids and no nulls, which Arrow refuses.
        nullable = field.nullable or pa.types.is_null(field.type)
        return field.with_type(rewritten(field.type, rewrite)).with_nullable(nullable)

    if pa.types.is_map(arrow_type):
        arrow_type = pa.map_(rewritten_field(arrow_type.key_field), rewritten_field(arrow_type.item_field))
    elif pa.types.is_list(arrow_type):
        arrow_type = pa.list_(rewritten_field(arrow_type.value_field))
    elif pa.types.is_struct(arrow_type):
        arrow_type = pa.struct([rewritten_field(field) for field in arrow_type])
    return rewrite(arrow_type)
