"""Real training with Ray's libraries, on two hosts that share no folder. The data is scikit-learn's digits."""

import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits
from support import lab, wait_for, work
from support.storage import assert_only_the_driver_sees

from zoo_cluster import ClusterError

pytestmark = [pytest.mark.spark(python="full", spark__executor__memory="2g"), pytest.mark.timeout(600)]
PIXELS = [f"pixel{number}" for number in range(64)]
STEPS = 20
KILL_AT_STEP = 10


@pytest.fixture
def digits():
    """Every fifth image is held out."""
    frame = load_digits(as_frame=True).frame.set_axis([*PIXELS, "label"], axis=1)
    frame[PIXELS] /= 16
    held_out = frame.index % 5 == 0
    return frame[~held_out], frame[held_out]


@pytest.fixture
def ctx(start, tmp_path):
    context = start(storage=tmp_path / "results")
    assert_only_the_driver_sees(context)
    return context


def on_both_hosts():
    from ray import train

    return train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")


def kill_executor_once_checkpointed(run_dir, node):
    """The first attempt stalls after KILL_AT_STEP checkpoints, so that it cannot finish before the kill."""
    wait_for((run_dir / "stalled").exists, 200)
    lab.executor(node).kill()


def stall_function(storage, name):
    def stall():
        storage.filesystem.open_output_stream(f"{storage.path}/{name}/stalled").close()
        time.sleep(600)

    return stall


def test_xgboost_resumes_from_its_checkpoint_when_an_executor_is_killed(ctx, digits):
    import xgboost
    from ray import train
    from ray.train.xgboost import RayTrainReportCallback, XGBoostTrainer

    training, held_out = digits
    stall = stall_function(ctx.storage, "xgboost")

    def loop():
        checkpoint = train.get_checkpoint()
        booster = RayTrainReportCallback.get_model(checkpoint) if checkpoint else None
        resumed_at = booster.num_boosted_rounds() if booster else 0
        shard = train.get_dataset_shard("train").materialize().to_pandas()
        matrix = xgboost.DMatrix(shard[PIXELS], shard["label"])
        parameters = {"objective": "multi:softmax", "num_class": 10, "max_depth": 4}
        rounds = STEPS - resumed_at if booster else KILL_AT_STEP
        callbacks = [RayTrainReportCallback(frequency=1, checkpoint_at_end=False)]
        if booster:
            booster.set_attr(resumed_at=str(resumed_at))
        xgboost.train(parameters, matrix, rounds, evals=[(matrix, "train")], xgb_model=booster, callbacks=callbacks)
        if not booster:
            train.get_all_reported_checkpoints()  # waits until Train has recorded them
            stall()

    table = f"{ctx.storage.path}/digits"
    from_spark = ctx.from_spark(SparkSession.builder.getOrCreate().createDataFrame(training))
    from_spark.write_parquet(table, filesystem=ctx.storage.filesystem)
    trainer = XGBoostTrainer(
        loop,
        datasets={"train": ray.data.read_parquet(table, filesystem=ctx.storage.filesystem)},
        scaling_config=on_both_hosts(),
        run_config=train.RunConfig(name="xgboost", failure_config=train.FailureConfig(max_failures=3), **ctx.storage),
    )
    _, victim = work.members(ctx)
    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_executor_once_checkpointed, Path(ctx.storage.path, "xgboost"), victim)
        result = trainer.fit()
    killed.result()
    assert work.members(ctx)[1].executor != victim.executor
    assert_only_the_driver_sees(ctx)
    ctx.stop()

    booster = RayTrainReportCallback.get_model(result.checkpoint)
    accuracy = np.mean(booster.predict(xgboost.DMatrix(held_out[PIXELS])) == held_out["label"])
    print(f"XGBoost resumed at round {booster.attr('resumed_at')}; held-out accuracy {accuracy:.3f}")
    assert booster.attr("resumed_at") == str(KILL_AT_STEP)
    assert booster.num_boosted_rounds() == STEPS
    assert accuracy > 0.9


