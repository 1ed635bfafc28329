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
from typing import Any

import pyarrow as pa

from . import batches, objects, parquet
from .ray import data_hooks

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
    data_hooks.install(
        data_hooks.Hooks(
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
        return batches.NumpyBatch(table, writable=writable, tensor_to_numpy=data_hooks.column_to_numpy)
    return batches.PandasBatch(table, data_hooks.to_pandas)


def _iterate(tables: Iterable[pa.Table], batch_format: str) -> Iterator[Any]:
    return (_batch_of(table, batch_format, writable=False).value for table in tables)


def _rows_to_table(columns: Mapping[str, list[Any]], source: pa.Table) -> pa.Table:
    return batches.Batch(source).result_like_input(columns, data_hooks.column_to_arrow)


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
    is_valid = isinstance(result, pa.Table) or objects.is_pandas(result, "DataFrame")
    if isinstance(result, Mapping):
        is_valid = all(isinstance(values, list) or hasattr(values, "__array__") for values in result.values())
    if not is_valid:
        return result  # for Ray to explain
    return batch.result_like_input(result, data_hooks.column_to_arrow)
