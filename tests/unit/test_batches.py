"""What a user's function gets and gives back, on a Dataset from Spark and in a stream. Nothing here starts Ray."""

import copy
import datetime as dt
import json
import os
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import VectorUDT
from pyspark.sql.types import StructType
from ray.data.extensions import ArrowTensorArray
from support.random_frames import random_schema, random_table

from zoo_cluster import ConfigError
from zoo_cluster.data.ray import datasets, parquet
from zoo_cluster.data.streaming.actor import BatchFunction
from zoo_cluster.data.values import conversion, schemas

pytestmark = pytest.mark.corner
BIG = 2**60 + 1
NAN = float("nan")


def on_dataset(fn, table, batch_format="numpy"):
    return datasets._over_tables(fn, batch_format, writable=False)(table)


def on_stream(fn, table, batch_format="numpy", schema=None):
    return BatchFunction(fn, (), {}, (), {}, batch_format, schema or table.schema)(table)


def on_rows(fn, table):
    rows = [fn(row) for row in table.to_pylist()]
    return datasets._rows_to_table({name: [row[name] for row in rows] for name in rows[0]}, table)


def assert_same(result, expected):
    result.validate(full=True)
    assert result.schema.names == expected.schema.names
    for field in expected.schema:
        assert result.field(field.name).equals(field, check_metadata=True), (result.field(field.name), field)
        assert repr(result[field.name].to_pylist()) == repr(expected[field.name].to_pylist())  # tells NaN from null


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 25))))
def test_columns_come_back_the_same_when_rows_are_dropped_and_reordered(seed):
    rng = random.Random(seed)
    schema = random_schema(rng, 8)
    whole = random_table(rng, schema, 30)
    table = whole.slice(rng.randrange(9), rng.choice([1, 3, 20]))
    kept = rng.choices(range(len(table)), k=rng.choice([0, 1, 5, 30]))
    expected = pa.concat_tables([table[:0], *(table.slice(row, 1) for row in kept)])
    functions = [
        ("numpy", lambda batch: {name: values[kept] for name, values in batch.items()}),
        ("numpy", lambda batch: {name: copy.deepcopy(values)[kept] for name, values in batch.items()}),
        ("numpy", lambda batch: {name: [values[row] for row in kept] for name, values in batch.items()}),
        ("numpy", lambda batch: pd.DataFrame(batch).iloc[kept]),
        ("pandas", lambda batch: batch.iloc[kept]),
    ]
    for run in (on_dataset, on_stream):
        for batch_format, fn in functions:
            assert_same(run(fn, table, batch_format), expected)
        assert_same(run(lambda batch: batch, table), table)
    assert_same(on_rows(lambda row: row, table), table)


def test_a_function_gets_rays_types_unless_they_would_round():
    table = pa.table(
        {
            "small": pa.array([1, None], pa.int32()),
            "big": [BIG, None],
            "whole": [BIG, 1],
            "ratio": pa.array([0.5, None], pa.float32()),
            "list": [[BIG, None], [1]],
            "nest": [{"id": BIG}, {"id": None}],
            "at": pa.array([0, None], pa.timestamp("us", "+08:00")),
        }
    )
    seen = {}
    on_dataset(lambda batch: seen.update(batch) or batch, table)
    kinds = {name: str(values.dtype) for name, values in seen.items()}
    assert kinds == {
        "small": "float64",
        "big": "object",
        "whole": "int64",
        "ratio": "float32",
        "list": "object",
        "nest": "object",
        "at": "datetime64[us]",
    }
    assert np.isnan(seen["small"][1]) and np.isnan(seen["ratio"][1])
    assert seen["big"][0] == seen["list"][0][0] == seen["nest"][0]["id"] == BIG


