"""Spark's types as Arrow's, and back, and the checks of what a user passes as a DataFrame or a schema.

Arrow lacks some of Spark's types, such as vectors and the kinds of interval. A mark in a field's metadata names those,
and travels with the rows through Ray and Parquet. So a column comes back to Spark as what it was.

The user's process imports this at every start, and tasks do too. So it imports Arrow and PySpark only when called.
"""

import importlib
import importlib.util
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ...wire import network
from ...wire.errors import ConfigError

MAX_DECIMAL_DIGITS = 38
# Arrow holds an ML vector or matrix as a struct. This entry in the metadata of the struct's first field says which it
# is. There it travels with the type, through renames and nesting.
ML_TYPE_KEY = b"zoo_cluster.ml_type.v1"
# Several of Spark's types share one of Arrow's, as `interval day` and `interval second` do. This entry in a field's
# metadata has the type in Spark's JSON, unless it is the usual one.
SPARK_TYPE_KEY = b"zoo_cluster.spark_type.v1"
_SPATIAL_KEYS = (b"geometry", b"geography")  # these and `variant` are Spark's own
_TYPE_MARKS = frozenset({ML_TYPE_KEY, SPARK_TYPE_KEY, b"variant", *_SPATIAL_KEYS})
_ML_TYPES = frozenset(
    {
        "pyspark.ml.linalg.VectorUDT",
        "pyspark.ml.linalg.MatrixUDT",
        "pyspark.mllib.linalg.VectorUDT",
        "pyspark.mllib.linalg.MatrixUDT",
    }
)
# Quoted text, or the word `vector` where DDL has a type and not a name.
_VECTOR_IN_DDL = re.compile(r"""(`[^`]*`|'[^']*'|"[^"]*")|\bvector\b(?=\s*(?:[,>]|$|not\s+null|comment\s+'))""", re.I)
_VECTOR_STAND_IN = "struct<zoo_cluster_vector:int>"
OLDEST_PYARROW = 16  # the first that can rename a batch's columns, and that knows the view types


def require_libraries() -> None:
    missing = [name for name in ("pyarrow", "pandas", "fsspec") if not importlib.util.find_spec(name)]
    if missing:
        raise ConfigError(f"Moving DataFrames needs {', '.join(missing)}. Run `pip install 'zoo_cluster[data]'`.")


def require_arrow() -> None:
    """Refuses a PyArrow that is too old. The user's process checks its own, and so does each task of Spark and Ray."""
    import pyarrow

    if int(pyarrow.__version__.partition(".")[0]) < OLDEST_PYARROW:
        raise ConfigError(
            f"Moving DataFrames needs PyArrow {OLDEST_PYARROW} or later, and {network.host_name()} has "
            f"{pyarrow.__version__}. Run `pip install 'pyarrow>={OLDEST_PYARROW}'` for the Python there."
        )


def require_spark_frame(df: Any, caller: str) -> None:
    sql = sys.modules.get("pyspark.sql")  # an attached client may have no PySpark
    module = type(df).__module__
    if sql and isinstance(df, sql.DataFrame):
        return
    message = f"{caller} needs a DataFrame of this SparkContext, not {type(df).__name__}"
    if module != "builtins":
        message += f" of {module}"
    if module.partition(".")[0] == "pandas":
        message += ". Convert it with spark.createDataFrame()"
    raise ConfigError(f"{message}.")


def check_frame(df: Any) -> None:
    require_spark_frame(df, "from_spark")
    if df.isStreaming:
        raise ConfigError("from_spark needs a finite DataFrame, and this one is streaming. Use it in foreachBatch.")
    _check_unique(df.columns)


