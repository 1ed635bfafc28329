"""Tells when `ray.shutdown()` has been called."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...node.ray import patches
from .driver import replaced


@contextmanager
def calling(after_shutdown: Callable[[], None]) -> Iterator[None]:
    if not patches.DETACH_AT_SHUTDOWN.available():
        yield
        return
    import ray

    plain_shutdown = ray.shutdown

    @functools.wraps(plain_shutdown)
    def shutdown(*arguments: Any, **keywords: Any) -> None:
        plain_shutdown(*arguments, **keywords)
        after_shutdown()

    with replaced(ray, "shutdown", shutdown):
        yield
