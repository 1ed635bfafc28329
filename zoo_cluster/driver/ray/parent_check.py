"""When a call to its raylet fails, Ray ends a driver whose parent is pid 1, unless it was told a pid that lives.

Before 2.61, Ray reads that pid only once, as it is imported.
"""

import os
import sys
import warnings

from ...node import versions
from .auth import Environment

VARIABLE = "RAY_RAYLET_PID"
REREAD_SINCE = (2, 61)
_has_been_disarmed = False


def disarm(environment: Environment) -> None:
    """Call this before Ray is imported, or made to read its settings again."""
    global _has_been_disarmed
    environment.set({VARIABLE: str(os.getpid())})
    if not _is_ray_imported():
        _has_been_disarmed = True


def warn_if_too_late() -> None:
    if os.getppid() != 1 or _has_been_disarmed or VARIABLE in os.environ or not _is_ray_imported():
        return
    if versions.minor(sys.modules["ray"].__version__) >= REREAD_SINCE:
        return
    warnings.warn(
        "This process's parent is pid 1, so Ray may end it when the cluster loses its head. "
        f"To survive that, set {VARIABLE}=1 before `import ray`, or upgrade to Ray 2.61.",
        stacklevel=2,
    )


def _is_ray_imported() -> bool:
    return "ray._raylet" in sys.modules
