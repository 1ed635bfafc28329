"""Convert Arrow tables to what Spark takes. A conversion that would lose a value raises ConfigError.

Ray's tensor types must be known to the process, which they are once it has imported `ray.data`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..wire.errors import ConfigError
from . import casts, lists, objects, tensors, vectors
from .schemas import MAX_DECIMAL_DIGITS, fixed_srid, is_ambiguous

# A table without columns forgets its length when Ray passes it on. Ray's own readers add this column of nulls then.
PLACEHOLDER_COLUMN = "__bsp_stub"
# By name, because older releases of Arrow lack some of these types.
_NEAREST_SPARK_TYPE = {
    "uint8": pa.int16(),
    "uint16": pa.int32(),
    "uint32": pa.int64(),
    "uint64": pa.decimal128(20, 0),
    "date64[ms]": pa.date32(),
}
_PLAIN_LAYOUT = {
    "halffloat": pa.float32(),
    "large_string": pa.string(),
    "string_view": pa.string(),
    "large_binary": pa.binary(),
    "binary_view": pa.binary(),
}


def convert(table: Any, schema: Any, *, fill_missing: bool = False) -> Any:
    """Returns the table with exactly this schema, which comes from `schemas.arrow_schema`. Columns match by name.

    With `fill_missing`, a column that the table lacks is null, since Ray Data lets the blocks of a Dataset differ.
    """
    names = _column_names(table)
    for name in names:
        if name not in schema.names:
            raise ConfigError(f"Column {name!r} is not in the schema, and would be lost. Add it there, or drop it.")
    columns = []
    for field in schema:
        if field.name in names:
            column = table.column(field.name)
        elif fill_missing:
            column = pa.chunked_array([pa.nulls(len(table))])
        else:
            raise ConfigError(f"Column {field.name!r} of the schema is missing. The rows have {names}.")
        with _naming(field.name, f"go from {column.type} to {field.type}"):
            chunks = [_convert_field(chunk, field) for chunk in column.chunks]
        columns.append(pa.chunked_array(chunks, field.type))
    if not columns:
        return table.select([])
    return pa.Table.from_arrays(columns, schema=schema)


def marked_column(table: Any, name: str) -> Any:
    """Returns a column whose chunks have the marks of its field. Arrow's Parquet reader puts them only on the field."""
    field = table.field(name)
    column = table.column(name)
    if not is_ambiguous(field) or all(chunk.type.equals(field.type, check_metadata=True) for chunk in column.chunks):
        return column
    schema = pa.schema([field])
    batches = [pa.ipc.read_record_batch(batch.serialize(), schema) for batch in table.select([name]).to_batches()]
    return pa.chunked_array([batch.column(0) for batch in batches], field.type)


def retype(rows: Any, fields: Any) -> Any:
    """Converts some columns of a Table or a RecordBatch, and leaves the others."""
    for field in fields:
        index = rows.schema.get_field_index(field.name)
        column = convert(pa.table(rows.select([index])), pa.schema([field])).column(0)
        rows = rows.set_column(index, field, column if isinstance(rows, pa.Table) else column.chunk(0))
    return rows


def to_spark_types(table: Any) -> Any:
    """Returns the table with the nearest types that Spark has."""
    fields = []
    columns = []
    for name in _column_names(table):
        column = marked_column(table, name)
        chunks = column.chunks or [pa.nulls(0, column.type)]
        with _naming(name, f"go to Spark as {column.type}"):
            if objects.is_pickled(column.type):  # whose type is inferred, so from all of them at once
                chunks = [pa.concat_arrays(chunks)]
            columns.append(pa.chunked_array([_to_spark_type(chunk) for chunk in chunks]))
        fields.append(_nullable_field(table.field(name), columns[-1]))
    if not columns:
        return table.select([])
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _nullable_field(field: Any, array: Any) -> Any:
    """A field's metadata marks the types that Arrow lacks."""
    return field.with_type(array.type).with_nullable(True)


def _column_names(table: Any) -> list[str]:
    names = [name for name in table.schema.names if name != PLACEHOLDER_COLUMN]
    if len(set(names)) < len(names):
        raise ConfigError(f"Two columns are named {max(names, key=names.count)!r}. Rename one.")
    return names


