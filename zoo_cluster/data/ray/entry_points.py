"""Leads three of Ray Data's own calls to us, in the user's process, for as long as it has a cluster.

- `ray.data.read_parquet`, so that Spark's files keep their types.
- `ray.data.from_spark` and `Dataset.to_spark`, which need RayDP. Each imports `raydp` when it is called, and uses one
  function of it, so a stand-in for that module is enough.

Ray Data is not imported here, which would take a second of the start.
"""

import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any

from ...driver.ray.driver import replaced
from ...node.ray import patches
from ...node.ray.import_hook import after_import

_RAYDP = "raydp"


def adapt_parquet_reads(undo: ExitStack) -> None:
    """The functions below `read_parquet` are wrapped, so it also holds for a name that was imported before."""

    def read_and_adapt(plain: Callable[..., Any], datasource: Any, **options: Any) -> Any:
        if type(datasource).__name__ not in ("ParquetDatasource", "ParquetDatasourceV2") or options.get("block_udf"):
            return plain(datasource, **options)
        from . import datasets, parquet

        read = parquet.ParquetRead(datasource, functools.partial(plain, datasource, **options))
        with_types = parquet.with_spark_types(read)
        return read.dataset if with_types is None else datasets.keep_values(with_types)

    def wrap(data: ModuleType) -> None:
        if not patches.SPARK_PARQUET.available():
            return
        for name in ("read_datasource", "_read_datasource_v2"):
            if plain := getattr(data.read_api, name, None):
                undo.enter_context(replaced(data.read_api, name, functools.partial(read_and_adapt, plain)))

    after_import("ray.data", wrap, undo)


def stand_in_for_raydp(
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

    module: Any = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_RAYDP, None))
    module.__doc__ = "zoo_cluster's stand-in for RayDP, while a cluster runs."
    module.spark = SimpleNamespace(spark_dataframe_to_ray_dataset=to_dataset, ray_dataset_to_spark_dataframe=to_frame)
    earlier = sys.modules.get(_RAYDP)
    sys.modules[_RAYDP] = module

    def undo() -> None:
        if sys.modules.get(_RAYDP) is not module:
            return
        del sys.modules[_RAYDP]
        if earlier is not None:
            sys.modules[_RAYDP] = earlier

    return undo
