"""Tune: early stopping of a function, population-based training of a class, and restoring an experiment."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

ray.init()


def descend(config, targets):
    position = 0.0
    for _ in range(8):
        position += config["rate"] * (targets.mean() - position)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "position.json").write_text(json.dumps(position))
            tune.report({"gap": abs(targets.mean() - position)}, checkpoint=tune.Checkpoint.from_directory(folder))


class Climber(tune.Trainable):
    height = 0.0

    def step(self):
        self.height += self.config["stride"]
        return {"height": self.height}

    def save_checkpoint(self, folder):
        Path(folder, "height").write_text(str(self.height))

    def load_checkpoint(self, folder):
        self.height = float(Path(folder, "height").read_text())


trainable = tune.with_parameters(descend, targets=np.full(100_000, 4.0))
results = tune.Tuner(
    trainable,
    param_space={"rate": tune.grid_search([0.5, 0.1, 0.01])},
    tune_config=tune.TuneConfig(metric="gap", mode="min", scheduler=ASHAScheduler(max_t=8, grace_period=2)),
    run_config=tune.RunConfig(name="descent", checkpoint_config=tune.CheckpointConfig(num_to_keep=2)),
).fit()
assert not results.errors
assert len(results.get_dataframe()) == 3
assert results.experiment_path == os.path.expanduser("~/ray_results/descent")
best = tune.Tuner.restore(results.experiment_path, trainable).get_results().get_best_result("gap", "min")
assert len(best.metrics_dataframe) == 8
assert Path(best.path, "progress.csv").exists()

scheduler = PopulationBasedTraining(
    "training_iteration", perturbation_interval=2, hyperparam_mutations={"stride": tune.uniform(1, 2)}, synch=True
)
population = tune.Tuner(
    Climber,
    param_space={"stride": tune.grid_search([0.001, 1.0])},
    tune_config=tune.TuneConfig(metric="height", mode="max", scheduler=scheduler),
    run_config=tune.RunConfig(storage_path=os.path.abspath("runs"), stop={"training_iteration": 4}),
).fit()
assert all(result.metrics["height"] > 2 for result in population)  # the slow one has taken over the other's state
with best.checkpoint.as_directory() as folder:
    print("RESULT", best.config, Path(folder, "position.json").read_text())
