"""1 GB of Parquet on a secure HDFS, by Spark and by Ray Data in turn, on the same two executors of a secure YARN."""

import os
import statistics
import threading

from measuring import MB, ROUNDS, print_table, spread, timed, total
from pyspark.sql import SparkSession
from support import lab, work

from zoo_cluster import RayContext

ROWS = 12_500_000
COLUMNS = [f"x{number}" for number in range(10)]
FOLDER = "hdfs://lab/user/analyst"
WRITERS = 64


def watch_gateways(sizes):
    while True:
        for each, line in lab.processes().items():
            if "janino.SimpleCompiler" in line:
                sizes[each.pid] = max(sizes.get(each.pid, 0), total([each], lambda jvm: jvm.memory_info().rss) / MB)
        threading.Event().wait(1)


def count_rows(batch):
    return {"rows": [len(batch)]}


def write_many_at_once(filesystem, folder):
    """As that many workers would."""
    from concurrent.futures import ThreadPoolExecutor

    def write_and_read(number):
        with filesystem.open_output_stream(f"{folder}/{id(filesystem)}-{number}") as file:
            for _ in range(8):
                file.write(bytes(2**20))
        with filesystem.open_input_file(f"{folder}/{id(filesystem)}-{number}") as file:
            file.read()

    with ThreadPoolExecutor(WRITERS) as threads:
        list(threads.map(write_and_read, range(WRITERS)))


def main():
    import ray.data

    usual_jvm = f"-Djava.security.krb5.conf={os.environ['KRB5_CONFIG']}"  # the test bed's compiles less
    builder = SparkSession.builder.master("yarn").config("spark.executor.defaultJavaOptions", usual_jvm)
    conf = {"instances": 2, "cores": 2, "memory": "2g", "memoryOverhead": "6g"}
    spark = builder.config(map={f"spark.executor.{name}": value for name, value in conf.items()}).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    rows = spark.range(ROWS, numPartitions=16).selectExpr(*(f"rand({n}) {x}" for n, x in enumerate(COLUMNS)))
    rows.write.parquet(f"{FOLDER}/in")
    sizes = {}
    threading.Thread(target=watch_gateways, args=[sizes], daemon=True).start()
    with RayContext(spark) as ctx:
        filesystem, home = ctx.filesystem(FOLDER)
        first_s = timed(lambda: work.on_every_node(ctx, lambda: filesystem.get_file_info(home).is_file))
        ways = {
            ("read", "Spark"): lambda: spark.read.parquet(f"{FOLDER}/in").write.format("noop").mode("append").save(),
            ("read", "Ray Data"): lambda: (
                ray.data.read_parquet(f"{FOLDER}/in").map_batches(count_rows, batch_format="pyarrow").take_all()
            ),
            ("copy", "Spark"): lambda: spark.read.parquet(f"{FOLDER}/in").write.parquet(f"{FOLDER}/out"),
            ("copy", "Ray Data"): lambda: ray.data.read_parquet(f"{FOLDER}/in").write_parquet(f"{FOLDER}/out"),
        }
        seconds = {way: [] for way in ways}
        for _ in range(ROUNDS):
            for way, run in ways.items():
                seconds[way].append(timed(run))
                if way[0] == "copy":
                    assert spark.read.parquet(f"{FOLDER}/out").count() == ROWS
                    filesystem.delete_dir(f"{home}/out")
        usual_mb = max(sizes.values())
        work.on_every_node(ctx, write_many_at_once, filesystem, f"{home}/many")
        threading.Event().wait(2)
    table = []
    for task in ("read", "copy"):
        of_spark, of_ray = seconds[task, "Spark"], seconds[task, "Ray Data"]
        ratio = statistics.median(of_ray) / statistics.median(of_spark)
        table.append([task, spread(of_spark, 1), spread(of_ray, 1), f"{ratio:.2f}"])
    print_table(["Seconds", "Spark", "Ray Data", "Ratio"], table)
    print(f"The first call on both nodes takes {first_s:.1f} s. A node's JVM has at most {usual_mb:.0f} MB resident,")
    print(f"and {max(sizes.values()):.0f} MB with {WRITERS} files open at once.")


main()
