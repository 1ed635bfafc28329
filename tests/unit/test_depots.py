"""Parcels on their way from a real source to real depots, all in this process."""

import errno
import os
import random
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from support import wait_for
from support.libraries import write

from zoo_cluster.environment import own_files, tracker
from zoo_cluster.environment.source import Source
from zoo_cluster.node import depot as depots
from zoo_cluster.node import parcels
from zoo_cluster.node.depot import Depot
from zoo_cluster.node.linux.node_dir import NodeDir
from zoo_cluster.view.progress import ProgressBar
from zoo_cluster.wire.errors import SupplyError
from zoo_cluster.wire.messages.environment import AddFile
from zoo_cluster.wire.specs import ClusterSpec, NodeSpec
from zoo_cluster.wire.stream import CHUNK_BYTES, StreamServer


class World:
    def __init__(self, folder, opened, monkeypatch):
        self.folder, self._opened, self.progress, self.sent_by_source, self.servers = folder, opened, [], [], {}
        self.source = opened(Source(socket.create_server(("127.0.0.1", 0)), "secret", self.progress.append))
        send = self.source._send
        monkeypatch.setattr(self.source, "_send", lambda *request: (self.sent_by_source.append(1), send(*request)))
        self.source.start()

    def offer(self, files):
        return self.source.take(AddFile(str(write(self.folder / "data", files)))).key

    def depot(self, host):
        name = f"node-{len(self.servers)}"
        (self.folder / name).mkdir()
        listener = socket.create_server(("127.0.0.1", 0))
        cluster = ClusterSpec("c", ["127.0.0.1"], 0, "", "secret", source_port=self.source.port)
        node = NodeSpec(name, 1, 1, ip="127.0.0.1")
        depot = Depot.create(NodeDir(str(self.folder / name)), cluster, node, listener.getsockname()[1])
        depot.record = replace(depot.record, holder=replace(depot.record.holder, host_id=host))
        self.servers[depot] = self._opened(StreamServer(listener, "secret", depot._answer, name))
        self.servers[depot].start()
        return depot

    def await_tracker(self):
        """A fetch returns before the source has read that it is done."""
        wait_for(lambda: not self.source._tracker._copies)


@pytest.fixture
def world(tmp_path, opened, monkeypatch):
    return World(tmp_path, opened, monkeypatch)


def tree(folder):
    return {
        str(path.relative_to(folder)): path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(folder).rglob("*")
    }


def parcels_in(depot):
    return [name for name in os.listdir(depot.folder) if not name.endswith(".lock")]


@pytest.mark.parametrize("seed", range(6))
def test_any_folder_arrives_as_it_is_and_is_private(world, seed):
    chance = random.Random(seed)
    names = ["a b", "ü\n$(x)", ".hidden", "x.new", "\udcff"]
    sizes = [0, 1, 77, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1]
    files = {
        "/".join([*chance.sample(names, chance.randint(0, 3)), f"f{number}"]): chance.randbytes(chance.choice(sizes))
        for number in range(12)
    }
    write(world.folder / "data", {"run": "#!"}).joinpath("empty").mkdir()
    (world.folder / "data/run").chmod(0o555)
    key = world.source.take(AddFile(str(write(world.folder / "data", files)))).key
    for host in ("one", "two", "two"):  # from the source, from a peer, and by links
        copy = Path(world.depot(host).fetch(key, "It"), "data")
        world.await_tracker()
        assert tree(copy) == tree(world.folder / "data")
        assert stat.S_IMODE((copy / "run").stat().st_mode) == stat.S_IMODE(copy.stat().st_mode) == 0o700
    assert (copy / "run").stat().st_nlink == 2
    assert len(world.sent_by_source) == 1


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    write(tmp_path, {"blobs/1": "weights", "model/config": ""})
    for name, target in {"weights": "../blobs/1", "self": ".", "broken": "nothing"}.items():
        (tmp_path / "model" / name).symlink_to(target)
    os.mkfifo(tmp_path / "model/pipe")
    sizes = {entry.name: entry.size for entry in own_files.of_added_file(str(tmp_path / "model"))}
    assert sizes == {"model": 0, "model/config": 0, "model/weights": 7}


def test_the_source_sends_two_copies_however_many_workers_of_however_many_nodes_ask(world):
    key = world.offer({"weights": bytes(3 * CHUNK_BYTES)})
    nodes = [world.depot(f"host{number}") for number in range(12)]
    with ThreadPoolExecutor(36) as workers:
        folders = set(workers.map(lambda depot: depot.fetch(key, "It"), nodes * 3))
    assert [os.path.getsize(f"{folder}/data/weights") for folder in folders] == [3 * CHUNK_BYTES] * 12
    assert len(world.sent_by_source) <= 2


