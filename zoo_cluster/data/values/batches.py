"""One call of a user's function, in a Ray worker: a table becomes its batch, and what it returns a table again.

`ctx.map_batches` and Datasets from Spark share this. A stream's result has a schema to convert to. A Dataset's has
none, so its columns take after those that went in, and what is new is left to Ray.

A Batch lives for one call, and remembers what it gave to the function. That is how a result can be told to be the
same column as before, also under another name, and get back the type and the nulls that NumPy could not express.
"""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ...wire.errors import ConfigError
from . import arrays, conversion, restoring
from .arrays import UnknowableValue
from .restoring import Shortfalls

_NO_ARROW_TYPE = (pa.ArrowException, TypeError, ValueError, OverflowError)
FromTable = Callable[[pa.Table], Any]
ColumnByRay = Callable[[str, Any], Any]  # from a column's name and values to an Arrow array


@dataclass
class _Column:
    """A column that the function got."""

    source: Any  # in Arrow, in one piece
    handed_out: np.ndarray | None = None  # the function's own array, if `arrays` has made one
    as_given: np.ndarray | None = None  # what that held before the call


class Batch:
    """A table in the user's format, as `value`, and the way back for what the function makes of it.

    This class itself is for the format "pyarrow", and for rows. `batch_of` chooses among it and its subclasses.
    """

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self._names = set(table.schema.names)
        self._columns: dict[str, _Column] = {}  # filled at first use, also under a result's new name for one
        self._gave_arrays = False
        self.value: Any = table

    def result_in_schema(self, result: Any, schema: pa.Schema) -> pa.Table:
        """Converts one result of the function to the schema. Raises ConfigError, which names the column."""
        columns = _columns_of(result)
        if not columns:
            return schema.empty_table()
        if set(columns) != set(schema.names):
            raise ConfigError(f"fn returned the columns {list(columns)}, but schema has {schema.names}.")
        converted = {}
        for field in schema:
            try:
                converted[field.name] = self._to_arrow(field.name, columns[field.name], field.type)
            except _NO_ARROW_TYPE as error:
                raise ConfigError(f"Column {field.name!r}, as fn returned it, is no {field.type}: {error}") from None
        _check_lengths(converted)
        return conversion.convert(pa.table(converted), schema)

    def result_like_input(self, result: Any, by_ray: ColumnByRay) -> pa.Table:
        """Converts one result of the function. Raises ConfigError for a column whose values cannot be known."""
        converted = {}
        for name, values in _columns_of(result).items():
            self._follow_rename(name, values)
            try:
                converted[name] = self._to_arrow_or_by_ray(name, values, by_ray)
            except UnknowableValue as error:
                raise ConfigError(f"Column {name!r}, as fn returned it, would change: {error}.") from None
        _check_lengths(converted)
        fields = [self._field_of(name, column) for name, column in converted.items()]
        return pa.Table.from_arrays(list(converted.values()), schema=pa.schema(fields))

    def _follow_rename(self, name: str, values: Any) -> None:
        if name in self._names:
            return
        for column in self._columns.values():
            if column.handed_out is not None and column.handed_out is values:
                self._columns[name] = column
                return

    def _field_of(self, name: str, column: Any) -> pa.Field:
        if name not in self._names:
            return pa.field(str(name), column.type)
        # Or else blocks would differ, by whether the function happened to put a null there.
        return restoring.field_for(column, self._table.field(name).with_nullable(True))

    def _to_arrow_or_by_ray(self, name: str, values: Any, by_ray: ColumnByRay) -> Any:
        if not self._is_for_ray(name, values):
            try:
                return self._to_arrow(name, values)
            except UnknowableValue:
                raise
            except _NO_ARROW_TYPE:
                pass  # Ray pickles such objects
        return restoring.restore(arrays.to_array(by_ray(name, values)), None, self._shortfalls_of(name, values))

    def _is_for_ray(self, name: str, values: Any) -> bool:
        """Tensors are, and new columns of lists or dicts, so that the next step gets them as on any other Dataset."""
        if isinstance(values, (pa.Array, pa.ChunkedArray)) or _has_pandas_type(values):
            return False
        if getattr(values, "ndim", 1) > 1:
            return True
        source = self._source(name)
        first = arrays.first_present(values) if _holds_objects(values) else None
        is_array = getattr(first, "ndim", 0) > 0
        if source is None or not pa.types.is_nested(source.type):
            return is_array or isinstance(first, (Mapping, list, tuple))
        is_row_as_given = self._as_given(name) is not None and getattr(first, "ndim", 0) == 1
        return is_array and np.asarray(first).dtype.kind in "biufc" and not is_row_as_given

    def _to_arrow(self, name: str, values: Any, wanted: Any = None) -> Any:
        if isinstance(values, (pa.Array, pa.ChunkedArray)) and not self._gave_arrays:
            return values
        source = self._source(name)
        if self._is_untouched(name, values):
            return source
        if isinstance(values, (str, bytes, Mapping)) or not hasattr(values, "__len__"):
            raise TypeError(f"a column must be an array or a list, not {type(values).__name__}")
        if source is not None and wanted and pa.types.is_floating(wanted) and pa.types.is_integer(source.type):
            source = None  # the schema asks for the rounding
        hint = wanted or (None if source is None else source.type)
        array = pa.array(values) if _has_pandas_type(values) else values
        return restoring.restore(arrays.to_array(array, hint, source), source, self._shortfalls_of(name, values))

    def _source(self, name: str) -> Any:
        """Returns None for a new column."""
        if name not in self._columns and name in self._names:
            self._columns[name] = _Column(arrays.to_array(conversion.marked_column(self._table, name)))
        return self._columns[name].source if name in self._columns else None

    def _as_given(self, name: str) -> np.ndarray | None:
        return self._columns[name].as_given if name in self._columns else None

    def _give(self, name: str, writable: bool) -> np.ndarray:
        values = arrays.to_numpy(self._source(name), writable=writable)
        column = self._columns[name]
        column.handed_out = values
        column.as_given = values.copy() if values.dtype == object else values  # the function may change its own
        self._gave_arrays = True
        return values

    def _is_untouched(self, name: str, values: Any) -> bool:
        """This only saves time. A nested column does not qualify, because its rows can be changed in place."""
        given = self._as_given(name)
        if given is None or not isinstance(values, np.ndarray) or pa.types.is_nested(self._source(name).type):
            return False
        return values.dtype == given.dtype == object and values.ndim == 1 and values.tobytes() == given.tobytes()

    def _shortfalls_of(self, name: str, values: Any) -> Shortfalls:
        return Shortfalls(
            was_numpy=self._as_given(name) is not None,
            lacks_widths=_holds_objects(values),
            lacks_nulls=arrays.is_pandas(values, "Series") and not _has_pandas_type(values),
        )


