"""Takes Arrow's nested columns apart, and puts them together, without copying their elements. It runs in tasks.

Arrow's own casts refuse most changes within a nested type. So the other modules flatten a column, convert its elements
as one flat array, and build the same shape around them again. Tensors and ML vectors are such shapes too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from .schemas import ml_type_name

_MAX_ELEMENTS = 2**31 - 1
_LIST_TYPES = ("ListType", "LargeListType", "FixedSizeListType", "ListViewType", "LargeListViewType")
_FIXED_SHAPE = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2", "arrow.fixed_shape_tensor")
_VARYING_SHAPE = "ray.data.arrow_variable_shaped_tensor"
VECTOR_TYPE = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.field("element", pa.int32(), nullable=False)),
        "values": pa.list_(pa.field("element", pa.float64(), nullable=False)),
    }
)
_VECTOR_FIELDS = [field.name for field in VECTOR_TYPE]
NULL_SIZE = -1  # of a vector that is null
_SPARSE = 0
_DENSE = 1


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


# Tensors, Ray's and Arrow's. Spark holds them as nested lists.


def is_tensor(arrow_type: Any) -> bool:
    return getattr(arrow_type, "extension_name", None) in (*_FIXED_SHAPE, _VARYING_SHAPE)


def tensors_to_lists(tensors: Any) -> Any:
    """Returns one level of lists for each dimension, over the same elements."""
    if tensors.type.extension_name == _VARYING_SHAPE:
        elements, shapes = _split_varying(tensors)
    else:
        elements, shapes = _split_fixed(tensors)
    dimensions = shapes.shape[1]
    if dimensions == 0:
        return elements
    for dimension in range(dimensions - 1, 0, -1):
        lists_per_row = shapes[:, :dimension].prod(axis=1)
        elements = build_lists(np.repeat(shapes[:, dimension], lists_per_row), elements)
    return build_lists(shapes[:, 0], elements, null_mask(tensors))


def _is_valid(tensors: Any) -> Any:
    return tensors.is_valid().to_numpy(zero_copy_only=False)


def _split_fixed(tensors: Any) -> tuple[Any, Any]:
    """Returns all elements, and a matrix with each row's shape. That of a null is all zeros."""
    permutation = list(getattr(tensors.type, "permutation", None) or ())
    if permutation != sorted(permutation):
        raise ValueError("its tensors have permuted dimensions")
    shapes = np.outer(_is_valid(tensors), np.array(tensors.type.shape, np.int64))
    return tensors.storage.flatten(), shapes


def _split_varying(tensors: Any) -> tuple[Any, Any]:
    data, shape = tensors.storage.flatten()
    valid = _is_valid(tensors)
    if np.any(lengths_of(shape)[valid] != tensors.type.ndim):
        raise ValueError("its tensors differ in their number of dimensions")
    shapes = np.zeros((len(tensors), tensors.type.ndim), np.int64)
    shapes[valid] = shape.flatten().to_numpy().reshape(valid.sum(), tensors.type.ndim)
    return data.flatten(), shapes


# Spark's ML vectors: a struct of a type, a size, indices and values. A dense one has only type and values.


def is_vector(arrow_type: Any) -> bool:
    """Tells whether a type is marked as a vector."""
    return (ml_type_name(arrow_type) or "").endswith("VectorUDT")


def has_vector_fields(arrow_type: Any) -> bool:
    """Tells whether a type looks like a vector. NumPy and pandas batches drop the mark."""
    return pa.types.is_struct(arrow_type) and sorted(field.name for field in arrow_type) == sorted(_VECTOR_FIELDS)


def vectors_from_lists(values: Any) -> Any:
    """Returns the fields of dense vectors, still with the lists' own type of element."""
    types = pa.array(np.full(len(values), _DENSE, np.int8))
    unused = pa.nulls(len(values))
    return pa.StructArray.from_arrays([types, unused, unused, values], _VECTOR_FIELDS, mask=null_mask(values))


def vector_sizes(vectors: Any) -> Any:
    """Returns each vector's size, or NULL_SIZE."""
    types, sparse_sizes, _, values = vectors.flatten()
    is_sparse = types.fill_null(_DENSE).to_numpy() == _SPARSE
    sizes = np.where(is_sparse, sparse_sizes.fill_null(0).to_numpy(), lengths_of(values))
    sizes[vectors.is_null().to_numpy(zero_copy_only=False)] = NULL_SIZE
    return sizes


def check_vectors(vectors: Any) -> None:
    """Raises ValueError for structs that are no vectors. Spark would take them, and fail in some later job."""
    types, sizes, indices, values = vectors.drop_null().flatten()
    if values.null_count or not np.isin(types.to_numpy(), (_SPARSE, _DENSE)).all():
        raise ValueError("a vector needs values, and the type 0 (sparse) or 1 (dense)")
    is_sparse = pa.array(types.to_numpy() == _SPARSE)
    sizes = sizes.filter(is_sparse)
    indices = indices.filter(is_sparse)
    counts = lengths_of(values)[is_sparse.to_numpy(zero_copy_only=False)]
    if sizes.null_count or indices.null_count or np.any(lengths_of(indices) != counts):
        raise ValueError("a sparse vector needs a size, and an index for each value")
    positions = indices.flatten().to_numpy()
    if np.any(positions < 0) or np.any(positions >= np.repeat(sizes.to_numpy(), counts)):
        raise ValueError("a sparse vector has an index outside its size")


def vectors_to_lists(vectors: Any) -> Any:
    """Returns each vector, dense or sparse, as a list of all its elements."""
    types, _, indices, values = vectors.flatten()
    sizes = np.maximum(vector_sizes(vectors), 0)
    is_sparse = types.fill_null(_DENSE).to_numpy() == _SPARSE
    if not is_sparse.any():
        return build_lists(sizes, values.flatten(), null_mask(vectors))
    counts = lengths_of(values)
    # Each stored value goes to its row's start plus its index. In a dense vector that is its place among the values.
    positions = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    positions[np.repeat(is_sparse, counts)] = indices.filter(pa.array(is_sparse)).flatten().to_numpy()
    positions += np.repeat(np.cumsum(sizes) - sizes, counts)
    elements = np.zeros(sizes.sum())
    elements[positions] = values.flatten().to_numpy()
    return build_lists(sizes, pa.array(elements), null_mask(vectors))