@pytest.mark.parametrize(
    ("values", "fn", "expected"),
    [
        (pa.array([1, None, 4]), lambda x: x / 2, pa.array([0.5, None, 2.0])),
        (pa.array([1, 2], pa.int32()), lambda x: x.astype(np.int64), pa.array([1, 2])),
        (pa.array([1, 2]), lambda x: x.astype(float), pa.array([1.0, 2.0])),
        (pa.array([0.5, None]), lambda x: x.astype(np.float32), pa.array([0.5, None], pa.float32())),
        (pa.array([None, 2, 1]), np.sort, pa.array([1, 2, None])),
        (pa.array([None, 2.0, 1.0]), np.sort, pa.array([1.0, 2.0, None])),
        (pa.array([None, -1.0]), lambda x: np.where(x < 0, np.nan, -x), pa.array([None, NAN])),
        (pa.array([Decimal("1.5")], pa.decimal128(9, 2)), lambda x: x * 2, pa.array([3], pa.decimal128(9, 2))),
        (
            pa.array([Decimal("1.5")], pa.decimal128(9, 1)),
            lambda x: x * x,
            pa.array([Decimal("2.25")], pa.decimal128(38, 2)),
        ),
        (
            pa.array([0], pa.timestamp("us", "UTC")),
            lambda x: x + np.timedelta64(1, "ns"),
            pa.array([1], pa.timestamp("ns", "UTC")),
        ),
        (pa.array([[1], [2, 3]]), lambda x: [row[:1] * 2 for row in x], pa.array([[2], [4]])),
        (pa.array([None], pa.string()), lambda x: pd.Series(x).astype(float), pa.array([None], pa.float64())),
        (pa.array(["a", "b"]), lambda _: [0, NAN], pa.array([0, NAN])),
        (pa.array(["a"]), lambda _: np.array([b"a\0b"]), pa.array([b"a\0b"])),
        (pa.array(["a"]), lambda _: np.array(["a\0b"]), pa.array(["a\0b"])),
        (pa.array(["a"]), lambda _: np.array([b"a", b"bc"]), pa.array([b"a", b"bc"])),
        (pa.array([{"a": 1}], pa.struct({"a": pa.int8()})), lambda _: [{"a": 300}], pa.array([{"a": 300}])),
    ],
)
def test_computed_values_keep_the_type_that_the_function_gave_them(values, fn, expected):
    assert_same(on_dataset(lambda batch: {"x": fn(batch["x"])}, pa.table({"x": values})), pa.table({"x": expected}))


def test_rows_keep_a_type_that_the_function_chose():
    table = pa.table({"n": pa.array([1, None], pa.int8()), "at": pa.array([0, 0], pa.timestamp("us", "UTC"))})
    result = on_rows(lambda row: {"n": row["n"] and float(row["n"]), "at": row["at"].replace(tzinfo=None)}, table)
    assert result.schema.types == [pa.float64(), pa.timestamp("us")]


@pytest.mark.parametrize("batch_format", ["numpy", "pandas"])
def test_a_tensor_stays_a_tensor(batch_format):
    table = pa.table({"x": ArrowTensorArray.from_numpy(np.arange(6).reshape(2, 3)), "ids": [[1], None]})
    result = on_dataset(lambda batch: batch, table, batch_format)
    assert "tensor" in result["x"].type.extension_name
    assert conversion.to_spark_types(result).to_pydict() == {"x": [[0, 1, 2], [3, 4, 5]], "ids": [[1], None]}


def test_a_vector_is_known_by_its_field_alone():
    schema = schemas.arrow_schema(StructType().add("x", VectorUDT()))
    unmarked = pa.array([{"type": 1, "values": [0.5]}], pa.struct([f.remove_metadata() for f in schema[0].type]))
    table = pa.Table.from_arrays([unmarked], schema=schema)
    for result in (table, on_dataset(lambda batch: batch, table)):
        assert schemas.spark_schema([conversion.to_spark_types(result).schema]).simpleString() == "struct<x:vector>"


def test_a_renamed_column_keeps_its_values():
    table = pa.table({"ids": [[BIG, None], [1, 2]]})
    assert_same(on_dataset(lambda batch: {"new": batch["ids"]}, table), table.rename_columns(["new"]))


def test_a_files_footer_has_the_types_of_all_its_blocks_and_no_key():
    tables = [pa.table({"key": [1], "span": [dt.timedelta(1)], "new": [text]}) for text in (None, "a")]
    footer = json.loads(parquet.for_spark(tables, ["key"]).schema.metadata[parquet.SPARK_SCHEMA_KEY])
    assert [field["type"] for field in footer["fields"]] == ["interval day to second", "string"]


