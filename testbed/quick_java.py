"""Prints the options with which the tests start Spark's JVMs. They halve the CPU time of a start and a first query.

Most of that time goes to loading classes, so this makes an archive of them, once for each installed PySpark.
Benchmarks do not use it: their JVMs start as a user's would.
"""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

QUICK = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xlog:disable"
ARCHIVE = Path(sys.prefix, f"spark-{metadata.version('pyspark')}.jsa")
USUAL_WORK = """
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local[2]").getOrCreate()
spark.sparkContext.parallelize(range(4), 2).map(str).count()
rows = spark.range(10).selectExpr("id", "string(id) AS text")
rows.mapInArrow(lambda batches: batches, rows.schema).localCheckpoint().groupBy("text").count().collect()
jvm = spark.sparkContext._gateway.proc
spark.stop()
jvm.stdin.close()
jvm.wait()  # it writes the archive as it exits
"""

if not ARCHIVE.exists():
    variables = {"SPARK_SUBMIT_OPTS": f"{QUICK} -XX:ArchiveClassesAtExit={ARCHIVE}", "PYSPARK_PYTHON": sys.executable}
    variables["SPARK_LOCAL_IP"] = "127.0.0.1"
    subprocess.run([sys.executable, "-c", USUAL_WORK], env=os.environ | variables, check=True, capture_output=True)
print(f"{QUICK} -XX:SharedArchiveFile={ARCHIVE}")  # a JVM that cannot use it goes on without
