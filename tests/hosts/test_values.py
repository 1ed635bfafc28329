"""A column that a function only passes on comes back the same, by every route."""

import multiprocessing
import os
import random
import tempfile

import numpy as np
import pytest
import ray
import ray.data
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from ray.data import read_parquet
from ray.data.expressions import col
from support.random_frames import random_row, random_schema

from zoo_cluster import ClusterError, ConfigError

pytestmark = [pytest.mark.spark(python="full"), pytest.mark.slow, pytest.mark.corner]
BIG = 2**60 + 1
POINT = "X'0101000000000000000000F03F0000000000000040'"


@pytest.fixture
def spark(sc):
    session = SparkSession.builder.getOrCreate()
    session.conf.set("spark.sql.session.timeZone", "GMT+08:00")
    yield session
    session.conf.unset("spark.sql.session.timeZone")


@pytest.fixture
def shared_folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield folder


def assert_same(back, df):
    """By their texts, which tell NaN from null and a sparse vector from a dense one."""
    assert sorted(back.dtypes) == sorted(df.dtypes)
    rows, expected = (frame.select(df.columns).orderBy("n").collect() for frame in (back, df))
    assert list(map(repr, rows)) == list(map(repr, expected))


def awkward_frame(spark):
    """The first of its three partitions has only nulls."""
    columns = [
        f"{BIG} + id",
        "int(id)",
        "if(id % 2 = 0, double('nan'), 0.5d)",
        "cast(id * id * id as decimal(18, 4))",
        "string(null)",
        "timestamp'2024-03-01 12:00:00Z'",
        "timestamp'2500-03-01 12:00:00Z'",
        "timestamp_ntz'2024-03-01 12:00:00'",
        "date'2024-03-01'",
        "date'2024-03-01' - date'2023-03-01'",
        "X'000100'",
        f"map('k', if(id = 5, null, {BIG}))",
        f"named_struct('ids', array({BIG}, null), 'g', map(1, array(1d, null)), 'at', timestamp'2024-03-01 12:00:00Z')",
    ]
    if spark.version >= "4.2":
        columns += [f"st_geomfromwkb({POINT})", f"array(st_geogfromwkb({POINT}))"]
    chosen = [f"if(id < 4 or id = 7, null, {column}) c{index}" for index, column in enumerate(columns)]
    vectors = [(5, Vectors.dense(1, 2)), (6, Vectors.sparse(9, {3: 1.0}))]
    with_vectors = spark.range(0, 12, 1, 3).join(
        spark.createDataFrame(vectors, ["id", "vec"]).hint("broadcast"), "id", "left"
    )
    return with_vectors.selectExpr("id n", "vec", *chosen).localCheckpoint()


def by_every_route(ds):
    """Steps that each keep all rows. One that changed a value would pass that on to the end."""

    def halves(batch):
        for remainder in (0, 1):
            yield {name: values[batch["n"] % 2 == remainder] for name, values in batch.items()}

    return (
        ds.map_batches(lambda batch: {name: values[::-1] for name, values in batch.items()})
        .map_batches(lambda batch: batch.sort_values("n"), batch_format="pandas")
        .map(lambda row: row)
        .flat_map(lambda row: [{**row, "copy": 0}, {**row, "copy": 1}])
        .filter(lambda row: row["copy"])
        .drop_columns(["copy"])
        .map_batches(halves, batch_size=3)
    )


def test_random_frames_come_back_the_same(sc, spark, start, shared_folder):
    def select(batch, names):
        return {name: batch[name] for name in names}

    ctx = start()
    for seed in range(int(os.environ.get("SEEDS", 1))):
        rng = random.Random(seed)
        schema = random_schema(rng, 20)
        rows = [{**random_row(rng, schema), "n": n} for n in range(30)]
        df = spark.createDataFrame(sc.parallelize(rows, 2), schema.add("n", "long")).localCheckpoint()
        ds = ctx.from_spark(df)
        assert_same(ctx.to_spark(ds, schema=df.schema), df)
        passed = by_every_route(ds).materialize()
        assert_same(ctx.to_spark(passed), df)
        writable = [name for name, kind in df.dtypes if spark.version >= "4.1" or "void" not in kind]
        passed.map_batches(select, fn_args=[writable]).write_parquet(f"{shared_folder}/{seed}")
        assert_same(spark.read.parquet(f"{shared_folder}/{seed}"), df.select(writable))
        streamed = ctx.map_batches(df, lambda batch: batch.iloc[::-1], schema=df.schema, batch_format="pandas")
        assert_same(streamed, df)


