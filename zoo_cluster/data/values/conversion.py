"""Converts Arrow tables to what Spark takes, in Spark's tasks and in Ray's workers.

A conversion that would change a value raises ConfigError. Arrow's "safe" casts are not enough for that: they let some
changes by, and refuse most nested types. So a column is first decoded to Arrow's plain layout, and then taken apart
down to flat arrays. Those are cast, and checked by casting them back.

Ray's tensor types must be known to the process, which they are once it has imported `ray.data`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...wire.errors import ConfigError
from . import arrays, nested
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
_SIGNIFICAND_BITS = {pa.float32(): 24, pa.float64(): 53}
_WIDEST_INTEGER = pa.decimal128(38, 0)
_OFFSET = re.compile(r"(?:GMT|UTC|UT)?([+-])(\d\d?)(?::?(\d\d))?")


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
            if arrays.is_pickled(column.type):  # whose type is inferred, so from all of them at once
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
    if nested.is_tensor(source):
        return _decoded(nested.tensors_to_lists(array))
    if arrays.is_pickled(source):
        return _decoded(arrays.to_array(array.to_pylist(), hint))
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
    if nested.is_list(source):
        elements = _to_spark_type(array.flatten())
        list_type = pa.list_(_nullable_field(source.value_field, elements))
        return nested.build_lists(nested.lengths_of(array), elements, nested.null_mask(array), list_type)
    if pa.types.is_map(source):
        entries = nested.entries_of(array)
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
        return nested.build_structs(array, children, pa.struct(fields))
    if pa.types.is_timestamp(source):
        return cast(array, pa.timestamp("us", "UTC" if source.tz else None))
    if pa.types.is_duration(source):
        return cast(array, pa.duration("us"))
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
        return nested.build_structs(array, [srids, array], target)
    if nested.is_vector(target):
        return _convert_to_vectors(array, target)
    if pa.types.is_struct(target):
        return _convert_to_structs(array, target)
    if array.type == target:
        return array
    return cast(array, target)


def _convert_to_lists(array: Any, target: Any) -> Any:
    if nested.has_vector_fields(array.type):
        array = nested.vectors_to_lists(_convert_to_vectors(array, nested.VECTOR_TYPE))
    elif pa.types.is_map(array.type):
        array = nested.entries_of(array)
    if not nested.is_list(array.type):
        raise ValueError(f"{array.type} is not a list")
    elements = _convert_field(array.flatten(), target.value_field)
    return nested.build_lists(nested.lengths_of(array), elements, nested.null_mask(array), target)


def _convert_to_maps(array: Any, target: Any) -> Any:
    if pa.types.is_map(array.type):
        array = nested.entries_of(array)
    if not nested.is_list(array.type):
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
    if nested.is_list(pairs.type) and (nested.lengths_of(pairs) == 2).all():
        elements = pairs.flatten()
        return [elements[0::2], elements[1::2]]
    raise ValueError(f"{pairs.type} is not a key with a value")


def _build_maps(entries: Any, keys: Any, values: Any, map_type: Any) -> Any:
    return nested.build_maps(nested.lengths_of(entries), keys, values, nested.null_mask(entries), map_type)


def _convert_to_vectors(array: Any, target: Any) -> Any:
    if nested.is_list(array.type):
        array = nested.vectors_from_lists(array)
    result = _convert_to_structs(array, target)
    nested.check_vectors(result)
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
    return nested.build_structs(array, children, target)


# Flat types.


def cast(array: Any, target: Any) -> Any:
    """Raises ValueError rather than change a value."""
    source = array.type
    if _is_time(source) != _is_time(target) and not (_is_text(source) or _is_text(target)):
        raise ValueError(f"{source} has no conversion to {target}")
    if pa.types.is_floating(source) and pa.types.is_floating(target):
        return _between_floats(array, target)
    if pa.types.is_floating(source) and pa.types.is_integer(target):
        _check_exact_integers(array)
    if pa.types.is_integer(source) and pa.types.is_integer(target):
        return array.cast(target)
    if source.id == target.id and (pa.types.is_timestamp(source) or pa.types.is_duration(source)):
        return _between_units(array, target)
    if pa.types.is_string(source) and _is_time(target):
        return _parse_time(array, target)
    result = _cast(array, target)
    _check_same(array, pc.equal(_cast(result, source), array))
    return result


def _between_units(array: Any, target: Any) -> Any:
    """Arrow takes a timestamp without a zone as UTC."""
    try:
        return array.cast(target)
    except pa.ArrowInvalid as error:
        if array.type.unit != "ns":
            raise
        raise ValueError(
            f"it has nanoseconds, and Spark keeps microseconds ({error}). "
            "Round them, as with `.dt.floor('us')`, or cast the column to int64"
        ) from None


def _is_time(arrow_type: Any) -> bool:
    return bool(pa.types.is_temporal(arrow_type))


def _is_text(arrow_type: Any) -> bool:
    return bool(pa.types.is_string(arrow_type))


def _cast(array: Any, target: Any) -> Any:
    if pa.types.is_integer(array.type) and pa.types.is_decimal(target):
        array = array.cast(_WIDEST_INTEGER)  # or Arrow would judge by the integer's type, and not by its value
    elif pa.types.is_decimal(array.type) and pa.types.is_floating(target):
        array = array.cast(pa.string())  # the direct cast does not always give the nearest float
    return array.cast(target)


def _check_same(array: Any, is_same: Any) -> None:
    changed = array.filter(pc.invert(is_same))
    if len(changed):
        raise ValueError(f"the value {str(changed[0])[:80]} would change")


def _between_floats(array: Any, target: Any) -> Any:
    """Rounds, since that is what a narrower float means. A value may not become infinite or zero."""
    result = array.cast(target)
    _check_same(array, pc.equal(pc.is_inf(array), pc.is_inf(result)))
    _check_same(array, pc.equal(pc.equal(array, 0), pc.equal(result, 0)))
    return result


def _check_exact_integers(array: Any) -> None:
    too_large = array.filter(pc.greater_equal(pc.abs(array), 2.0 ** _SIGNIFICAND_BITS[array.type]))
    if len(too_large):
        raise ValueError(
            f"the {array.type} {too_large[0]} is too large to be an exact integer. "
            "Compute it in integers, as with batch_format='pyarrow'"
        )


def _parse_time(texts: Any, target: Any) -> Any:
    """Arrow reads only texts with an offset into a zoned type, and only those without into any other."""
    if not pa.types.is_timestamp(target) or target.tz is None:
        return texts.cast(target)
    has_offset = pc.match_substring_regex(texts, r"[T ].*[Z+-]")
    zoned = pc.if_else(has_offset, texts, None).cast(target)
    in_utc = pc.if_else(has_offset, None, texts).cast(pa.timestamp(target.unit)).cast(target)
    return pc.coalesce(zoned, in_utc)


# Zones. Spark labels its timestamps with the session's zone, in Java's spelling, and Arrow knows only some of those.


def with_known_zones(batch: Any) -> Any:
    """Returns a RecordBatch with the same instants, in zones that Arrow, pandas and Python can all use."""
    fields = [field.with_type(nested.rewritten(field.type, _with_known_zone)) for field in batch.schema]
    return retype(batch, [field for field in fields if field != batch.field(field.name)])


def _with_known_zone(kind: Any) -> Any:
    if pa.types.is_timestamp(kind) and kind.tz:
        return pa.timestamp(kind.unit, known_zone(kind.tz))
    return kind


def known_zone(name: str) -> str:
    if offset := _OFFSET.fullmatch(name):  # first, because the zone database reads "GMT+8" as west of Greenwich
        sign, hours, minutes = offset.groups("00")
        return f"{sign}{int(hours):02}:{minutes}"
    if "/" in name or name == "UTC":
        return name
    try:
        pc.hour(pa.array([0], pa.timestamp("s", name)))
    except pa.ArrowInvalid:  # an abbreviation such as "PST", or a host without the database
        return "UTC"
    return name


# Tables as bytes, in Arrow's stream format.


def serialize(table: pa.Table) -> pa.Buffer:
    # A buffer that grows while it is written would be copied several times.
    counter = pa.MockOutputStream()
    _write_table(table, counter)
    payload = pa.allocate_buffer(counter.size())
    _write_table(table, pa.FixedSizeBufferWriter(payload))
    return payload


def deserialize(payload: pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(payload).read_all()


def _write_table(table: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
