"""Keeps a driver that starts on a node, such as a job's, in that node's folder.

An older Ray gives every driver the head's temp folder. On another host it makes that folder, which nobody would
remove, and then waits there in vain for the node's address.
"""

import functools
import os
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from .. import versions
from . import patches
from .import_hook import after_import

FIXED_IN_RAY = (2, 55)


def install(node_dir: str, ray_version: str) -> None:
    if versions.minor(ray_version) < FIXED_IN_RAY:
        after_import("ray._private.node", functools.partial(_patch, os.path.join(node_dir, "ray")), ExitStack())


def _patch(temp_dir: str, module: ModuleType) -> None:
    if not patches.OWN_TEMP_DIR.available():
        return
    node_class = module.Node
    construct = node_class.__init__

    @functools.wraps(construct)
    def construct_in_own_folder(node: Any, ray_params: Any, *arguments: Any, **keywords: Any) -> None:
        if keywords.get("connect_only"):
            ray_params.update_if_absent(temp_dir=temp_dir)
        construct(node, ray_params, *arguments, **keywords)

    node_class.__init__ = construct_in_own_folder
