"""Checkpoints and results, on hosts that share no folder with the driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from support import lab, work
from support.storage import S3_ENVIRONMENT, assert_only_the_driver_sees, fit_on_both_hosts, resumable_trial, s3_server

import zoo_cluster
from zoo_cluster import ConfigError
from zoo_cluster.storage.node_environment import read_endpoint

pytestmark = [pytest.mark.spark(python="full"), pytest.mark.slow]
SECOND_DRIVER = "import zoo_cluster; zoo_cluster.attach(log_to_driver=False); print(zoo_cluster.get_storage().path)"


@pytest.mark.corner
def test_checkpoints_and_results_reach_the_driver_and_outlive_the_cluster(start, tmp_path):
    from ray import train, tune

    ctx = start(storage=tmp_path / "results")
    assert_only_the_driver_sees(ctx)
    result = fit_on_both_hosts(train.RunConfig(name="train", **ctx.storage))
    space = {"number": tune.grid_search([1, 2])}
    interrupted = tune.Tuner(resumable_trial(), param_space=space, run_config=tune.RunConfig("tune", **ctx.storage))
    assert interrupted.fit().num_errors == 2

    table = f"{ctx.storage.path}/table"
    ray.data.range(1000, override_num_blocks=4).write_parquet(table, filesystem=ctx.storage.filesystem)
    assert ray.data.read_parquet(table, filesystem=ctx.storage.filesystem).sum("id") == 499_500
    assert work.on_every_node(ctx, zoo_cluster.get_storage) == [ctx.storage] * 2
    assert subprocess.check_output([sys.executable, "-c", SECOND_DRIVER], text=True).endswith(f"{ctx.storage.path}\n")
    assert_only_the_driver_sees(ctx)
    endpoint, _ = work.on_every_node(ctx, read_endpoint)
    ctx.stop()

    downloaded = result.checkpoint.to_directory(tmp_path / "downloaded")
    assert sorted(os.listdir(downloaded)) == [f"{host}.txt" for host in lab.HOSTS]
    assert list(Path(table).glob("*.parquet"))
    stored = b"".join(path.read_bytes() for path in Path(ctx.storage.path).rglob("*") if path.is_file())
    assert endpoint.secret.encode() not in stored

    ctx = start(storage=tmp_path / "results")
    tuner = tune.Tuner.restore(
        f"{ctx.storage.path}/tune", resumable_trial(), resume_errored=True, storage_filesystem=ctx.storage.filesystem
    )
    assert sorted(trial.metrics["restored"] for trial in tuner.fit()) == ["state of 1", "state of 2"]


def test_a_file_uri_that_is_not_shared_is_refused(start, tmp_path):
    ctx = start(storage=f"file://{tmp_path}/mounted")
    with pytest.raises(ConfigError, match=r"(?s)2 of the cluster's hosts.*host1: it does not see.*host2: it does not"):
        _ = ctx.storage
    assert os.listdir(tmp_path / "mounted") == []


def test_nodes_go_straight_to_s3_once_each_has_proved_that_it_can(start, tmp_path, monkeypatch):
    from pyarrow.fs import FileSelector
    from ray import train

    for name, value in S3_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with s3_server(tmp_path / "s3") as uri:
        ctx = start(storage=uri, env={**S3_ENVIRONMENT, "AWS_SECRET_ACCESS_KEY": "not-the-secret"})
        with pytest.raises(ConfigError, match=r"(?s)host1: .*ACCESS_DENIED.*host2: .*the setting `env`"):
            _ = ctx.storage
        ctx.stop()

        ctx = start(storage=uri, env=S3_ENVIRONMENT)
        result = fit_on_both_hosts(train.RunConfig(name="train", **ctx.storage))
        ctx.stop()
        assert result.checkpoint.filesystem.type_name == "s3"
        downloaded = result.checkpoint.to_directory(tmp_path / "downloaded")
        assert sorted(os.listdir(downloaded)) == [f"{host}.txt" for host in lab.HOSTS]
        assert [info.base_name for info in ctx.storage.filesystem.get_file_info(FileSelector("bucket/results"))] == [
            "train"
        ]
