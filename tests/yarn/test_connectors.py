"""Spark's connectors from a local cluster, on the secure HDFS. One cluster serves the tests of a class."""

import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
import ray
from pyarrow.fs import FileSelector, FileType
from pyspark.sql import SparkSession
from support import ROOT, apps, examples_of, lab, need, storage, wait_for, work

import zoo_cluster
from zoo_cluster import ConfigError, RayContext

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
HOME = "/user/analyst"
S3A_JARS = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "zoo_cluster/hadoop/s3a").expanduser()


@pytest.fixture(autouse=True)
def needs_hdfs():
    need("LAB_HDFS_DIR" in os.environ, "needs the secure HDFS: run scripts/test secure")


@pytest.fixture(scope="class")
def ctx():
    need("LAB_HDFS_DIR" in os.environ, "needs the secure HDFS: run scripts/test secure")
    before = lab.Baseline()
    with RayContext(apps.get("local[2]"), storage=f"hdfs://lab{HOME}/results") as ctx:
        yield ctx
    before.await_nothing_left()
    apps.stop()


@pytest.fixture
def baseline():
    """The shared cluster starts workers as it likes, and is checked at its end."""


def gateways():
    return [each for each, line in lab.processes().items() if "janino.SimpleCompiler" in line]


def in_task(function, *arguments):
    return ray.get(ray.remote(max_retries=0)(function).remote(*arguments), timeout=180)


def names_in(folder):
    """With the hidden ones, as Spark's JVM sees them."""
    jvm = SparkSession.builder.getOrCreate()._jvm
    path = jvm.org.apache.hadoop.fs.Path(folder)
    listed = path.getFileSystem(jvm.org.apache.hadoop.conf.Configuration()).listStatus(path)
    return sorted(status.getPath().getName() for status in listed)


def put(filesystem, path, data):
    with filesystem.open_output_stream(path) as file:
        file.write(data)


def get(filesystem, path):
    with filesystem.open_input_stream(path) as file:
        return file.read()


@pytest.mark.yarn_smoke
def test_the_manuals_example():
    apps.get("local[2]")
    try:
        exec(examples_of(ROOT / "docs/secure-clusters.md"), {})
    finally:
        apps.stop()


