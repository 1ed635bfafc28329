"""Which releases of Ray are refused."""

import pytest

from zoo_cluster import StartupError
from zoo_cluster.node import versions


def test_a_ray_without_authentication_is_refused(monkeypatch):
    monkeypatch.setattr(versions, "ray_version", lambda: "2.51.2")
    with pytest.raises(StartupError, match="Ray 2.51.2 is too old.*token authentication.*Upgrade"):
        versions.check_driver("4.0.0")
    monkeypatch.setattr(versions, "ray_version", lambda: "2.52.0")
    assert versions.check_driver("4.0.0") == "2.52.0"
