import datetime as dt
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import types as T
from ray.data.extensions import ArrowPythonObjectArray, ArrowTensorArray
from support.random_frames import random_schema, random_table

from zoo_cluster import ConfigError
from zoo_cluster.data.values import conversion, schemas

pytestmark = pytest.mark.corner
UTC = dt.timezone.utc
NOON = dt.datetime(2024, 3, 31, 12)


def converted(values, spark_type, nullable=True):
    schema = schemas.arrow_schema(T.StructType([T.StructField("x", spark_type, nullable)]))
    table = conversion.convert(pa.table({"x": values}), schema)
    table.validate(full=True)
    assert table.schema == schema
    return table["x"].to_pylist()


def inferred(values):
    table = conversion.to_spark_types(pa.table({"x": values}))
    table.validate(full=True)
    return schemas.spark_schema([table.schema])["x"].dataType.simpleString(), table["x"].to_pylist()


def as_struct(vector):
    return dict(zip(["type", "size", "indices", "values"], VectorUDT().serialize(vector), strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_any_slice_of_a_nested_table_keeps_its_values_and_types(seed):
    rng = random.Random(seed)
    schema = random_schema(rng, 6)
    arrow_schema = schemas.arrow_schema(schema)
    whole = random_table(rng, schema, 30)
    table = whole.slice(rng.randrange(12), rng.randrange(18))
    plain = conversion.to_spark_types(table)
    assert schemas.spark_schema([plain.schema]) == schema
    for result in (plain, conversion.convert(table, arrow_schema), conversion.convert(plain, arrow_schema)):
        result.validate(full=True)
        assert repr(result.to_pylist()) == repr(table.to_pylist())  # NaN equals nothing


@pytest.mark.parametrize("seed", range(20))
def test_tensors_become_nested_arrays_of_the_same_element_type(seed):
    rng = np.random.default_rng(seed)
    dtype, name = [("float32", "float"), ("int8", "tinyint"), ("bool", "boolean"), ("uint8", "smallint")][seed % 4]
    dimensions = rng.integers(1, 4)
    fixed = rng.integers(0, 9, (7, *rng.integers(1, 4, dimensions))).astype(dtype)
    varying = np.empty(7, object)
    varying[:] = [rng.integers(0, 9, (row + 1, *rng.integers(1, 4, dimensions - 1))).astype(dtype) for row in range(7)]
    for tensors in (fixed, varying):
        type_name, values = inferred(ArrowTensorArray.from_numpy(tensors)[2:6])
        assert type_name == "array<" * dimensions + name + ">" * dimensions
        assert values == [tensor.tolist() for tensor in tensors[2:6]]


def test_a_null_tensor_is_a_null_array():
    storage = pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2))
    tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int8(), [2, 1]), storage)
    assert inferred(tensors) == ("array<array<tinyint>>", [[[1], [2]], None, [[3], [4]]])


@pytest.mark.parametrize(
    ("values", "type_name", "expected"),
    [
        (pa.array([[("k", 200)], None], pa.map_(pa.string(), pa.uint8())), "map<string,smallint>", None),
        (pa.array([dt.date(1960, 1, 2), None], pa.date64()), "date", None),
        (pa.array(["x" * 30, None], pa.string_view()), "string", None),
        (pa.array([["x"], None], pa.large_list(pa.string_view())), "array<string>", None),
        (pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())), "array<tinyint>", None),
        (pa.array([[], []], pa.list_(pa.null())), "array<void>", None),
        (pa.array(["a", None, "a"]).dictionary_encode(), "string", None),
        (pa.array([2**64 - 1], pa.uint64()), "decimal(20,0)", None),
        (pa.array(np.array([0.5], "float16")), "float", [0.5]),
        (pa.array([1000], pa.timestamp("ns")), "timestamp_ntz", [dt.datetime(1970, 1, 1, microsecond=1)]),
        (ArrowPythonObjectArray.from_objects([[("k", 1)], [], None]), "map<string,bigint>", None),
        (ArrowPythonObjectArray.from_objects([np.array(["a"], object), None]), "array<string>", [["a"], None]),
    ],
)
def test_arrow_types_get_the_nearest_type_of_spark(values, type_name, expected):
    assert inferred(values) == (type_name, expected or values.to_pylist())