def _check_unique(names: list[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"A Dataset cannot have two columns named {name!r}. Rename one.")
        seen.add(name)


def parse_schema(session: Any, schema: Any) -> Any:
    """Returns the StructType for a user's `schema=`. Unlike Spark's own, this DDL knows the type `vector`."""
    from pyspark.sql.types import StructType

    if isinstance(schema, str):
        schema = _parse_ddl(session, schema)
    if not isinstance(schema, StructType):
        raise ConfigError(f"schema must be a StructType or DDL text, not {type(schema).__name__}")
    _check_unique(schema.names)
    return schema


def _parse_ddl(session: Any, text: str) -> Any:
    from pyspark.errors import PySparkException

    def restore_vector(spark_type: Any) -> Any:
        if spark_type.simpleString() == _VECTOR_STAND_IN:
            return _ml_type("pyspark.ml.linalg.VectorUDT")
        return spark_type

    spark_ddl = _VECTOR_IN_DDL.sub(lambda match: match[1] or _VECTOR_STAND_IN, text)
    try:
        parsed = session.createDataFrame([], spark_ddl).schema
    except PySparkException as error:
        raise ConfigError(f"schema {text!r} is not DDL such as 'id long, features vector': {error}") from None
    return _rewritten(parsed, restore_vector)


def _rewritten(spark_type: Any, rewrite: Callable[[Any], Any]) -> Any:
    """Applies `rewrite` to a type and to every type within it."""
    from pyspark.sql.types import ArrayType, MapType, StructField, StructType

    if isinstance(spark_type, ArrayType):
        spark_type = ArrayType(_rewritten(spark_type.elementType, rewrite), spark_type.containsNull)
    elif isinstance(spark_type, MapType):
        key_type = _rewritten(spark_type.keyType, rewrite)
        value_type = _rewritten(spark_type.valueType, rewrite)
        spark_type = MapType(key_type, value_type, spark_type.valueContainsNull)
    elif isinstance(spark_type, StructType):
        fields = [
            StructField(field.name, _rewritten(field.dataType, rewrite), field.nullable, field.metadata)
            for field in spark_type
        ]
        spark_type = StructType(fields)
    return rewrite(spark_type)


def _ml_type(name: str) -> Any:
    module, _, class_name = name.rpartition(".")
    return getattr(importlib.import_module(module), class_name)()


def _class_name(spark_type: Any) -> str:
    return f"{type(spark_type).__module__}.{type(spark_type).__name__}"


def vector_columns(schema: Any) -> list[str]:
    """Returns the names of a StructType's columns that are ML vectors."""
    ml_fields = [field for field in schema if _class_name(field.dataType) in _ML_TYPES]
    return [field.name for field in ml_fields if field.dataType.simpleString() == "vector"]


def arrow_schema(schema: Any) -> Any:
    """Returns the Arrow schema for a StructType, with timestamps in UTC and ML types marked."""
    import pyarrow as pa

    fields = []
    for field in schema:
        try:
            fields.append(_arrow_field(field.name, field.dataType, field.nullable))
        except TypeError:
            type_name = field.dataType.simpleString()
            raise ConfigError(f"Arrow cannot hold column {field.name!r}, which is {type_name}. Cast it.") from None
    return pa.schema(fields)


def _arrow_field(name: str, spark_type: Any, nullable: bool) -> Any:
    import pyarrow as pa
    from pyspark.sql.types import AtomicType

    arrow_type = _arrow_type(spark_type)
    # Spark says of `array()` that it holds voids and no nulls, which Arrow refuses.
    field = pa.field(name, arrow_type, nullable or pa.types.is_null(arrow_type))
    is_shared = pa.types.is_duration(arrow_type) or pa.types.is_time(arrow_type) or pa.types.is_string(arrow_type)
    if is_shared and isinstance(spark_type, AtomicType) and spark_type != _spark_type(field):
        return field.with_metadata({SPARK_TYPE_KEY: spark_type.json()})
    return field


def _arrow_type(spark_type: Any) -> Any:
    import pyarrow as pa
    from pyspark.sql.pandas.types import to_arrow_type
    from pyspark.sql.types import ArrayType, MapType, StructType, UserDefinedType

    if isinstance(spark_type, ArrayType):
        return pa.list_(_arrow_field("element", spark_type.elementType, spark_type.containsNull))
    if isinstance(spark_type, MapType):
        key = _arrow_field("key", spark_type.keyType, nullable=False)
        return pa.map_(key, _arrow_field("value", spark_type.valueType, spark_type.valueContainsNull))
    if isinstance(spark_type, StructType):
        return pa.struct([_arrow_field(field.name, field.dataType, field.nullable) for field in spark_type])
    if _class_name(spark_type) in _ML_TYPES:
        first, *others = _arrow_type(spark_type.sqlType())
        return pa.struct([first.with_metadata({ML_TYPE_KEY: _class_name(spark_type)}), *others])
    if isinstance(spark_type, UserDefinedType):
        return _arrow_type(spark_type.sqlType())
    if "timezone" in inspect.signature(to_arrow_type).parameters:
        return to_arrow_type(spark_type, timezone="UTC")
    return to_arrow_type(spark_type)


def ml_type_name(arrow_type: Any) -> str | None:
    """Returns the class of the ML type that an Arrow type is marked as, if any."""
    import pyarrow as pa

    if not pa.types.is_struct(arrow_type) or arrow_type.num_fields == 0:
        return None
    metadata = arrow_type.field(0).metadata or {}
    name = metadata.get(ML_TYPE_KEY, b"").decode(errors="replace")
    return name if name in _ML_TYPES else None


def is_ambiguous(field: Any) -> bool:
    """Tells whether a field has a type within it that Spark cannot tell from Arrow's or Parquet's alone."""
    import pyarrow as pa

    kind = field.type
    is_marked = not _TYPE_MARKS.isdisjoint(field.metadata or {})
    children = (kind.field(index) for index in range(kind.num_fields))
    return is_marked or pa.types.is_duration(kind) or pa.types.is_null(kind) or any(map(is_ambiguous, children))


def fixed_srid(arrow_type: Any) -> int | None:
    """Returns the reference system of a geometry or a geography, if all its values have the same."""
    import pyarrow as pa

    if not pa.types.is_struct(arrow_type) or [field.name for field in arrow_type] != ["srid", "wkb"]:
        return None
    metadata = arrow_type.field(1).metadata or {}
    srid = int(metadata.get(b"srid", -1))
    return srid if srid >= 0 and any(key in metadata for key in _SPATIAL_KEYS) else None


def without_foreign_types(described: Any) -> Any:
    """Returns a type in Spark's JSON with the plain type for each user-defined one, except for those of ML."""
    if isinstance(described, list):
        return [without_foreign_types(item) for item in described]
    if not isinstance(described, dict):
        return described
    if described.get("type") == "udt":
        name = described.get("pyClass")
        return _ml_type(name).jsonValue() if name in _ML_TYPES else without_foreign_types(described["sqlType"])
    return {key: without_foreign_types(value) for key, value in described.items()}


def spark_schema(schemas: Iterable[Any]) -> Any:
    """Returns a StructType that holds the rows of all these schemas, which come from `conversion.to_spark_types`."""
    import pyarrow as pa
    from pyspark.sql.types import StructField, StructType

    try:
        merged = pa.unify_schemas(list(schemas), promote_options="permissive")
    except pa.ArrowException as error:
        raise ConfigError(f"The Dataset's blocks disagree on a column's type: {error}. Pass schema=.") from None
    fields = []
    for field in merged:
        try:
            fields.append(StructField(field.name, _spark_type(field)))
        except TypeError:
            raise ConfigError(f"Spark has no type for column {field.name!r}, which is {field.type}.") from None
    return StructType(fields)


def _spark_type(field: Any) -> Any:
    import pyarrow as pa
    from pyspark.sql.pandas.types import from_arrow_type
    from pyspark.sql.types import ArrayType, DecimalType, MapType, StructField, StructType

    arrow_type = field.type
    if ml_name := ml_type_name(arrow_type):
        return _ml_type(ml_name)
    if pa.types.is_list(arrow_type):
        return ArrayType(_spark_type(arrow_type.value_field))
    if pa.types.is_map(arrow_type):
        return MapType(_spark_type(arrow_type.key_field), _spark_type(arrow_type.item_field))
    if pa.types.is_decimal(arrow_type):  # merging two scales can ask for more digits than any value has
        return DecimalType(min(arrow_type.precision, MAX_DECIMAL_DIGITS), arrow_type.scale)
    if named := (field.metadata or {}).get(SPARK_TYPE_KEY):
        described = {"name": "", "type": without_foreign_types(json.loads(named)), "nullable": True, "metadata": {}}
        named_type = StructField.fromJson(described).dataType
        if _arrow_type(named_type) == arrow_type:  # Arrow's functions may keep a field and change its type
            return named_type
    spark_type = from_arrow_type(arrow_type, prefer_timestamp_ntz=True)
    if isinstance(spark_type, StructType):  # and not a variant or a geometry, which Arrow also holds as structs
        return StructType([StructField(child.name, _spark_type(child)) for child in arrow_type])
    return spark_type
