"""Ray imports this in each worker, forked or not, before its first task. See `options.with_worker_preload`."""

import os
import sys
from contextlib import ExitStack, suppress

from .. import lost_hosts
from ..linux.node_dir import MARKER
from . import full_store
from .import_hook import after_import

TRAIN_CONTROLLER = "ray.train.v2._internal.execution.controller.controller"
TRAIN_POLL_VARIABLE = "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"
_TRAIN_POLL_PER_NODE_S = 0.01  # its controller asks every worker, so a large cluster is asked less often
_MIN_TRAIN_POLL_S = 0.05
_RAYS_TRAIN_POLL_S = 2.0


def pace_train() -> None:
    """Ray Train takes one report from a worker per poll, and `train.report` waits for that.

    Each `fit()` has a new actor for its controller, which reads the interval. So that follows the cluster's size.
    """
    if TRAIN_POLL_VARIABLE not in os.environ:
        nodes = sum(node["Alive"] for node in sys.modules["ray"].nodes())
        interval_s = min(_RAYS_TRAIN_POLL_S, max(_MIN_TRAIN_POLL_S, _TRAIN_POLL_PER_NODE_S * nodes))
        os.environ[TRAIN_POLL_VARIABLE] = f"{interval_s:.2f}"


if MARKER in os.environ:
    after_import(TRAIN_CONTROLLER, lambda _: pace_train(), ExitStack())
    if os.environ.get(full_store.THRESHOLD_VARIABLE) == "0":
        full_store.explain()
    with suppress(RuntimeError):  # no thread can be started, which must not end the worker
        lost_hosts.watch(os.environ[MARKER])