def test_awkward_columns_come_back_the_same_also_through_parquet(spark, start, shared_folder):
    class Identity:
        async def __call__(self, batch):
            return batch

    ctx = start()
    df = awkward_frame(spark)
    ds = ctx.from_spark(df)
    passed = by_every_route(ds).map_batches(Identity, concurrency=1).materialize()
    assert_same(ctx.to_spark(passed), df)
    passed.write_parquet(f"{shared_folder}/by-ray")
    assert_same(spark.read.parquet(f"{shared_folder}/by-ray"), df)
    assert_same(ctx.map_batches(df, lambda batch: {k: v[::-1] for k, v in batch.items()}, schema=df.schema), df)
    assert BIG + 5 in ds.take_batch(12)["c0"].tolist()

    keyed = df.selectExpr("*", "if(n < 3, null, int(n % 2)) key", "date'2024-03-01' day", "'007' code")
    keyed.write.partitionBy("key", "day", "code").parquet(f"{shared_folder}/by-spark")
    read = read_parquet(f"{shared_folder}/by-spark")
    assert_same(ctx.to_spark(read.map_batches(lambda batch: batch)), keyed)
    assert read.filter(expr=col("key") == 1).count() == 5

    cities = ["São Paulo", "東京/%C3%A9"]
    ray.data.from_items([{"city": city, "n": 1} for city in cities]).write_parquet(
        f"{shared_folder}/cities", partition_cols=["city"]
    )
    assert sorted(row.city for row in spark.read.parquet(f"{shared_folder}/cities").collect()) == cities
    assert sorted(row["city"] for row in read_parquet(f"{shared_folder}/cities").take_all()) == cities


def test_values_are_kept_wherever_a_dataset_goes(spark, start):
    @ray.remote(num_cpus=0)
    def derive(ds):
        return [row["id"] for row in ds.map_batches(lambda batch: batch).map(lambda row: row).take_all()]

    @ray.remote(num_cpus=0, max_calls=1)
    def read(shard):
        return [number for batch in shard.iter_batches() for number in batch["id"].tolist()]

    ctx = start()
    df = spark.range(0, 4, 1, 1).selectExpr("id n", f"if(id = 0, null, {BIG} + id) id")
    ds = ctx.from_spark(df)
    assert (
        ray.get(read.remote(*ds.streaming_split(1))) == ray.get(derive.remote(ds)) == [row.id for row in df.collect()]
    )
    assert_same(ctx.to_spark(ds.groupby(None).map_groups(lambda group: group)), df)
    nothing = ray.data.from_arrow(ray.get(ds.to_arrow_refs()[0])[:0])
    assert_same(ctx.to_spark(nothing.union(ds).map_batches(lambda batch: batch)), df)
    assert_same(ctx.to_spark(ds.map_batches(lambda batch: {k: v[:0] for k, v in batch.items()})), df.limit(0))
    with pytest.raises(ConfigError, match="no rows.*schema="):
        ctx.to_spark(ds.flat_map(lambda row: []))
    with pytest.raises(ray.exceptions.RayTaskError, match="Column 'id'.*round"):
        ctx.to_spark(ds.map_batches(lambda batch: {"id": batch["id"].astype(float)}))

    def read_in_child():
        with pytest.raises(ClusterError, match="forked child"):
            ds.take(1)

    child = multiprocessing.get_context("fork").Process(target=read_in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0

    # A partition of nulls says nothing of the type that the function gives the others.
    texts = ctx.from_spark(spark.range(0, 4, 1, 2).selectExpr("id n", "if(id < 2, null, string(id)) x"))
    parsed = ctx.to_spark(texts.map(lambda row: {**row, "x": row["x"] and int(row["x"])}))
    assert_same(parsed, spark.range(4).selectExpr("id n", "if(id < 2, null, id) x"))
    digests = [b"\0\1\2\3", b"ab\0d"]
    hashed = ctx.to_spark(ds.map_batches(lambda _: {"digest": np.array(digests)}))
    assert [bytes(row.digest) for row in hashed.collect()] == digests
