"""What tasks do in a transfer. Spark's write blocks and Ray's load them, or Ray's stage blocks and Spark's read them.

A block is a file in Arrow's stream format, in a node's block store. A task that can use the store's folder does so, and
any other calls the store. Spark's tasks may be another application's: on a host without a node, or of another account.
With a `key`, a block is encrypted (`sealing.py`).

In a Spark task the package is loaded under another name, so arguments and results are plain values. Such a task may
lack Ray, and loading a block needs no conversion, so each function imports what is slow to import by itself.
"""

import io
import itertools
import json
import mmap
import os
import shutil
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, BinaryIO

import pyarrow as pa

from ...node import block_store
from ...node.block_store import BlockStore, Store, explain
from ...node.linux import node_dir
from ...wire import network
from ...wire.errors import ClusterError
from ...wire.immutable import immutable
from ...wire.stream import CHUNK_BYTES
from ..values import schemas
from . import sealing

MAX_BLOCK_BYTES = 64 * 2**20
MIN_BLOCKS_PER_OBJECT_STORE = 8
WRITTEN_BLOCK_SCHEMA = "json string"
_DOUBLE_BYTES = 8
SPARK_BATCH_BYTES = 4 * 2**20  # what Spark's JVM decodes at a time
SEARCH_TIMEOUT_S = 15.0  # for a block whose node may be restarting
SEARCH_PAUSE_S = 0.5


# Spark's tasks.


@immutable
class WrittenBlock:
    name: str
    node_ids: list[str]
    rows: int
    vector_sizes: dict[str, list[int]]  # by column: the least and the greatest so far


