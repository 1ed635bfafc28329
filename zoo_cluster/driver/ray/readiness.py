"""Our own tasks on each node: one proves that the node works, and one tells it what to preload.

Their workers end with them. A worker that stayed would get the user's next task, without what is preloaded by then.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from ...node.ray.worker import RAY_LIBRARIES, READINESS_TASK, SAFE_TO_PRELOAD


def run_a_task_on(node_ids: list[str], timeout: float) -> None:
    import ray

    ray.get(_start_on(node_ids, lambda: None), timeout=timeout)
    announce_imports(node_ids)


def announce_imports(node_ids: list[str]) -> None:
    """Does not wait. A program of Ray Core alone announces nothing: it may have pandas only through PySpark."""
    import ray

    if not any(name in sys.modules for name in RAY_LIBRARIES):
        return
    modules = [name for name in SAFE_TO_PRELOAD if name in sys.modules]
    packages = [name for name in list(sys.modules) if "." not in name]
    own_node_id = ray.get_runtime_context().get_node_id()  # the libraries' helper actors run there
    _start_on(
        [own_node_id, *node_ids],
        lambda: importlib.import_module("zoo_cluster.environment.startup").expect_imports(modules, packages),
    )


def _start_on(node_ids: list[str], function: Callable[[], object]) -> list[Any]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(name=READINESS_TASK, num_cpus=0, max_retries=0, max_calls=1)(function)
    strategies = [NodeAffinitySchedulingStrategy(node_id, soft=False) for node_id in node_ids]
    return [task.options(scheduling_strategy=strategy).remote() for strategy in strategies]
