"""A drop-in for `ray.util.spark`."""

import importlib.util
import os
import warnings
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .context import RayContext, check_init_arguments, start
from .controller.core import sizing
from .driver.cluster_spec import DropInOptions
from .driver.ray import environment
from .driver.spark import app as spark_app
from .owner import USUAL_CLIENT_SERVER_PORT, InitArguments, OwnedCluster
from .wire import groups, network, parsers, settings
from .wire.allocation import Allocation
from .wire.errors import ClusterError, ConfigError, DoesNotFit, WaitTimeout
from .wire.parsers import Range
from .wire.specs import DEFAULT_GROUP

__all__ = ["MAX_NUM_WORKER_NODES", "setup_global_ray_cluster", "setup_ray_cluster", "shutdown_ray_cluster"]
MAX_NUM_WORKER_NODES = -1
_ASSUMED_MAX_EXECUTORS = 1000  # that autoscaling may reach, under dynamic allocation without maxExecutors
_ALLOCATION_TIMEOUT_S = 300
_CLIENT_SERVER_NEEDS = ("grpc", "aiohttp")
_GLOBAL_NAME = "global"
_active: list[OwnedCluster] = []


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
    """Starts Ray with its head on the driver's host, so that a plain `ray.init()` connects.

    Returns the head's address and the `ray://` address. Further keywords are settings of RayContext.
    Where fewer nodes fit, it warns and starts those, unless `strict_mode` is set.
    """
    if any(cluster.is_running for cluster in _active):
        raise ClusterError("A Ray cluster is already set up. Call shutdown_ray_cluster() first.")
    max_nodes = _take_renamed(kwargs, "num_worker_nodes", max_worker_nodes)
    cores = _take_renamed(kwargs, "num_cpus_per_node", num_cpus_worker_node)
    gpus = _take_renamed(kwargs, "num_gpus_per_node", num_gpus_worker_node)
    object_store = _take_renamed(kwargs, "object_store_memory_per_node", object_store_memory_worker_node)
    if max_nodes is None:
        raise ConfigError("max_worker_nodes is required.")
    if autoscale_upscaling_speed not in (None, 1.0):
        raise ConfigError("autoscale_upscaling_speed cannot be honoured: nodes are added at once. See launch_batch.")

    head_options = _ray_start_options(head_node_options, memory_head_node, object_store_memory_head_node)
    worker_options = _ray_start_options(worker_node_options, memory_worker_node)
    arguments: dict[str, Any] = {
        "ray_node_cpu_cores": cores,
        "ray_node_gpus": gpus,
        "object_store_memory": object_store,
        "temp_dir": ray_temp_root_dir,
        "log_dir": collect_log_to_path,
        "redis_port": head_options.pop("port", None),
        "include_webui": head_options.pop("include-dashboard", None),
    }
    if autoscale_idle_timeout_minutes is not None:
        arguments["idle_timeout"] = 60 * autoscale_idle_timeout_minutes
    parsed = settings.from_arguments(arguments | kwargs)  # raises at a wrong one, before anything waits for Spark

    sc = spark_app.active_context_or_session()
    if sc is None:
        raise ClusterError("There is no active SparkSession. Create one first.")
    app = spark_app.describe(sc)
    allocation = spark_app.settled_allocation(
        app, parsed.get("start_timeout", _ALLOCATION_TIMEOUT_S), awaits_executors=False
    )
    if max_nodes == MAX_NUM_WORKER_NODES:
        max_nodes = _all_nodes(allocation, cores, gpus, may_grow=min_worker_nodes is not None)
    min_nodes = max_nodes if min_worker_nodes is None else min_worker_nodes
    if min_nodes > max_nodes:
        raise ConfigError(f"min_worker_nodes ({min_nodes}) is more than max_worker_nodes ({max_nodes}).")
    arguments.update(num_ray_nodes=(min_nodes, max_nodes), autoscale=min_nodes < max_nodes, head="driver")
    if min_nodes == 0:
        arguments["groups"] = {DEFAULT_GROUP: _as_group(worker_options)}
    arguments.update(kwargs)

    drop_in = DropInOptions(
        client_server=_can_serve_clients(),
        caps_object_store=True,
        head_options=head_options,
        worker_options=worker_options,
    )
    head_share = check_init_arguments(num_cpus_head_node or 0, num_gpus_head_node or 0, {})
    init_arguments = replace(head_share, drop_in=drop_in)
    if strict_mode:
        cluster = start(RayContext(sc, **arguments), init_arguments)
    else:
        cluster = _start_what_fits(sc, arguments, allocation, init_arguments)
    _active[:] = [cluster]
    try:
        return _hand_over(cluster)
    except BaseException:  # as an interrupt, while the client server starts
        shutdown_ray_cluster()
        raise


