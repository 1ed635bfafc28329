"""map_batches: a lazy DataFrame whose batches pass through a pool of Ray actors.

Spark tasks lease an actor from the dispatcher for each batch, and exchange the rows with it directly.
The supervisor starts and kills the actors.
"""

import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..node import bundle
from ..wire import codec
from ..wire.calls import Requester
from ..wire.errors import ClusterError, ConfigError
from ..wire.messages.client import GetProgress
from ..wire.messages.streaming import DispatcherAddress
from ..wire.settings import Settings
from ..wire.specs import ClusterSpec
from . import arrow_version, schemas, streaming_options
from .streaming_dispatcher import Dispatcher


class Streaming:
    """Serves map_batches for one cluster. It opens no port and starts no thread before the first call."""

    def __init__(
        self,
        cluster: Requester,
        spec: ClusterSpec,
        settings: Callable[[], Settings],
        open_port: Callable[[], socket.socket],
    ) -> None:
        self._cluster = cluster
        self._spec = spec
        self._settings = settings
        self._open_port = open_port
        self._lock = threading.Lock()
        self._dispatcher: Dispatcher | None = None
        self._on_close = ExitStack()
        self._is_closed = False

    def map_batches(self, df: Any, fn: Any, schema: Any, batch_size: int | None, **options: Any) -> Any:
        schemas.require_libraries()
        arrow_version.require_arrow()
        _check_frame(df)
        streaming_options.check_batch_size(batch_size)
        spark_schema = schemas.parse_schema(df.sparkSession, schema)
        if not spark_schema.names:
            raise ConfigError("The schema of map_batches needs a column.")
        pool = streaming_options.build_pool_spec(fn, schemas.arrow_schema(spark_schema), **options)
        if not self._cluster.request(GetProgress()).has_free_task_slot:
            raise ClusterError(
                "Ray's nodes reserve every task slot, so Spark cannot run the tasks that send the batches. "
                "Use slots='share', or leave Spark a core: lower ray_node_cpu_cores or num_ray_nodes."
            )
        dispatcher = self._require_dispatcher()
        pool_id = dispatcher.add_pool(pool)
        arguments = [codec.to_plain(self._spec), codec.to_plain(dispatcher.address), pool_id, df.columns, batch_size]
        function = bundle.portable("data.streaming_task", "map_partition", *arguments)
        # Spark 3 would read a dot in a column's name as a path.
        numbered = df.toDF(*(f"c{index}" for index in range(len(df.columns))))
        return numbered.mapInArrow(function, spark_schema)

    def close(self) -> None:
        """Tasks that are running fail, and so do later ones."""
        with self._lock:
            self._is_closed = True
        self._on_close.close()

    def _require_dispatcher(self) -> Dispatcher:
        with self._lock:
            if self._is_closed:
                raise ClusterError("The cluster has stopped. Call init() first.")
            if self._dispatcher is None:
                self._dispatcher = self._start()
            return self._dispatcher

    def _start(self) -> Dispatcher:
        # Not at the top: they import Ray, which reads its settings as it is imported.
        from .streaming_ray import RayActors
        from .streaming_supervisor import Supervisor

        listener = self._open_port()
        port = listener.getsockname()[1]
        address = DispatcherAddress(self._spec.driver_hosts, port, self._spec.lease_ttl, secrets.token_hex(32))
        arguments = codec.to_plain([address, self._spec.port_range, self._spec.named_ports])
        serve = bundle.portable("data.streaming_actor", "serve", *arguments)
        dispatcher = Dispatcher(listener, address)
        supervisor = Supervisor(self._cluster, self._settings, dispatcher, RayActors(serve))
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
