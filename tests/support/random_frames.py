"""Seeded random Spark schemas with rows, as the plain values that Arrow's `to_pylist` gives."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
from pyspark.sql import types as T

from zoo_cluster.data.values import schemas

_START = dt.datetime(1950, 1, 1)


def _integer(bits):
    limit = 2 ** (bits - 1)
    return lambda rng: rng.choice([-limit, limit - 1, 0, rng.randrange(-limit, limit)])


def _wall_time(rng):
    return _START + dt.timedelta(microseconds=rng.randrange(4 * 10**15))


_KEYS = {
    T.ByteType(): _integer(8),
    T.ShortType(): _integer(16),
    T.IntegerType(): _integer(32),
    T.LongType(): _integer(64),
    T.StringType(): lambda rng: "".join(rng.choices("aé😀\0 ,", k=rng.randrange(20))),
    T.DateType(): lambda rng: _wall_time(rng).date(),
}
_LEAVES = {
    **_KEYS,
    T.BooleanType(): lambda rng: rng.random() < 0.5,
    T.FloatType(): lambda rng: rng.choice([float("inf"), float("nan"), rng.randrange(-999, 999) / 8]),
    T.DoubleType(): lambda rng: rng.choice([float("nan"), -0.0, 3.0, rng.uniform(-1e300, 1e300)]),
    T.DecimalType(25, 4): lambda rng: Decimal(rng.randrange(-(10**24), 10**24)).scaleb(-4),
    T.DecimalType(9, 2): lambda rng: Decimal(rng.randrange(10 ** rng.randrange(9))).scaleb(-2),
    T.BinaryType(): lambda rng: bytes(rng.choices(b"\0\0a\xff", k=rng.randrange(5))),
    T.TimestampType(): lambda rng: _wall_time(rng).replace(tzinfo=dt.timezone.utc),
    T.TimestampNTZType(): _wall_time,
    T.DayTimeIntervalType(): lambda rng: dt.timedelta(microseconds=rng.randrange(-(10**14), 10**14)),
    T.DayTimeIntervalType(0, 0): lambda rng: dt.timedelta(days=rng.randrange(-999, 999)),
    T.NullType(): lambda rng: None,
}


def random_type(rng, depth=3):
    kind = rng.choice(["leaf", "array", "map", "struct"]) if depth else "leaf"
    if kind == "array":
        return T.ArrayType(random_type(rng, depth - 1))
    if kind == "map":
        return T.MapType(rng.choice(list(_KEYS)), random_type(rng, depth - 1))
    if kind == "struct":
        return random_schema(rng, rng.randint(1, 3), depth - 1)
    return rng.choice(list(_LEAVES))


def random_schema(rng, columns, depth=3):
    return T.StructType([T.StructField(f"f{index}", random_type(rng, depth)) for index in range(columns)])


def random_value(rng, spark_type):
    if rng.random() < 0.15:
        return None
    if isinstance(spark_type, T.ArrayType):
        return [random_value(rng, spark_type.elementType) for _ in range(rng.randrange(4))]
    if isinstance(spark_type, T.MapType):
        keys = dict.fromkeys(_KEYS[spark_type.keyType](rng) for _ in range(rng.randrange(4)))
        return {key: random_value(rng, spark_type.valueType) for key in keys}
    if isinstance(spark_type, T.StructType):
        return random_row(rng, spark_type)
    return _LEAVES[spark_type](rng)


def random_row(rng, schema):
    return {field.name: random_value(rng, field.dataType) for field in schema}


def random_table(rng, schema, rows):
    """It passes through Arrow's format, because `from_pylist` drops the metadata of a map's values."""
    table = pa.Table.from_pylist([random_row(rng, schema) for _ in range(rows)], schemas.arrow_schema(schema))
    return pa.table(pa.ipc.read_record_batch(table.to_batches()[0].serialize(), table.schema))
