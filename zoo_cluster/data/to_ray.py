"""A DataFrame becomes a Dataset: Spark's tasks write two copies of each block, and Ray's tasks read one.

The rows are never computed again, since a query may be random, and its source may change.
"""

import dataclasses
import json
from typing import Any

import pyarrow as pa
import ray

from ..driver.spark import arrow as spark_arrow
from ..node import bundle
from ..wire.errors import ConfigError
from . import conversion, datasets, ray_tasks, schemas, spark_tasks, vectors
from .keeper import BlockKeeper, BlockSet
from .placement import Store
from .ray import blocks as ray_blocks
from .stores import Stores


def write_blocks(df: Any, prefix: str, stores: list[Store], secret: str, dense_columns: list[str]) -> list[Any]:
    """Runs the query, and returns a row of `spark_tasks.WRITTEN_BLOCK_SCHEMA` for each block, in order."""
    if not df.columns:
        df = df.selectExpr(f"null as {conversion.PLACEHOLDER_COLUMN}")
    schema = schemas.arrow_schema(df.schema)
    # Spark's batches lack our marks, and Ray cannot pickle their field of voids without nulls.
    retyped = pa.schema([field for field in schema if schemas.is_ambiguous(field) and field.type != pa.null()])
    plain_stores = [dataclasses.asdict(store) for store in stores]
    write = bundle.portable("data.spark_tasks", "write_blocks", prefix, secret, plain_stores, retyped, dense_columns)
    return spark_arrow.collect_mapped(df, write, spark_tasks.WRITTEN_BLOCK_SCHEMA)


def dataset_of(written: list[Any], prefix: str, stores: Stores, keeper: BlockKeeper, dense_columns: list[str]) -> Any:
    """Hands the blocks to the keeper, and has Ray read each on a node that has it."""
    vector_sizes = {name: _common_size(name, written) for name in dense_columns}
    blocks = BlockSet({block.name: list(block.node_ids) for block in written})
    keeper.keep(prefix, blocks)
    serving = {store.node_id: store for store in stores.all() if store.address}
    calls = []
    for block in written:
        holders = [serving[node_id] for node_id in blocks.holders[block.name] if node_id in serving]
        addresses = [store.address for store in holders]
        place = next((store.ray_node_id for store in holders if store.is_lasting), None)
        calls.append(ray_blocks.Call(place, (block.name, addresses, stores.secret, block.rows, vector_sizes)))
    cores = {store.ray_node_id: store.cores for store in serving.values() if store.takes_blocks}
    refs = ray_blocks.run_all(ray_tasks.load_block, calls, cores, max_retries=-1)
    blocks.object_ids = {ref.hex() for ref in refs}
    return datasets.keep_values(ray_blocks.dataset_of(refs, [call.node for call in calls], cores))


def empty_dataset(df: Any, dense_columns: list[str]) -> Any:
    table = conversion.convert(pa.table({}), schemas.arrow_schema(df.schema), fill_missing=True)
    sizes = {name: df.schema[name].metadata.get("ml_attr", {}).get("num_attrs", 1) for name in dense_columns}
    return datasets.keep_values(ray_blocks.dataset_of([ray.put(ray_tasks.with_tensors(table, sizes))], [None], {}))


def _common_size(column: str, written: list[Any]) -> int:
    sizes = {size for block in written for size in json.loads(block.vector_sizes)[column]}
    if vectors.NULL_SIZE in sizes:
        raise ConfigError(f"Column {column!r} has a null, which a tensor cannot hold. Drop those rows, or fill them.")
    if len(sizes) > 1:
        raise ConfigError(
            f"Column {column!r} has vectors of {min(sizes)} and of {max(sizes)} elements, and a tensor has one size."
        )
    return int(sizes.pop())
