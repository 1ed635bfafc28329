"""Which paths the driver serves, and when a node may use one directly. The server is real, and Ray is not started."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pyarrow.fs
import pytest
from support.controller import file_server

from zoo_cluster import ConfigError
from zoo_cluster.storage import disks, node_environment, plain_paths, program
from zoo_cluster.storage.filesystem import LocalOrServed
from zoo_cluster.storage.lookup import ClusterStorage
from zoo_cluster.storage.remote import RemoteFolder, Route
from zoo_cluster.wire.messages.storage import CreateDir, DeleteDir, DeleteFile, Grant, ListDir, Move, Stat

open_port = partial(socket.create_server, ("127.0.0.1", 0))


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Makes this process the program of a new cluster, and returns the driver's files as a node sees them."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as undo:

        def join(in_cluster=False):
            undo.close()
            variables = undo.enter_context(file_server("storage", in_cluster))
            program.join(variables, undo)
            return RemoteFolder(node_environment.read_endpoint(variables))

        yield join


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.csv").write_text("a\n1\n")
    return tmp_path / "data"


def test_a_node_reaches_only_what_was_named_and_a_path_to_read_only_for_reading(join, data, tmp_path):
    node = join()
    (tmp_path / "data-of-others").write_text("private")
    with pytest.raises(PermissionError, match="outside"):
        node.open_reader(f"{data}/a.csv")
    plain_paths.for_data("data", writable=False)
    plain_paths.for_data("out", writable=True)
    with node.open_reader(f"{data}/a.csv") as file:
        assert file.read() == b"a\n1\n"
    node.run(CreateDir(f"{tmp_path}/out", recursive=True))
    for attempt in [
        partial(node.open_writer, f"{data}/a.csv", append=False),
        partial(node.open_writer, f"{data}/a.csv", append=True),
        partial(node.run, DeleteFile(f"{data}/a.csv")),
        partial(node.run, DeleteDir(str(data))),
        partial(node.run, Move(f"{data}/a.csv", f"{tmp_path}/out/a.csv")),
    ]:
        with pytest.raises(PermissionError, match="only for reading"):
            attempt()
    for path in [tmp_path, f"{tmp_path}/data-of-others", f"{data}/../data-of-others", "data"]:
        with pytest.raises(PermissionError, match="outside"):
            node.run(Stat([str(path)]))
    with pytest.raises(OSError):
        node.run(Grant([str(tmp_path)], writable=False))
    with pytest.raises(PermissionError, match="outside"):
        node.run(Stat([str(tmp_path)]))


def test_links_in_a_folder_to_read_are_followed(join, data, tmp_path):
    node = join()
    (tmp_path / "view").mkdir()
    (tmp_path / "view/linked").symlink_to(data)
    (tmp_path / "view/circle").symlink_to(".")
    plain_paths.for_data("view", writable=False)
    files = [entry.path for entry in node.run(ListDir(f"{tmp_path}/view", recursive=True)) if not entry.is_dir]
    assert files == [f"{tmp_path}/view/linked/a.csv"]


@pytest.mark.parametrize("named", ["file:///tmp", "s3://bucket/key", "missing", ["data", "s3://bucket/key"], 3, []])
def test_uris_and_paths_that_only_executors_may_have_are_left_to_ray(join, data, named):
    join()
    assert plain_paths.for_data(named, writable=False) == (named, None)


def test_without_a_cluster_nothing_changes(data):
    assert plain_paths.for_data(f"local://{data}", writable=True) == (f"local://{data}", None)
    assert plain_paths.for_run("results") == ("results", None)


def test_the_check_for_sharing_leaves_nothing_and_does_not_touch_a_folder_to_read(join, data, tmp_path):
    join()
    (tmp_path / "out").mkdir()
    plain_paths.for_data("data", writable=False)
    plain_paths.for_data("out", writable=True)
    before = data.stat()
    assert Route(program.driver()).is_shared(f"{data}/a.csv", writable=False)
    assert Route(program.driver()).is_shared(f"{tmp_path}/out/new", writable=True)
    assert not Route(program.driver()).is_shared(f"{data}/a.csv", writable=True)
    assert (data.stat().st_mtime_ns, os.listdir("out")) == (before.st_mtime_ns, [])


def test_a_copy_is_not_the_same_file_nor_is_that_of_a_cloned_host(data, monkeypatch):
    stamp = disks.stamp_of(f"{data}/a.csv")
    assert disks.has_same_file(stamp)
    assert disks.has_same_file(replace(stamp, boot_id="another host"))
    with monkeypatch.context() as just_booted:
        just_booted.setattr(disks.time, "clock_gettime_ns", lambda clock: 0)
        assert not disks.has_same_file(replace(stamp, boot_id="another host"))
    os.replace(shutil.copy2(stamp.path, data / "copy"), stamp.path)
    assert not disks.has_same_file(stamp)


def test_a_result_is_offered_to_the_next_cluster_when_it_is_sent_there(join, data):
    join()
    _, of_run = plain_paths.for_run("results")
    _, of_dataset = plain_paths.for_data("data", writable=False)
    assert isinstance(of_run, pyarrow.fs.LocalFileSystem)
    node = join()
    for filesystem, path in [(of_run, "results"), (of_dataset, "data")]:
        with pytest.raises(PermissionError):
            node.run(Stat([os.path.abspath(path)]))
        pickle.dumps(filesystem)
        node.run(Stat([os.path.abspath(path)]))


def test_a_runs_file_system_opens_where_zoo_cluster_is_not_installed(join):
    join()
    stored = pickle.dumps(plain_paths.for_run("results")[1])
    script = "import pickle, sys; sys.modules['zoo_cluster'] = None; print(pickle.load(sys.stdin.buffer).type_name)"
    assert subprocess.check_output([sys.executable, "-c", script], input=stored) == b"local\n"
    assert isinstance(pickle.loads(stored), LocalOrServed)


def test_a_folder_that_yarn_deletes_is_refused_at_once_but_may_be_read(join, data, tmp_path, monkeypatch):
    monkeypatch.setenv("CONTAINER_ID", "container_1_0001_01_000001")
    monkeypatch.setenv("LOCAL_DIRS", f"/disk1/appcache/application_1_0001,{tmp_path}")
    node = join(in_cluster=True)
    for name in [partial(plain_paths.for_data, "out", writable=True), partial(plain_paths.for_run, "results")]:
        with pytest.raises(PermissionError, match="deleted with the Spark application.*a URI"):
            name()
    with pytest.raises(PermissionError, match="deleted with the Spark application"):
        node.run(CreateDir(f"{tmp_path}/storage", recursive=True))
    with pytest.raises(ConfigError, match="deleted with the Spark application"):
        ClusterStorage(f"{tmp_path}/storage", driver_is_in_cluster=True).open(nodes_are_up=False)
    assert os.listdir() == ["data"]
    assert plain_paths.for_data("data", writable=False)[1] is not None
    ClusterStorage(f"file://{tmp_path}", driver_is_in_cluster=True).open(nodes_are_up=False)


def test_in_a_drivers_pod_only_a_mounted_volume_lasts(monkeypatch):
    mounts = [
        disks.Mount("/", "/", "overlay"),
        disks.Mount("/scratch", "/var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/scratch", "ext4"),
        disks.Mount("/volume", "/", "ext4"),
        disks.Mount("/volume/memory", "/", "tmpfs"),
    ]
    monkeypatch.setattr(disks, "_mounts", lambda: mounts)
    paths = ["/root/ray_results", "/scratch/a", "/volume/a", "/volume/memory/a", "/volumes"]
    assert [path for path in paths if not disks.ends_with_application(path, in_cluster=True)] == ["/volume/a"]
    assert not any(disks.ends_with_application(path, in_cluster=False) for path in paths)
