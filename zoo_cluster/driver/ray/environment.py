"""What Ray reads from a user's process before it connects: the token, the variables, and the host's GPUs.

Ray reads most of it once, as it is imported, which may be long before the cluster exists. So it is made to read again.
The process stays the user's: each variable is put back when the cluster ends.
"""

import os
import secrets
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from ...node import versions
from ...node.ray import patches
from ...node.ray.options import UV_RUN_SWITCH
from ...wire.errors import ConfigError
from . import call_gate
from .driver import replaced

DEFAULT_TOKEN_PATH = "~/.ray/auth_token"
TOKEN_BYTES = 32
RAYLET_PID_VARIABLE = "RAY_RAYLET_PID"
REREADS_RAYLET_PID_SINCE = (2, 61)

_has_been_disarmed = False


def choose_token(env: Mapping[str, str]) -> str | None:
    """Returns the user's own token, looked for where Ray looks, or else a new one. None means no authentication."""
    variables = {**os.environ, **env}
    if variables.get("RAY_AUTH_MODE", "").strip().lower() == "disabled":
        risk = "anyone who can reach the cluster's ports can run code as you"
        warnings.warn(f"RAY_AUTH_MODE=disabled turns Ray's authentication off, so {risk}.", stacklevel=4)
        return None
    token = variables.get("RAY_AUTH_TOKEN", "").strip()
    if not token:
        token = _read_token_file(variables.get("RAY_AUTH_TOKEN_PATH"))
    if not token:
        token = secrets.token_hex(TOKEN_BYTES)
    return token


def _read_token_file(named_path: str | None) -> str:
    """Returns the file's token. Only a file that the user has named must be readable."""
    path = named_path or os.path.expanduser(DEFAULT_TOKEN_PATH)
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read().strip()
    except (OSError, ValueError) as error:
        if named_path:
            raise ConfigError(f"RAY_AUTH_TOKEN_PATH: cannot read {named_path} ({type(error).__name__})") from None
        return ""


class Environment:
    """Sets variables for Ray, and puts back what was there unless someone has changed them since."""

    def __init__(self) -> None:
        self._earlier: dict[str, str | None] = {}
        self._ours: dict[str, str | None] = {}

    def set(self, values: Mapping[str, str | None]) -> None:
        """Sets each variable, or removes it if its value is None."""
        for name, value in values.items():
            self._earlier.setdefault(name, os.environ.get(name))
            self._ours[name] = value
            _assign(name, value)

    def restore(self) -> None:
        while self._earlier:
            name, value = self._earlier.popitem()
            if os.environ.get(name) == self._ours[name]:
                _assign(name, value)


def _assign(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def reread() -> None:
    """Makes Ray read its settings and its token again. Never call this while Ray is connected.

    Ray reads its settings as it is imported, and keeps the first token that it finds.
    """
    native = sys.modules.get("ray._raylet")
    if native is None:
        return
    if patches.REREAD_SETTINGS.available():
        native.Config.initialize("")
    if not patches.REREAD_TOKEN.available():
        return
    forget_token = native.AuthenticationTokenLoader.instance().reset_cache
    needs_old_token = call_gate.has_calls_left_behind() and "RAY_AUTH_TOKEN" not in os.environ
    if needs_old_token and patches.KEEP_TOKEN.available():
        _before_next_init(forget_token)
    else:
        forget_token()


def _before_next_init(step: Callable[[], None]) -> None:
    """Has the next `ray.init` take this step just before it looks for a token."""
    worker: Any = sys.modules["ray._private.worker"]
    ensure_token = worker.ensure_token_if_auth_enabled

    def step_first(*arguments: Any, **keywords: Any) -> Any:
        worker.ensure_token_if_auth_enabled = ensure_token
        step()
        return ensure_token(*arguments, **keywords)

    worker.ensure_token_if_auth_enabled = step_first


def ignore_uv_run() -> Callable[[], None]:
    """Keeps Ray from starting workers with uv because the driver runs under `uv run`. Returns how to undo that.

    It applies to this process and its children, unless the user has set Ray's switch.
    """
    undo = ExitStack()
    if UV_RUN_SWITCH in os.environ:
        return undo.close
    if patches.IGNORE_UV_RUN.available():  # Ray has read the variable as it was imported
        undo.enter_context(replaced(import_module("ray._private.ray_constants"), UV_RUN_SWITCH, False))
    environment = Environment()
    environment.set({UV_RUN_SWITCH: "0"})
    undo.callback(environment.restore)
    return undo.close


def count_gpus() -> int:
    """Returns how many NVIDIA GPUs this process may use."""
    if not patches.COUNT_GPUS.available():
        return 0
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    try:
        count = int(NvidiaGPUAcceleratorManager.get_current_node_num_accelerators())
    except Exception:  # as ray.util.spark does
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return count
    return min(count, len([device for device in visible.split(",") if device.strip()]))


# When a call to its raylet fails, Ray ends a driver whose parent is pid 1, unless it was told a pid that lives.
# Before 2.61, Ray reads that pid only once, as it is imported.


def disarm_parent_check(environment: Environment) -> None:
    """Call this before Ray is imported, or made to read its settings again."""
    global _has_been_disarmed
    environment.set({RAYLET_PID_VARIABLE: str(os.getpid())})
    if not _is_ray_imported():
        _has_been_disarmed = True


def warn_of_parent_check() -> None:
    if os.getppid() != 1 or _has_been_disarmed or RAYLET_PID_VARIABLE in os.environ or not _is_ray_imported():
        return
    if versions.minor(sys.modules["ray"].__version__) >= REREADS_RAYLET_PID_SINCE:
        return
    warnings.warn(
        "This process's parent is pid 1, so Ray may end it when the cluster loses its head. "
        f"To survive that, set {RAYLET_PID_VARIABLE}=1 before `import ray`, or upgrade to Ray 2.61.",
        stacklevel=2,
    )


def _is_ray_imported() -> bool:
    return "ray._raylet" in sys.modules
