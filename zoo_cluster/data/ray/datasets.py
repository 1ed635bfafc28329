"""Keeps the values and types of a Dataset from Spark through Ray Data's own steps. It runs wherever the Dataset does.

Ray converts each block to NumPy, pandas or rows for a user's function, and infers new types from what comes back.
That rounds ids, and loses nulls, zones and precisions. So on such a Dataset, Ray hands us Arrow tables, and `batches`
converts them. Other Datasets are left alone.

The Dataset is known by a mark in its DataContext, which Ray passes on to each Dataset that derives from it. Unpickling
the mark installs the hooks, so they follow the Dataset into a task, an actor or Train's coordinator.
"""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockAccessor
from ray.data.grouped_data import GroupedData

from ...node.ray import patches
from ..values import arrays, batches
from . import parquet

_MARK = "zoo_cluster.from_spark"
_NUMPY = ("default", "numpy")


class _Mark:
    def __init__(self) -> None:
        _install()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mark, ()

    def __repr__(self) -> str:
        return "from Spark"


def keep_values(ds: Any) -> Any:
    """Marks a Dataset that has a DataContext of its own, and returns it."""
    ds.context.set_config(_MARK, _Mark())
    return ds


def _is_marked(context: Any) -> bool:
    return context.get_config(_MARK) is not None


@functools.cache
def _install() -> None:
    install(
        Hooks(
            applies_to=_is_marked,
            mark=keep_values,
            map_batches=_over_tables,
            iter_batches=_iterate,
            rows_to_table=_rows_to_table,
            before_parquet=parquet.for_spark,
        )
    )


def _batch_of(table: pa.Table, batch_format: str, writable: bool) -> batches.Batch:
    if batch_format in _NUMPY:
        return batches.NumpyBatch(table, writable=writable, tensor_to_numpy=column_to_numpy)
    return batches.PandasBatch(table, to_pandas)


def _iterate(tables: Iterable[pa.Table], batch_format: str) -> Iterator[Any]:
    return (_batch_of(table, batch_format, writable=False).value for table in tables)


def _rows_to_table(columns: Mapping[str, list[Any]], source: pa.Table) -> pa.Table:
    return batches.Batch(source).result_like_input(columns, column_to_arrow)