@pytest.mark.parametrize("victim_role", ["worker", "head"])
def test_torch_ddp_resumes_from_its_checkpoint_when_an_executor_is_killed(ctx, digits, victim_role):
    """Ray Train retries after a lost worker. A lost head ends `fit()`, and the same call then resumes the run."""
    import torch
    from ray import train
    from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model

    training, held_out = digits
    stall = stall_function(ctx.storage, "torch")

    def new_model():
        return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))

    def tensors(frame):
        return torch.tensor(frame[PIXELS].to_numpy("float32")), torch.tensor(frame["label"].to_numpy())

    def loop():
        torch.manual_seed(0)
        model = prepare_model(new_model())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        resumed_at = 0
        if checkpoint := train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                state = torch.load(f"{folder}/state.pt")
            model.module.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            resumed_at = state["epochs"]
        hosts = [None, None]
        torch.distributed.all_gather_object(hosts, socket.gethostname())
        batches = prepare_data_loader(
            torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors(training)), 64)
        )
        for epoch in range(resumed_at, STEPS):
            if epoch == KILL_AT_STEP and not resumed_at:
                train.get_all_reported_checkpoints()  # waits until Train has recorded them
                stall()
            for images, labels in batches:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            with tempfile.TemporaryDirectory() as folder:
                state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "epochs": epoch + 1}
                torch.save(state, f"{folder}/state.pt")
                is_first = train.get_context().get_world_rank() == 0
                checkpoint = train.Checkpoint.from_directory(folder) if is_first else None
                train.report({"resumed_at": resumed_at, "hosts": sorted(hosts)}, checkpoint)

    def fit():
        config = train.RunConfig(name="torch", failure_config=train.FailureConfig(max_failures=3), **ctx.storage)
        return TorchTrainer(loop, scaling_config=on_both_hosts(), run_config=config).fit()

    victim = next(node for node in work.members(ctx) if node.role == victim_role)
    with ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_executor_once_checkpointed, Path(ctx.storage.path, "torch"), victim)
        if victim_role == "head":
            with pytest.raises((ClusterError, ray.exceptions.RayError)):
                fit()
            work.await_successor(ctx, victim)
            ctx.wait_for_nodes(2, 90)
        result = fit()
    killed.result()
    assert victim.executor not in [node.executor for node in work.members(ctx)]
    assert_only_the_driver_sees(ctx)
    ctx.stop()

    with result.checkpoint.as_directory() as folder:
        state = torch.load(f"{folder}/state.pt")
    model = new_model()
    model.load_state_dict(state["model"])
    images, labels = tensors(held_out)
    accuracy = (model(images).argmax(1) == labels).float().mean()
    print(f"PyTorch resumed at epoch {result.metrics['resumed_at']}; held-out accuracy {accuracy:.3f}")
    assert result.metrics == {"resumed_at": KILL_AT_STEP, "hosts": lab.HOSTS}
    assert state["epochs"] == STEPS
    assert accuracy > 0.9


def test_tune_searches_on_both_hosts_and_its_best_checkpoint_outlives_the_cluster(ctx, digits):
    import joblib
    from ray import tune
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    training, held_out = digits

    def trial(config):
        model = SVC(**config)
        score = cross_val_score(model, training[PIXELS], training["label"], cv=3).mean()
        with tempfile.TemporaryDirectory() as folder:
            joblib.dump(model.fit(training[PIXELS], training["label"]), f"{folder}/model.joblib")
            tune.report({"score": score}, checkpoint=tune.Checkpoint.from_directory(folder))

    space = {"C": tune.grid_search([0.1, 10]), "gamma": tune.grid_search([0.001, 0.1, 10])}
    results = tune.Tuner(trial, param_space=space, run_config=tune.RunConfig(**ctx.storage)).fit()
    assert_only_the_driver_sees(ctx)
    ctx.stop()

    assert results.num_errors == 0
    assert sorted({result.metrics["hostname"] for result in results}) == lab.HOSTS
    best = results.get_best_result("score", "max")
    with best.checkpoint.as_directory() as folder:
        accuracy = joblib.load(f"{folder}/model.joblib").score(held_out[PIXELS], held_out["label"])
    print(f"Tune chose {best.config}; held-out accuracy {accuracy:.3f}")
    assert best.config == {"C": 10, "gamma": 0.1}
    assert accuracy > 0.97


def test_rllib_learns_with_runners_on_both_hosts_and_its_policy_outlives_the_cluster(ctx, tmp_path):
    from ray import tune
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module import RLModule

    def note_host(*, metrics_logger, **_):
        metrics_logger.log_value(("episodes_by_host", socket.gethostname()), 1, reduce="sum")

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=3).debugging(seed=0)
    config = config.training(train_batch_size_per_learner=2000, num_epochs=6, lr=0.0003)
    config = config.callbacks(on_episode_end=note_host)
    run_config = tune.RunConfig(stop={"training_iteration": 4}, storage_path=str(tmp_path / "plain"))
    (result,) = tune.Tuner("PPO", param_space=config, run_config=run_config).fit()
    assert_only_the_driver_sees(ctx)
    ctx.stop()

    assert result.error is None
    returns = list(result.metrics_dataframe["env_runners/episode_return_mean"])
    print(f"RLlib's mean returns: {returns}")
    assert sorted(result.metrics["env_runners"]["episodes_by_host"]) == lab.HOSTS
    assert returns[-1] > 1.5 * returns[0]
    policy = RLModule.from_checkpoint(f"{result.checkpoint.path}/learner_group/learner/rl_module/default_policy")
    assert policy.action_space.n == 2
