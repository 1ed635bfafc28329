"""A block of rows in a store. It is Arrow's stream format, which has its own version."""

import io
import mmap
import os
import shutil
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any, BinaryIO

import pyarrow as pa

from ..node import block_store


def write(sink: Any, batches: Iterable[Any]) -> int:
    """Writes one batch or more, and returns the number of rows."""
    batches = iter(batches)
    first = next(batches)
    rows = len(first)
    with pa.ipc.new_stream(sink, first.schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)
            rows += len(batch)
    return rows


def write_file(path: str, batches: Iterable[Any]) -> int:
    with block_store.storing(path) as file:
        return write(file, batches)


def write_file_or_buffer(path: str, batches: Iterable[Any]) -> tuple[int, memoryview, OSError | None]:
    """Writes batches that can be had only once. Returns their rows, the block, and why it has no file, if so."""
    with closing(_Draft(path)) as draft:
        buffered = io.BufferedWriter(draft, block_store.CHUNK_BYTES)
        rows = write(buffered, batches)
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


def read_file(path: str, rows: int) -> Any:
    return _read(pa.memory_map(path), rows)


def read_remote(store: block_store.BlockStore, name: str, rows: int) -> Any:
    return _read(pa.py_buffer(store.get(name)), rows)


def _read(source: Any, rows: int) -> Any:
    """Raises OSError for a copy that is cut short, so that the caller tries another."""
    try:
        table = pa.ipc.open_stream(source).read_all()
    except pa.ArrowInvalid as error:
        raise OSError(f"the block is damaged: {error}") from None
    if len(table) != rows:
        raise OSError(f"the block has {len(table)} of its {rows} rows")
    return table