def _over_tables(fn: Any, batch_format: str, writable: bool) -> Any:
    """Returns a function or a class like `fn`, from Arrow tables to Arrow tables."""
    if not inspect.isclass(fn):

        def over_tables(table: pa.Table, /, *args: Any, **kwargs: Any) -> Any:
            return _call(fn, _batch_of(table, batch_format, writable), args, kwargs)

        return _named_like(fn, over_tables, batch_format)

    class OverTables:
        def __init__(self, /, *args: Any, **kwargs: Any) -> None:
            self.fn = fn(*args, **kwargs)

        def __call__(self, table: pa.Table, /, *args: Any, **kwargs: Any) -> Any:
            return _call(self.fn, _batch_of(table, batch_format, writable), args, kwargs)

    class AsyncOverTables(OverTables):
        async def __call__(self, table: pa.Table, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            batch = _batch_of(table, batch_format, writable)
            returned = self.fn(batch.value, *args, **kwargs)
            if inspect.isawaitable(returned):
                yield _to_table(batch, await returned)
                return
            async for result in returned:
                yield _to_table(batch, result)

    is_async = inspect.iscoroutinefunction(fn.__call__) or inspect.isasyncgenfunction(fn.__call__)
    return _named_like(fn, AsyncOverTables if is_async else OverTables, batch_format)


def _named_like(fn: Any, wrapper: Any, batch_format: str) -> Any:
    """Ray names the step by it, and tells the classes of fused steps apart by it."""
    named = fn.func if isinstance(fn, functools.partial) else fn
    wrapper.__name__ = getattr(named, "__name__", type(named).__name__)
    wrapper.__qualname__ = f"{wrapper.__name__}_{batch_format}_{id(fn)}"
    return wrapper


def _call(fn: Callable[..., Any], batch: batches.Batch, args: Any, kwargs: Any) -> Any:
    returned = fn(batch.value, *args, **kwargs)
    if isinstance(returned, Iterator):
        return (_to_table(batch, result) for result in returned)
    return _to_table(batch, returned)


def _to_table(batch: batches.Batch, result: Any) -> Any:
    is_valid = isinstance(result, pa.Table) or arrays.is_pandas(result, "DataFrame")
    if isinstance(result, Mapping):
        is_valid = all(isinstance(values, list) or hasattr(values, "__array__") for values in result.values())
    if not is_valid:
        return result  # for Ray to explain
    return batch.result_like_input(result, column_to_arrow)


# The places where Ray Data hands a Dataset's rows to a user's code or to Parquet. `data/ray/datasets.py` says why.
#
# The hooks stay for the life of the process, and act only on the Datasets that they are told to.


_CONVERTED_FORMATS = ("default", "numpy", "pandas")
_COMBINING_METHODS = ("union", "zip", "join", "mix")
_ROW_BYTES_PER_TABLE = 32 * 2**20


@dataclass(frozen=True)
class Hooks:
    applies_to: Callable[[Any], bool]  # takes a DataContext
    mark: Callable[[Any], Any]  # makes `applies_to` true for a Dataset
    map_batches: Callable[[Any, str, bool], Any]  # from fn, its format and whether it writes, to one for Arrow tables
    iter_batches: Callable[[Iterable[Any], str], Iterator[Any]]  # from Arrow tables to batches of a format
    rows_to_table: Callable[[Mapping[str, list[Any]], Any], Any]  # takes columns, and the table that the rows came from
    before_parquet: Callable[[list[Any], list[str]], Any]  # from tables and the keys of their folders to one table


def install(hooks: Hooks) -> None:
    if patches.SPARK_BATCHES.available():
        _wrap(ray.data.Dataset, "map_batches", _map_batches, hooks)
        _wrap(GroupedData, "map_groups", _map_batches, hooks)
        _wrap(ray.data.Dataset, "iter_batches", _iter_batches, hooks)
        _wrap(ray.data.DataIterator, "iter_batches", _iter_batches, hooks)
        _wrap(ray.data.Dataset, "streaming_split", _streaming_split, hooks)
        _wrap(ray.data.Dataset, "write_datasink", _write_datasink, hooks)
        for name in filter(functools.partial(hasattr, ray.data.Dataset), _COMBINING_METHODS):
            _wrap(ray.data.Dataset, name, _combine, hooks)
    if patches.SPARK_ROWS.available():
        from ray.data._internal.execution.operators.map_operator import MapOperator

        MapOperator.create = classmethod(functools.partial(_create_operator, hooks, MapOperator.create.__func__))


def to_pandas(table: Any) -> Any:
    return BlockAccessor.for_block(table).to_pandas()


def column_to_numpy(table: Any) -> Any:
    (values,) = BlockAccessor.for_block(table).to_numpy().values()
    return values


def column_to_arrow(name: str, values: Any) -> Any:
    batch = values.to_frame(name) if hasattr(values, "to_frame") else {name: values}
    column = _as_table(BlockAccessor.batch_to_block(batch)).column(0)
    return column.chunk(0) if column.num_chunks == 1 else column


def _as_table(block: Any) -> Any:
    return BlockAccessor.for_block(block).to_arrow()


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], hooks: Hooks) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(hooks, plain, self, *args, **kwargs)

    setattr(owner, name, method)


def _context_of(owner: Any) -> Any:
    if isinstance(owner, GroupedData):
        return owner._dataset.context
    return owner.get_context() if isinstance(owner, ray.data.DataIterator) else owner.context


def _map_batches(hooks: Hooks, plain: Any, owner: Any, /, fn: Any, **options: Any) -> Any:
    batch_format = options.get("batch_format", "default")
    # Ray drives a TorchInference class through methods of its own.
    is_managed = any(base.__name__ == "TorchInference" for base in getattr(fn, "__mro__", ()))
    if batch_format not in _CONVERTED_FORMATS or is_managed or not hooks.applies_to(_context_of(owner)):
        return plain(owner, fn, **options)
    over_tables = hooks.map_batches(fn, batch_format, not options.get("zero_copy_batch", True))
    return plain(owner, over_tables, **{**options, "batch_format": "pyarrow", "zero_copy_batch": True})


