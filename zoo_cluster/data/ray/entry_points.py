"""Shows each `ray.data.read_parquet` of the driver to a function of ours, which may return another Dataset."""

import dataclasses
import functools
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any

from ...driver.ray.driver import replaced
from ...node.ray import patches
from ...node.ray.import_hook import after_import


class ParquetRead:
    """One call. Ray has two readers: the first can be told nothing more, and the second can be told the types."""

    def __init__(self, source: Any, read: Callable[..., Any]) -> None:
        self._source = source
        self._read = read
        self.dataset = read()
        self.takes_types = hasattr(source, "_user_schema")
        self.takes_null_keys = self.takes_types and hasattr(source._partitioning, "null_fallback")

    def schema(self) -> Any:
        """Returns what Ray has found in the files, or None if the user has chosen the types."""
        if getattr(self._source, "_user_schema", None) is not None:
            return None
        return getattr(self.dataset.schema(fetch_if_missing=False), "base_schema", None)

    def keyed_folders(self) -> list[str]:
        """Returns the files' folders, if their names hold keys that the user has given no type."""
        import pyarrow.fs

        partitioning = self._source._partitioning
        if partitioning is None or partitioning.style != "hive" or partitioning.field_types:
            return []
        if not self.takes_types:
            return [os.path.dirname(path) for path in self.dataset.input_files()]
        filesystem = self._source.filesystem
        found = filesystem.get_file_info(self._source.paths)
        for folder in [info for info in found if info.type == pyarrow.fs.FileType.Directory]:
            found += filesystem.get_file_info(pyarrow.fs.FileSelector(folder.path, recursive=True))
        return [os.path.dirname(info.path) for info in found if info.is_file]

    def with_types(self, schema: Any, null_key: str) -> Any:
        """Reads again. Unlike a later step, this keeps Ray's pushdown of columns and filters."""
        source = self._source
        source._user_schema = schema
        # In nanoseconds, Spark's timestamps before 1677 and after 2262 would wrap around.
        source._parquet_format_kwargs = {"coerce_int96_timestamp_unit": "us", **source._parquet_format_kwargs}
        if self.takes_null_keys and source._partitioning.null_fallback is None:
            source._partitioning = dataclasses.replace(source._partitioning, null_fallback=null_key)
        return self._read()


def install(adapt: Callable[[ParquetRead], Any], undo: ExitStack) -> None:
    """The functions below `read_parquet` are wrapped, so it also holds for a name that was imported before."""

    def read_and_adapt(plain: Callable[..., Any], datasource: Any, **options: Any) -> Any:
        if type(datasource).__name__ not in ("ParquetDatasource", "ParquetDatasourceV2") or options.get("block_udf"):
            return plain(datasource, **options)
        return adapt(ParquetRead(datasource, functools.partial(plain, datasource, **options)))

    def wrap(data: ModuleType) -> None:
        if not patches.SPARK_PARQUET.available():
            return
        for name in ("read_datasource", "_read_datasource_v2"):
            if plain := getattr(data.read_api, name, None):
                undo.enter_context(replaced(data.read_api, name, functools.partial(read_and_adapt, plain)))

    after_import("ray.data", wrap, undo)


# Lets `ray.data.from_spark` and `Dataset.to_spark` work without RayDP.
#
# Each imports `raydp` when it is called, and uses one function of it. A stand-in for that module gives them ours.
# So Ray Data itself is neither changed nor imported, which would take a second of the start.


_MODULE = "raydp"


def stand_in(
    from_spark: Callable[[Any], Any], blocks_to_spark: Callable[[Any, Iterable[Any], Any], Any]
) -> Callable[[], None]:
    """Returns how to undo it. `blocks_to_spark` takes a SparkSession, references to blocks, and their schema."""
    if not patches.RAYDP_STAND_IN.available():
        return lambda: None

    def to_dataset(df: Any, parallelism: int | None = None) -> Any:
        if parallelism is not None and parallelism > 0:
            df = df.repartition(parallelism)
        return from_spark(df)

    def to_frame(session: Any, schema: Any, blocks: Iterable[Any]) -> Any:
        return blocks_to_spark(session, blocks, schema)

    module: Any = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_MODULE, None))
    module.__doc__ = "zoo_cluster's stand-in for RayDP, while a cluster runs."
    module.spark = SimpleNamespace(spark_dataframe_to_ray_dataset=to_dataset, ray_dataset_to_spark_dataframe=to_frame)
    earlier = sys.modules.get(_MODULE)
    sys.modules[_MODULE] = module

    def undo() -> None:
        if sys.modules.get(_MODULE) is not module:
            return
        del sys.modules[_MODULE]
        if earlier is not None:
            sys.modules[_MODULE] = earlier

    return undo
