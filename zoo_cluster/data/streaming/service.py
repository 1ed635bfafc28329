"""`map_batches`, in the user's process: a lazy DataFrame whose batches pass through a pool of Ray actors.

It is a `mapInArrow`. For each batch its task (`task.py`) leases an actor (`actor.py`) from the dispatcher
(`dispatcher.py`), and exchanges the rows with that actor directly. So this process handles three small messages for
each batch, and no row. `pools.py` decides which actors should exist, and `supervisor.py` makes Ray agree.

The DataFrame may be of any Spark application that this process has. Each gets a dispatcher of its own, because their
tasks may reach this process at different addresses.
"""

import hashlib
import inspect
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ...driver.spark.application import Application
from ...environment.program import Program
from ...node import bundle
from ...wire import codec, tls
from ...wire.calls import Requester
from ...wire.errors import ClusterError, ConfigError
from ...wire.messages.client import GetProgress
from ...wire.messages.streaming import DispatcherAddress
from ...wire.reports import Resources
from ...wire.settings import Settings
from ...wire.specs import ClusterSpec
from ..values import schemas
from .dispatcher import Dispatcher
from .pools import PoolSpec

Concurrency = int | tuple[int, int] | None
BATCH_FORMATS = ("numpy", "pandas", "pyarrow")
RAY_OPTIONS = (
    "num_cpus",
    "num_gpus",
    "memory",
    "resources",
    "accelerator_type",
    "label_selector",
    "runtime_env",
    "scheduling_strategy",
)


class Streaming:
    """Serves map_batches for one cluster. It opens no port and starts no thread before the first call.

    `open_port` gives a listener, and the hosts at which that application's tasks and Ray's actors reach it.
    `find_app` gives the application of a DataFrame, and `is_clusters_app` tells whether the nodes run in its executors.
    """

    def __init__(
        self,
        cluster: Requester,
        spec: ClusterSpec,
        program: Program,
        settings: Callable[[], Settings],
        open_port: Callable[[Application], tuple[socket.socket, list[str]]],
        find_app: Callable[[Any], Application],
        is_clusters_app: Callable[[Application], bool],
    ) -> None:
        self._cluster = cluster
        self._spec = spec
        self._program = program
        self._settings = settings
        self._open_port = open_port
        self._find_app = find_app
        self._is_clusters_app = is_clusters_app
        self._lock = threading.Lock()
        self._dispatchers: dict[object, Dispatcher] = {}  # by SparkContext or Spark Connect session
        self._on_close = ExitStack()
        self._is_closed = False

    def map_batches(self, df: Any, fn: Any, schema: Any, batch_size: int | None, **options: Any) -> Any:
        schemas.require_libraries()
        schemas.require_arrow()
        _check_frame(df)
        check_batch_size(batch_size)
        spark_schema = schemas.parse_schema(df.sparkSession, schema)
        if not spark_schema.names:
            raise ConfigError("The schema of map_batches needs a column.")
        pool = build_pool_spec(fn, schemas.arrow_schema(spark_schema), **options)
        # A function is pickled by its name, so after a reload it looks the same, and its running actors have old code.
        pool = replace(pool, fingerprint=f"{pool.fingerprint}-{self._program.current().revision}")
        app = self._find_app(df)
        holds_nodes = self._is_clusters_app(app)
        if holds_nodes and not self._cluster.request(GetProgress()).has_free_task_slot:
            raise ClusterError(
                "Ray's nodes reserve every task slot, so Spark cannot run the tasks that send the batches. "
                "Use slots='share', or leave Spark a core: lower ray_node_cpu_cores or num_ray_nodes."
            )
        dispatcher = self._require_dispatcher(app, holds_nodes)
        pool_id = dispatcher.add_pool(pool)
        # With the cluster's spec a task can start a node, which is not for the executors of another application.
        plain_cluster = codec.to_plain(self._spec) if holds_nodes else None
        arguments = [plain_cluster, codec.to_plain(dispatcher.address), pool_id, df.columns, batch_size]
        function = bundle.portable("data.streaming.task", "map_partition", *arguments)
        # Spark 3 would read a dot in a column's name as a path.
        numbered = df.toDF(*(f"c{index}" for index in range(len(df.columns))))
        with app.with_arrow(function) as supplied:
            return numbered.mapInArrow(supplied, spark_schema)

    def close(self) -> None:
        """Tasks that are running fail, and so do later ones."""
        with self._lock:
            self._is_closed = True
        self._on_close.close()

    def _require_dispatcher(self, app: Application, holds_nodes: bool) -> Dispatcher:
        with self._lock:
            if self._is_closed:
                raise ClusterError("The cluster has stopped. Call init() first.")
            if app.context not in self._dispatchers:
                self._dispatchers[app.context] = self._start(app, holds_nodes)
            return self._dispatchers[app.context]

    def _start(self, app: Application, holds_nodes: bool) -> Dispatcher:
        # Not at the top: it imports Ray, which reads its settings as it is imported.
        from .supervisor import PoolSupervisor, RayActors

        listener, hosts = self._open_port(app)
        port = listener.getsockname()[1]
        secret = tls.with_identity(secrets.token_hex(32), tls.identity_of(self._spec.block_secret))
        address = DispatcherAddress(hosts, port, self._spec.lease_ttl, secret)
        arguments = codec.to_plain([address, self._spec.port_range, self._spec.named_ports])
        serve = bundle.portable("data.streaming.actor", "serve", *arguments)
        dispatcher = Dispatcher(listener, address)
        supervisor = PoolSupervisor(
            self._cluster, self._settings, dispatcher, RayActors(serve), may_borrow_slots=holds_nodes
        )
        self._on_close.callback(supervisor.close)
        self._on_close.callback(dispatcher.close)
        supervisor.start()
        dispatcher.start(on_change=supervisor.request_pass)
        return dispatcher


