"""The two ends of a block of rows: in a Spark task and in a Ray task. Between them it is Arrow's stream format."""

import json
import os
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ..model.errors import ClusterError
from ..system import blobs, home
from . import ray_gcs

BLOCK = 64 * 2**20
SEARCH = 15.0  # for a block whose node may be restarting


def _encode(schema: Any, batches: Iterable[Any]) -> memoryview:
    batches, counter = list(batches), pa.MockOutputStream()

    def write(sink: Any) -> None:
        with pa.ipc.new_stream(sink, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    write(counter)  # a buffer that grows would copy the data again and again
    buffer = pa.allocate_buffer(counter.size())
    write(pa.FixedSizeBufferWriter(buffer))
    return memoryview(buffer).cast("B")


def _decode(data: Any) -> Any:
    return pa.ipc.open_stream(data).read_all()


def _own_path(name: str) -> str:
    return os.path.join(os.environ[home.MARKER], "spill", "blocks", name)


def spark_to_shelf(
    archive: bytes, prefix: str, secret: str, shelves: list[tuple[str, str, int]], batches: Iterable[Any]
) -> Iterator[Any]:
    """Yields where each block went. Spark keeps that from one attempt only, so a retry adds no rows.

    A shelf is its host, its address and the size of its node's object store.
    """
    from pyspark import TaskContext

    task = TaskContext.get()
    near = [shelf for shelf in shelves if shelf[0] == socket.gethostname()] or shelves
    _, address, store = near[(task.partitionId() + task.attemptNumber()) % len(near)]
    for index, block in enumerate(_grouped(batches, min(BLOCK, store // 8))):
        name = f"{prefix}-{task.taskAttemptId()}-{index}"
        blobs.Shelf(address, secret).put(name, _encode(block[0].schema, block))
        yield pa.RecordBatch.from_pydict({"name": [name], "shelf": [address], "rows": [sum(map(len, block))]})


def _grouped(batches: Iterable[Any], limit: int) -> Iterator[list[Any]]:
    block, size = [], 0
    for batch in filter(len, batches):
        block.append(batch)
        if (size := size + batch.nbytes) >= limit:
            yield block
            block, size = [], 0
    if block:
        yield block


def shelf_to_ray(name: str, address: str, secret: str, rows: int) -> Any:
    """Ray runs this again when it has lost the object. By then the block may lie on another shelf."""

    deadline, addresses = time.monotonic() + SEARCH, [address]
    with suppress(OSError):
        return _whole(_decode(pa.memory_map(_own_path(name))), rows)
    while time.monotonic() < deadline:
        for place in addresses:
            with suppress(OSError):
                return _whole(_decode(pa.py_buffer(blobs.Shelf(place, secret).get(name))), rows)
        time.sleep(0.5 * (addresses != [address]))
        addresses = (ray_gcs.read_membership() or ({}, ""))[0].get("shelves", [])
    raise ClusterError(f"{rows} rows from Spark were lost with the node at {address}. Call from_spark() again.")


def _whole(table: Any, rows: int) -> Any:
    if len(table) != rows:
        raise OSError(f"the block has {len(table)} of its {rows} rows")
    return table


def ray_to_shelf(name: str, table: Any) -> tuple[str, int, Any]:
    """Returns the id of the Ray node whose shelf has it."""
    import ray

    if len(table):
        blobs.store(_own_path(name), _encode(table.schema, table.to_batches()))
    return ray.get_runtime_context().get_node_id(), len(table), table.schema


def shelf_to_spark(archive: bytes, secret: str, schema: Any, batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        for name, address, rows in map(json.loads, batch.column(0).to_pylist()):
            table = _whole(_decode(pa.py_buffer(blobs.Shelf(address, secret).get(name))), rows)
            columns = [_as_column(table, field) for field in schema]
            yield from pa.Table.from_arrays(columns, schema=schema).to_batches(65536)


def _as_column(table: Any, field: Any) -> Any:
    if field.name not in table.schema.names:  # Ray Data lets blocks differ
        return pa.nulls(len(table), field.type)
    column = table.column(field.name)
    if column.type == field.type:
        return column
    from pyarrow.compute import CastOptions

    return column.cast(options=CastOptions(field.type, allow_time_truncate=True))  # Spark keeps microseconds
