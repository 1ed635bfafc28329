"""A Spark task's way to the block stores, when a disk fills up in the middle of a block."""

import os
import socket
import subprocess
from contextlib import ExitStack

import pyarrow as pa
import pytest
from support import lab, need

from zoo_cluster import ConfigError
from zoo_cluster.data.frames import tasks
from zoo_cluster.node.block_store import BlockServer, Store
from zoo_cluster.wire import network

SECRET = "secret"
TABLE = pa.table({"id": range(3_000_000)})  # 24 MB, which no socket's buffers hold


@pytest.fixture
def start_store(tmp_path):
    need(lab.INSIDE, "it mounts a small disk: run scripts/test")
    with ExitStack() as cleanup:

        def start_store(host, size):
            folder = tmp_path / host
            folder.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
            cleanup.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
            listener = socket.create_server(("127.0.0.1", 0))
            server = BlockServer(listener, str(folder), SECRET)
            server.start()
            cleanup.callback(server.close)
            return Store(host, host, host, str(folder), network.join(*listener.getsockname()))

        yield start_store


def write(stores):
    return tasks._BlockWriter(list(stores), SECRET, 0).write("block", iter(TABLE.to_batches(10_000)))


def test_a_block_that_outgrows_its_disk_goes_whole_to_another(start_store):
    here, small, large = start_store(network.host_name(), "3m"), start_store("small", "3m"), start_store("large", "50m")
    assert write([here, small, large]) == ([large], len(TABLE))
    assert tasks.read_file(f"{large.folder}/block", len(TABLE)) == TABLE
    assert os.listdir(here.folder) == os.listdir(small.folder) == []


def test_without_room_the_error_names_each_host_and_folder(start_store):
    stores = [start_store(network.host_name(), "3m"), start_store("far", "3m")]
    with pytest.raises(OSError, match="No node of Ray could store the rows") as raised:
        write(stores)
    for store, reason in zip(stores, str(raised.value).split("; "), strict=True):
        assert f"{store.host}: " in reason
        assert f"in {store.folder} (No space left on device)" in reason


@pytest.mark.parametrize(
    "task",
    [
        lambda: next(tasks.write_blocks(b"", "prefix", SECRET, None, [], pa.schema([]), [], [])),
        lambda: tasks.stage_block("block", TABLE, None),
    ],
)
def test_a_task_with_an_old_pyarrow_names_its_host(task, monkeypatch):
    monkeypatch.setattr(pa, "__version__", "15.0.2")
    with pytest.raises(ConfigError, match=f"needs PyArrow 16 or later, and {network.host_name()} has 15.0.2"):
        task()
