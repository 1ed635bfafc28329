"""What a full object store says while spilling is off. Ray is then told that its disk is full, and would blame that."""

import sys
from collections.abc import Callable
from functools import partial

from . import patches

EXPLANATION = (
    "Ray's object store is full, and spilling is off, because Ray cannot encrypt the objects that it spills. "
    "Raise object_store_memory. Or set spilling to on, which writes objects to the executors' disks in plain text."
)
THRESHOLD_VARIABLE = "RAY_local_fs_capacity_threshold"


def explain() -> Callable[[], None]:
    """Returns how to undo it."""
    if not patches.EXPLAIN_FULL_STORE.available():
        return lambda: None
    error_class = sys.modules["ray.exceptions"].OutOfDiskError
    undo = partial(setattr, error_class, "__str__", error_class.__str__)
    error_class.__str__ = lambda error: EXPLANATION
    return undo
