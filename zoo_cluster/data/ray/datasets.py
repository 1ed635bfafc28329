"""Keeps the values and types of a Dataset from Spark through Ray Data's own steps. It runs wherever the Dataset does.

Ray converts each block to NumPy, pandas or rows for a user's function, and infers new types from what comes back.
That rounds ids, and loses nulls, zones and precisions. So on such a Dataset, Ray hands us Arrow tables, and
`values/batches.py` converts them. Other Datasets are left alone.

The Dataset is known by a mark in its DataContext, which Ray passes on to each Dataset that derives from it. Unpickling
the mark installs the hooks, so they follow the Dataset into a task, an actor or Train's coordinator. They stay for the
life of the process.
"""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockAccessor
from ray.data.grouped_data import GroupedData

from ...node.ray import patches
from ..values import arrays, batches
from . import parquet

_MARK = "zoo_cluster.from_spark"
_PLANNED = "_zoo_cluster_planned"
_IS_CLOSING = "_zoo_cluster_is_closing"
_CONVERTED_FORMATS = ("default", "numpy", "pandas")
_COMBINING_METHODS = ("union", "zip", "join", "mix")
_ROW_BYTES_PER_TABLE = 32 * 2**20


class _Mark:
    """Installs the hooks in each process that makes or unpickles it."""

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
    if patches.SPARK_BATCHES.available():
        _wrap(ray.data.Dataset, "map_batches", _map_batches)
        _wrap(GroupedData, "map_groups", _map_batches)
        _wrap(ray.data.Dataset, "iter_batches", _iter_batches)
        _wrap(ray.data.DataIterator, "iter_batches", _iter_batches)
        _wrap(ray.data.Dataset, "streaming_split", _streaming_split)
        _wrap(ray.data.Dataset, "write_datasink", _write_datasink)
        for name in filter(functools.partial(hasattr, ray.data.Dataset), _COMBINING_METHODS):
            _wrap(ray.data.Dataset, name, _combine)
    if patches.SPARK_ROWS.available():
        from ray.data._internal.execution.operators.map_operator import MapOperator

        MapOperator.create = classmethod(functools.partial(_create_operator, MapOperator.create.__func__))
    if patches.FINISHED_RUNS.available():
        from ray.data._internal.execution.interfaces.physical_operator import PhysicalOperator
        from ray.data._internal.execution.streaming_executor import StreamingExecutor

        _wrap(PhysicalOperator, "set_logical_operators", _note_operator)
        _wrap(StreamingExecutor, "shutdown", _shut_down)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(plain, self, *args, **kwargs)

    setattr(owner, name, method)


def _context_of(owner: Any) -> Any:
    if isinstance(owner, GroupedData):
        return owner._dataset.context
    return owner.get_context() if isinstance(owner, ray.data.DataIterator) else owner.context


def _map_batches(plain: Any, owner: Any, /, fn: Any, **options: Any) -> Any:
    batch_format = options.get("batch_format", "default")
    # Ray drives a TorchInference class through methods of its own.
    is_managed = any(base.__name__ == "TorchInference" for base in getattr(fn, "__mro__", ()))
    if batch_format not in _CONVERTED_FORMATS or is_managed or not _is_marked(_context_of(owner)):
        return plain(owner, fn, **options)
    over_tables = _over_tables(fn, batch_format, not options.get("zero_copy_batch", True))
    return plain(owner, over_tables, **{**options, "batch_format": "pyarrow", "zero_copy_batch": True})


def _iter_batches(plain: Any, owner: Any, /, **options: Any) -> Any:
    batch_format = options.get("batch_format", "default")
    if batch_format not in _CONVERTED_FORMATS or options.get("_collate_fn") or not _is_marked(_context_of(owner)):
        return plain(owner, **options)
    tables = plain(owner, **{**options, "batch_format": "pyarrow"})
    return _Epochs(lambda: (_batch_of(table, batch_format, writable=False).value for table in tables))


class _Epochs:
    """Can be iterated again and again, as Ray's own result can."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


def _streaming_split(plain: Any, ds: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A shard holds only an actor's handle. With the context it also brings these hooks, as to a worker of Train."""
    shards = plain(ds, *args, **kwargs)
    if _is_marked(ds.context):
        for shard in shards:
            shard._zoo_cluster_context = ds.context
    return shards


