"""A user's whole job, beside ray.util.spark with Parquet files. Each round has a new driver process.

The job: start, features from Spark, XGBoost under Ray Train with checkpoints, scoring, results in Spark, stop.
`whole_job.py rows` compares ours with itself at ten times the rows, and `whole_job.py empty` on empty executors.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from statistics import median

from measuring import MB, ROUNDS, print_table, spark_with_executors_up, spread
from support import EMPTY_PYTHON

OURS = "zoo_cluster"
ON_EMPTY = "only Python"
PEERS = ("ray.util.spark", "with our poll interval")
ROWS = 200_000
MEMORY = "driver's memory"
FEATURES = [f"x{number}" for number in range(20)]


class Ours:
    def __init__(self, spark, folder, encryption):
        from zoo_cluster import RayContext

        self._ctx = RayContext(spark, storage=folder, encryption=encryption)
        self._ctx.init()
        self.storage = self._ctx.storage
        self.to_ray = self._ctx.from_spark
        self.to_spark = self._ctx.to_spark
        self.stop = self._ctx.stop


class RayOnSpark:
    """Its nodes hold every task slot, so Spark writes before it starts, and reads after it has stopped."""

    def __init__(self, spark, folder, rows):
        import ray.util.spark

        self._spark = spark
        self._folder = folder
        rows.write.parquet(f"{folder}/rows")
        ray.util.spark.setup_ray_cluster(max_worker_nodes=2, num_cpus_worker_node=2, num_gpus_worker_node=0)
        ray.init()
        self.storage = {"storage_path": folder}
        self.stop = ray.util.spark.shutdown_ray_cluster

    def to_ray(self, rows):
        import ray.data

        return ray.data.read_parquet(f"{self._folder}/rows", file_extensions=["parquet"])

    def to_spark(self, scores):
        scores.write_parquet(f"{self._folder}/scores")
        return self._spark.read.schema("label int, score float").parquet(f"{self._folder}/scores")


def train_and_score(cluster, dataset, note):
    import xgboost
    from ray import train
    from ray.train.xgboost import RayTrainReportCallback, XGBoostTrainer

    def fit():
        shard = train.get_dataset_shard("train").materialize().to_pandas()
        matrix = xgboost.DMatrix(shard[FEATURES], shard["label"])
        xgboost.train({"objective": "binary:logistic"}, matrix, 20, callbacks=[RayTrainReportCallback(frequency=10)])

    trainer = XGBoostTrainer(
        fit,
        datasets={"train": dataset},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(**cluster.storage),
    )
    model = RayTrainReportCallback.get_model(trainer.fit().checkpoint)
    note("training")

    def score(batch):
        return batch[["label"]].assign(score=model.inplace_predict(batch[FEATURES]))

    return cluster.to_spark(dataset.map_batches(score, batch_format="pandas"))


def one_round(name, row_count):
    """Returns the seconds of each step, and the MB by which the driver's peak of memory has grown."""
    import ray.train.xgboost  # noqa: F401  a script's imports are the same for both
    from pyspark.sql import SparkSession

    conf = {"spark__executorEnv__RAY_AUTH_MODE": "disabled"} if name in PEERS else {}
    spark = SparkSession(spark_with_executors_up(python=EMPTY_PYTHON if name == ON_EMPTY else sys.executable, **conf))
    rows = spark.range(row_count, numPartitions=4).selectExpr(*(f"rand({n}) {x}" for n, x in enumerate(FEATURES)))
    rows = rows.selectExpr("*", "int(x0 + x1 > 1) label")
    steps = {}
    memory_before = peak_memory()
    begun_at = time.time()
    begun = time.perf_counter()

    def note(step):
        steps[step] = time.perf_counter() - begun - sum(steps.values())

    with tempfile.TemporaryDirectory(dir="/var/tmp") as shared:
        cluster = RayOnSpark(spark, shared, rows) if name in PEERS else Ours(spark, shared, name == "encrypted")
        dataset = cluster.to_ray(rows)
        note("start and features")
        scores = train_and_score(cluster, dataset, note)
        cluster.stop()
        right = scores.where("label = int(score > 0.5)").count()
        note("scoring, stop and results")
    assert right > 0.95 * row_count, right
    return steps | {"all": sum(steps.values()), MEMORY: peak_memory() - memory_before, "begun at": begun_at}


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MB


def in_new_process(name, row_count=ROWS):
    env = dict(os.environ)
    if name in PEERS:
        env["RAY_AUTH_MODE"] = "disabled"  # it does not start otherwise
    if name == "with our poll interval":
        env["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.05"
    ended = subprocess.run([sys.executable, __file__, name, str(row_count)], env=env, capture_output=True, text=True)
    if "FIGURES " not in ended.stdout:
        sys.exit(f"{name} failed:\n{ended.stderr[-4000:]}")
    return json.loads(ended.stdout.partition("FIGURES ")[2].splitlines()[0])


def compare(contenders):
    """Prints each step of each, and returns the medians of the whole by column."""
    rounds = [{column: in_new_process(*job) for column, job in contenders.items()} for _ in range(ROUNDS)]

    def values(column, step):
        return [each[column][step] for each in rounds]

    steps = [step for step in next(iter(rounds[0].values())) if step != "begun at"]
    rows = [[step, *(spread(values(column, step), 1) for column in contenders)] for step in steps]
    print_table(["Seconds, and MB", *contenders], rows)
    return {column: median(values(column, "all")) for column in contenders}


def main(arguments):
    if arguments == ["rows"]:
        compare({f"{count:,} rows": (OURS, count) for count in (ROWS, 10 * ROWS)})
    elif arguments == ["empty"]:
        compare({"the driver's libraries": (OURS,), ON_EMPTY: (ON_EMPTY,)})
    elif arguments:
        name, row_count = [*arguments, ROWS][:2]
        print("FIGURES", json.dumps(one_round(name, int(row_count))), flush=True)
    else:
        seconds = compare({name: (name,) for name in (OURS, *PEERS)})
        for peer in PEERS:
            print(f"Ratio to {peer}: {seconds[OURS] / seconds[peer]:.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
