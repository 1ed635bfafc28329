"""What Spark's tasks do in a transfer: write blocks to the stores, or read them. A block is an Arrow stream.

A task that can see a store's folder uses the files there. Any other calls the store.
The package may be loaded under another name here, so arguments and results are plain values.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from ..node.block_store import BlockStore, explain
from ..wire import network
from . import arrow_version, block_io, conversion, placement, zones
from .placement import Store

MAX_BLOCK_BYTES = 64 * 2**20
MIN_BLOCKS_PER_OBJECT_STORE = 8
WRITTEN_BLOCK_SCHEMA = "name string, node_ids array<string>, rows long, vector_sizes string"
_DOUBLE_BYTES = 8


def write_blocks(
    archive: bytes,
    prefix: str,
    secret: str,
    plain_stores: list[dict[str, Any]],
    retyped: Any,
    dense_columns: list[str],
    batches: Iterable[Any],
) -> Iterator[Any]:
    """Yields where each block went. Spark keeps that from one attempt only, so a retry adds no rows.

    `retyped` is a schema of the columns that Ray gets with other types than Spark sends.
    """
    from pyspark import TaskContext

    arrow_version.require_arrow()
    task = TaskContext.get()
    stores = [Store(**plain) for plain in plain_stores]
    writer = _BlockWriter(stores, secret, task.partitionId() + task.attemptNumber())
    smallest_store_bytes = min(store.object_store_bytes for store in stores)
    cutter = _BlockCutter(min(MAX_BLOCK_BYTES, smallest_store_bytes // MIN_BLOCKS_PER_OBJECT_STORE), dense_columns)
    retyped_batches = (conversion.retype(zones.with_known_zones(batch), retyped) for batch in batches if len(batch))
    for index, block in itertools.groupby(cutter.cut(retyped_batches), key=lambda piece: piece[0]):
        name = f"{prefix}-{task.taskAttemptId()}-{index}"
        holders, rows = writer.write(name, (batch for _, batch in block))
        written = {
            "name": name,
            "node_ids": [store.node_id for store in holders],
            "rows": rows,
            "vector_sizes": json.dumps(cutter.vector_sizes),
        }
        yield pa.RecordBatch.from_pylist([written])


class _BlockCutter:
    """Numbers batches by the block that they belong to, and splits those that are larger than a block.

    Sparse vectors are stored as they are, but count with the size that they will have in Ray.
    """

    def __init__(self, block_bytes: int, dense_columns: list[str]) -> None:
        self._block_bytes = block_bytes
        self.vector_sizes: dict[str, list[int]] = {name: [] for name in dense_columns}  # the least and the greatest

    def cut(self, batches: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        index = 0
        filled_bytes = 0.0
        for batch in batches:
            row_bytes = max(1.0, batch.get_total_buffer_size() / len(batch)) + self._dense_row_bytes(batch)
            step = max(1, int(self._block_bytes / row_bytes))
            for start in range(0, len(batch), step):
                piece = batch.slice(start, step)
                if filled_bytes and filled_bytes + len(piece) * row_bytes > self._block_bytes:
                    index += 1
                    filled_bytes = 0
                filled_bytes += len(piece) * row_bytes
                yield index, piece

    def _dense_row_bytes(self, batch: Any) -> int:
        row_bytes = 0
        for name, seen in self.vector_sizes.items():
            from . import vectors

            sizes = vectors.vector_sizes(batch.column(name))
            extremes = [*seen, int(sizes.min()), int(sizes.max())]
            self.vector_sizes[name] = [min(extremes), max(extremes)]
            row_bytes += max(0, *extremes) * _DOUBLE_BYTES
        return row_bytes


class _BlockWriter:
    """Writes each block to a store on this host if there is one, and a copy to another. A full one is left out."""

    def __init__(self, stores: list[Store], secret: str, turn: int) -> None:
        self._stores = stores  # those that have not failed in this task
        self._failures: list[str] = []
        self._secret = secret
        self._turn = turn

    def write(self, name: str, batches: Iterator[Any]) -> tuple[list[Store], int]:
        """Returns the stores that have the block, and its number of rows."""
        self._turn += 1
        here = [store for store in self._stores if store.host == network.host_name()]
        visible = [store for store in here if os.access(store.folder, os.W_OK)]
        if not visible:
            sink = pa.BufferOutputStream()
            rows = block_io.write(sink, batches)
            return self._send(name, memoryview(sink.getvalue()).cast("B"), [], here), rows
        first = visible[self._turn % len(visible)]
        path = os.path.join(first.folder, name)
        rows, data, refusal = block_io.write_file_or_buffer(path, batches)
        if refusal:
            self._give_up(first, explain(path, refusal))
        return self._send(name, data, [] if refusal else [first], here), rows

    def _give_up(self, store: Store, reason: str) -> None:
        self._stores.remove(store)
        self._failures.append(f"{store.host}: {reason}")

    def _send(self, name: str, data: memoryview, holders: list[Store], here: list[Store]) -> list[Store]:
        while len(holders) < placement.COPIES:
            nearby = [store for store in here if store in self._stores and not holders]
            target = placement.next_copy(holders, nearby or self._stores, self._turn)
            if target is None or target.address is None:
                break
            try:
                BlockStore(target.address, self._secret).put(name, data)
                holders.append(target)
            except OSError as error:
                self._give_up(target, str(error))
        if not holders:
            raise OSError(block_io.no_room(self._failures))
        return holders


def read_blocks(archive: bytes, secret: str, blocks: Iterable[str]) -> Iterator[Any]:
    """Each block is JSON: its name, its store's address and folder, and its number of rows."""
    for name, address, folder, rows in map(json.loads, blocks):
        try:
            table = block_io.read_file(os.path.join(folder, name), rows)
        except OSError:
            table = block_io.read_remote(BlockStore(address, secret), name, rows)
        yield from table.to_batches()
