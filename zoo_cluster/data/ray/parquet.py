"""Parquet files between Spark and Ray keep Spark's types. A read runs this in the user's process, a write in tasks.

Parquet has no type for a vector, and Spark's timestamps do not say that they have a zone. So Spark puts its own schema
in each file's footer. Ray neither reads nor writes that, and it takes the keys in folders' names for strings.
"""

import dataclasses
import datetime
import importlib.util
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...wire.errors import ConfigError
from ..values import conversion, nested, schemas

SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
_TIMESTAMP_KEY = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d{1,6})?")


def for_spark(tables: list[pa.Table], keys: list[str]) -> pa.Table:
    """Returns one task's rows as Spark would write them, with Spark's schema if Parquet's own does not tell all."""
    table = pa.concat_tables(tables, promote_options="permissive")
    spark_schema = _footer(pa.schema([field for field in table.schema if field.name not in keys]))
    for field in table.schema:
        stored = nested.rewritten(field.type, _as_stored)
        if stored != field.type:
            with suppress(ConfigError):  # it has nanoseconds, which stay
                table = conversion.retype(table, [field.with_type(stored)])
    return table.replace_schema_metadata({SPARK_SCHEMA_KEY: spark_schema} if spark_schema else None)


def _as_stored(kind: Any) -> Any:
    if pa.types.is_struct(kind) and schemas.fixed_srid(kind) is None:
        # Older releases of Arrow refuse to write a null struct with required fields.
        return pa.struct([field.with_nullable(True) for field in kind])
    if pa.types.is_time64(kind):
        return pa.time64("us")
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        return pa.timestamp("us", kind.tz)
    if pa.types.is_duration(kind):
        return pa.duration("us")
    return _without_geometries(kind)


def _footer(schema: pa.Schema) -> str | None:
    if not any(map(schemas.is_ambiguous, schema)):
        return None
    # In a file, a tensor is the flat list that holds it.
    stored = pa.schema([field.with_type(getattr(field.type, "storage_type", field.type)) for field in schema])
    return str(schemas.spark_schema([conversion.to_spark_types(pa.Table.from_batches([], stored)).schema]).json())


class ParquetRead:
    """One call of `read_parquet`, with `dataset` as Ray would return it.

    Ray has two readers: the first can be told nothing more, and the second can be told the types.
    """

    def __init__(self, source: Any, read: Callable[..., Any]) -> None:
        self._source = source
        self._read = read
        self.dataset = read()
        self.takes_types = hasattr(source, "_user_schema")
        self.takes_null_keys = self.takes_types and hasattr(source._partitioning, "null_fallback")

    def schema(self) -> Any:
        """Returns what Ray has found in the files, or None if the user has chosen the types."""
        if getattr(self._source, "_user_schema", None) is not None:
            return None
        return getattr(self.dataset.schema(fetch_if_missing=False), "base_schema", None)

    def keyed_folders(self) -> list[str]:
        """Returns the files' folders, if their names hold keys that the user has given no type."""
        import pyarrow.fs

        partitioning = self._source._partitioning
        if partitioning is None or partitioning.style != "hive" or partitioning.field_types:
            return []
        if not self.takes_types:
            return [os.path.dirname(path) for path in self.dataset.input_files()]
        filesystem = self._source.filesystem
        found = filesystem.get_file_info(self._source.paths)
        for folder in [info for info in found if info.type == pyarrow.fs.FileType.Directory]:
            found += filesystem.get_file_info(pyarrow.fs.FileSelector(folder.path, recursive=True))
        return [os.path.dirname(info.path) for info in found if info.is_file]

    def with_types(self, schema: Any, null_key: str) -> Any:
        """Reads again. Unlike a later step, this keeps Ray's pushdown of columns and filters."""
        source = self._source
        source._user_schema = schema
        # In nanoseconds, Spark's timestamps before 1677 and after 2262 would wrap around.
        source._parquet_format_kwargs = {"coerce_int96_timestamp_unit": "us", **source._parquet_format_kwargs}
        if self.takes_null_keys and source._partitioning.null_fallback is None:
            source._partitioning = dataclasses.replace(source._partitioning, null_fallback=null_key)
        return self._read()