def _check_frame(df: Any) -> None:
    schemas.require_spark_frame(df, "map_batches")
    names = df.columns
    if not names:
        raise ConfigError("map_batches needs a DataFrame with a column, since a batch without one has no length.")
    if len(set(names)) < len(names):
        raise ConfigError(f"A batch cannot have two columns named {max(names, key=names.count)!r}. Rename one.")
    schemas.arrow_schema(df.schema)  # names a column that Arrow cannot hold


# The arguments of map_batches.


def check_batch_size(batch_size: object) -> None:
    if batch_size is not None and not _is_count(batch_size):
        raise ConfigError(f"batch_size must be a number of rows, at least 1, or None. It is {batch_size!r}.")


def build_pool_spec(
    fn: Any,
    arrow_schema: Any,
    *,
    concurrency: Concurrency = None,
    batch_format: str = "numpy",
    fn_args: Iterable[Any] | None = None,
    fn_kwargs: Mapping[str, Any] | None = None,
    fn_constructor_args: Iterable[Any] | None = None,
    fn_constructor_kwargs: Mapping[str, Any] | None = None,
    zero_copy_batch: bool = False,  # in Ray Data it allows read-only arrays, and writable ones do as well
    **ray_options: Any,
) -> PoolSpec:
    """Pickles the function as it is now. Raises ConfigError for arguments that cannot work."""
    _check_function(fn, has_constructor_arguments=bool(fn_constructor_args or fn_constructor_kwargs))
    if batch_format == "default":
        batch_format = "numpy"
    if batch_format not in BATCH_FORMATS:
        raise ConfigError(f"batch_format must be one of {', '.join(BATCH_FORMATS)}. It is {batch_format!r}.")
    min_actors, max_actors = _actor_range(concurrency)
    ray_options = {name: value for name, value in ray_options.items() if value is not None}
    _check_ray_options(ray_options)
    function = {
        "fn": fn,
        "fn_args": tuple(fn_args or ()),
        "fn_kwargs": dict(fn_kwargs or {}),
        "fn_constructor_args": tuple(fn_constructor_args or ()),
        "fn_constructor_kwargs": dict(fn_constructor_kwargs or {}),
        "batch_format": batch_format,
        "schema": arrow_schema,
    }
    pickled_function = _pickle(function)
    digest = hashlib.sha256(pickled_function)
    digest.update(_pickle([min_actors, max_actors, sorted(ray_options.items())]))
    name = getattr(fn, "__name__", type(fn).__name__)
    resources = _reserved_resources(ray_options)
    return PoolSpec(digest.hexdigest(), name, min_actors, max_actors, resources, ray_options, pickled_function)


def _check_function(fn: Any, has_constructor_arguments: bool) -> None:
    if not callable(fn):
        raise ConfigError(f"fn must be a function or a class, not {type(fn).__name__}.")
    if inspect.isclass(fn):
        if not any("__call__" in vars(base) for base in fn.__mro__):
            raise ConfigError(f"The class {fn.__name__} needs a method __call__(self, batch).")
    elif has_constructor_arguments:
        raise ConfigError("fn_constructor_args and fn_constructor_kwargs need fn to be a class.")


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 1


def _actor_range(concurrency: Any) -> tuple[int, int | None]:
    if concurrency is None:
        return 1, None
    if _is_count(concurrency):
        return concurrency, concurrency
    is_pair = isinstance(concurrency, (tuple, list)) and len(concurrency) == 2
    if is_pair and all(map(_is_count, concurrency)) and concurrency[0] <= concurrency[1]:
        return concurrency[0], concurrency[1]
    raise ConfigError(f"concurrency must be a number of actors, at least 1, or (MIN, MAX). It is {concurrency!r}.")


def _check_ray_options(options: dict[str, Any]) -> None:
    import ray

    if "vectors" in options:
        raise ConfigError("map_batches has no keyword 'vectors'. Select pyspark.ml.functions.vector_to_array first.")
    for name in options:
        if name not in RAY_OPTIONS:
            raise ConfigError(f"map_batches has no keyword {name!r}. Of Ray's it takes {', '.join(RAY_OPTIONS)}.")
    try:
        ray.remote(**{"num_cpus": 0, **options})(type("Probe", (), {}))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Ray refuses these options of map_batches: {error}") from None


def _reserved_resources(options: dict[str, Any]) -> Resources:
    amounts = {
        "CPU": options.get("num_cpus"),
        "GPU": options.get("num_gpus"),
        "memory": options.get("memory"),
        **options.get("resources", {}),
    }
    return {name: amount for name, amount in amounts.items() if amount}


def _pickle(value: Any) -> bytes:
    import ray.cloudpickle

    try:
        return bytes(ray.cloudpickle.dumps(value))
    except Exception as error:
        raise ConfigError(
            f"fn and its arguments cannot be sent to Ray: {error}. Make what cannot be pickled in a class's __init__."
        ) from error
