"""Spares a worker that never uses PyArrow its import, which is half of a forked worker's start.

Ray imports it in a worker's first task, only to register serializers. No object needs them before it is imported.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from . import patches
from .import_hook import after_import, around_import
from .preloaded import THREADS_VARIABLE

READINESS_TASK = "zoo_cluster_ready"


def defer() -> None:
    """Call it in a worker, before its first task."""
    if not patches.DEFER_ARROW.available():
        return
    serializers: Any = sys.modules["ray._private.arrow_serialization"]
    register = serializers._register_custom_datasets_serializers

    def register_when_needed(context: Any) -> None:
        if _runs_a_users_task():
            _keep_thread_count_for_numpy()
        after_import("pyarrow", lambda _: register(context), ExitStack())

    serializers._register_custom_datasets_serializers = register_when_needed


def _runs_a_users_task() -> bool:
    """An actor keeps its CPUs for life. The readiness task has none, and must not limit the tasks that follow it."""
    worker = sys.modules["ray._private.worker"].global_worker
    return bool(worker.actor_id.is_nil()) and worker.current_task_name != READINESS_TASK


def _keep_thread_count_for_numpy() -> None:
    """NumPy reads its thread count as it loads. In stock Ray that is in this task, and the next may have other CPUs."""
    count = os.environ.get(THREADS_VARIABLE)
    around_import("numpy", lambda _: _thread_count_of(count), ExitStack())


@contextmanager
def _thread_count_of(count: str | None) -> Iterator[None]:
    earlier = os.environ.get(THREADS_VARIABLE)
    _set_thread_count(count)
    try:
        yield
    finally:
        _set_thread_count(earlier)


def _set_thread_count(count: str | None) -> None:
    if count is None:
        os.environ.pop(THREADS_VARIABLE, None)
    else:
        os.environ[THREADS_VARIABLE] = count
