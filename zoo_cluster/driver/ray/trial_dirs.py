"""Keeps the working folders of Tune's trials inside their node's folder.

Older releases, such as 2.52, make them at the driver's session path, which on another host nobody would remove.
Newer ones have no `_noop_logger_creator`, and need no patch.
"""

import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ...node.ray import patches
from ...node.ray.import_hook import after_import
from .driver import replaced

TRIAL = "ray.tune.experiment.trial"
CONTROLLER = "ray.tune.execution.tune_controller"  # it imports TRIAL
CREATOR = "_noop_logger_creator"


def install(undo: ExitStack) -> None:
    def patch(controller: ModuleType) -> None:
        for module in (controller, sys.modules.get(TRIAL)):
            if hasattr(module, CREATOR) and patches.TRIAL_FOLDERS.available():
                sys.modules["ray.cloudpickle"].register_pickle_by_value(sys.modules[__name__])  # nodes lack it
                undo.enter_context(replaced(module, CREATOR, create_logger_on_this_node))

    after_import(CONTROLLER, patch, undo)


def create_logger_on_this_node(config: dict[str, Any], logdir: str) -> Any:
    """Runs in a trial's actor, where Tune is not patched."""
    from ray.train.constants import _get_ray_train_session_dir
    from ray.tune.experiment.trial import _noop_logger_creator

    _, _, in_session = logdir.partition("/ray/session_")
    _, _, in_artifacts = in_session.partition("/artifacts/")
    return _noop_logger_creator(config, f"{_get_ray_train_session_dir()}/{in_artifacts}")
