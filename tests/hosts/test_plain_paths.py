"""Programs as in Ray's own docs, with plain paths. The hosts have their own /tmp, and share /var/tmp."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray
from support import lab, work
from support.storage import fit_on_both_hosts, resumable_trial

from zoo_cluster.storage.filesystem import LocalOrServed

pytestmark = [pytest.mark.spark(python="full"), pytest.mark.slow, pytest.mark.corner]
SECOND_DRIVER = """
import ray.data, zoo_cluster
zoo_cluster.attach(log_to_driver=False)
ray.data.read_csv("data/a.csv").write_json("attached")
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working folder and a home that only the driver's host has."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("ray.train.constants.DEFAULT_STORAGE_PATH", str(tmp_path / "ray_results"))  # read at import
    return tmp_path


@pytest.fixture
def shared():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


def hidden_files(*folders):
    return [path for folder in folders for path in folder.rglob(".zoo_cluster-*")]


def test_ray_data_reads_and_writes_the_programs_files(start, sc, home, shared):
    from ray.data import read_csv  # before the cluster

    Path("data").mkdir()
    Path("data/a.csv").write_text("id\n1\n2\n")
    Path("data/b #%20.csv").write_text("id\n4\n")
    ctx = start()

    def make_stale_copy():
        os.makedirs(home / "data")
        (home / "data/a.csv").write_text("id\n8\n9\n")

    work.on_every_node(ctx, make_stale_copy)
    assert sorted(row["id"] for row in read_csv("data").take_all()) == [1, 2, 4]
    assert read_csv([Path("data/a.csv"), "~/data/b #%20.csv"]).materialize().count() == 3
    assert ray.data.read_text(f"local://{home}/data/a.csv").take_all()[1] == {"text": "1"}
    assert [row["id"] for row in read_csv(f"file://{home}/data/a.csv").take_all()] == [8, 9]

    rows = ray.data.from_items([{"id": number, "key": "ab"[number % 2]} for number in range(8)], override_num_blocks=4)
    rows.write_parquet("out", partition_cols=["key"])
    assert sorted(os.listdir("out")) == ["key=a", "key=b"]
    assert sorted(ray.data.read_parquet("out").take_all(), key=lambda row: row["id"]) == rows.take_all()
    rows.write_csv(f"local://{home}/csv")
    rows.write_csv(shared / "csv")
    assert len(os.listdir("csv")) == len(os.listdir(shared / "csv")) == 4
    (shared / "csv/link.csv").symlink_to(home / "data/a.csv")
    assert len(ray.data.read_text(shared / "csv").take_all()) == 4 + 8 + 3
    with pytest.raises(ValueError, match="would delete first"):
        ray.data.read_parquet("out").write_parquet(home / "out", mode="overwrite")
    with pytest.raises(ValueError, match="would delete first"):
        read_csv("data").union(read_csv(home / "csv")).limit(5).write_csv("csv", mode="overwrite")
    read_csv("csv").materialize().write_csv("csv", mode="overwrite")
    assert read_csv("csv").count() == 8
    subprocess.run([sys.executable, "-c", SECOND_DRIVER], check=True)
    assert os.listdir("attached")

    def name_paths_in_a_task():
        import ray.data

        with pytest.raises(PermissionError, match="files would be lost"):
            ray.data.range(1).write_csv("forgotten")
        with tempfile.TemporaryDirectory() as scratch:
            drivers_rows = ray.data.read_parquet("out").repartition(4)
            drivers_rows.write_csv(scratch, ray_remote_args={"label_selector": {"ray.io/node-id": other_node}})
            return len(os.listdir(scratch)), len(ray.data.read_csv(scratch).take_all())

    node, other = work.members(ctx)
    other_node = other.ray_node_id
    assert ray.get(work.on(node, name_paths_in_a_task)) == (4, 8)

    storage = ctx.storage

    def add_lines():
        for number in range(50):
            with storage.filesystem.open_append_stream("log") as file:
                file.write(f"{socket.gethostname()} {os.getpid()} {number}\n".encode())

    ray.get([work.on(node, add_lines) for node in work.members(ctx) * 2])
    assert len(Path(storage.path, "log").read_text().splitlines()) == 200
    with pytest.raises(Exception, match="does not share .* with the driver"):
        sc.parallelize([1], 1).foreach(lambda _: storage.filesystem.create_dir("from Spark"))
    assert work.on_every_node(ctx, lambda: os.listdir(home)) == [["data"]] * 2
    assert hidden_files(home, shared) == []


def test_train_and_tune_need_no_storage_and_their_results_work_on_the_next_cluster(start, home, shared):
    from ray import train, tune

    Path("pretrained").mkdir()
    Path("pretrained/weights").write_text("weights")
    pretrained = train.Checkpoint.from_directory("pretrained")
    ctx = start(num_ray_nodes=1)
    space = {"number": tune.grid_search([1, 2])}
    assert (
        tune.Tuner(resumable_trial(), param_space=space, run_config=tune.RunConfig("a", "runs")).fit().num_errors == 2
    )
    on_shared_folder = tune.run(resumable_trial(), config={"number": 1}, storage_path=str(shared), max_failures=1)
    ctx.scale(2)
    ctx.wait_for_nodes(2)
    result = fit_on_both_hosts()
    assert Path(result.path).parent == home / "ray_results"

    def look(*checkpoints):
        found = []
        for checkpoint in checkpoints:
            with checkpoint.as_directory() as folder:
                found.append((sorted(os.listdir(folder)), isinstance(checkpoint.filesystem, LocalOrServed)))
        return found

    checkpoints = [result.checkpoint, pretrained, on_shared_folder.trials[0].checkpoint]
    weights = [f"{host}.txt" for host in lab.HOSTS]
    expected = [(weights, False), (["weights"], False), (["state"], True)]
    assert work.on_every_node(ctx, look, *checkpoints) == [expected] * 2
    assert work.on_every_node(ctx, lambda: os.path.exists(home / "runs")) == [False] * 2
    ctx.stop()
    assert look(result.checkpoint) == [(weights, True)]

    ctx = start()
    assert work.on_every_node(ctx, look, *checkpoints) == [expected] * 2
    restored = tune.Tuner.restore("runs/a", resumable_trial(), resume_errored=True).fit()
    assert sorted(trial.metrics["restored"] for trial in restored) == ["state of 1", "state of 2"]
    assert hidden_files(home, shared) == []
