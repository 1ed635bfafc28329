import datetime as dt
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from decimal import Decimal

import pytest
import ray
from pyspark.sql import SparkSession
from support import lab, printed, wait_for, work

from zoo_cluster import ClusterError, ConfigError
from zoo_cluster.data.frames import transfer
from zoo_cluster.data.frames.stores import Stores
from zoo_cluster.data.values import schemas
from zoo_cluster.driver.spark import app as spark_app
from zoo_cluster.driver.spark import arrow as spark_arrow

pytestmark = [pytest.mark.spark(python="full"), pytest.mark.slow]
SCHEMA = (
    "id long, text string, money decimal(20, 4), moment timestamp, wall timestamp_ntz, day date, raw binary, "
    "ratio float, flag boolean, list array<array<int>>, nest struct<a: string, b: array<double>>, "
    "table map<string, long>"
)
MOMENT = dt.datetime(2024, 3, 31, 1, 30, 0, 123456, dt.timezone.utc)
ROWS = [
    (
        1,
        "é😀",
        Decimal("1234567890123456.7891"),
        MOMENT,
        dt.datetime(2024, 3, 31, 2, 30),
        dt.date(1969, 1, 2),
        b"\0\xff",
        0.5,
        True,
        [[1, None], None],
        ("x", [1.5]),
        {"k": None},
    ),
    (2**62 + 1, "", Decimal("-0.0001"), None, None, None, b"", None, False, [], (None, None), {}),
    (None,) * 12,
]


@pytest.fixture
def spark(sc):
    return SparkSession.builder.getOrCreate()


def ids(ds):
    return [number for block in ray.get(ds.to_arrow_refs(), timeout=120) for number in block["id"].to_pylist()]


@pytest.mark.corner
@pytest.mark.spark35
def test_awkward_frames_survive_a_round_trip(sc, spark, start):
    ctx = start()
    spark.conf.set("spark.sql.session.timeZone", "Europe/Berlin")
    full = spark.createDataFrame(sc.parallelize(ROWS, 7), SCHEMA)
    for df in (full, full.limit(0), full.where("id < 0"), spark.range(3).toDF("a.b c")):
        ds = ctx.from_spark(df)
        back = ctx.to_spark(ds)
        assert ds.count() == df.count()
        assert back.dtypes == df.dtypes
        assert back.collect() == df.collect()
    assert ray.get(ctx.from_spark(full).to_arrow_refs())[0]["moment"][0].as_py() == MOMENT
    with pytest.raises(ConfigError, match="two columns named 'id'"):
        ctx.from_spark(full.select("id", "id"))

    no_columns = ctx.from_spark(spark.range(5).select())
    assert no_columns.count() == len(no_columns.take_all()) == 5
    assert ctx.to_spark(no_columns).collect() == [()] * 5
    voids = spark.range(3).selectExpr("array() as empty", "null as nothing")
    assert ctx.to_spark(ctx.from_spark(voids)).collect() == voids.collect()


@pytest.mark.corner
@pytest.mark.spark35
def test_ml_columns_go_both_ways(spark, start, monkeypatch):
    import numpy as np
    from pyspark.ml.linalg import Vectors

    ctx = start()
    monkeypatch.setattr(transfer, "_explained_vectors", threading.Event())
    rows = [
        (1, Vectors.dense(1, 2, 3), [0.5, 1.5], ["a", "b"], {"k": 1}, MOMENT),
        (None, Vectors.sparse(3, {1: 5.0}), [2.5, 3.5], ["c"], {}, None),
    ]
    ddl = "id long, features vector, embedding array<float>, tags array<string>, counts map<string, int>, at timestamp"
    df = spark.createDataFrame(rows, schemas.parse_schema(spark, ddl)).coalesce(1)
    with pytest.warns(UserWarning, match="'features' reaches Ray as a struct.*vectors='dense'") as caught:
        ds = ctx.from_spark(df)
        nested = df.selectExpr("array(features, null) as vectors", "if(id = 1, features, null) as maybe")
        assert ctx.to_spark(ctx.from_spark(nested)).collect() == nested.collect()
    assert len([each for each in caught if "vectors=" in str(each.message)]) == 1
    untouched = ctx.to_spark(ds)
    assert untouched.dtypes == df.dtypes
    assert repr(untouched.collect()) == repr(df.collect())  # a sparse vector equals its dense form

    through_numpy = ds.map_batches(lambda batch: batch).materialize()
    assert ctx.to_spark(through_numpy).dtypes == df.dtypes
    assert ctx.to_spark(through_numpy, schema=ddl).collect() == df.collect()
    with pytest.raises(ConfigError, match="Column 'embedding' cannot"):
        ctx.to_spark(through_numpy, schema=ddl.replace("array<float>", "array<int>"))
    with pytest.raises(ConfigError, match="Column 'typo' of the schema is missing"):
        ctx.to_spark(through_numpy, schema=f"{ddl}, typo int")

    dense = ctx.from_spark(df.select("features"), vectors="dense")
    np.testing.assert_array_equal(dense.take_batch()["features"], np.array([[1.0, 2, 3], [0, 5, 0]]), strict=True)
    assert ctx.to_spark(dense, schema="features vector").collect() == df.select("features").collect()
    with pytest.raises(ConfigError, match="'maybe' has a null"):
        ctx.from_spark(nested, vectors="dense")
    with pytest.raises(ConfigError, match="'v' has vectors of 1 and of 2 elements"):
        ctx.from_spark(spark.createDataFrame([(Vectors.dense(1),), (Vectors.dense(1, 2),)], ["v"]), vectors="dense")
    # 160 MB when dense, from one batch of Spark's.
    wide = spark.createDataFrame([(Vectors.sparse(2**18, {7: 1.0}),)] * 80, ["v"]).coalesce(1)
    assert ctx.from_spark(wide, vectors="dense").num_blocks() >= 3

    no_rows = ctx.from_spark(df.limit(0), vectors="dense").map_batches(lambda batch: batch)
    assert ctx.to_spark(no_rows, schema=ddl).dtypes == df.dtypes
    with pytest.raises(ConfigError, match="no rows.*schema="):
        ctx.to_spark(no_rows)
    varying = ray.data.from_items([{"x": np.ones((size, 2), "int8")} for size in (1, 2)], override_num_blocks=1)
    assert ctx.to_spark(varying).collect() == [([[1, 1]],), ([[1, 1], [1, 1]],)]

    without_raydp = ray.data.from_spark(spark.range(10), parallelism=3)
    assert without_raydp.num_blocks() == 3
    assert without_raydp.to_spark(spark).groupBy().sum().first()[0] == 45
    ctx.stop()
    assert "raydp" not in sys.modules


