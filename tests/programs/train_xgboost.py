"""XGBoost on two workers, from a Parquet file, with the default storage. The checkpoint then scores a Dataset."""

import ray
import xgboost
from ray import train
from ray.train.xgboost import RayTrainReportCallback, XGBoostTrainer
from sklearn.datasets import load_breast_cancer

ray.init(num_cpus=4)
load_breast_cancer(as_frame=True).frame.to_parquet("tumors.parquet")
training, held_out = ray.data.read_parquet("tumors.parquet").train_test_split(0.25)


def matrix_of(name):
    shard = train.get_dataset_shard(name).materialize().to_pandas()
    return xgboost.DMatrix(shard.drop(columns="target"), shard["target"])


def fit(parameters):
    evals = [(matrix_of("held_out"), "held_out")]
    xgboost.train(parameters, matrix_of("train"), 10, evals=evals, callbacks=[RayTrainReportCallback()])


class Scorer:
    def __init__(self, checkpoint):
        self.model = RayTrainReportCallback.get_model(checkpoint)

    def __call__(self, batch):
        guesses = self.model.predict(xgboost.DMatrix(batch.drop(columns="target"))) > 0.5
        return {"is_right": (guesses == batch["target"].to_numpy()).astype(float)}


result = XGBoostTrainer(
    fit,
    train_loop_config={"objective": "binary:logistic", "eval_metric": "error", "max_depth": 3},
    datasets={"train": training, "held_out": held_out},
    scaling_config=train.ScalingConfig(num_workers=2),
).fit()
assert result.metrics["held_out-error"] < 0.1
pool = ray.data.ActorPoolStrategy(size=1)
scored = held_out.map_batches(Scorer, fn_constructor_args=[result.checkpoint], batch_format="pandas", compute=pool)
assert scored.mean("is_right") > 0.9
print("RESULT", RayTrainReportCallback.get_model(result.checkpoint).num_boosted_rounds(), "rounds")