def setup_global_ray_cluster(*, is_blocking: bool = True, **kwargs: Any) -> tuple[str, str] | None:
    """Starts the cluster named "global", of which a user has one on a host. Others join with `attach("global")`.

    It takes the arguments of `setup_ray_cluster`. By default the head has the driver's CPUs and GPUs, and Ray's client
    server has port 10001. With `is_blocking` it waits until the cluster ends, or stops it at an interrupt.
    """
    if kwargs.pop("ray_temp_root_dir", None) is not None:
        raise ConfigError("A global cluster does not take ray_temp_root_dir. Use the setting temp_dir.")
    kwargs.setdefault("name", _GLOBAL_NAME)
    if kwargs.get("num_cpus_head_node") is None:
        kwargs["num_cpus_head_node"] = len(os.sched_getaffinity(0))
    if kwargs.get("num_gpus_head_node") is None:
        kwargs["num_gpus_head_node"] = environment.count_gpus()
    if _can_serve_clients():
        head_options = parsers.options(kwargs.get("head_node_options") or {})
        kwargs["head_node_options"] = {"ray-client-server-port": USUAL_CLIENT_SERVER_PORT, **head_options}
    addresses = setup_ray_cluster(**kwargs)
    if not is_blocking:
        return addresses
    cluster = _active[-1]
    try:
        end = cluster.handle.wait_for_end()
        has_lost_spark = spark_app.is_stopped(cluster.app.context)
    finally:
        if cluster in _active:
            shutdown_ray_cluster()
    if end.failed or has_lost_spark:
        raise ClusterError(end.reason)
    return None


def _can_serve_clients() -> bool:
    return all(importlib.util.find_spec(name) for name in _CLIENT_SERVER_NEEDS)


def _start_what_fits(
    sc: Any, arguments: dict[str, Any], allocation: Allocation, init_arguments: InitArguments
) -> OwnedCluster:
    given = RayContext(sc, **arguments).settings
    assert given.num_ray_nodes
    nodes = _within_application(allocation, given, given.num_ray_nodes)
    # Only trying tells how many executors the cluster manager will grant.
    has_an_executor_each = nodes.low <= (allocation.max_executors or nodes.low)
    may_fall_short = allocation.dynamic and has_an_executor_each and nodes.low > 1 and not arguments["autoscale"]
    arguments = arguments | {"num_ray_nodes": (1, nodes.high) if may_fall_short else nodes}
    context = RayContext(sc, **arguments)
    cluster = start(context, init_arguments)
    if may_fall_short:
        _await_the_rest(context, nodes)
    return cluster


def _await_the_rest(context: RayContext, nodes: Range) -> None:
    try:
        context.wait_for_nodes(nodes.low, context.settings.start_timeout)
        context.scale(nodes)
    except WaitTimeout as timeout:
        warnings.warn(f"{timeout}. It goes on with those that run, because strict_mode is off.", stacklevel=4)
    except BaseException:
        context.stop()
        raise


def _hand_over(cluster: OwnedCluster) -> tuple[str, str]:
    """Leaves the Ray session to the user's own `ray.init()`."""
    cluster.session.hand_over()
    head_address = str(cluster.snapshot().address)
    client_ip, client_port = cluster.await_client_server()
    return head_address, f"ray://{network.join(client_ip, client_port)}"


def _take_renamed(keywords: dict[str, Any], old_name: str, value: int | None) -> Any:
    """Returns an argument that may also be given by the name that it had in an older Ray, and removes that keyword."""
    if old_name in keywords and value is not None:
        raise ConfigError(f"{old_name} is the old name of another argument that is given too.")
    return keywords.pop(old_name, value)


def _as_group(worker_options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the resources and labels among the options, by which autoscaling knows a node before there is one."""
    group: dict[str, Any] = {}
    with suppress(ConfigError):  # Ray's own parser is asked later
        group["resources"] = groups.parse_resources(worker_options.get("resources", {}))
    with suppress(ConfigError):
        group["labels"] = groups.parse_labels(worker_options.get("labels", {}))
    return group


def _ray_start_options(
    given: Mapping[str, Any] | None, memory: int | None, object_store: int | None = None
) -> dict[str, Any]:
    """Combines a node's sizes with its options of `ray start`, which win."""
    options: dict[str, Any] = {}
    if memory:
        options["memory"] = memory
    if object_store:
        options["object-store-memory"] = object_store
    options.update(parsers.options(given or {}))
    return options


def _all_nodes(allocation: Allocation, cores: int | None, gpus: int | None, *, may_grow: bool) -> int:
    """Counts the nodes of this size that fit on the executors that there are, or with `may_grow` can ever be."""
    nodes_per_executor = 1
    if cores:
        nodes_per_executor = (allocation.executor_cores or 1) // cores
    if gpus:
        nodes_per_executor = min(nodes_per_executor, allocation.executor_gpus // gpus)
    executors = allocation.expected_executors or 1
    if allocation.dynamic and may_grow:
        executors = allocation.max_executors or _ASSUMED_MAX_EXECUTORS
    elif allocation.dynamic:
        executors = max(1, allocation.initial_executors, len(allocation.executors))
    return max(1, nodes_per_executor) * executors


def _within_application(allocation: Allocation, given: settings.Settings, nodes: Range) -> Range:
    """Lowers MIN to what fits, with a warning. If not even one node does, the start will say why."""

    def is_too_many(count: int) -> bool:
        try:
            sizing.fit(allocation, replace(given, num_ray_nodes=Range(count, count)))
        except DoesNotFit:
            return True
        return False

    most = bisect_right(range(1, nodes.low + 1), False, key=is_too_many)
    if most in (0, nodes.low):
        return nodes
    warnings.warn(
        f"{nodes.low} worker nodes are asked for, but the Spark application has room for {most}, which are started. "
        "With strict_mode=True this is an error.",
        stacklevel=4,
    )
    return Range(most, most)


def shutdown_ray_cluster() -> None:
    """Disconnects this process, and stops the cluster. Nothing of it is left when this returns."""
    if not _active:
        raise ClusterError("No Ray cluster is set up.")
    _active.pop().stop("shutdown_ray_cluster() was called")