@pytest.mark.parametrize(
    ("values", "spark_type", "expected"),
    [
        ([NOON], T.TimestampType(), [NOON.replace(tzinfo=UTC)]),
        (["2024-03-31 12:00", "2024-03-31T14:00+02:00"], T.TimestampType(), [NOON.replace(tzinfo=UTC)] * 2),
        ([dt.datetime(2024, 3, 31)], T.DateType(), [NOON.date()]),
        ([1.0, float("nan")], T.LongType(), [1, None]),
        ([float("nan")], T.StringType(), [None]),
        ([0.1], T.FloatType(), [float(np.float32(0.1))]),
        ([0.1], T.DecimalType(5, 2), [Decimal("0.10")]),
        ([7], T.DecimalType(3, 1), [Decimal("7.0")]),
        ([Decimal("0.3")], T.DoubleType(), [0.3]),
        ([7], T.StringType(), ["7"]),
        ([[["k", "v"]], []], T.MapType(T.StringType(), T.StringType()), [[("k", "v")], []]),
        ([{"b": 1}], T.StructType().add("a", "string").add("b", "byte"), [{"a": None, "b": 1}]),
        ([[1, 2], None], VectorUDT(), [as_struct(Vectors.dense(1, 2)), None]),
    ],
)
def test_a_schema_converts(values, spark_type, expected):
    assert converted(values, spark_type) == expected


@pytest.mark.parametrize(
    ("values", "spark_type"),
    [
        ([300], T.ByteType()),
        ([1.5], T.LongType()),
        ([2.0**53], T.LongType()),
        ([2**53 + 1], T.DoubleType()),
        ([1e300], T.FloatType()),
        ([1e-300], T.FloatType()),
        ([2], T.BooleanType()),
        ([0.125], T.DecimalType(5, 2)),
        ([Decimal("1.25")], T.DecimalType(5, 1)),
        ([Decimal("12345678901234567.891")], T.DoubleType()),
        ([1000], T.DecimalType(3, 0)),
        (["007"], T.IntegerType()),
        ([b"\xff"], T.StringType()),
        ([NOON], T.DateType()),
        (pa.array([1], pa.timestamp("ns")), T.TimestampType()),
        ([1], T.TimestampType()),
        ([1], T.NullType()),
        ([1], T.ArrayType(T.LongType())),
        ([[1]], T.LongType()),
        ([[1, None]], T.ArrayType(T.LongType(), containsNull=False)),
        ([[[1.5]]], T.ArrayType(T.ArrayType(T.LongType()))),
        ([{"a": 1, "b": 2}], T.StructType().add("a", "long")),
        ([[1.0, None]], VectorUDT()),
        ([{"type": 0, "size": 2, "indices": [2], "values": [1.0]}], VectorUDT()),
        ([{"type": 0, "size": 2, "indices": [0, 1], "values": [1.0]}], VectorUDT()),
    ],
)
def test_a_conversion_that_would_lose_a_value_names_the_column(values, spark_type):
    with pytest.raises(ConfigError, match="Column 'x' cannot"):
        converted(values, spark_type)


def test_columns_match_the_schema_by_name():
    schema = schemas.arrow_schema(T.StructType().add("a", "long").add("b", "long"))
    assert conversion.convert(pa.table({"b": [2], "a": [1]}), schema).to_pylist() == [{"a": 1, "b": 2}]
    assert conversion.convert(pa.table({"a": [1]}), schema, fill_missing=True).to_pylist() == [{"a": 1, "b": None}]
    with pytest.raises(ConfigError, match="'b' of the schema is missing"):
        conversion.convert(pa.table({"a": [1]}), schema)
    with pytest.raises(ConfigError, match="'c' is not in the schema"):
        conversion.convert(pa.table({"a": [1], "b": [2], "c": [3]}), schema)
    with pytest.raises(ConfigError, match="'x' has a null"):
        converted([1, None], T.LongType(), nullable=False)


@pytest.mark.parametrize("seed", range(10))
def test_sparse_and_dense_vectors_give_the_elements_that_spark_gives(seed):
    rng = random.Random(seed)

    def random_vector():
        size = rng.randrange(6)
        stored = {index: rng.random() for index in rng.sample(range(size), rng.randint(0, size))}
        sparse = Vectors.sparse(size, stored)
        return rng.choice([None, sparse, Vectors.dense(sparse.toArray())])

    vectors = [random_vector() for _ in range(20)]
    structs = pa.array([None if vector is None else as_struct(vector) for vector in vectors])
    expected = [None if vector is None else vector.toArray().tolist() for vector in vectors]
    assert converted(structs[3:], T.ArrayType(T.DoubleType())) == expected[3:]


def test_only_a_marked_struct_is_a_vector():
    schema = T.StructType().add("nested", T.ArrayType(VectorUDT())).add("lookalike", VectorUDT.sqlType())
    plain = conversion.to_spark_types(conversion.convert(pa.table({}), schemas.arrow_schema(schema), fill_missing=True))
    assert schemas.spark_schema([plain.schema]).simpleString() == schema.simpleString()


def test_a_pandas_frame_is_told_from_sparks():
    import pandas

    with pytest.raises(ConfigError, match=r"not DataFrame of pandas.*spark\.createDataFrame"):
        schemas.check_frame(pandas.DataFrame())
