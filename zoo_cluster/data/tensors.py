"""Ray's and Arrow's tensor columns as nested lists, which is how Spark holds them."""

from typing import Any

import numpy as np

from . import lists

_FIXED_SHAPE = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2", "arrow.fixed_shape_tensor")
_VARYING_SHAPE = "ray.data.arrow_variable_shaped_tensor"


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
        elements = lists.build_lists(np.repeat(shapes[:, dimension], lists_per_row), elements)
    return lists.build_lists(shapes[:, 0], elements, lists.null_mask(tensors))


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
    if np.any(lists.lengths_of(shape)[valid] != tensors.type.ndim):
        raise ValueError("its tensors differ in their number of dimensions")
    shapes = np.zeros((len(tensors), tensors.type.ndim), np.int64)
    shapes[valid] = shape.flatten().to_numpy().reshape(valid.sum(), tensors.type.ndim)
    return data.flatten(), shapes
