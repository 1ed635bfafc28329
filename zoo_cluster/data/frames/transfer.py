"""`from_spark` and `to_spark`, in the user's process. Rows go by way of the nodes' block stores, and never pass here.

`jobs.py` has the steps of each direction, and `stores.py` keeps the blocks and their nodes meanwhile. The DataFrame
may be of any Spark application that this process has, which need not be the one whose executors hold the nodes.

Every client starts a DataTransfer, also one without PySpark. Arrow and Ray Data are optional too, and slow to import.
So the modules that need any of them are imported at the first call.
"""

import secrets
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ...driver.ray import readiness
from ...driver.spark.app import is_connect
from ...driver.spark.application import Application
from ...node.block_store import Store
from ...wire.calls import Requester
from ...wire.errors import ClusterError, ConfigError
from ..ray import entry_points
from ..values import schemas
from .sealing import KEY_BYTES
from .stores import BlockKeeper, Stores

TO_SPARK_ATTEMPTS = 3
_VECTOR_FORMS = ("struct", "dense")
_explained_vectors = threading.Event()


class DataTransfer:
    """Carries out from_spark and to_spark, for any thread. A failed transfer leaves no block behind.

    `find_app` gives the application of a DataFrame or a session, and for None the one that to_spark should use.
    `is_clusters_app` tells whether the nodes run in that one's executors.
    """

    def __init__(
        self,
        cluster: Requester,
        find_app: Callable[[Any], Application],
        secret: str,
        start_timeout_s: float,
        is_clusters_app: Callable[[Application], bool],
        encrypts_blocks: bool = False,
    ) -> None:
        self._stores = Stores(
            cluster, secret, start_timeout_s, secrets.token_bytes(KEY_BYTES) if encrypts_blocks else None
        )
        self._find_app = find_app
        self._is_clusters_app = is_clusters_app
        self._keeper = BlockKeeper(self._stores)
        self._patches = ExitStack()
        self._has_announced = False
        self.block_prefix = secrets.token_hex(6)  # of all this client's blocks, so that they can be deleted without it

    def start(self) -> None:
        self._keeper.start()
        self._patches.callback(entry_points.stand_in_for_raydp(self.from_spark, self._blocks_to_spark))
        entry_points.adapt_parquet_reads(self._patches)

    def stop(self) -> None:
        self._patches.close()
        self._keeper.close()

    def nodes_changed(self) -> None:
        self._keeper.wake()

    def delete_blocks(self, block_prefix: str) -> None:
        """Deletes those of a client that has gone. Its Datasets have ended with its Ray job."""
        self._keeper.delete(block_prefix)

    def from_spark(self, df: Any, vectors: str = "struct") -> Any:
        schemas.check_frame(df)
        dense_columns = _dense_columns(df, vectors)
        app = self._usable_app(df)
        prefix = self._new_prefix()
        with self._in_use(app) as held:
            from . import jobs

            if not self._has_announced:  # the nodes can import Ray Data while Spark computes
                self._has_announced = True
                readiness.announce_imports([store.ray_node_id for store in held if store.ray_node_id])
            try:
                write = partial(jobs.write_blocks, app, df, prefix, held, self._stores, dense_columns)
                written = app.run_watched("hand a DataFrame to Ray", write)
                if not written:
                    return jobs.empty_dataset(df, dense_columns)
                return jobs.dataset_of(written, prefix, self._stores, self._keeper, dense_columns)
            except BaseException:
                self._keeper.delete(prefix)
                raise

    def to_spark(self, ds: Any, schema: Any = None) -> Any:
        app = self._usable_app(None)
        with self._stores.busy():  # but no node is kept while the Dataset runs, which may take hours
            return self._run_to_spark(app, ds, schema)

    def _run_to_spark(self, app: Application, ds: Any, schema: Any) -> Any:
        import ray.data
        from pyspark.sql import SparkSession

        from ..ray import blocks as ray_blocks

        if not isinstance(ds, ray.data.Dataset):
            raise ConfigError(f"to_spark needs a ray.data.Dataset, not {type(ds).__name__}")
        session = app.context
        if not is_connect(session):
            session = SparkSession.getActiveSession() or SparkSession.builder.getOrCreate()
        if schema is not None:
            schema = schemas.parse_schema(session, schema)
            schemas.arrow_schema(schema)  # refuses a wrong type before the Dataset runs
        refs = ray_blocks.blocks_of(ds)
        return self._frame_of(app, session, refs, schema, ray_blocks.known_schema(ds))

    def _blocks_to_spark(self, session: Any, refs: Iterable[Any], known_schema: Any) -> Any:
        return self._frame_of(self._usable_app(session), session, list(refs), None, known_schema)

    def _frame_of(self, app: Application, session: Any, refs: list[Any], schema: Any, known_schema: Any) -> Any:
        from .jobs import FrameBuilder, NodeLostError

        attempts_left = TO_SPARK_ATTEMPTS
        while True:
            attempts_left -= 1
            prefix = self._new_prefix()
            builder = FrameBuilder(app, self._is_clusters_app(app), session, self._stores, prefix, refs)
            try:
                with self._in_use(app) as held:
                    return builder.build(held, schema, known_schema)
            except NodeLostError:
                if not attempts_left:
                    raise
            finally:
                self._keeper.delete(prefix)

    def _new_prefix(self) -> str:
        """Returns a name that no other transfer has."""
        return self.block_prefix + secrets.token_hex(6)

    def _usable_app(self, frame_or_session: Any) -> Application:
        schemas.require_libraries()
        schemas.require_arrow()
        app = self._find_app(frame_or_session)
        self._require_task_slot(app)
        return app

    @contextmanager
    def _in_use(self, app: Application) -> Iterator[list[Store]]:
        with self._stores.in_use() as held:
            self._require_task_slot(app)  # again, since a node that has just started may have taken the last
            yield held

    def _require_task_slot(self, app: Application) -> None:
        if self._is_clusters_app(app) and not self._stores.has_free_task_slot():
            raise ClusterError(
                "Ray's nodes reserve every task slot, so Spark cannot run the job that moves the rows. "
                "Use slots='share', or leave Spark a core: lower ray_node_cpu_cores or num_ray_nodes."
            )


def _dense_columns(df: Any, vectors: str) -> list[str]:
    if vectors not in _VECTOR_FORMS:
        raise ConfigError(f"vectors must be 'struct' or 'dense', not {vectors!r}")
    columns = schemas.vector_columns(df.schema)
    if vectors == "dense":
        return columns
    if columns and not _explained_vectors.is_set():
        _explained_vectors.set()
        warnings.warn(
            f"Column {columns[0]!r} reaches Ray as a struct of Spark's. "
            "For a tensor that a model can take, call from_spark(df, vectors='dense').",
            stacklevel=4,
        )
    return []
