"""Files on a host that tell a hook there how to behave."""

import pytest

from . import lab


def flag(host, name):
    return lab.path_on(host, f"/tmp/{name}")


@pytest.fixture(autouse=True)
def no_flags():
    yield
    for host in lab.HOSTS:
        for name in ("sick", "leave", "broken", "began"):
            flag(host, name).unlink(missing_ok=True)