def write_blocks(
    archive: bytes,
    prefix: str,
    secret: str,
    key: bytes | None,
    plain_stores: list[dict[str, Any]],
    retyped: Any,
    dense_columns: list[str],
    batches: Iterable[Any],
) -> Iterator[Any]:
    """Yields where each block went. Spark keeps that from one attempt only, so a retry adds no rows.

    `retyped` is a schema of the columns that Ray gets with other types than Spark sends.
    """
    from pyspark import TaskContext

    from ..values import conversion

    schemas.require_arrow()
    task = TaskContext.get()
    stores = [Store(**plain) for plain in plain_stores]
    writer = _BlockWriter(stores, secret, task.partitionId() + task.attemptNumber(), key)
    smallest_store_bytes = min(store.object_store_bytes for store in stores)
    cutter = _BlockCutter(min(MAX_BLOCK_BYTES, smallest_store_bytes // MIN_BLOCKS_PER_OBJECT_STORE), dense_columns)
    retyped_batches = (
        conversion.retype(conversion.with_known_zones(batch), retyped) for batch in batches if len(batch)
    )
    for index, block in itertools.groupby(cutter.cut(retyped_batches), key=lambda piece: piece[0]):
        name = f"{prefix}-{task.taskAttemptId()}-{index}"
        holders, rows = writer.write(name, (batch for _, batch in block))
        written = WrittenBlock(name, [store.node_id for store in holders], rows, cutter.vector_sizes)
        yield _batch_of_text(json.dumps(vars(written)))


def _batch_of_text(text: str) -> Any:
    """`pa.array` would import pandas, which takes longer than most tasks."""
    data = text.encode()
    buffers = [None, pa.py_buffer(struct.pack("=ii", 0, len(data))), pa.py_buffer(data)]
    return pa.RecordBatch.from_arrays([pa.Array.from_buffers(pa.string(), 1, buffers)], ["json"])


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
            from ..values import nested

            sizes = nested.vector_sizes(batch.column(name))
            extremes = [*seen, int(sizes.min()), int(sizes.max())]
            self.vector_sizes[name] = [min(extremes), max(extremes)]
            row_bytes += max(0, *extremes) * _DOUBLE_BYTES
        return row_bytes


class _BlockWriter:
    """Writes each block to a store on this host if there is one, and a copy to another. A full one is left out."""

    def __init__(self, stores: list[Store], secret: str, turn: int, key: bytes | None = None) -> None:
        self._stores = stores  # those that have not failed in this task
        self._failures: list[str] = []
        self._secret = secret
        self._turn = turn
        self._key = key

    def write(self, name: str, batches: Iterator[Any]) -> tuple[list[Store], int]:
        """Returns the stores that have the block, and its number of rows."""
        self._turn += 1
        here = [store for store in self._stores if store.host == network.host_name()]
        visible = [store for store in here if _is_own_folder(store.folder)]
        if not visible:
            sink = pa.BufferOutputStream()
            rows = _write_batches(sink, batches, self._key)
            return self._send(name, memoryview(sink.getvalue()).cast("B"), [], here), rows
        first = visible[self._turn % len(visible)]
        path = os.path.join(first.folder, name)
        rows, data, refusal = _write_file_or_buffer(path, batches, self._key)
        if refusal:
            self._give_up(first, explain(path, refusal))
        return self._send(name, data, [] if refusal else [first], here), rows

    def _give_up(self, store: Store, reason: str) -> None:
        self._stores.remove(store)
        self._failures.append(f"{store.host}: {reason}")

    def _send(self, name: str, data: memoryview, holders: list[Store], here: list[Store]) -> list[Store]:
        while len(holders) < block_store.COPIES:
            nearby = [store for store in here if store in self._stores and not holders]
            target = block_store.next_copy(holders, nearby or self._stores, self._turn)
            if target is None or target.address is None:
                break
            try:
                BlockStore(target.address, self._secret).put(name, data)
                holders.append(target)
            except OSError as error:
                self._give_up(target, str(error))
        if not holders:
            raise OSError(no_room(self._failures))
        return holders


def _is_own_folder(folder: str) -> bool:
    """The right to write is not enough: root has it, and the node might not be able to read root's files."""
    try:
        return os.stat(folder).st_uid == os.geteuid() and os.access(folder, os.W_OK)
    except OSError:
        return False


def read_blocks(archive: bytes, secret: str, key: bytes | None, blocks: Iterable[str]) -> Iterator[Any]:
    """Each block is JSON: its name, its store's address and folder, and its number of rows."""
    for name, address, folder, rows in map(json.loads, blocks):
        try:
            table = read_file(os.path.join(folder, name), rows, key)
        except OSError:
            table = _read_remote(BlockStore(address, secret), name, rows, key)
        yield from table.to_batches()


# Ray's tasks.


@immutable
class StagedBlock:
    """A block of a Dataset that waits in a store for Spark."""

    ray_node_id: str
    rows: int
    source_columns: list[str]
    schema: Any  # as it was written
    null_columns: list[str]
    arrow_is_executors: bool = False  # and not a copy of the driver's


@immutable
class RefusedBlock:
    """A node's disk did not take a block."""

    ray_node_id: str
    reason: str


def _own_path(name: str) -> str:
    return os.path.join(block_store.folder_in(os.environ[node_dir.MARKER]), name)


def load_block(
    name: str, addresses: list[str], secret: str, rows: int, vector_sizes: dict[str, int], key: bytes | None = None
) -> Any:
    """Returns one chunk, because Ray pickles every chunk of every column each time that it passes a table on."""
    return with_tensors(_find(name, addresses, secret, rows, key).combine_chunks(), vector_sizes)


def _find(name: str, first_addresses: list[str], secret: str, rows: int, key: bytes | None) -> Any:
    """Ray runs the task again when it has lost the object. By then the block may lie in other stores."""
    with suppress(OSError):
        return read_file(_own_path(name), rows, key)
    from ...node.ray import gcs

    deadline = time.monotonic() + SEARCH_TIMEOUT_S
    while True:
        is_last_round = time.monotonic() > deadline
        published = gcs.read_membership()
        current = published.block_stores if published else first_addresses
        for address in sorted(current, key=lambda address: address not in first_addresses):
            with suppress(OSError):
                return _read_remote(BlockStore(address, secret), name, rows, key)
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

        from ..values import nested

        elements = nested.vectors_to_lists(table.column(name).combine_chunks()).flatten().to_numpy()
        tensors = ArrowTensorArray.from_numpy(elements.reshape(len(table), size))
        table = table.set_column(table.schema.get_field_index(name), name, tensors)
    return table


def stage_block(name: str, block: Any, schema: Any, key: bytes | None = None) -> StagedBlock | RefusedBlock:
    """Writes a block of Arrow or pandas to this node's store: in this schema, or else in the nearest one of Spark."""
    schemas.require_arrow()
    import ray

    from ...node.depot import is_in_a_depot
    from ..values import conversion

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
            _write_file(_own_path(name), table.to_batches(batch_rows), key)
        except OSError as error:
            return RefusedBlock(ray_node_id, f"{network.host_name()}: {explain(_own_path(name), error)}")
    null_columns = [name for name in table.schema.names if table[name].null_count == rows]
    return StagedBlock(ray_node_id, rows, source_columns, table.schema, null_columns, not is_in_a_depot(pa.__file__))


def describe_spill_folder() -> str:
    return f"{network.host_name()}: {os.path.realpath(os.path.join(os.environ[node_dir.MARKER], 'spill'))}"


def _as_arrow(block: Any) -> Any:
    if isinstance(block, pa.Table):
        return block
    from ray.data.block import BlockAccessor

    return BlockAccessor.for_block(block).to_arrow()


# A block's file.


def _write_batches(sink: Any, batches: Iterable[Any], key: bytes | None = None) -> int:
    """Writes one batch or more, and returns the number of rows."""
    if key:
        sealed = sealing.SealingWriter(sink, key)
        rows = _write_batches(sealed, batches)
        sealed.finish()
        return rows
    batches = iter(batches)
    first = next(batches)
    rows = len(first)
    with pa.ipc.new_stream(sink, first.schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)
            rows += len(batch)
    return rows


def _write_file(path: str, batches: Iterable[Any], key: bytes | None = None) -> int:
    with block_store.storing(path) as file:
        return _write_batches(file, batches, key)


def _write_file_or_buffer(
    path: str, batches: Iterable[Any], key: bytes | None = None
) -> tuple[int, memoryview, OSError | None]:
    """Writes batches that can be had only once. Returns their rows, the block, and why it has no file, if so."""
    with closing(_Draft(path)) as draft:
        buffered = io.BufferedWriter(draft, CHUNK_BYTES)
        rows = _write_batches(buffered, batches, key)
        buffered.flush()
        return rows, draft.finish(), draft.refusal


class _Draft(io.RawIOBase):
    """A block's file that moves to memory when the disk refuses it. Keeping each block in memory would slow all."""

    def __init__(self, path: str) -> None:
        self.refusal: OSError | None = None
        self._path = path
        self._partial = block_store.partial_path(path)
        self._sink: BinaryIO
        try:
            self._sink = open(self._partial, "w+b", buffering=0)
        except OSError as error:
            self._sink = io.BytesIO()
            self.refusal = error

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        try:
            return self._sink.write(data)
        except OSError as error:
            self._move_to_memory(error)
            return self._sink.write(data)

    def finish(self) -> memoryview:
        """Gives the file its name, and returns the block."""
        if not self.refusal:
            try:
                os.replace(self._partial, self._path)
            except OSError as error:
                self._move_to_memory(error)
        if isinstance(self._sink, io.BytesIO):
            return memoryview(self._sink.getvalue())
        return memoryview(mmap.mmap(self._sink.fileno(), 0, prot=mmap.PROT_READ))

    def close(self) -> None:
        super().close()
        self._discard()

    def _move_to_memory(self, refusal: OSError) -> None:
        self._sink.seek(0)
        memory = io.BytesIO()
        shutil.copyfileobj(self._sink, memory)
        self._discard()
        self._sink = memory
        self.refusal = refusal

    def _discard(self) -> None:
        self._sink.close()
        with suppress(OSError):
            os.unlink(self._partial)


def no_room(reasons: Iterable[str]) -> str:
    """Returns the error for a block that every node has refused. Each reason begins with its host."""
    return (
        f"No node of Ray could store the rows ({'; '.join(reasons)}). "
        "If a disk is full, free some space there, or move Spark's local dirs to a larger one."
    )


def read_file(path: str, rows: int, key: bytes | None = None) -> Any:
    return _read_table(pa.memory_map(path).read_buffer(), rows, key)


def _read_remote(store: BlockStore, name: str, rows: int, key: bytes | None) -> Any:
    return _read_table(pa.py_buffer(store.get(name)), rows, key)


def _read_table(block: Any, rows: int, key: bytes | None) -> Any:
    """Raises OSError for a copy that is cut short, so that the caller tries another."""
    try:
        table = pa.ipc.open_stream(sealing.unseal(block, key) if key else block).read_all()
    except pa.ArrowInvalid as error:
        raise OSError(f"the block is damaged: {error}") from None
    if len(table) != rows:
        raise OSError(f"the block has {len(table)} of its {rows} rows")
    return table
