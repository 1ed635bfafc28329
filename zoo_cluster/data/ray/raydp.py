"""Lets `ray.data.from_spark` and `Dataset.to_spark` work without RayDP.

Each imports `raydp` when it is called, and uses one function of it. A stand-in for that module gives them ours.
So Ray Data itself is neither changed nor imported, which would take a second of the start.
"""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from ...node.ray import patches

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
