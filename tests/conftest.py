import os
from contextlib import ExitStack, closing, suppress
from itertools import groupby, zip_longest

import psutil
import pytest
from support import apps, lab, need

pytest_plugins = ["pytester"]
collect_ignore = ["libraries", "conda"]  # they need environments of their own: `scripts/test` names them
TIERS = ("unit", "local", "hosts", "libraries", "conda", "yarn", "kubernetes")
ON_HOSTS = ("hosts", "libraries", "conda")


def tier_of(item):
    return item.path.parent.name


def spark_of(item):
    marker = item.get_closest_marker("spark")
    return dict(marker.kwargs) if marker else {}


def application_of(item):
    return TIERS.index(tier_of(item)), "sc" not in item.fixturenames, sorted(map(str, spark_of(item).items()))


def pytest_collection_modifyitems(items):
    """Tests that want the same Spark application run together."""
    items.sort(key=application_of)


def pytest_runtestloop(session):
    """Lets two labs share the tests. Each claims a batch at a time: the tests of one file that want one application."""
    if "TEST_LANE" not in os.environ or session.testsfailed:
        return None
    by_batch = groupby(session.items, lambda item: (item.path, application_of(item)))
    batches = list(enumerate(list(items) for _, items in by_batch))
    for number, batch in batches if os.environ["TEST_LANE"] == "first" else reversed(batches):
        try:
            os.mkdir(f"{os.environ['TEST_CLAIMS']}/{number}")
        except FileExistsError:
            continue
        for item, next_item in zip_longest(batch, batch[1:]):
            item.ihook.pytest_runtest_protocol(item=item, nextitem=next_item)
    return True


def pytest_runtest_setup(item):
    tier = tier_of(item)
    need(tier == "unit" or lab.INSIDE, "Ray is started only on a private network: run scripts/test")
    need(tier not in ON_HOSTS or len(lab.HOSTS) == 2, "needs the lab's two hosts: run scripts/test")
    need(tier != "yarn" or "LAB_YARN_DIR" in os.environ, "needs YARN: run scripts/test yarn")
    need(tier != "kubernetes" or "LAB_KUBERNETES_DIR" in os.environ, "needs Kubernetes: run scripts/test kubernetes")


@pytest.fixture
def sc(request):
    default = os.environ["LAB_MASTER"] if tier_of(request.node) in ON_HOSTS else "local[4]"
    return apps.get(**{"master": default, **spark_of(request.node)})


@pytest.fixture(autouse=True)
def baseline():
    """Fails any test that leaks a process, a folder or shared memory."""
    before = lab.Baseline()
    yield before
    try:
        before.await_nothing_left(5)
    finally:
        for leaked in before.processes():
            with suppress(psutil.Error):
                leaked.kill()


@pytest.fixture
def start(sc, baseline):
    """Starts a cluster that is stopped after the test."""
    from zoo_cluster import RayContext

    started = []

    def start(init=(), **settings):
        started.append(RayContext(sc, **{"start_timeout": 90, **settings}))
        started[-1].init(**dict(init))
        return started[-1]

    yield start
    for context in started:
        print(*context.events()[-60:], sep="\n")
        context.stop()


@pytest.fixture
def opened():
    """Gives a function that returns its argument, and closes that after the test."""
    with ExitStack() as stack:
        yield lambda resource: stack.enter_context(closing(resource))
