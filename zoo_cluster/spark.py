"""A drop-in for `ray.util.spark`."""

import importlib.util
from collections.abc import Mapping
from typing import Any

from .adapters import spark_app
from .context import RayContext
from .driver import errands
from .model import parsers, settings
from .model.errors import ClusterError, ConfigError
from .system import network

__all__ = ["MAX_NUM_WORKER_NODES", "setup_ray_cluster", "shutdown_ray_cluster"]
MAX_NUM_WORKER_NODES = -1
_UNBOUNDED = 1000  # MAX_NUM_WORKER_NODES under dynamic allocation without maxExecutors
_active: list[RayContext] = []


def setup_ray_cluster(
    *,
    max_worker_nodes: int | None = None,
    min_worker_nodes: int | None = None,
    num_cpus_worker_node: int | None = None,
    num_cpus_head_node: int | None = None,
    num_gpus_worker_node: int | None = None,
    num_gpus_head_node: int | None = None,
    memory_worker_node: int | None = None,
    memory_head_node: int | None = None,
    object_store_memory_worker_node: int | None = None,
    object_store_memory_head_node: int | None = None,
    head_node_options: Mapping[str, Any] | None = None,
    worker_node_options: Mapping[str, Any] | None = None,
    ray_temp_root_dir: str | None = None,
    strict_mode: bool = False,
    collect_log_to_path: str | None = None,
    autoscale_upscaling_speed: float | None = 1.0,
    autoscale_idle_timeout_minutes: float | None = 1.0,
    **kwargs: Any,
) -> tuple[str, str]:
    """Start Ray with its head on the driver's host, so that a plain `ray.init()` connects.

    Returns the head's address and the `ray://` address. Further keywords are settings of RayContext.
    Too few task slots are always an error, as with `strict_mode`.
    """
    if any(context.initialized for context in _active):
        raise ClusterError("A Ray cluster is already set up. Call shutdown_ray_cluster() first.")
    most = _renamed(kwargs, "num_worker_nodes", max_worker_nodes)
    cores = _renamed(kwargs, "num_cpus_per_node", num_cpus_worker_node)
    gpus = _renamed(kwargs, "num_gpus_per_node", num_gpus_worker_node)
    store = _renamed(kwargs, "object_store_memory_per_node", object_store_memory_worker_node)
    if most is None:
        raise ConfigError("max_worker_nodes is required.")
    if autoscale_upscaling_speed not in (None, 1.0):
        raise ConfigError("autoscale_upscaling_speed cannot be honoured: nodes are added at once. See launch_batch.")
    if num_gpus_head_node:
        raise ConfigError("num_gpus_head_node cannot be honoured: only nodes on executors get GPUs.")
    if min_worker_nodes == 0:
        raise ConfigError("min_worker_nodes=0 cannot be honoured: a cluster keeps at least one worker node.")
    head = {"memory": memory_head_node, "object-store-memory": object_store_memory_head_node}
    head = {name: value for name, value in head.items() if value} | parsers.options(head_node_options or {})
    worker = {"memory": memory_worker_node} if memory_worker_node else {}
    worker |= parsers.options(worker_node_options or {})
    given: dict[str, Any] = {
        "ray_node_cpu_cores": cores,
        "ray_node_gpus": gpus,
        "object_store_memory": store,
        "temp_dir": ray_temp_root_dir,
        "log_dir": collect_log_to_path,
        "idle_timeout": None if autoscale_idle_timeout_minutes is None else 60 * autoscale_idle_timeout_minutes,
        "redis_port": head.pop("port", None),
        "include_webui": head.pop("include-dashboard", None),
    }
    settings.from_arguments(given | kwargs)
    context = spark_app.active_context()
    if context is None:
        raise ClusterError("There is no active SparkSession. Create one first.")
    if most == MAX_NUM_WORKER_NODES:
        most = _most_nodes(context, cores, gpus)
    least = most if min_worker_nodes is None else min_worker_nodes
    if least > most:
        raise ConfigError(f"min_worker_nodes ({least}) is more than max_worker_nodes ({most}).")
    given |= {"num_ray_nodes": (least, most), "autoscale": least < most, "head": "driver", **kwargs}
    ctx = RayContext(context, **given)
    has_client = all(map(importlib.util.find_spec, ("grpc", "aiohttp")))
    ctx._extras = {"client_server": has_client, "head_options": head, "worker_options": worker}
    ctx.init(driver_cores=num_cpus_head_node or 0)
    _active[:] = [ctx]
    cluster = ctx._live()
    cluster.session.hand_over()
    return str(cluster.snapshot().address), f"ray://{network.join(*cluster.await_client_server())}"


def _renamed(keywords: dict[str, Any], old_name: str, value: int | None) -> Any:
    if old_name in keywords and value is not None:
        raise ConfigError(f"{old_name} is the old name of another argument that is given too.")
    return keywords.pop(old_name, value)


def _most_nodes(context: Any, cores: int | None, gpus: int | None) -> int:
    allocation = errands.settled_allocation(spark_app.SparkApp(context), 300)
    per_executor = max(1, (allocation.executor_cores or 1) // cores) if cores else 1
    per_executor = max(1, min(per_executor, allocation.executor_gpus // gpus)) if gpus else per_executor
    return per_executor * max(1, (allocation.most or _UNBOUNDED) if allocation.dynamic else allocation.expected or 1)


def shutdown_ray_cluster() -> None:
    """Disconnect this process, and stop the cluster. Nothing of it is left when this returns."""
    if not _active:
        raise ClusterError("No Ray cluster is set up.")
    _active.pop().stop()