def _iter_batches(hooks: Hooks, plain: Any, owner: Any, /, **options: Any) -> Any:
    batch_format = options.get("batch_format", "default")
    if batch_format not in _CONVERTED_FORMATS or options.get("_collate_fn") or not hooks.applies_to(_context_of(owner)):
        return plain(owner, **options)
    tables = plain(owner, **{**options, "batch_format": "pyarrow"})
    return _Epochs(lambda: hooks.iter_batches(tables, batch_format))


class _Epochs:
    """Can be iterated again and again, as Ray's own result can."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


def _streaming_split(hooks: Hooks, plain: Any, ds: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A shard holds only an actor's handle. With the context it also brings these hooks, as to a worker of Train."""
    shards = plain(ds, *args, **kwargs)
    if hooks.applies_to(ds.context):
        for shard in shards:
            shard._zoo_cluster_context = ds.context
    return shards


def _combine(hooks: Hooks, plain: Any, ds: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result has the context of the first Dataset only."""
    result = plain(ds, *args, **kwargs)
    others = [other for other in (*args, *kwargs.values()) if isinstance(other, ray.data.Dataset)]
    if any(hooks.applies_to(other.context) for other in others):
        hooks.mark(result)
    return result


def _write_datasink(hooks: Hooks, plain: Any, ds: Any, /, datasink: Any, **options: Any) -> Any:
    if type(datasink).__name__ == "ParquetDatasink" and hooks.applies_to(ds.context):
        datasink.write = functools.partial(_write_parquet, hooks.before_parquet, datasink)
    return plain(ds, datasink, **options)


def _write_parquet(before_parquet: Callable[..., Any], datasink: Any, blocks: Iterable[Any], ctx: Any) -> Any:
    tables = [table for table in map(_as_table, blocks) if len(table)]
    prepared = [before_parquet(tables, datasink.partition_cols or [])] if tables else []
    return type(datasink).write(datasink, prepared, ctx)


def _create_operator(
    hooks: Hooks, plain: Any, cls: Any, /, map_transformer: Any, input_op: Any, data_context: Any, *args: Any, **kw: Any
) -> Any:
    """`map` and `flat_map` keep Ray's own calls of the function, which may be async. Only their blocks are ours."""
    from ray.data._internal.execution.operators.map_transformer import BlockMapTransformFn, RowMapTransformFn

    steps = map_transformer.get_transform_fns()
    for index, step in enumerate(steps):
        if isinstance(step, RowMapTransformFn) and hooks.applies_to(data_context):
            over_blocks = functools.partial(_map_rows, hooks.rows_to_table, step)
            steps[index] = BlockMapTransformFn(over_blocks, output_block_size_option=step.output_block_size_option)
    return plain(cls, map_transformer, input_op, data_context, *args, **kw)


def _map_rows(rows_to_table: Callable[..., Any], step: Any, blocks: Iterable[Any], ctx: Any) -> Iterator[Any]:
    from ray.data._internal.arrow_block import ArrowBlockBuilder

    source = pa.table({})

    def rows() -> Iterator[Any]:
        nonlocal source
        for block in blocks:
            if isinstance(block, pa.Table) and len(block):
                source = block
            yield from BlockAccessor.for_block(block).iter_rows(public_row_format=True)

    def new_builder() -> Any:
        builder = ArrowBlockBuilder()
        builder._table_from_pydict = lambda columns: rows_to_table(columns, source)
        return builder

    builder = new_builder()
    for row in step._apply_transform(ctx, rows()):
        builder.add(row)
        if builder.get_estimated_memory_usage() > _ROW_BYTES_PER_TABLE:
            yield builder.build()
            builder = new_builder()
    if builder.num_rows():
        yield builder.build()