@pytest.mark.spark35
def test_long_texts_do_not_exhaust_the_executors(spark, start):
    ds = start().from_spark(spark.range(0, 4000, 1, 1).selectExpr("repeat(md5(string(id)), 8000) as body"))
    assert ds.count() == 4000
    assert ds.size_bytes() >= 4000 * 256_000


@pytest.mark.corner
def test_datasets_made_in_ray_reach_spark_and_outlive_the_cluster(spark, start):
    import pandas as pd
    import pyarrow as pa

    ctx = start()
    mixed = ray.data.from_arrow(
        [
            pa.table({"a": [None], "b": pa.array([1], pa.uint8())}),
            pa.table({"a": ["x"], "b": pa.array([200], pa.uint8())}),
        ]
    )
    frames = [
        ctx.to_spark(ds)
        for ds in (
            ray.data.range(1000).filter(lambda row: row["id"] % 2),
            mixed,
            ray.data.from_pandas(pd.DataFrame({"t": [pd.Timestamp("2020-01-02")]})),
        )
    ]
    with pytest.raises(ConfigError, match="Column 'thing' cannot go to Spark"):
        ctx.to_spark(ray.data.from_items([{"thing": object()}]))
    wait_for(lambda: not lab.stored_blocks())
    ctx.stop()
    assert frames[0].groupBy().sum().first()[0] == 250_000
    assert frames[1].collect() == [(None, 1), ("x", 200)]
    assert frames[2].collect() == [(dt.datetime(2020, 1, 2),)]


@pytest.mark.corner
def test_rows_cross_hosts_while_actors_hold_every_cpu(spark, start, monkeypatch):
    import pandas as pd

    ctx = start(num_ray_nodes=1)
    of_pandas = ray.data.from_pandas(pd.DataFrame({"a": [1, 2]}))
    actor = work.actor_on(work.members(ctx)[0], num_cpus=2)
    ds = ctx.from_spark(spark.range(0, 400_000, 1, 8))
    assert ids(ds) == list(range(400_000))
    quick = ctx.to_spark(ds)
    monkeypatch.setattr(spark_arrow, "_batch_decoder", lambda _: None)  # as in a Spark without SparkR
    assert quick.groupBy().sum().first()[0] == ctx.to_spark(ds).groupBy().sum().first()[0] == sum(range(400_000))
    assert ctx.to_spark(of_pandas).collect() == [(1,), (2,)]
    assert ctx.from_spark(spark.range(0)).count() == 0
    assert work.count(actor) == 2


def test_batches_are_bounded_without_a_change_to_the_session(spark):
    def measure(batches):
        import pyarrow as pa

        for batch in batches:
            yield pa.RecordBatch.from_pydict({"rows": [len(batch)], "size": [batch.nbytes]})

    def batches_of(df):
        return spark_arrow.collect_mapped(spark_app.describe(spark.sparkContext), df, measure, "rows long, size long")

    name = "spark.sql.execution.arrow.maxRecordsPerBatch"
    batch_rows, batch_mb = (10_000, 42) if spark.version.startswith("3.") else (4096, 20)
    narrow = spark.range(0, 20_000, 1, 1)
    assert batches_of(narrow.selectExpr("id", "uuid()"))[0].rows == batch_rows
    assert batches_of(narrow.selectExpr("array(id)"))[0].rows == 10_000
    assert batches_of(narrow.mapInArrow(lambda batches: batches, narrow.schema))[0].rows == 10_000
    skewed = batches_of(narrow.selectExpr("repeat('x', if(id between 9000 and 9099, 1000000, 1))"))
    assert sum(batch.rows for batch in skewed) == 20_000
    assert max(batch.size for batch in skewed) < batch_mb * 10**6
    with spark_arrow.counting_rows(spark.sparkContext):
        assert spark.conf.get(name, None) is None
    assert spark.sparkContext.getLocalProperty(name) is None
    spark.conf.set(name, 7000)
    try:
        assert batches_of(narrow)[0].rows == 7000
    finally:
        spark.conf.unset(name)


