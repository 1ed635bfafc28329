"""Runs one of the functions in `agent.executor_jobs` on every executor."""

import time

from ...node import bundle
from ...wire.allocation import Allocation
from ..spark.application import Application, ExecutorResults


def settled_allocation(app: Application, timeout: float, *, awaits_executors: bool = True) -> Allocation:
    """Waits until it is known how many executors there should be, and by default until they are, or the timeout."""
    deadline = time.monotonic() + timeout
    while True:
        allocation = app.allocation()
        expected = allocation.expected_executors
        is_complete = expected is not None and (len(allocation.executors) >= expected or not awaits_executors)
        if is_complete or time.monotonic() > deadline:
            return allocation
        time.sleep(0.1)


def run(app: Application, name: str, *arguments: object, about: str, timeout: float) -> ExecutorResults:
    return app.on_executors(bundle.portable("node.executor_jobs", name, *arguments), about, timeout)
