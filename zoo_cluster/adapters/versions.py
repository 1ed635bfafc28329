"""Which Ray, Spark and Python this release supports. Nothing here imports either library."""

import importlib.util
import os
import re
import sys
import warnings

from ..model.errors import ConfigError, StartupError

SUPPORTED = {"Ray": ((2, 47), (2, 61)), "Spark": ((3, 5), (4, 3)), "Python": ((3, 10), (3, 13))}
TOKENS_SINCE = (2, 52)


def ray_version() -> str | None:
    spec = importlib.util.find_spec("ray")
    if spec is None or spec.origin is None:
        return None
    try:
        with open(os.path.join(os.path.dirname(spec.origin), "_version.py")) as file:
            found = re.search(r'^version = "(.*)"', file.read(), re.MULTILINE)
    except OSError:
        found = None
    return found[1] if found else "0.0"


def minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def check(name: str, version: str) -> None:
    """Too old is an error. Too new is a warning, because it will usually work."""
    oldest, newest = SUPPORTED[name]
    supported = f"zoo_cluster supports {name} {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}"
    if minor(version) < oldest:
        raise StartupError(f"{name} {version} is too old: {supported}. Upgrade it.")
    if minor(version) > newest:
        slower = " Nodes start by the slower, public `ray start`." if name == "Ray" else ""
        warnings.warn(f"{name} {version} is untested: {supported}.{slower}", stacklevel=2)


def check_driver(spark_version: str) -> str:
    """Returns Ray's version."""
    if sys.platform != "linux":
        raise StartupError(f"zoo_cluster runs on Linux only, and this is {sys.platform}.")
    if (version := ray_version()) is None:
        raise StartupError(f"Ray is not installed for {sys.executable}. Run `pip install ray`.")
    check("Ray", version)
    check("Spark", spark_version)
    check("Python", sys.version.split()[0])
    return version


def check_dashboard() -> None:
    missing = [
        name for name in ("aiohttp", "aiohttp_cors", "grpc", "prometheus_client") if not importlib.util.find_spec(name)
    ]
    if missing:
        raise ConfigError(f"include_webui needs Ray's dashboard. Run `pip install 'ray[default]=={ray_version()}'`.")