def test_a_retried_task_adds_no_rows_and_more_than_the_store_spills(spark, start):
    def fail_once(batches):
        from pyspark import TaskContext

        for index, batch in enumerate(batches):
            if index == 5 and TaskContext.get().attemptNumber() == 0:
                os._exit(1)
            yield batch

    ctx = start(object_store_memory="80MiB")
    df = spark.range(0, 300_000, 1, 4).selectExpr("id", "repeat('x', 1000) as padding")
    received = lambda: int(lab.run_on("driver", "sh", "-c", "grep br0 /proc/net/dev").split()[1])  # noqa: E731
    before = received()
    ds = ctx.from_spark(df.mapInArrow(fail_once, df.schema))
    assert tuple(ctx.to_spark(ds).selectExpr("count(*)", "count(distinct id)", "sum(length(padding))").first()) == (
        300_000,
        300_000,
        3 * 10**8,
    )
    assert received() - before < 2 * 10**7, "rows passed through the driver's host"
    assert [path for folder in lab.folders() for path in folder.glob("spill/ray_spilled_objects*/*")]


def test_blocks_outlive_spark_workers_a_restart_and_a_scale_in(spark, start):
    ctx = start(drain_timeout=1)
    ds = ctx.from_spark(spark.range(0, 400_000, 1, 8))
    lab.kill_spark_workers()
    node = work.members(ctx)[1]
    lab.daemon(node, "raylet").kill()
    work.await_successor(ctx, node)
    ctx.scale(1)
    wait_for(lambda: len(ctx.status().nodes) == 2)
    assert ids(ds) == list(range(400_000))


def test_reserve_mode_without_a_free_slot_says_so(spark, start):
    ctx = start(slots="reserve")
    with pytest.raises(ClusterError, match="reserve every task slot"):
        ctx.from_spark(spark.range(10))
    ctx.stop()
    assert ids(start(slots="reserve", ray_node_cpu_cores=1).from_spark(spark.range(10))) == list(range(10))


def test_another_application_needs_no_slot_and_no_executor_of_the_clusters(spark, start, monkeypatch):
    """This application stands in for a colleague's, whose executors' ids mean other hosts."""
    ctx = start(num_ray_nodes=1)
    (node,) = work.members(ctx)
    for part in (ctx._cluster.data, ctx._cluster.streaming):
        monkeypatch.setattr(part, "_is_clusters_app", lambda app: False)
    listed = Stores.all
    monkeypatch.setattr(Stores, "has_free_task_slot", lambda _: False)
    monkeypatch.setattr(Stores, "all", lambda self: [replace(s, executor=s.executor and "77") for s in listed(self)])
    preferred = set()
    held_frame = spark_arrow.held_frame

    def note_places(app, session, items, *rest):
        preferred.update(executor for _, executor in items)
        return held_frame(app, session, items, *rest)

    monkeypatch.setattr(spark_arrow, "held_frame", note_places)
    back = ctx.to_spark(ctx.from_spark(spark.range(0, 1000, 1, 4)))
    assert preferred == {node.executor}
    doubled = ctx.map_batches(back, lambda batch: {"id": batch["id"] * 2}, schema="id long")
    assert doubled.groupBy().sum().first()[0] == 999_000


def test_a_long_conversion_shows_its_progress_and_an_interrupt_cancels_its_work(sc, spark, start, capfd):
    def interrupt_at_bar(step):
        wait_for(lambda: step in printed())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def stall(batches):
        time.sleep(600)
        yield from batches

    ctx = start()
    own_jobs = set(sc.statusTracker().getActiveJobsIds())
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # as a notebook has it, in place of PySpark's
    try:
        threading.Thread(target=interrupt_at_bar, args=["0 of 2 tasks to hand a DataFrame to Ray"]).start()
        with pytest.raises(KeyboardInterrupt):
            ctx.from_spark(spark.range(2, numPartitions=2).mapInArrow(stall, "id long"))
        wait_for(lambda: set(sc.statusTracker().getActiveJobsIds()) <= own_jobs)

        def interrupt_when_busy():
            wait_for(lambda: ctx.status().used_cpus)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        threading.Thread(target=interrupt_when_busy).start()
        with pytest.raises(KeyboardInterrupt):
            ctx.to_spark(ray.data.range(1).map(lambda row: [time.sleep(0.1) for _ in range(6000)]))
        wait_for(lambda: not ctx.status().used_cpus)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert ctx.to_spark(ctx.from_spark(spark.range(5))).count() == 5
