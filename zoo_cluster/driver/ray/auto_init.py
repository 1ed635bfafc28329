"""Keeps a Ray call that finds no session from starting a local cluster, which nobody would stop."""

import copy
import functools
import sys
import threading
from collections.abc import Callable

from ...node.ray import patches
from . import driver

_plain_auto_init: Callable[[], None] | None = None
_before_call: Callable[[], None]


def guard(before_call: Callable[[], None]) -> None:
    """Has `before_call` run at the start of Ray's calls, in place of Ray's own check and of any earlier guard."""
    if not patches.GUARD_CALLS.available():
        return
    global _plain_auto_init, _before_call
    _before_call = before_call
    if _plain_auto_init is not None:
        return
    _plain_auto_init = sys.modules["ray._private.auto_init_hook"].auto_init_ray
    # `ray.get` is pickled by value, with this function. Under Ray's name for it, a worker finds Ray's own.
    functools.update_wrapper(_guarded_auto_init, _plain_auto_init)
    for name, module in list(sys.modules.items()):  # several have imported it by name
        if name.startswith("ray.") and getattr(module, "__dict__", {}).get("auto_init_ray") is _plain_auto_init:
            vars(module)["auto_init_ray"] = _guarded_auto_init


def _guarded_auto_init(*_: object, **__: object) -> None:
    _before_call()


def give_back(owner: threading.Thread, error: Exception) -> None:
    """Ends the guard for `owner`. Other threads may still be using the cluster that has stopped, and get `error`."""
    plain_auto_init = _plain_auto_init
    if plain_auto_init is None:
        return

    def before_call() -> None:
        if threading.current_thread() is owner:
            plain_auto_init()
        elif not driver.is_connected():
            raise copy.copy(error)

    guard(before_call)
