"""Conversions of 500 and of 5,000 partitions with 100 rows each: do time and the driver's memory grow any faster?"""

import threading
import time

import psutil
import ray.data  # noqa: F401  so that its import is not counted
from measuring import MB, ROUNDS, print_table, spark_with_executors_up, spread
from pyspark.sql import SparkSession

from zoo_cluster import RayContext

COUNTS = (500, 5000)
ROWS_EACH = 100


def measured(work):
    """Returns the result, the seconds, and the most MB by which this process has grown meanwhile."""
    sizes = [psutil.Process().memory_info().rss]
    is_done = threading.Event()

    def watch():
        while not is_done.wait(0.1):
            sizes.append(psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    begun = time.perf_counter()
    result = work()
    is_done.set()
    return result, time.perf_counter() - begun, (max(sizes) - sizes[0]) / MB


def trip(ctx, spark, count):
    rows = spark.range(count * ROWS_EACH, numPartitions=count).selectExpr("id", "rand() as x")
    dataset, *to_ray = measured(lambda: ctx.from_spark(rows))
    frame, *to_spark = measured(lambda: ctx.to_spark(dataset))
    assert frame.count() == count * ROWS_EACH
    return [*to_ray, *to_spark]


def main():
    spark = SparkSession(spark_with_executors_up())
    with RayContext(spark) as ctx:
        trip(ctx, spark, 50)
        rounds = [{count: trip(ctx, spark, count) for count in COUNTS} for _ in range(ROUNDS)]
    rows = []
    for count in COUNTS:
        columns = zip(*(each[count] for each in rounds), strict=True)
        rows.append([f"{count:,}", *(spread(values, 1) for values in columns)])
    print_table(["Partitions", "To Ray, s", "The driver grows, MB", "To Spark, s", "The driver grows, MB"], rows)


main()
