"""One gigabyte from Spark to Ray and back, three ways. The trip ends when Spark has read every value."""

import os
import shutil
import sys
import threading
import time
from statistics import median

import psutil
import ray.data
from measuring import MB, ROUNDS, print_table, spark_with_executors_up, spread
from pyspark.sql import SparkSession

from zoo_cluster import RayContext

ROWS = 8_000_000  # of 128 bytes: a number, ten random doubles, and 36 characters with their offset
FOLDER = os.path.join(os.environ["LAB_LOGS"], "parquet")  # a local disk that all hosts see


def through_parquet(ctx, spark):
    def there(df):
        df.write.parquet(f"{FOLDER}/there")
        return ray.data.read_parquet(f"{FOLDER}/there")

    def back(ds):
        ds.write_parquet(f"{FOLDER}/back")
        return spark.read.parquet(f"{FOLDER}/back")

    return there, back


def in_parts(frame):
    size = len(frame) // 16
    return [frame.iloc[start : start + size] for start in range(0, len(frame), size)]


def through_pandas(ctx, spark):
    return (
        lambda df: ray.data.from_pandas(in_parts(df.toPandas())),
        lambda ds: spark.createDataFrame(ds.to_pandas()),
    )


WAYS = {
    "from_spark, to_spark": lambda ctx, _: (ctx.from_spark, ctx.to_spark),
    "Parquet": through_parquet,
    "toPandas()": through_pandas,
}


def round_trip(way, df, rows):
    """The seconds there and back, and how much the driver's Python and JVM grew at the most."""
    context = df.sparkSession.sparkContext
    driver, inputs = (
        [psutil.Process(), psutil.Process(context._gateway.proc.pid)],
        set(context._jsc.getPersistentRDDs()),
    )
    sizes, done = [], threading.Event()

    def watch():
        while not sizes or not done.wait(0.1):
            sizes.append(sum(each.memory_info().rss for each in driver))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    times = [time.perf_counter()]
    ds = way[0](df).materialize()
    times.append(time.perf_counter())
    result = way[1](ds)
    result.write.format("noop").mode("overwrite").save()
    times.append(time.perf_counter())
    done.set()
    watcher.join()
    assert ds.count() == result.count() == rows
    for number, held in dict(context._jsc.getPersistentRDDs()).items():
        if number not in inputs:
            held.unpersist(True)
    shutil.rmtree(FOLDER, ignore_errors=True)
    return times[1] - times[0], times[2] - times[1], times[2] - times[0], (max(sizes) - sizes[0]) / MB


def main():
    conf = {"spark__executor__memory": "3g", "spark__driver__memory": "4g", "spark__driver__maxResultSize": 0}
    conf |= {
        "spark__sql__execution__arrow__pyspark__enabled": "true",
        "spark__sql__execution__arrow__localRelationThreshold": 0,
    }
    conf["spark__executor__extraJavaOptions"] = "-XX:TieredStopAtLevel=4"  # the lab's JVMs start quickly and run slowly
    spark = SparkSession(spark_with_executors_up(**conf))
    columns = ["id", *(f"rand({seed}) as x{seed}" for seed in range(10)), "uuid() as name"]
    small, df = (
        spark.range(0, rows, 1, 16).selectExpr(*columns).localCheckpoint(eager=True) for rows in (ROWS // 20, ROWS)
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    results = {name: [] for name in WAYS if name.startswith(tuple(sys.argv[1:]) or "")}
    with RayContext(spark, object_store_memory="2g") as ctx:
        # Files and the exchange take turns. toPandas() comes last, because it swells the driver for good.
        for names in ([name for name in results if "Pandas" not in name], [n for n in results if "Pandas" in n]):
            for name in names:
                round_trip(WAYS[name](ctx, spark), small, ROWS // 20)
            for name in names * ROUNDS:
                results[name].append(round_trip(WAYS[name](ctx, spark), df, ROWS))
                print(name, results[name][-1], file=sys.stderr)
    rows = []
    for name, each in results.items():
        there, back, both, growth = zip(*each, strict=True)
        ratio = median(both) / median(trip[2] for trip in next(iter(results.values())))
        rows.append([name, spread(there, 1), spread(back, 1), spread(both, 1), f"{ratio:.1f}", f"{max(growth):,.0f}"])
    print_table(["Way", "To Ray, s", "To Spark, s", "Both, s", "Ratio", "Driver's growth, MB"], rows)


main()
