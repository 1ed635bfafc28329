"""The jobs of Spark and Ray that make up a transfer. The user's process submits them, and `tasks.py` is what they run.

From Spark: one `mapInArrow` writes two copies of each block, and a Ray task for each block loads it on a node that has
it. The rows are never computed again, since a query may be random, and its source may change.

To Spark: a Ray task for each block converts it into its node's store. Spark's tasks read those, and the executors keep
them (`driver/spark/copies.py`), so the DataFrame outlives the Ray cluster.
"""

import dataclasses
import itertools
import json
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import ray

from ...driver.spark import arrow as spark_arrow
from ...driver.spark import copies
from ...driver.spark.application import Application
from ...node import bundle
from ...node.block_store import Store
from ...wire import network
from ...wire.errors import ClusterError, ConfigError
from ..ray import blocks as ray_blocks
from ..ray import datasets
from ..values import conversion, nested, schemas
from . import tasks
from .stores import BlockKeeper, BlockSet, Stores
from .tasks import StagedBlock, WrittenBlock

_ONE_COPY = (
    "No other executor could take a second copy of the DataFrame, so it will not survive the loss of an executor. "
    "Their disks may be full: their logs tell."
)


def write_blocks(
    app: Application, df: Any, prefix: str, held: list[Store], stores: Stores, dense_columns: list[str]
) -> list[WrittenBlock]:
    """Runs the query, and returns its blocks in order."""
    if not df.columns:
        df = df.selectExpr(f"null as {conversion.PLACEHOLDER_COLUMN}")
    schema = schemas.arrow_schema(df.schema)
    # Spark's batches lack our marks, and Ray cannot pickle their field of voids without nulls.
    retyped = pa.schema([field for field in schema if schemas.is_ambiguous(field) and field.type != pa.null()])
    plain_stores = [dataclasses.asdict(store) for store in held]
    write = bundle.portable(
        "data.frames.tasks", "write_blocks", prefix, stores.secret, stores.key, plain_stores, retyped, dense_columns
    )
    rows = spark_arrow.collect_mapped(app, df, write, tasks.WRITTEN_BLOCK_SCHEMA)
    return [WrittenBlock(**json.loads(text)) for (text,) in rows]


def dataset_of(
    written: list[WrittenBlock], prefix: str, stores: Stores, keeper: BlockKeeper, dense_columns: list[str]
) -> Any:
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
        calls.append(
            ray_blocks.PlacedCall(place, (block.name, addresses, stores.secret, block.rows, vector_sizes, stores.key))
        )
    cores = {store.ray_node_id: store.cores for store in serving.values() if store.takes_blocks}
    refs = ray_blocks.run_all("load rows into Ray", tasks.load_block, calls, cores, max_retries=-1)
    blocks.object_ids = {ref.hex() for ref in refs}
    return datasets.keep_values(ray_blocks.dataset_of(refs, [call.node for call in calls], cores))


def empty_dataset(df: Any, dense_columns: list[str]) -> Any:
    table = conversion.convert(pa.table({}), schemas.arrow_schema(df.schema), fill_missing=True)
    sizes = {name: df.schema[name].metadata.get("ml_attr", {}).get("num_attrs", 1) for name in dense_columns}
    return datasets.keep_values(ray_blocks.dataset_of([ray.put(tasks.with_tensors(table, sizes))], [None], {}))


def _common_size(column: str, written: list[WrittenBlock]) -> int:
    sizes = {size for block in written for size in block.vector_sizes[column]}
    if nested.NULL_SIZE in sizes:
        raise ConfigError(f"Column {column!r} has a null, which a tensor cannot hold. Drop those rows, or fill them.")
    if len(sizes) > 1:
        raise ConfigError(
            f"Column {column!r} has vectors of {min(sizes)} and of {max(sizes)} elements, and a tensor has one size."
        )
    return int(sizes.pop())


class NodeLostError(ClusterError):
    """A store went away with blocks that Spark had not yet read. Ray can give them again."""