def _combine(plain: Any, ds: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result has the context of the first Dataset only."""
    result = plain(ds, *args, **kwargs)
    others = [other for other in (*args, *kwargs.values()) if isinstance(other, ray.data.Dataset)]
    if any(_is_marked(other.context) for other in others):
        keep_values(result)
    return result


def _write_datasink(plain: Any, ds: Any, /, datasink: Any, **options: Any) -> Any:
    if type(datasink).__name__ == "ParquetDatasink" and _is_marked(ds.context):
        datasink.write = functools.partial(_write_parquet, datasink)
    return plain(ds, datasink, **options)


def _write_parquet(datasink: Any, blocks: Iterable[Any], ctx: Any) -> Any:
    tables = [table for table in map(_as_table, blocks) if len(table)]
    prepared = [parquet.for_spark(tables, datasink.partition_cols or [])] if tables else []
    return type(datasink).write(datasink, prepared, ctx)


def _create_operator(
    plain: Any, cls: Any, /, map_transformer: Any, input_op: Any, data_context: Any, *args: Any, **kw: Any
) -> Any:
    """`map` and `flat_map` keep Ray's own calls of the function, which may be async. Only their blocks are ours."""
    from ray.data._internal.execution.operators.map_transformer import BlockMapTransformFn, RowMapTransformFn

    steps = map_transformer.get_transform_fns()
    for index, step in enumerate(steps):
        if isinstance(step, RowMapTransformFn) and _is_marked(data_context):
            over_blocks = functools.partial(_map_rows, step)
            steps[index] = BlockMapTransformFn(over_blocks, output_block_size_option=step.output_block_size_option)
    return plain(cls, map_transformer, input_op, data_context, *args, **kw)


def _map_rows(step: Any, blocks: Iterable[Any], ctx: Any) -> Iterator[Any]:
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
        builder._table_from_pydict = lambda columns: _rows_to_table(columns, source)
        return builder

    builder = new_builder()
    for row in step._apply_transform(ctx, rows()):
        builder.add(row)
        if builder.get_estimated_memory_usage() > _ROW_BYTES_PER_TABLE:
            yield builder.build()
            builder = new_builder()
    if builder.num_rows():
        yield builder.build()


# Freeing blocks. Ray's executor and its operators refer to each other in many circles, which only a full garbage
# collection frees, and a program that waits makes none. The Dataset is not in them, but they lead to its blocks: by the
# input's buffer, and by the logical plan, which each operator and a callback have. So those references are cut when a
# run ends. That is done for every run, because blocks may go on to a Dataset without the mark.


def _note_operator(plain: Any, operator: Any, /, *logical_operators: Any) -> None:
    """Lists it with its inputs. Once Ray has fused it into another, no run leads to it."""
    plain(operator, *logical_operators)
    for upstream in operator.post_order_iter():
        if not upstream.input_dependencies:
            vars(upstream).setdefault(_PLANNED, []).append(operator)


def _shut_down(plain: Any, executor: Any, /, *args: Any, **kwargs: Any) -> None:
    if vars(executor).get(_IS_CLOSING):  # a finalizer has interrupted the first call, which still needs the callbacks
        plain(executor, *args, **kwargs)
        return
    setattr(executor, _IS_CLOSING, True)
    try:
        plain(executor, *args, **kwargs)
    finally:
        setattr(executor, _IS_CLOSING, False)
    if not getattr(executor, "_topology", None) or executor.is_alive() or executor.ident is None:
        return  # it never ran, or Ray has not waited for its thread, which may still read the input
    executor._callbacks = []
    for operator in executor._topology:
        for planned in vars(operator).pop(_PLANNED, ()):
            planned._logical_operators = []
        if hasattr(operator, "_input_data"):
            operator._input_data = []


# The user's function, from Arrow tables to Arrow tables.


def _batch_of(table: pa.Table, batch_format: str, writable: bool) -> batches.Batch:
    return batches.batch_of(
        table, batch_format, writable=writable, to_pandas=_to_pandas, tensor_to_numpy=_column_to_numpy
    )


def _call(fn: Callable[..., Any], batch: batches.Batch, args: Any, kwargs: Any) -> Any:
    return batches.convert_each(fn(batch.value, *args, **kwargs), functools.partial(_to_table, batch))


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
            async for result in batches.awaited(self.fn(batch.value, *args, **kwargs)):
                yield _to_table(batch, result)

    is_async = inspect.iscoroutinefunction(fn.__call__) or inspect.isasyncgenfunction(fn.__call__)
    return _named_like(fn, AsyncOverTables if is_async else OverTables, batch_format)


def _named_like(fn: Any, wrapper: Any, batch_format: str) -> Any:
    """Ray names the step by it, and tells the classes of fused steps apart by it."""
    named = fn.func if isinstance(fn, functools.partial) else fn
    wrapper.__name__ = getattr(named, "__name__", type(named).__name__)
    wrapper.__qualname__ = f"{wrapper.__name__}_{batch_format}_{id(fn)}"
    return wrapper


def _to_table(batch: batches.Batch, result: Any) -> Any:
    is_valid = isinstance(result, pa.Table) or arrays.is_pandas(result, "DataFrame")
    if isinstance(result, Mapping):
        is_valid = all(isinstance(values, list) or hasattr(values, "__array__") for values in result.values())
    if not is_valid:
        return result  # for Ray to explain
    return batch.result_like_input(result, _column_to_arrow)


def _rows_to_table(columns: Mapping[str, list[Any]], source: pa.Table) -> pa.Table:
    return batches.Batch(source).result_like_input(columns, _column_to_arrow)


def _to_pandas(table: Any) -> Any:
    return BlockAccessor.for_block(table).to_pandas()


def _column_to_numpy(table: Any) -> Any:
    (values,) = BlockAccessor.for_block(table).to_numpy().values()
    return values


def _column_to_arrow(name: str, values: Any) -> Any:
    batch = values.to_frame(name) if hasattr(values, "to_frame") else {name: values}
    column = _as_table(BlockAccessor.batch_to_block(batch)).column(0)
    return column.chunk(0) if column.num_chunks == 1 else column


def _as_table(block: Any) -> Any:
    return BlockAccessor.for_block(block).to_arrow()
