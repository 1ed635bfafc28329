"""A pytest plugin: the fixture `ray_context` gives a test its own Ray cluster on local Spark.

Pytest loads this in every project that has the package, so it imports nothing heavy until a fixture is used.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import psutil

    from .context import RayContext


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ray_context(**settings): the settings of the ray_context fixture")


@pytest.fixture(scope="session")
def zoo_spark() -> Iterator[Any]:
    """Gives the active SparkContext, or else a local one with two cores. Override it to bring your own."""
    from .driver.spark import app as spark_app
    from .sessions import init_spark_on_local

    active = spark_app.active_context()
    if active:
        yield active
    else:
        sc = init_spark_on_local(2, {"spark.ui.enabled": False})
        yield sc
        sc.stop()


@pytest.fixture
def ray_context(request: pytest.FixtureRequest, zoo_spark: Any) -> Iterator["RayContext"]:
    """Gives a started RayContext. The test fails if a process of the cluster, or one that it started, outlives it."""
    from .context import RayContext
    from .driver.leak_check import LeakCheck

    settings: dict[str, Any] = {}
    closest_first = list(request.node.iter_markers("ray_context"))
    for marker in reversed(closest_first):
        settings.update(marker.kwargs)
    earlier_children = _children()
    with RayContext(zoo_spark, **settings) as context:
        leak_check = LeakCheck(context.status())
        yield context
    new_children = [name for child, name in _children().items() if child not in earlier_children]
    leaks = leak_check.left() + new_children
    if leaks:
        pytest.fail(f"The test left behind: {', '.join(leaks)}", pytrace=False)


def _children() -> dict["psutil.Process", str]:
    """Names this process's own children only, so that other xdist workers do not count."""
    import psutil

    from .driver.leak_check import describe, running_children

    children = {}
    for child in running_children():
        with suppress(psutil.Error):
            if "resource_tracker" not in " ".join(child.cmdline()):  # multiprocessing keeps it until exit
                children[child] = describe(child)
    return children
