"""What Ray's tasks do in a transfer: read blocks from the stores, or write them."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray

from ..node import block_store
from ..node.linux import node_dir
from ..node.ray import gcs
from ..wire import network
from ..wire.errors import ClusterError
from . import arrow_version, block_io

SPARK_BATCH_BYTES = 4 * 2**20  # what Spark's JVM decodes at a time
SEARCH_TIMEOUT_S = 15.0  # for a block whose node may be restarting
SEARCH_PAUSE_S = 0.5


@dataclass(frozen=True)
class StagedBlock:
    """A block of a Dataset that waits in a store for Spark."""

    ray_node_id: str
    rows: int
    source_columns: list[str]
    schema: Any  # as it was written
    null_columns: list[str]


@dataclass(frozen=True)
class Refusal:
    """A node's disk did not take a block."""

    ray_node_id: str
    reason: str


def _own_path(name: str) -> str:
    return os.path.join(block_store.folder_in(os.environ[node_dir.MARKER]), name)


def load_block(name: str, addresses: list[str], secret: str, rows: int, vector_sizes: dict[str, int]) -> Any:
    """Returns one chunk, because Ray pickles every chunk of every column each time that it passes a table on."""
    return with_tensors(_find(name, addresses, secret, rows).combine_chunks(), vector_sizes)


def _find(name: str, first_addresses: list[str], secret: str, rows: int) -> Any:
    """Ray runs the task again when it has lost the object. By then the block may lie in other stores."""
    with suppress(OSError):
        return block_io.read_file(_own_path(name), rows)
    deadline = time.monotonic() + SEARCH_TIMEOUT_S
    while True:
        is_last_round = time.monotonic() > deadline
        published = gcs.read_membership()
        current = published.block_stores if published else first_addresses
        for address in sorted(current, key=lambda address: address not in first_addresses):
            with suppress(OSError):
                return block_io.read_remote(block_store.BlockStore(address, secret), name, rows)
        if is_last_round:
            raise ClusterError(
                f"{rows} rows from Spark were lost: no node that had a copy is left "
                f"(they were first at {' and '.join(first_addresses)}). Call from_spark() again."
            )
        time.sleep(SEARCH_PAUSE_S)


def with_tensors(table: Any, vector_sizes: dict[str, int]) -> Any:
    """Returns the table with these columns of ML vectors as Ray's tensors."""
    for name, size in vector_sizes.items():
        from ray.data.extensions import ArrowTensorArray

        from . import vectors

        elements = vectors.vectors_to_lists(table.column(name).combine_chunks()).flatten().to_numpy()
        tensors = ArrowTensorArray.from_numpy(elements.reshape(len(table), size))
        table = table.set_column(table.schema.get_field_index(name), name, tensors)
    return table


def stage_block(name: str, block: Any, schema: Any) -> StagedBlock | Refusal:
    """Writes a block of Arrow or pandas to this node's store: in this schema, or else in the nearest one of Spark."""
    arrow_version.require_arrow()
    from . import conversion

    table = _as_arrow(block)
    source_columns = table.schema.names
    rows = len(table)
    batch_rows = max(1, rows * SPARK_BATCH_BYTES // max(SPARK_BATCH_BYTES, table.get_total_buffer_size()))
    # In pieces, since Spark's types have offsets of 32 bits and a whole block may need more.
    table = pa.Table.from_batches(table.to_batches(batch_rows), table.schema)
    if schema is None:
        table = conversion.to_spark_types(table)
    elif rows:
        table = conversion.convert(table, schema, fill_missing=True)
    ray_node_id = ray.get_runtime_context().get_node_id()
    if rows and table.num_columns:
        try:
            block_io.write_file(_own_path(name), table.to_batches(batch_rows))
        except OSError as error:
            return Refusal(ray_node_id, f"{network.host_name()}: {block_store.explain(_own_path(name), error)}")
    null_columns = [name for name in table.schema.names if table[name].null_count == rows]
    return StagedBlock(ray_node_id, rows, source_columns, table.schema, null_columns)


def _as_arrow(block: Any) -> Any:
    if isinstance(block, pa.Table):
        return block
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(block).to_arrow()
