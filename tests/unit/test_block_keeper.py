"""The keeper with real block stores on the loopback. Only the controller and Ray's references are faked."""

import socket
import subprocess
import sys
from dataclasses import replace

import pytest
from support import wait_for

from zoo_cluster.data.frames import stores as keeper_module
from zoo_cluster.data.frames.stores import BlockKeeper, BlockSet
from zoo_cluster.node.block_store import BlockServer, Store

BLOCK = "prefix-0"


class Cluster:
    secret = "secret"

    def __init__(self, folder):
        self.folder = folder
        self.stores = {}
        self.servers = []
        self.held = set()
        self.warnings = []
        self.living_objects = {"object"}

    def add(self, name):
        (self.folder / name).mkdir()
        listener = socket.create_server(("127.0.0.1", 0))
        self.servers.append(BlockServer(listener, str(self.folder / name), self.secret))
        self.servers[-1].start()
        self.stores[name] = Store(name, f"host-{name}", name, address=f"127.0.0.1:{listener.getsockname()[1]}")

    def change(self, name, **changes):
        self.stores[name] = replace(self.stores[name], **changes)

    def holders(self):
        return {path.parent.name for path in self.folder.glob(f"*/{BLOCK}")}

    def all(self):
        return list(self.stores.values())

    def hold_blocks(self, name, node_ids):
        self.held = set(node_ids)

    def warn(self, message, node_id):
        self.warnings.append(message)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Starts with one block, which the keeper has copied from node a to node b."""
    cluster = Cluster(tmp_path)
    monkeypatch.setattr(keeper_module, "POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr(keeper_module.ray_driver, "living_objects", lambda: cluster.living_objects)
    cluster.add("a")
    cluster.add("b")
    (tmp_path / "a" / BLOCK).write_bytes(b"rows")
    keeper = cluster.keeper = BlockKeeper(cluster)
    keeper.start()
    keeper.keep("prefix", BlockSet({BLOCK: ["a"]}, {"object"}))
    assert cluster.holders() == cluster.held == {"a", "b"}
    yield cluster
    keeper.close()
    for server in cluster.servers:
        server.close()


def test_a_lost_copy_is_made_again_when_a_node_joins(cluster):
    del cluster.stores["a"]
    wait_for(lambda: cluster.held == {"b"})
    cluster.add("c")
    wait_for(lambda: cluster.held == {"b", "c"})
    assert (cluster.folder / "c" / BLOCK).read_bytes() == b"rows"


def test_leaving_nodes_are_held_until_a_copy_has_succeeded(cluster):
    cluster.change("a", is_leaving=True)
    wait_for(lambda: cluster.held == {"b"})
    cluster.add("c")
    wait_for(lambda: cluster.held == {"b", "c"})
    cluster.add("d")
    (cluster.folder / "d").rmdir()
    cluster.change("b", is_leaving=True)
    cluster.change("c", is_leaving=True)
    wait_for(lambda: cluster.warnings and cluster.held >= {"b", "c"})
    assert "could not be copied" in cluster.warnings[0]
    (cluster.folder / "d").mkdir()
    wait_for(lambda: cluster.held == {"d"})
    assert (cluster.folder / "d" / BLOCK).read_bytes() == b"rows"


def test_unused_blocks_are_deleted_also_on_a_node_that_was_restarting(cluster):
    address = cluster.stores["b"].address
    with cluster.keeper._lock:  # or a pass that has listed the stores already would see only the second change
        cluster.change("b", address=None)
        cluster.living_objects = set()
    wait_for(lambda: cluster.holders() == {"b"} and not cluster.held)
    cluster.change("b", address=address)
    wait_for(lambda: not cluster.holders())


def test_a_client_without_pyspark_starts_its_transfers():
    code = """
import sys
sys.modules["pyspark"] = None
from zoo_cluster.data.frames.transfer import DataTransfer
from zoo_cluster.data.streaming.service import Streaming
transfer = DataTransfer(None, None, "secret", 1, None)
transfer.start()
transfer.from_spark([])
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ConfigError: from_spark needs a DataFrame" in ended.stderr
