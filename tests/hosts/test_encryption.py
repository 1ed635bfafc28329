"""What the network and the executors' disks show, where Spark encrypts."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import pytest
import ray
from pyspark.sql import SparkSession
from ray.util import state
from support import capture, lab, tools, wait_for, work

pytestmark = pytest.mark.slow
WAYS = ("argument", "object", "print", "block", "batch", "file", "added", "module", "tunnel", "client")


def known(way):
    return f"known-row-of-{way}"


def use_every_way(ctx, folder):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    first, second = work.members(ctx)
    ray.get(work.on(first, lambda _: 1, known("argument")))
    ray.get(work.on(second, lambda _: 1, work.on(first, lambda: known("object") * 100_000)))
    ray.get(work.on(first, lambda: print(known("print"))))
    wait_for(lambda: known("print") in ctx.logs(first.rank))

    spark = SparkSession.builder.getOrCreate()
    rows = spark.range(0, 1000, numPartitions=2)
    assert ctx.from_spark(rows.selectExpr(f"'{known('block')}' text")).count() == 1000
    texts = rows.selectExpr(f"'{known('batch')}' text")
    lengths = ctx.map_batches(texts, lambda batch: {"n": [len(batch["text"])]}, schema="n long", concurrency=1)
    assert lengths.groupBy().sum().first()[0] == 1000

    storage = ctx.storage
    ray.get(work.on(first, lambda: write(storage, known("file"))))
    (folder / "added").write_text(known("added"))
    added = ctx.add_file(folder / "added")
    work.on_every_node(ctx, lambda: added.read_text())
    name = f"module_{ctx.status().id}"
    (folder / f"{name}.py").write_text(f"ROW = {known('module')!r}")
    work.on_every_node(ctx, lambda: __import__(name).ROW)

    actor = work.actor_on(second, num_cpus=0)
    host, port = ctx.forward(ray.get(actor.call.remote(greet_one_caller)), rank=second.rank).split(":")
    with socket.create_connection((host, int(port)), 30) as link:
        assert link.recv(100).decode() == known("tunnel")
    work.on_every_node(ctx, lambda: state.get_actor(actor._actor_id.hex()).pid)  # as Ray Train does

    file = folder / "cluster.json"
    subprocess.run([sys.executable, "-m", "zoo_cluster", "connection-file", file], check=True)
    shared = Path(os.environ["LAB_LOGS"], file.name)
    shared.write_bytes(file.read_bytes())
    client = f"import ray, zoo_cluster; zoo_cluster.attach(connection_file={str(shared)!r})"
    lab.run_on("host2", sys.executable, "-c", f"{client}; ray.get(ray.remote(lambda _: 1).remote({known('client')!r}))")


def use_rays_tools(ctx):
    head, worker = work.members(ctx)
    assert len(state.list_nodes(timeout=120)) == 4  # with the client's; the call may start the API server
    assert ray.get(work.on(worker, lambda: state.list_logs(node_id=worker.ray_node_id)))
    assert "raylet" in "".join(state.get_log(node_id=head.ray_node_id, filename="raylet.out"))
    assert ray.__version__ in tools.fetch(f"{ctx.status().dashboard_url}api/version", ctx.token)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(ctx.address_info["webui_url"].split(":"))
    busy = work.actor_on(
        head, num_cpus=1, runtime_env={"env_vars": {"ROW": known("argument")}}
    )  # the job goes elsewhere
    ray.get(work.on(worker, lambda: 1, runtime_env={"env_vars": {"ROW": known("argument")}}))
    assert len(state.list_runtime_envs()) >= 2
    submit = f'eval "$(zoo-cluster env)"; ray job submit --entrypoint-num-cpus 2 -- {sys.executable} -c "{tools.JOB}"'
    clean = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    assert f"JOB SEES {ctx.redis_address}" in subprocess.check_output(["sh", "-c", submit], env=clean, text=True)
    ray.kill(busy)


def write(storage, text):
    with storage.filesystem.open_output_stream(f"{storage.path}/file") as file:
        file.write(text.encode())


def greet_one_caller():
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=lambda: listener.accept()[0].sendall(known("tunnel").encode()), daemon=True).start()
    return listener.getsockname()[1]


@pytest.mark.spark(python="full")
@pytest.mark.parametrize("encryption", ["off", "on"])
def test_the_network_shows_rows_and_the_token_only_without_encryption(sc, start, tmp_path, monkeypatch, encryption):
    (tmp_path / "work").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "work")
    # The lab's Spark does not encrypt, and the task that starts a node carries the token.
    block_managers = [info.port() for info in sc._jsc.sc().statusTracker().getExecutorInfos()]
    sparks_ports = [int(sc.getConf().get("spark.driver.port")), *block_managers]
    with capture.recording(tmp_path / "traffic", but_ports=sparks_ports):
        ctx = start(encryption=encryption, storage=str(tmp_path / "storage"))
        use_every_way(ctx, tmp_path / "work")
        if encryption == "on":
            use_rays_tools(ctx)
    traffic = (tmp_path / "traffic").read_bytes()
    texts = {way: known(way) for way in WAYS} | {"token": ctx.token}
    seen = [name for name, text in texts.items() if text.encode() in traffic]
    assert seen == ([] if encryption == "on" else list(texts))


@pytest.mark.spark(spark__io__encryption__enabled="true")
def test_no_row_reaches_a_disk_in_plain_text_and_a_full_store_names_the_remedy(start, capfd):
    ctx = start(encryption="on", object_store_memory="100m")
    spark = SparkSession.builder.getOrCreate()
    rows = spark.range(0, 1000, numPartitions=2).selectExpr("id", f"'{known('block')}' text")
    dataset = ctx.from_spark(rows)
    blocks = [path.read_bytes() for path in lab.stored_blocks()]
    assert len(blocks) == 4
    assert not any(known("block").encode() in block for block in blocks)

    lost = work.members(ctx)[1]
    lab.process(lost.host, lost.agent_pid).kill()
    work.await_successor(ctx, lost)
    assert ctx.to_spark(dataset).collect() == rows.collect()

    def fill():
        return [ray.put(numpy.ones(30 * 2**20, "uint8")) for _ in range(5)]

    with pytest.raises(ray.exceptions.OutOfDiskError, match="set spilling to on"):
        ray.get(work.on(work.members(ctx)[0], fill))
    assert "is over 0% full" not in "".join(capfd.readouterr())
    ctx.stop()

    ctx = start(spilling="on", object_store_memory="100m")
    assert len(ray.get(work.on(work.members(ctx)[0], fill))) == 5