@pytest.mark.yarn_smoke
class TestOnHdfs:
    def test_ray_data_reads_what_spark_wrote_under_every_name_and_the_reverse(self, ctx):
        import ray.data

        spark = SparkSession.builder.getOrCreate()
        assert gateways() == []
        spark.range(100).repartition(2).write.parquet(f"{HOME}/100% of ids")
        rows = ray.data.read_parquet(f"hdfs://lab{HOME}/100% of ids")
        rows.write_csv("viewfs://mounts/home/analyst/csv")
        assert spark.read.csv(f"{HOME}/csv", header=True).count() == 100
        filesystem, folder = ctx.filesystem("viewfs://mounts/home/analyst/csv")
        put(filesystem, f"{folder}/_unfinished", b"id\n1")
        put(filesystem, f"{folder}/_unfinished", b"id\n2")
        assert ray.data.read_csv(f"hdfs://{HOME}/cs?/*").sum("id") == 4950
        assert len(gateways()) == 1

        rows.write_parquet(f"hdfs:{HOME}/copy")
        with pytest.raises(ValueError, match="would delete first"):
            ray.data.read_parquet(f"hdfs:{HOME}/copy").write_parquet(f"hdfs://lab{HOME}/copy", mode="overwrite")
        assert spark.read.parquet(f"{HOME}/copy").count() == 100
        with pytest.raises(ValueError, match="both hdfs://lab and viewfs://mounts"):
            ray.data.read_csv(["hdfs://lab/a", "viewfs://mounts/b"])
        with pytest.raises(FileNotFoundError, match="/no/such"):
            ray.data.read_parquet("hdfs://lab/no/such")

    def test_the_file_system_acts_as_pyarrows_own_does(self, ctx, tmp_path):
        def exercise(filesystem, folder):
            seen = []

            def note(call, *arguments, **keywords):
                try:
                    seen.append(call(*arguments, **keywords))
                except OSError:
                    seen.append("error")

            filesystem.create_dir(f"{folder}/a b/é")
            large = bytes(range(256)) * 9000
            for name, data in [("one", b"old"), ("one", large), ("a b/é/two", b""), ("three", b"3")]:
                with filesystem.open_output_stream(f"{folder}/{name}") as file:
                    file.write(data)
            with filesystem.open_append_stream(f"{folder}/three") as file:
                file.write(b"+")
            with filesystem.open_input_file(f"{folder}/one") as file:
                seen += [file.size(), file.read() == large, file.read_at(10, 2**20 + 3)]
            note(filesystem.copy_file, f"{folder}/three", f"{folder}/copy")
            note(filesystem.move, f"{folder}/copy", f"{folder}/one")
            note(lambda: filesystem.open_input_stream(f"{folder}/one").read())
            note(filesystem.move, f"{folder}/one", f"{folder}/one")
            note(filesystem.move, f"{folder}/none", f"{folder}/other")
            note(filesystem.delete_file, f"{folder}/a b")
            note(filesystem.delete_file, f"{folder}/none")
            note(filesystem.delete_dir, f"{folder}/one")
            note(filesystem.open_output_stream, f"{folder}/a b")
            note(filesystem.open_input_file, f"{folder}/a b")
            note(filesystem.create_dir, f"{folder}/x/y", recursive=False)
            note(filesystem.get_file_info, FileSelector(f"{folder}/none", allow_not_found=True))
            listed = filesystem.get_file_info(FileSelector(folder, recursive=True))
            seen.append(sorted((info.path.removeprefix(folder), info.size) for info in listed))
            filesystem.delete_dir_contents(folder)
            return [*seen, filesystem.get_file_info(FileSelector(folder))]

        expected = exercise(pa.fs.LocalFileSystem(), str(tmp_path))
        filesystem, folder = ctx.filesystem(f"hdfs://lab{HOME}/calls")
        assert exercise(filesystem, folder) == expected
        assert in_task(exercise, filesystem, folder) == expected

    def test_forked_children_of_the_driver_read_at_once(self, ctx):
        filesystem, path = ctx.filesystem(f"hdfs://lab{HOME}/forked")
        put(filesystem, path, b"rows")

        def read():
            os._exit(get(filesystem, path) != b"rows")

        children = [multiprocessing.get_context("fork").Process(target=read) for _ in range(4)]
        for child in children:
            child.start()
        wait_for(lambda: all(child.exitcode is not None for child in children))
        assert [child.exitcode for child in children] == [0] * 4

    def test_errors_are_pythons_own_and_name_the_path(self, ctx):
        filesystem, _ = ctx.filesystem("hdfs://lab/")
        with pytest.raises(FileNotFoundError, match="hdfs://lab/no/such"):
            in_task(lambda: filesystem.open_input_file("/no/such"))
        with pytest.raises(PermissionError, match="user=analyst.*hdfs://lab/forbidden"):
            in_task(lambda: filesystem.open_output_stream("/forbidden"))
        with pytest.raises(ConfigError, match="no connector for ceph"):
            ctx.filesystem("ceph://pool/data")
        with pytest.raises(OSError, match="nowhere"):
            ctx.filesystem("hdfs://nowhere/data")[0].get_file_info("/data")

    def test_a_dead_writer_leaves_nothing_and_a_dead_gateway_comes_back(self, ctx):
        filesystem, folder = ctx.filesystem(f"hdfs://lab{HOME}/deaths")
        put(filesystem, f"{folder}/kept", b"k" * 2**20)

        def begin():
            os.writer = filesystem.open_output_stream(f"{folder}/kept")
            os.writer.write(b"x" * 3 * 2**20)
            os.reader = filesystem.open_input_file(f"{folder}/kept")
            return os.getpid(), os.reader.read(5)

        node = work.members(ctx)[0]
        pid, _ = ray.get(work.actor_on(node, lifetime="detached").call.remote(begin))
        assert len(names_in(folder)) == 2
        assert [info.base_name for info in filesystem.get_file_info(FileSelector(folder))] == ["kept"]
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: names_in(folder) == ["kept"])

        actor = work.actor_on(node)
        ray.get(actor.call.remote(begin))
        [gateway] = gateways()
        assert gateway in lab.tree(node)
        gateway.kill()
        wait_for(lambda: not gateways())
        assert ray.get(actor.call.remote(lambda: os.reader.read())) == b"k" * (2**20 - 5)
        with pytest.raises(OSError, match="deaths/kept"):
            ray.get(actor.call.remote(lambda: os.writer.close()))
        assert get(filesystem, f"{folder}/kept") == b"k" * 2**20
        assert len(gateways()) == 1

    def test_only_the_clusters_processes_can_use_the_gateway(self, ctx):
        filesystem, _ = ctx.filesystem("hdfs://lab/")
        in_task(lambda: filesystem.get_file_info("/").is_file)
        [gateway] = gateways()
        [address] = [each.laddr for each in gateway.net_connections() if each.status == psutil.CONN_LISTEN]
        assert address.ip.endswith("127.0.0.1")
        with closing(socket.create_connection(("127.0.0.1", address.port), 10)) as stranger:
            stranger.sendall(b"k" * 32)
            assert stranger.recv(100) == b""

    def test_an_added_uri_is_copied_by_the_node(self, ctx):
        filesystem, folder = ctx.filesystem(f"hdfs://lab{HOME}/model")
        put(filesystem, f"{folder}/layers/weights.bin", b"weights")
        model = ctx.add_file(f"hdfs://lab{folder}/")
        assert in_task(lambda: ((model / "layers/weights.bin").read_bytes(), model.name)) == (b"weights", "model")

        changed = ctx.add_file(f"hdfs://lab{folder}/layers/weights.bin")
        put(filesystem, f"{folder}/layers/weights.bin", b"others")
        with pytest.raises(Exception, match="has changed since it was added"):
            in_task(lambda: changed.read_bytes())
        with pytest.raises(FileNotFoundError, match="hdfs://lab/no/such"):
            ctx.add_file("hdfs://lab/no/such")


