"""Spark ML vectors in Arrow: a struct of a type, a size, indices and values. A dense one has only type and values."""

from typing import Any

import numpy as np
import pyarrow as pa

from . import lists
from .schemas import ml_type_name

VECTOR_TYPE = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.field("element", pa.int32(), nullable=False)),
        "values": pa.list_(pa.field("element", pa.float64(), nullable=False)),
    }
)
_FIELD_NAMES = [field.name for field in VECTOR_TYPE]
NULL_SIZE = -1
_SPARSE = 0
_DENSE = 1


def is_vector(arrow_type: Any) -> bool:
    """Tells whether a type is marked as a vector."""
    return (ml_type_name(arrow_type) or "").endswith("VectorUDT")


def has_vector_fields(arrow_type: Any) -> bool:
    """Tells whether a type looks like a vector. NumPy and pandas batches drop the mark."""
    return pa.types.is_struct(arrow_type) and sorted(field.name for field in arrow_type) == sorted(_FIELD_NAMES)


def vectors_from_lists(values: Any) -> Any:
    """Returns the fields of dense vectors, still with the lists' own type of element."""
    types = pa.array(np.full(len(values), _DENSE, np.int8))
    unused = pa.nulls(len(values))
    return pa.StructArray.from_arrays([types, unused, unused, values], _FIELD_NAMES, mask=lists.null_mask(values))


def vector_sizes(vectors: Any) -> Any:
    """Returns each vector's size, or NULL_SIZE."""
    types, sparse_sizes, _, values = vectors.flatten()
    is_sparse = types.fill_null(_DENSE).to_numpy() == _SPARSE
    sizes = np.where(is_sparse, sparse_sizes.fill_null(0).to_numpy(), lists.lengths_of(values))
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
    counts = lists.lengths_of(values)[is_sparse.to_numpy(zero_copy_only=False)]
    if sizes.null_count or indices.null_count or np.any(lists.lengths_of(indices) != counts):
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
        return lists.build_lists(sizes, values.flatten(), lists.null_mask(vectors))
    counts = lists.lengths_of(values)
    # Each stored value goes to its row's start plus its index. In a dense vector that is its place among the values.
    positions = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    positions[np.repeat(is_sparse, counts)] = indices.filter(pa.array(is_sparse)).flatten().to_numpy()
    positions += np.repeat(np.cumsum(sizes) - sizes, counts)
    elements = np.zeros(sizes.sum())
    elements[positions] = values.flatten().to_numpy()
    return lists.build_lists(sizes, pa.array(elements), lists.null_mask(vectors))