class NumpyBatch(Batch):
    """A dict of arrays. `tensor_to_numpy` takes a table of one column that has an extension type."""

    def __init__(self, table: pa.Table, *, writable: bool, tensor_to_numpy: FromTable | None) -> None:
        super().__init__(table)
        self.value = {}
        for name, column in zip(table.schema.names, table.columns, strict=True):
            if tensor_to_numpy and isinstance(column.type, pa.BaseExtensionType):
                values = tensor_to_numpy(table.select([name]))
                self.value[name] = values.copy() if writable and not values.flags.writeable else values
            elif pa.types.is_null(column.type):
                self.value[name] = arrays.to_numpy(pa.nulls(len(table), pa.float32()))  # as in Ray
            else:
                self.value[name] = self._give(name, writable)


class PandasBatch(Batch):
    """A pandas DataFrame."""

    def __init__(self, table: pa.Table, to_pandas: FromTable) -> None:
        """`to_pandas` converts the columns that it cannot change: all, if it keeps them in Arrow's types."""
        import pandas

        super().__init__(table)
        at_risk = [field for field in table.schema if arrays.needs_care(field.type)]
        empty = to_pandas(pa.schema(at_risk).empty_table())
        ours = {}
        for field in at_risk:
            if not _has_pandas_type(empty[field.name]):
                ours[field.name] = self._give(field.name, writable=True)
            elif pa.types.is_nested(field.type):
                # Without pandas' cast, which older releases of Arrow refuse for a null struct with required fields.
                ours[field.name] = pandas.arrays.ArrowExtensionArray(table[field.name])
        theirs = to_pandas(table.drop_columns(list(ours)))
        columns = {name: ours[name] if name in ours else theirs[name] for name in table.schema.names}
        self.value = pandas.DataFrame(columns, copy=False)


def batch_of(
    table: pa.Table,
    batch_format: str,
    *,
    writable: bool,
    to_pandas: FromTable = pa.Table.to_pandas,
    tensor_to_numpy: FromTable | None = None,
) -> Batch:
    """With `writable` the function may change its arrays in place. A Dataset passes Ray's own two conversions."""
    if batch_format == "pyarrow":
        return Batch(table.combine_chunks())
    if batch_format == "pandas":
        return PandasBatch(table, to_pandas)
    return NumpyBatch(table, writable=writable, tensor_to_numpy=tensor_to_numpy)


def convert_each(returned: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts what a function has returned: its one result, or lazily each that it yields."""
    if isinstance(returned, Iterator):
        return (convert(result) for result in returned)
    return convert(returned)


async def awaited(returned: Any) -> AsyncIterator[Any]:
    """Yields the results of an async function, whether it returns one, returns an iterator, or yields them."""
    if inspect.isawaitable(returned):
        returned = await returned
    if isinstance(returned, AsyncIterator):
        async for result in returned:
            yield result
    else:
        for result in returned if isinstance(returned, Iterator) else [returned]:
            yield result


def _holds_objects(values: Any) -> bool:
    dtype = getattr(values, "dtype", None)
    return isinstance(values, (list, tuple)) or (isinstance(dtype, np.dtype) and dtype.kind == "O")


def _has_pandas_type(values: Any) -> bool:
    """Tells whether this is a Series with a type that NumPy lacks. Those convert to Arrow by themselves."""
    return arrays.is_pandas(values, "Series") and not isinstance(values.dtype, np.dtype)


def _columns_of(result: Any) -> dict[str, Any]:
    if isinstance(result, (pa.Table, pa.RecordBatch)):
        names = result.schema.names
    elif isinstance(result, Mapping) or arrays.is_pandas(result, "DataFrame"):
        names = list(result.keys())
    else:
        raise ConfigError(
            f"fn must return a dict of columns, a pandas DataFrame or a PyArrow Table, not {type(result).__name__}."
        )
    if len(set(names)) < len(names):
        raise ConfigError(f"fn returned a column twice: {names}.")
    return {name: result[name] for name in names}


def _check_lengths(columns: dict[str, Any]) -> None:
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ConfigError(f"fn returned columns of different lengths: {lengths}.")
