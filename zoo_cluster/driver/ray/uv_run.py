"""Keeps Ray from starting workers with uv because the driver runs under `uv run`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module

from ...node.ray import patches
from ...node.ray.options import UV_RUN_SWITCH
from . import auth
from .driver import replaced


def ignore() -> Callable[[], None]:
    """Applies to this process and its children, unless the user has set Ray's switch. Returns how to undo it."""
    undo = ExitStack()
    if UV_RUN_SWITCH in os.environ:
        return undo.close
    if patches.IGNORE_UV_RUN.available():  # Ray has read the variable as it was imported
        undo.enter_context(replaced(import_module("ray._private.ray_constants"), UV_RUN_SWITCH, False))
    environment = auth.Environment()
    environment.set({UV_RUN_SWITCH: "0"})
    undo.callback(environment.restore)
    return undo.close