def test_new_arrays_and_unknown_objects_are_left_to_ray():
    def embed(batch):
        return {"list": np.stack(batch["list"]), "new": np.ones((2, 3)), "thing": [object(), object()]}

    kinds = [kind.extension_name for kind in on_dataset(embed, pa.table({"list": [[1.0], [2.0]]})).schema.types]
    assert ["tensor" in kind for kind in kinds] == [True, True, False]


@pytest.mark.parametrize(
    ("values", "fn", "way_out"),
    [
        ([BIG, None], lambda x: x.astype(float), "batch_format='pyarrow'"),
        ([None, NAN, 1.0], lambda x: np.where(np.isnan(x), np.nan, x), "batch_format='pyarrow'"),
        ([b"ab\0", b"abc"], lambda x: np.array(list(x)), "dtype=object"),
        ([b"\xff\0", b"\xff\1"], lambda x: x.astype("S2"), "dtype=object"),
    ],
)
@pytest.mark.parametrize("run", [on_dataset, on_stream])
def test_a_value_that_cannot_be_known_is_refused(run, values, fn, way_out):
    with pytest.raises(ConfigError, match=f"Column 'x'.*{way_out}"):
        run(lambda batch: {"x": fn(batch["x"])}, pa.table({"x": values}))


@pytest.mark.parametrize("kind", [pa.timestamp("ns"), pa.duration("ns")])
def test_nanoseconds_are_not_dropped(kind):
    with pytest.raises(ConfigError, match="Column 'x'.*nanoseconds.*floor"):
        conversion.to_spark_types(pa.table({"x": pa.array([1999], kind)}))


def test_a_struct_with_two_fields_of_one_name_is_refused():
    table = pa.table({"x": pa.StructArray.from_arrays([[1], [2]], ["a", "a"])})
    with pytest.raises(ConfigError, match="two fields have one name"):
        on_dataset(lambda batch: batch, table)


def test_years_after_9999_survive_within_a_struct():
    table = pa.table({"x": pa.array([{"at": 2**62}, {"at": None}], pa.struct({"at": pa.timestamp("us", "UTC")}))})
    assert on_dataset(lambda batch: batch, table) == on_stream(lambda batch: batch, table) == table


@pytest.mark.parametrize(
    ("java", "hours"),
    [("GMT+08:00", 8), ("GMT+8", 8), ("UTC-0330", -3.5), ("+8", 8), ("Z", 0), ("Asia/Tokyo", 9), ("CTT", 0)],
)
def test_each_zone_of_a_session_can_be_used(java, hours):
    batch = pa.record_batch({"x": pa.array([[0]]).cast(pa.list_(pa.timestamp("us", java)))})
    ((moment,),) = conversion.with_known_zones(batch)["x"].to_pylist()
    assert (moment.timestamp(), moment.utcoffset()) == (0, dt.timedelta(hours=hours))


@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        (["1", "-2"], pa.int32()),
        (["1", str(BIG)], pa.int64()),
        ([str(10**20)], pa.decimal128(21, 0)),
        (["0.5", "1.0E10"], pa.float64()),
        (["2024-03-01"], pa.date32()),
        (["2024-03-01 12%3A00%3A00"], pa.timestamp("us")),
        (["007", "1"], pa.string()),
        (["1.10"], pa.string()),
        (["20240301", "x"], pa.string()),
        ([], pa.string()),
    ],
)
def test_a_key_of_a_folder_gets_a_type_that_keeps_its_value(texts, kind):
    folders = [f"/table/k={text}" for text in [*texts, parquet.NULL_KEY]]
    assert parquet.key_types(folders) == {"k": (kind, True)}


def test_a_footer_cannot_name_code_to_load():
    foreign = {"type": "udt", "pyClass": "os.system", "serializedClass": "x", "sqlType": "long"}
    assert schemas.without_foreign_types({"type": "array", "elementType": foreign})["elementType"] == "long"
