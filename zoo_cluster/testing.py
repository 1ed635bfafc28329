"""A pytest plugin: the fixture `ray_context` gives a test its own Ray cluster on local Spark.

Pytest loads this in every project that has the package, so it imports nothing heavy until a fixture is used.
"""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .context import RayContext


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ray_context(**settings): the settings of the ray_context fixture")


@pytest.fixture(scope="session")
def zoo_spark() -> Iterator[Any]:
    """The active SparkContext, or else a local one with two cores. Override it to bring your own."""
    from .adapters import spark_app
    from .sessions import init_spark_on_local

    active = spark_app.active_context()
    context = active or init_spark_on_local(2, {"spark.ui.enabled": False})
    yield context
    if context is not active:
        context.stop()


@pytest.fixture
def ray_context(request: pytest.FixtureRequest, zoo_spark: Any) -> Iterator["RayContext"]:
    """A started RayContext. The test fails if a process of the cluster, or one that the test started, outlives it."""
    from .context import RayContext
    from .driver.footprint import Footprint

    settings: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("ray_context"))):
        settings |= marker.kwargs
    earlier = _children()
    with RayContext(zoo_spark, **settings) as context:
        footprint = Footprint(context.status())
        yield context
    if left := footprint.left() + [name for child, name in _children().items() if child not in earlier]:
        pytest.fail(f"The test left behind: {', '.join(left)}", pytrace=False)


def _children() -> dict[tuple[int, int], str]:
    """Only this process's own, so that other xdist workers do not count."""
    from .system import procs

    return {
        proc.identity: f"{proc.name} (pid {proc.pid})"
        for proc in procs.scan()
        if proc.parent == os.getpid() and proc.running and b"resource_tracker" not in procs.read(proc.pid, "cmdline")
    }