@pytest.mark.parametrize("fault", ["a flipped byte", "a lost file", "a dead node"])
def test_a_holder_that_cannot_deliver_is_passed_over(world, fault):
    key = world.offer({"weights": b"right"})
    first = world.depot("one")
    copy = Path(first.fetch(key, "It"), "data/weights")
    world.await_tracker()
    if fault == "a flipped byte":
        written = copy.stat()
        copy.write_bytes(b"wrong")
        os.utime(copy, ns=(written.st_atime_ns, written.st_mtime_ns))
    elif fault == "a lost file":
        copy.unlink()
    else:
        world.servers[first].close()
    assert Path(world.depot("two").fetch(key, "It"), "data/weights").read_bytes() == b"right"
    assert len(world.sent_by_source) == 2


def test_a_file_that_changes_before_it_is_copied_is_named_and_leaves_nothing(world):
    key = world.offer({"a": bytes(2 * CHUNK_BYTES), "b": "old"})
    write(world.folder / "data", {"b": "newer"})
    depot = world.depot("one")
    with pytest.raises(SupplyError, match="The model cannot be copied to .*has changed since.*data/b"):
        depot.fetch(key, "The model")
    assert parcels_in(depot) == []


@pytest.mark.parametrize("when", ["before", "midway"])
def test_a_full_disk_is_named_and_a_later_try_works(world, monkeypatch, when):
    key = world.offer({"weights": bytes(CHUNK_BYTES)})
    depot = world.depot("one")

    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(*((depots.host, "free_space", lambda _: 9) if when == "before" else (parcels.os, "utime", refuse)))
        with pytest.raises(SupplyError, match=f"because the disk of {depot.folder} is full.*spark.local.dir"):
            depot.fetch(key, "It")
    assert parcels_in(depot) == []
    assert os.listdir(depot.fetch(key, "It")) == ["data"]


def test_what_a_killed_process_has_left_is_not_taken_for_the_parcel(world):
    key = world.offer({"weights": "whole"})
    depot = world.depot("one")
    write(f"{depot.folder}/{key}.part", {"files/data/weights": "wh"})
    assert Path(depot.fetch(key, "It"), "data/weights").read_text() == "whole"


def test_a_copy_that_is_under_way_does_not_bring_a_removed_depot_back(world, monkeypatch):
    key = world.offer({"a/weights": bytes(2 * CHUNK_BYTES), "b/config": "{}"})
    depot = world.depot("one")

    def remove(_size):
        if os.path.exists(depot.folder):
            depot.close()
            NodeDir(depot.node_dir).remove()

    monkeypatch.setattr(depots, "_reporter", lambda _: remove)
    with pytest.raises(SupplyError):
        depot.fetch(key, "It")
    assert not os.path.exists(depot.node_dir)


def test_a_node_that_falls_silent_loses_its_turn(world, monkeypatch):
    monkeypatch.setattr(tracker, "_FETCHER_PATIENCE", tracker.Patience(0.1))
    key = world.offer({"weights": "whole"})
    frozen, neighbour = world.depot("one"), world.depot("one")
    with closing(frozen.connect()) as stream:
        stream.send(depots.Want(key, frozen.record.holder))
        stream.receive(depots.Turn)
        assert os.listdir(neighbour.fetch(key, "It")) == ["data"]


def test_only_a_long_copy_shows_a_bar(world, monkeypatch, capsys):
    monkeypatch.setattr(depots, "PROGRESS_INTERVAL_S", -1)
    monkeypatch.setattr(tracker, "SHOW_AFTER_S", 600)
    key = world.offer({"weights": bytes(4 * CHUNK_BYTES)})
    world.depot("one").fetch(key, "It")
    world.await_tracker()
    assert world.progress == []
    monkeypatch.setattr(tracker, "SHOW_AFTER_S", -1)
    monkeypatch.setattr(tracker, "MAX_GAP_S", -1)
    world.depot("two").fetch(key, "It")
    wait_for(lambda: world.progress and world.progress[-1].is_over)
    bar = ProgressBar()
    for copying in world.progress:
        bar.show(copying)
    assert capsys.readouterr().err.endswith(f"\rzoo_cluster: [{'#' * 30}] 4 MiB of 4 MiB to the nodes: data\n")
