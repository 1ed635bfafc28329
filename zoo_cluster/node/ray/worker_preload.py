"""Ray imports this in each worker, forked or not, before its first task. See `options.with_worker_preload`."""

import functools
import os
import sys
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

from ...wire.workers import TRAIN_WORKER
from .. import lost_hosts
from ..linux.node_dir import MARKER
from ..worker_journal import Journal
from . import full_store, patches, worker_output
from .import_hook import after_import
from .worker import READINESS_TASK, TRAIN_CONTROLLER

_START_OF_TRAINING = "RayTrainWorker.run_train_fn"
_TRAIN_POLL_PER_NODE_S = 0.01  # its controller asks every worker, so a large cluster is asked less often
_MIN_TRAIN_POLL_S = 0.05
_RAYS_TRAIN_POLL_S = 2.0


class TrainPollInterval:
    """Ray Train takes one report from a worker per poll, and `train.report` waits for that.

    The controller of each `fit()` reads its default interval with `float`. So that follows the cluster's size.
    """

    def __float__(self) -> float:
        nodes: int = sum(node["Alive"] for node in sys.modules["ray"].nodes())
        return min(_RAYS_TRAIN_POLL_S, max(_MIN_TRAIN_POLL_S, _TRAIN_POLL_PER_NODE_S * nodes))


def pace_train(controller: Any) -> None:
    if patches.PACE_TRAIN.available():
        controller.DEFAULT_HEALTH_CHECK_INTERVAL_S = TrainPollInterval()


def spare_graphs_torch(graphs: Any) -> None:
    """A compiled graph imports PyTorch to choose a GPU. If the node must copy that first, the call times out."""
    if not patches.GRAPHS_WITHOUT_TORCH.available():
        return
    device_context = graphs._device_context_manager

    @functools.cache
    def has_accelerator() -> bool:
        return any(sys.modules["ray"].get_runtime_context().get_accelerator_ids().values())

    def device_context_if_needed() -> Any:
        return device_context() if "torch" in sys.modules or has_accelerator() else nullcontext()

    graphs._device_context_manager = device_context_if_needed


def keep_journal(node_dir: str) -> None:
    if not patches.WORKER_JOURNAL.available():
        return
    worker = sys.modules["ray._private.worker"].global_worker
    with suppress(RuntimeError):  # no thread can be started
        worker_output.start_rotation(worker.get_out_file_path(), worker.get_err_file_path())
    journal = Journal(node_dir)
    record_task_log_start = worker.record_task_log_start

    def on_task_start(task_id: Any, *arguments: Any) -> None:
        name = worker.current_task_name
        if name != READINESS_TASK:
            journal.note_task(worker, task_id.hex(), name)
        if name == _START_OF_TRAINING:
            with suppress(Exception):  # the journal must not fail a task
                rank = sys.modules["ray.train"].get_context().get_world_rank()
                journal.note_name(TRAIN_WORKER.format(rank=rank))
        record_task_log_start(task_id, *arguments)

    worker.record_task_log_start = on_task_start


if MARKER in os.environ:
    keep_journal(os.environ[MARKER])
    after_import(TRAIN_CONTROLLER, pace_train, ExitStack())
    after_import("ray.dag.compiled_dag_node", spare_graphs_torch, ExitStack())
    if os.environ.get(full_store.THRESHOLD_VARIABLE) == "0":
        full_store.explain()
    with suppress(RuntimeError):  # no thread can be started, which must not end the worker
        lost_hosts.watch(os.environ[MARKER])