class TestRunsOnHdfs:
    def test_tune_resumes_from_a_storage_path_and_its_checkpoint_opens_in_a_new_process(self, ctx, tmp_path):
        from ray import tune

        uri = f"hdfs://lab{HOME}/tune"
        trial = storage.resumable_trial()
        config = tune.RunConfig(name="run", storage_path=uri)
        assert tune.Tuner(trial, param_space={"number": 7}, run_config=config).fit().errors
        assert tune.Tuner.can_restore(f"{uri}/run")
        [result] = tune.Tuner.restore(f"{uri}/run", trial, resume_errored=True).fit()
        assert result.metrics["restored"] == "state of 7"
        assert len(tune.ExperimentAnalysis(f"{uri}/run").trials) == 1
        with tune.Checkpoint(f"hdfs://lab{result.checkpoint.path}").as_directory() as folder:
            assert Path(folder, "state").read_text() == "state of 7"

        (tmp_path / "saved").write_bytes(pickle.dumps(result.checkpoint))
        read = "print(open(pickle.load(open('saved', 'rb')).to_directory('copy') + '/state').read())"
        script = f"import pickle, pyspark; pyspark.SparkContext('local'); {read}"
        assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "state of 7\n"

    def test_train_and_an_attached_client_use_the_storage(self, ctx):
        from ray import train

        def loop():
            os.mkdir("state")
            Path("state/weights").write_text("trained")
            train.report({"loss": 1}, checkpoint=train.Checkpoint.from_directory("state"))

        config = train.RunConfig(name="fit", **ctx.storage)
        storage.data_parallel_trainer()(loop, run_config=config).fit()
        checkpoint = train.Result.from_path(f"hdfs://lab{HOME}/results/fit").checkpoint
        assert get(checkpoint.filesystem, f"{checkpoint.path}/weights") == b"trained"
        assert in_task(lambda: zoo_cluster.get_storage().path) == f"{HOME}/results"

        script = "import zoo_cluster; s = zoo_cluster.attach().storage; print(s.filesystem.get_file_info(s.path).type)"
        assert str(FileType.Directory) in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_s3a_works_with_credentials_only_in_sparks_configuration(tmp_path):
    need(S3A_JARS.is_dir(), "needs the S3A connector: run scripts/test secure")
    script = f"""
import os, pytest, ray, ray.data
from pyspark.sql import SparkSession
from zoo_cluster import RayContext
spark = SparkSession.builder.getOrCreate()
spark.conf.set("fs.s3a.secret.key", {storage.S3_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]!r})
spark.range(100).repartition(2).write.parquet("s3a://bucket/in")
with RayContext(spark, storage="s3a://bucket/results") as ctx:
    ray.data.read_parquet("s3a://bucket/in").write_parquet("s3a://bucket/out")
    assert spark.read.parquet("s3a://bucket/out").groupBy().sum().first()[0] == 4950
    filesystem = ctx.storage.filesystem

    @ray.remote(max_retries=0)
    def die_while_writing():
        file = filesystem.open_output_stream("/half")
        file.write(bytes(2**21))
        os._exit(1)

    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(die_while_writing.remote())
    with pytest.raises(FileNotFoundError, match="s3a://bucket/half"):
        ray.get(ray.remote(lambda: filesystem.open_input_file("/half")).remote())
    spark.conf.set("fs.s3a.bucket.other.secret.key", "wrong")
    with pytest.raises(PermissionError, match="s3a://other/x"):
        ctx.filesystem("s3a://other/x")[0].open_input_file("/x")
"""
    properties = {
        "endpoint": f"http://10.77.0.1:{storage.S3_PORT}",
        "endpoint.region": "us-east-1",
        "path.style.access": "true",
        "access.key": storage.S3_ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",  # asks no metadata server
    }
    options = [f"--conf=spark.hadoop.fs.s3a.{name}={value}" for name, value in properties.items()]
    options += ["--master=local[2]", f"--jars={','.join(map(str, S3A_JARS.iterdir()))}"]
    (tmp_path / "job.py").write_text(script)
    with storage.s3_server(tmp_path / "s3"):
        subprocess.run(["spark-submit", *options, "job.py"], cwd=tmp_path, check=True)