class FrameBuilder:
    """One attempt to bring blocks to Spark. `schema` is a StructType, or None to infer one.

    `holds_nodes` says that the nodes run in this application's executors. Only then does a store's executor id mean
    anything to it: every application counts its executors from 0.
    """

    def __init__(
        self, app: Application, holds_nodes: bool, session: Any, stores: Stores, prefix: str, refs: list[Any]
    ) -> None:
        self._app = app
        self._holds_nodes = holds_nodes
        self._session = session
        self._stores = stores
        self._prefix = prefix
        self._refs = refs

    def build(self, held: list[Store], schema: Any, known_schema: Any) -> Any:
        """`known_schema` is what Ray knows of the Dataset's columns, which counts only if no block has any."""
        everything = list(range(len(self._refs)))
        if schema is None:
            staged = self._stage(everything, held, None)
            schema = _inferred_schema(list(staged.values()), known_schema)
            target = schemas.arrow_schema(schema)
            differing = [index for index, block in staged.items() if block.rows and block.schema != target]
            staged.update(self._stage(differing, held, target))
        else:
            staged = self._stage(everything, held, schemas.arrow_schema(schema))
            _check_columns(list(staged.values()), schema)
        filled = {index: block for index, block in staged.items() if block.rows}
        if not schema.fields:
            return self._session.range(sum(block.rows for block in filled.values())).select()
        if not filled:
            return self._session.createDataFrame([], schema)
        return self._read(filled, schema)

    def _name(self, index: int) -> str:
        return f"{self._prefix}-{index}"

    def _stage(self, indexes: list[int], held: list[Store], schema: Any) -> dict[int, StagedBlock]:
        """Has each block written on the node that has it, or on another if that node's disk refuses it."""
        staged: dict[int, StagedBlock] = {}
        refusals: dict[str | None, str] = {}  # by Ray's id of the node
        willing = held
        while waiting := [index for index in indexes if index not in staged]:
            if not willing:
                raise ClusterError(tasks.no_room(refusals.values()))
            for index, result in zip(waiting, self._try_staging(waiting, willing, schema), strict=True):
                if isinstance(result, tasks.RefusedBlock):
                    refusals[result.ray_node_id] = result.reason
                else:
                    staged[index] = result
            others = [store for store in willing if store.ray_node_id not in refusals]
            willing = others if others != willing else []  # the rest are lost, so Ray has used a full one again
        return dict(sorted(staged.items()))

    def _try_staging(self, indexes: list[int], stores: list[Store], schema: Any) -> list[Any]:
        cores = {store.ray_node_id: store.cores for store in stores}
        places = ray_blocks.holders([self._refs[index] for index in indexes])
        calls = []
        for index, place in zip(indexes, places, strict=True):
            if place not in cores:  # a small block, or one on the driver or on a node that is leaving or full
                place = stores[index % len(stores)].ray_node_id
            calls.append(ray_blocks.PlacedCall(place, (self._name(index), self._refs[index], schema, self._stores.key)))
        return ray_blocks.get(ray_blocks.run_all("convert rows for Spark", tasks.stage_block, calls, cores))

    def _read(self, staged: dict[int, StagedBlock], schema: Any) -> Any:
        sources = self._sources(staged)
        nearby = {node: itertools.cycle(ids or [None]) for node, ids in self._executors_near(sources).items()}
        items = []
        for index, block in staged.items():
            store = sources[block.ray_node_id]
            text = json.dumps([self._name(index), store.address, store.folder, block.rows])
            items.append((text, next(nearby[block.ray_node_id])))
        read = bundle.portable("data.frames.tasks", "read_blocks", self._stores.secret, self._stores.key)
        with_nodes = {store.executor for store in sources.values() if store.executor}
        copies.await_peers(self._app, with_nodes if self._holds_nodes else None)
        have_arrow = self._holds_nodes and all(block.arrow_is_executors for block in staged.values())
        arrow_schema = schemas.arrow_schema(schema)
        hold = partial(spark_arrow.held_frame, self._app, self._session, items, read, schema, arrow_schema, have_arrow)
        try:
            frame, is_safe = self._app.run_watched("take a Dataset from Ray", hold)
        except Exception:
            self._sources(staged)
            raise
        if not is_safe:
            warnings.warn(_ONE_COPY, stacklevel=2)
        return frame

    def _executors_near(self, sources: dict[str | None, Store]) -> dict[str | None, Sequence[str | None]]:
        """Returns for each store the executors that can read it without the network."""
        if self._holds_nodes:
            return {node: [store.executor] for node, store in sources.items()}
        by_host = self._app.executors_by_host()
        near: dict[str | None, Sequence[str | None]] = {}
        for node, store in sources.items():
            ip, _ = network.split(store.address or ":0")
            near[node] = by_host.get(store.host) or by_host.get(ip, [])  # Spark knows a host by either
        return near

    def _sources(self, staged: dict[int, StagedBlock]) -> dict[str | None, Store]:
        """Returns the stores by Ray's id of their node. Raises NodeLostError if one with a block is gone."""
        serving = {store.ray_node_id: store for store in self._stores.all() if store.address}
        if any(block.ray_node_id not in serving for block in staged.values()):
            raise NodeLostError("Nodes were lost while they held rows for Spark. Call to_spark() again.")
        return serving


def _inferred_schema(staged: list[StagedBlock], known_schema: Any) -> Any:
    """Where a block has no row, or only nulls in a column, its types are guesses. They count if there is no other."""
    with_columns = [block for block in staged if block.rows] or [block for block in staged if block.schema.names]
    certain = {name for block in with_columns for name in block.schema.names if name not in block.null_columns}
    if with_columns:
        return schemas.spark_schema(_without_guesses(block, certain) for block in with_columns)
    if not isinstance(known_schema, pa.Schema) or not known_schema.names:
        raise ConfigError("The Dataset has no rows, so Ray has not learned its columns. Pass them as schema=.")
    no_rows = pa.Table.from_batches([], known_schema)
    return schemas.spark_schema([conversion.to_spark_types(no_rows).schema])


def _without_guesses(block: StagedBlock, certain: set[str]) -> Any:
    """Merging takes a field's metadata from the first block, so that stays."""
    guessed = certain.intersection(block.null_columns)
    return pa.schema([field.with_type(pa.null()) if field.name in guessed else field for field in block.schema])


def _check_columns(staged: list[StagedBlock], schema: Any) -> None:
    """Blocks may differ, but a column that none has is a mistake in the schema."""
    present = {name for block in staged if block.rows for name in block.source_columns}
    for name in schema.names:
        if present and name not in present:
            raise ConfigError(f"Column {name!r} of the schema is missing. The Dataset has {sorted(present)}.")