def with_spark_types(read: ParquetRead) -> Any:
    """Returns the Dataset of some files with the types that Spark would give them, or None if they are not Spark's."""
    found = read.schema()
    if not isinstance(found, pa.Schema) or SPARK_SCHEMA_KEY not in (found.metadata or {}):
        return None
    if not importlib.util.find_spec("pyspark"):  # only it can read the footer, and an attached client may lack it
        return None
    described = json.loads(found.metadata[SPARK_SCHEMA_KEY])["fields"]
    wanted = {field.name: field for field in _fields_to_retype(described, found)}
    stored_names = {field["name"] for field in described}
    key_names = [field.name for field in found if field.name not in stored_names and field.type == pa.string()]
    keys = {
        name: key for name, key in key_types(read.keyed_folders() if key_names else []).items() if name in key_names
    }
    wanted.update({name: pa.field(name, kind) for name, (kind, _) in keys.items()})

    # What Ray's reader cannot do is left to a step after it.
    text_keys = [name for name, (_, has_null) in keys.items() if has_null and not read.takes_null_keys]
    later = {*text_keys, *(name for name, field in wanted.items() if not _is_read_directly(field.type))}
    ds = read.dataset
    if not read.takes_types:
        text_keys = list(keys)
        later = set(wanted)
    elif wanted:
        fields = [_as_read(field, wanted.get(field.name), text_keys) for field in found]
        ds = read.with_types(pa.schema(fields), NULL_KEY)
    if not later:
        return ds
    later_schema = pa.schema([field for name, field in wanted.items() if name in later])
    return ds.map_batches(spark_types, fn_args=(later_schema, text_keys), batch_format="pyarrow", batch_size=None)


def _fields_to_retype(described: list[dict[str, Any]], found: pa.Schema) -> Iterator[pa.Field]:
    from pyspark.sql.types import StructField, StructType

    for one in described:
        if one["name"] not in found.names or isinstance(found.field(one["name"]).type, pa.BaseExtensionType):
            continue
        try:
            # Parsing a user-defined type would import or unpickle whatever the file names.
            spark_field = StructField.fromJson(schemas.without_foreign_types(one))
            field = schemas.arrow_schema(StructType([spark_field])).field(0)
        except (ValueError, TypeError):  # a type of a later Spark, or one that Arrow lacks
            continue
        if "typed_value" in str(found.field(field.name).type) and "variant" in spark_field.simpleString():
            raise ConfigError(
                f"Column {field.name!r} has variants that Spark has shredded, which only Spark can put together. "
                "Use ctx.from_spark(spark.read.parquet(...)), or pass a schema= without that column."
            )
        if schemas.is_ambiguous(field) or "time" in str(field.type):
            yield field.with_nullable(True)


def _is_read_directly(kind: Any) -> bool:
    return bool(nested.rewritten(kind, _without_geometries) == kind)


def _without_geometries(kind: Any) -> Any:
    return kind if schemas.fixed_srid(kind) is None else pa.binary()


def _as_read(found: pa.Field, wanted: pa.Field | None, text_keys: list[str]) -> pa.Field:
    if wanted is None or found.name in text_keys:
        return found
    return wanted.with_type(nested.rewritten(wanted.type, _without_geometries))


def key_types(folders: list[str]) -> dict[str, tuple[Any, bool]]:
    """Returns the type of each key in names such as `year=2024`, and whether it has a null."""
    texts: dict[str, set[str]] = {}
    for part in {part for folder in folders for part in folder.split("/") if part.count("=") == 1}:
        name, _, text = part.partition("=")
        texts.setdefault(name, set()).add(urllib.parse.unquote(text))
    return {name: (_key_type(found - {NULL_KEY}), NULL_KEY in found) for name, found in texts.items()}


def _key_type(texts: set[str]) -> Any:
    """No file has the keys' types. They are inferred as in Spark, but a key such as `007` stays a string."""

    def all_are(parse: Callable[[str], Any], spell: Callable[[Any], str] = str) -> bool:
        try:
            return bool(texts) and all(spell(parse(text)) == text for text in texts)
        except ValueError:
            return False

    if all_are(int):
        numbers = [int(text) for text in texts]
        for kind in (pa.int32(), pa.int64()):
            if -(2 ** (kind.bit_width - 1)) <= min(numbers) and max(numbers) < 2 ** (kind.bit_width - 1):
                return kind
        digits = max(len(text.lstrip("-")) for text in texts)
        return pa.decimal128(digits, 0) if digits <= schemas.MAX_DECIMAL_DIGITS else pa.string()
    if texts and all(map(_is_double, texts)):
        return pa.float64()
    if all_are(datetime.date.fromisoformat):
        return pa.date32()
    if texts and all(map(_TIMESTAMP_KEY.fullmatch, texts)):
        return pa.timestamp("us")  # the name is in the zone of the session that wrote it, which no file tells
    return pa.string()


def _is_double(text: str) -> bool:
    """Tells whether Java spells a double so."""
    is_spelled_so = re.fullmatch(r"-?(0|[1-9]\d*)\.(0|\d*[1-9])(E-?\d+)?", text)
    return bool(is_spelled_so) and Decimal(text) == Decimal(repr(float(text)))


def spark_types(table: pa.Table, schema: pa.Schema, text_keys: list[str]) -> pa.Table:
    """Gives the columns that `schema` has their types. `text_keys` are keys that are still as in folders' names."""
    for field in schema:
        column = table.column(field.name)
        if field.name in text_keys:
            column = pc.if_else(pc.equal(column, NULL_KEY), None, column).cast(field.type)
        elif pa.types.is_integer(column.type) and pa.types.is_duration(field.type):
            column = column.cast(field.type)
        table = table.set_column(table.schema.get_field_index(field.name), field.name, column)
    return conversion.retype(table, schema)