@contextmanager
def _naming(column: str, action: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise ConfigError(f"Column {column!r} cannot {action}: {str(error)[:500]}") from None


def _decoded(array: Any, hint: Any = None) -> Any:
    """Returns the same values in Arrow's plain layout: no extension, dictionary, view or run."""
    source = array.type
    if tensors.is_tensor(source):
        return _decoded(tensors.tensors_to_lists(array))
    if objects.is_pickled(source):
        return _decoded(objects.to_array(array.to_pylist(), hint))
    if getattr(source, "extension_name", None) == "arrow.bool8":
        return array.storage.cast(pa.bool_())
    if getattr(source, "extension_name", None) in ("arrow.uuid", "arrow.json"):
        return _decoded(array.storage)
    if pa.types.is_dictionary(source):
        return _decoded(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(source):
        return _decoded(pc.run_end_decode(array))
    if pa.types.is_fixed_size_binary(source):
        return array.cast(pa.binary())
    if str(source) in _PLAIN_LAYOUT:
        return array.cast(_PLAIN_LAYOUT[str(source)])
    return array


def _to_spark_type(array: Any) -> Any:
    array = _decoded(array)
    source = array.type
    if lists.is_list(source):
        elements = _to_spark_type(array.flatten())
        list_type = pa.list_(_nullable_field(source.value_field, elements))
        return lists.build_lists(lists.lengths_of(array), elements, lists.null_mask(array), list_type)
    if pa.types.is_map(source):
        entries = lists.entries_of(array)
        keys, values = (_to_spark_type(child) for child in entries.flatten().flatten())
        return _build_maps(
            entries,
            keys,
            values,
            pa.map_(source.key_field.with_type(keys.type), _nullable_field(source.item_field, values)),
        )
    if pa.types.is_struct(source):
        children = [_to_spark_type(child) for child in array.flatten()]
        fields = [_nullable_field(field, child) for field, child in zip(source, children, strict=True)]
        return lists.build_structs(array, children, pa.struct(fields))
    if pa.types.is_timestamp(source):
        return casts.cast(array, pa.timestamp("us", "UTC" if source.tz else None))
    if pa.types.is_duration(source):
        return casts.cast(array, pa.duration("us"))
    if pa.types.is_time(source):
        return array.cast(pa.time64("ns"))
    if pa.types.is_decimal(source):
        scale = max(source.scale, 0)
        digits = max(source.precision - source.scale, 0) + scale
        return array.cast(pa.decimal128(min(digits, MAX_DECIMAL_DIGITS), min(scale, MAX_DECIMAL_DIGITS)))
    if str(source) in _NEAREST_SPARK_TYPE:
        return array.cast(_NEAREST_SPARK_TYPE[str(source)])
    return array


def _convert_field(array: Any, field: Any, allowed_nulls: int = 0) -> Any:
    """`allowed_nulls` counts the nulls of the struct around it, which show in each of its fields."""
    result = _convert(array, field.type)
    if not field.nullable and result.null_count > allowed_nulls:
        raise ValueError(f"{field.name!r} has a null, which the schema does not allow")
    return result


def _convert(array: Any, target: Any) -> Any:
    array = _decoded(array, hint=target)
    if pa.types.is_floating(array.type) and not pa.types.is_floating(target):
        array = pc.if_else(pc.is_nan(array), None, array)  # NumPy and pandas have no other way to write a null
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if pa.types.is_list(target):
        return _convert_to_lists(array, target)
    if pa.types.is_map(target):
        return _convert_to_maps(array, target)
    if fixed_srid(array.type) is not None and pa.types.is_binary(target):
        return array.flatten()[1]
    if fixed_srid(target) is not None and pa.types.is_binary(array.type):
        srids = pa.repeat(pa.scalar(fixed_srid(target), pa.int32()), len(array))
        return lists.build_structs(array, [srids, array], target)
    if vectors.is_vector(target):
        return _convert_to_vectors(array, target)
    if pa.types.is_struct(target):
        return _convert_to_structs(array, target)
    if array.type == target:
        return array
    return casts.cast(array, target)


def _convert_to_lists(array: Any, target: Any) -> Any:
    if vectors.has_vector_fields(array.type):
        array = vectors.vectors_to_lists(_convert_to_vectors(array, vectors.VECTOR_TYPE))
    elif pa.types.is_map(array.type):
        array = lists.entries_of(array)
    if not lists.is_list(array.type):
        raise ValueError(f"{array.type} is not a list")
    elements = _convert_field(array.flatten(), target.value_field)
    return lists.build_lists(lists.lengths_of(array), elements, lists.null_mask(array), target)


def _convert_to_maps(array: Any, target: Any) -> Any:
    if pa.types.is_map(array.type):
        array = lists.entries_of(array)
    if not lists.is_list(array.type):
        raise ValueError(f"{array.type} is not a map")
    keys, values = _split_pairs(_decoded(array.flatten()))
    keys = _convert_field(keys, target.key_field)
    return _build_maps(array, keys, _convert_field(values, target.item_field), target)


def _split_pairs(pairs: Any) -> list[Any]:
    """Ray's NumPy batches turn a map's entries into lists of two, where key and value have one type."""
    if len(pairs) == 0:
        return [pa.nulls(0), pa.nulls(0)]
    if pa.types.is_struct(pairs.type) and pairs.type.num_fields == 2:
        return list(pairs.flatten())
    if lists.is_list(pairs.type) and (lists.lengths_of(pairs) == 2).all():
        elements = pairs.flatten()
        return [elements[0::2], elements[1::2]]
    raise ValueError(f"{pairs.type} is not a key with a value")


def _build_maps(entries: Any, keys: Any, values: Any, map_type: Any) -> Any:
    return lists.build_maps(lists.lengths_of(entries), keys, values, lists.null_mask(entries), map_type)


def _convert_to_vectors(array: Any, target: Any) -> Any:
    if lists.is_list(array.type):
        array = vectors.vectors_from_lists(array)
    result = _convert_to_structs(array, target)
    vectors.check_vectors(result)
    return result


def _convert_to_structs(array: Any, target: Any) -> Any:
    if not pa.types.is_struct(array.type):
        raise ValueError(f"{array.type} is not a struct")
    given = {field.name: child for field, child in zip(array.type, array.flatten(), strict=True)}
    if len(given) < array.type.num_fields:
        raise ValueError("two fields of a struct have one name")
    children = []
    for field in target:
        child = given.pop(field.name, None)
        if child is None:
            child = pa.nulls(len(array))
        children.append(_convert_field(child, field, allowed_nulls=array.null_count))
    if given:
        raise ValueError(f"its field {next(iter(given))!r} would be lost")
    return lists.build_structs(array, children, target)
