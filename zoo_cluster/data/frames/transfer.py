"""Moves rows between Spark and Ray by way of the nodes' block stores. Only the names of blocks pass the driver.

Arrow and Ray Data are optional and slow to import, so the modules that need them are imported at the first call.
"""

import secrets
import threading
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from ...driver.spark.app import is_connect
from ...driver.spark.application import Application
from ...wire.calls import Requester
from ...wire.errors import ConfigError
from ..ray import entry_points
from ..values import schemas
from .stores import BlockKeeper, Stores

TO_SPARK_ATTEMPTS = 3
_VECTOR_FORMS = ("struct", "dense")
_explained_vectors = threading.Event()


class DataTransfer:
    """Carries out from_spark and to_spark."""

    def __init__(self, cluster: Requester, app: Application, secret: str, start_timeout_s: float) -> None:
        self._stores = Stores(cluster, secret, start_timeout_s)
        self._app = app
        self._keeper = BlockKeeper(self._stores)
        self._patches = ExitStack()

    def start(self) -> None:
        self._keeper.start()
        self._patches.callback(entry_points.stand_in(self.from_spark, self._blocks_to_spark))
        entry_points.install(_with_spark_types, self._patches)

    def stop(self) -> None:
        self._patches.close()
        self._keeper.close()

    def nodes_changed(self) -> None:
        self._keeper.wake()

    def from_spark(self, df: Any, vectors: str = "struct") -> Any:
        schemas.check_frame(df)
        dense_columns = _dense_columns(df, vectors)
        self._check_can_run()
        prefix = _new_prefix()
        with self._stores.in_use() as held:
            from . import jobs

            try:
                with self._app.described("hand a DataFrame to Ray"):
                    written = jobs.write_blocks(df, prefix, held, self._stores.secret, dense_columns)
                if not written:
                    return jobs.empty_dataset(df, dense_columns)
                return jobs.dataset_of(written, prefix, self._stores, self._keeper, dense_columns)
            except BaseException:
                self._keeper.delete(prefix)
                raise

    def to_spark(self, ds: Any, schema: Any = None) -> Any:
        self._check_can_run()
        with self._stores.busy():  # but no node is kept while the Dataset runs, which may take hours
            return self._run_to_spark(ds, schema)

    def _run_to_spark(self, ds: Any, schema: Any) -> Any:
        import ray.data
        from pyspark.sql import SparkSession

        from ..ray import blocks as ray_blocks

        if not isinstance(ds, ray.data.Dataset):
            raise ConfigError(f"to_spark needs a ray.data.Dataset, not {type(ds).__name__}")
        session = self._app.context
        if not is_connect(session):
            session = SparkSession.getActiveSession() or SparkSession.builder.getOrCreate()
        if schema is not None:
            schema = schemas.parse_schema(session, schema)
            schemas.arrow_schema(schema)  # refuses a wrong type before the Dataset runs
        refs = ray_blocks.blocks_of(ds)
        return self._frame_of(session, refs, schema, ray_blocks.known_schema(ds))

    def _blocks_to_spark(self, session: Any, refs: Iterable[Any], known_schema: Any) -> Any:
        self._check_can_run()
        return self._frame_of(session, list(refs), None, known_schema)

    def _frame_of(self, session: Any, refs: list[Any], schema: Any, known_schema: Any) -> Any:
        from .jobs import FrameBuilder, NodeLostError

        attempts_left = TO_SPARK_ATTEMPTS
        while True:
            attempts_left -= 1
            prefix = _new_prefix()
            builder = FrameBuilder(self._app, session, self._stores, prefix, refs)
            try:
                with self._stores.in_use() as held:
                    return builder.build(held, schema, known_schema)
            except NodeLostError:
                if not attempts_left:
                    raise
            finally:
                self._keeper.delete(prefix)

    def _check_can_run(self) -> None:
        schemas.require_libraries()
        schemas.require_arrow()
        self._stores.require_task_slot()


def _with_spark_types(read: entry_points.ParquetRead) -> Any:
    from ..ray import datasets, parquet

    ds = parquet.with_spark_types(read)
    return read.dataset if ds is None else datasets.keep_values(ds)


def _new_prefix() -> str:
    """Returns a name that no other transfer has, of this client or of another."""
    return secrets.token_hex(8)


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
