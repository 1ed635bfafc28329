"""Which Ray, Spark and Python this release supports. Nothing here imports either library."""

import importlib.util
import os
import re
import sys
import warnings

from ..wire.errors import ConfigError, StartupError

SUPPORTED = {"Ray": ((2, 52), (2, 61)), "Spark": ((3, 5), (4, 3)), "Python": ((3, 10), (3, 13))}
UNKNOWN_VERSION = "0.0"
DASHBOARD_MODULES = ("aiohttp", "aiohttp_cors", "grpc", "prometheus_client")


def ray_version() -> str | None:
    """Returns the version of the installed Ray, or None if there is none."""
    source = _ray_source("_version.py")
    if source is None:
        return None
    assignment = re.search(r'^version = "(.*)"', source, re.MULTILINE)
    if assignment is None:
        return UNKNOWN_VERSION
    return assignment[1]


def _ray_source(path: str) -> str | None:
    """Returns a file of the installed Ray, which is empty if it cannot be read. None: there is no Ray."""
    spec = importlib.util.find_spec("ray")
    if spec is None or spec.origin is None:
        return None
    try:
        with open(os.path.join(os.path.dirname(spec.origin), path), encoding="utf-8") as file:
            return file.read()
    except OSError:
        return ""


def minor(version: str) -> tuple[int, ...]:
    """Returns the major and minor number of a version."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def is_newer_than_tested(name: str, version: str) -> bool:
    _, newest = SUPPORTED[name]
    return minor(version) > newest


def check(name: str, version: str) -> None:
    """Raises for a version that is too old. One that is too new gets a warning, because it will usually work."""
    oldest, newest = SUPPORTED[name]
    supported = f"zoo_cluster supports {name} {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}"
    if minor(version) < oldest:
        risk = " Without token authentication, anyone who reaches its ports could run code as you." * (name == "Ray")
        raise StartupError(f"{name} {version} is too old: {supported}.{risk} Upgrade it.")
    if is_newer_than_tested(name, version):
        warning = f"{name} {version} is untested: {supported}."
        if name == "Ray":
            warning += " Nodes try the fast start, and fall back to `ray start` if that fails."
        warnings.warn(warning, stacklevel=2)


def check_driver(spark_version: str) -> str:
    """Checks this process's platform and versions. Returns Ray's version."""
    if sys.platform != "linux":
        raise StartupError(f"zoo_cluster runs on Linux only, and this is {sys.platform}.")
    version = ray_version()
    if version is None:
        raise StartupError(f"Ray is not installed for {sys.executable}. Run `pip install ray`.")
    check("Ray", version)
    check("Spark", spark_version)
    check("Python", sys.version.split()[0])
    return version


def has_dashboard() -> bool:
    return all(importlib.util.find_spec(name) for name in DASHBOARD_MODULES)


def dashboard_remedy() -> str:
    return f"Run `pip install 'ray[default]=={ray_version()}'`."


def check_dashboard() -> None:
    if not has_dashboard():
        raise ConfigError(f"include_webui needs Ray's dashboard. {dashboard_remedy()}")
