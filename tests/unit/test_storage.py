"""The storage folder's file system: on the driver's host, and through a real server as on a node."""

import errno
import gc
import os
import pickle
import random
import socket
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.fs
import pyarrow.parquet
import pytest
from pyarrow.fs import FileSelector, FileType
from support import need, wait_for
from support.controller import file_server

from zoo_cluster import ClusterError, ConfigError, get_storage
from zoo_cluster.storage import filesystem, location, node_environment
from zoo_cluster.storage.folder import HIDDEN_PREFIX
from zoo_cluster.storage.lookup import ClusterStorage
from zoo_cluster.storage.remote import RemoteFolder, Route
from zoo_cluster.wire import settings

PYARROWS_COPY_FILES = pyarrow.fs.copy_files  # a node's file system replaces it
open_port = partial(socket.create_server, ("127.0.0.1", 0))


@pytest.fixture
def root(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def service(root):
    ClusterStorage(str(root)).open(nodes_are_up=False)
    with ExitStack() as running:
        running.variables = running.enter_context(file_server(str(root)))
        yield running


@pytest.fixture
def sharing_node_fs(service, monkeypatch):
    for name, value in service.variables.items():
        monkeypatch.setenv(name, value)
    return get_storage().filesystem


@pytest.fixture
def node_fs(sharing_node_fs, monkeypatch):
    monkeypatch.setattr(Route, "is_shared", lambda *_: False)
    return sharing_node_fs


@pytest.fixture
def driver_fs(service, root):
    return ClusterStorage(str(root)).open(nodes_are_up=False).filesystem


@pytest.fixture(params=["driver_fs", "node_fs"])
def fs(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["as Ray calls it", "PyArrow's own"])
def copy_files(request, fs):
    return PYARROWS_COPY_FILES if request.param == "PyArrow's own" else pyarrow.fs.copy_files


def write(fs, path, data):
    with fs.open_output_stream(path) as file:
        file.write(data)


def append(fs, path, data):
    with fs.open_append_stream(path) as file:
        file.write(data)


def read(fs, path):
    with fs.open_input_stream(path) as file:
        return file.read()


def listing(fs, base_dir=""):
    return sorted(
        (info.path, info.type, info.size) for info in fs.get_file_info(FileSelector(base_dir, recursive=True))
    )


def staged_files(root):
    return list(root.rglob(f"{HIDDEN_PREFIX}*"))


@pytest.mark.parametrize("seed", range(2))
def test_it_behaves_as_pyarrows_own_local_file_system(fs, tmp_path, seed):
    (tmp_path / "reference").mkdir()
    reference = pyarrow.fs.SubTreeFileSystem(str(tmp_path / "reference"), pyarrow.fs.LocalFileSystem())
    chance = random.Random(seed)
    operations = [
        lambda fs, path, other: write(fs, path, other.encode() * 999),
        lambda fs, path, other: append(fs, path, other.encode()),
        lambda fs, path, other: read(fs, path),
        lambda fs, path, other: fs.create_dir(path),
        lambda fs, path, other: fs.delete_dir(path),
        lambda fs, path, other: fs.delete_dir_contents(path),
        lambda fs, path, other: fs.delete_file(path),
        lambda fs, path, other: fs.move(path, other),
        lambda fs, path, other: fs.get_file_info(path).type,
        lambda fs, path, other: listing(fs, path),
    ]

    def random_path():
        return "/".join(chance.choices(["a", "é 😀", "%20#?$(x)"], k=chance.randint(1, 2)))

    def outcome(operation, *arguments):
        try:
            return operation(*arguments)
        except OSError:
            return OSError

    for _ in range(300):
        operation = chance.choice(operations)
        paths = random_path(), random_path()
        assert outcome(operation, fs, *paths) == outcome(operation, reference, *paths)
        assert listing(fs) == listing(reference)


def test_files_can_be_copied_and_read_at_any_place(fs, root):
    data = random.Random(0).randbytes(3_000_000)
    write(fs, "first", data)
    fs.copy_file("first", f"{root}/second")
    with fs.open_input_file("second") as file:
        assert file.size() == len(data)
        for offset, size in [(2_000_000, 10), (0, 1_500_000), (2_999_990, 100), (4_000_000, 1)]:
            assert file.read_at(size, offset) == data[offset : offset + size]
    table = pyarrow.table({"number": range(1000)})
    pyarrow.parquet.write_table(table, "table.parquet", filesystem=fs)
    assert pyarrow.parquet.read_table("table.parquet", filesystem=fs) == table
    with pytest.raises(FileNotFoundError):
        read(fs, "missing")
    assert fs.get_file_info(FileSelector("missing", allow_not_found=True)) == []


def test_a_node_uploads_a_checkpoint_as_pyarrow_would(node_fs, root, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    (checkpoint / "shards/empty").mkdir(parents=True)
    for size in (0, 1, 2**20, 2**21 + 5):
        (checkpoint / f"shards/{size} b").write_bytes(random.Random(size).randbytes(size))
    (checkpoint / "link").symlink_to("shards/1 b")
    for name, copy_files in {"ours": pyarrow.fs.copy_files, "plain": PYARROWS_COPY_FILES}.items():
        node_fs.create_dir(name)
        copy_files(str(checkpoint), name, destination_filesystem=node_fs, chunk_size=2**26)
        assert subprocess.run(["diff", "-r", checkpoint, root / name]).returncode == 0
        with pytest.raises(FileNotFoundError):
            copy_files(str(tmp_path / "missing"), name, destination_filesystem=node_fs)
        with pytest.raises(PermissionError):
            copy_files(str(checkpoint), "../outside", destination_filesystem=node_fs)


@pytest.mark.parametrize("source_fs", [None, pyarrow.fs.LocalFileSystem()])  # Ray uses both
def test_a_checkpoint_that_fails_at_its_last_step_is_an_error(node_fs, root, tmp_path, monkeypatch, source_fs):
    def rename(*paths):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/weights").write_bytes(b"1")
    monkeypatch.setattr(os, "replace", rename)
    with pytest.raises(OSError, match="Input/output error"):
        pyarrow.fs.copy_files(str(tmp_path / "checkpoint"), "saved", source_fs, node_fs)
    assert os.listdir(root / "saved") == []


def test_a_listing_may_be_longer_than_a_page(node_fs, root):
    names = [str(number) for number in range(1200)]
    for name in names:
        (root / name).touch()
    assert [path for path, *_ in listing(node_fs)] == sorted(names)
    assert {info.type for info in node_fs.get_file_info(names)} == {FileType.File}


@pytest.mark.parametrize("way_out", ["../results-of-others", "{outside}", "link", "a/../../results-of-others"])
def test_no_path_leaves_the_folder(fs, root, way_out):
    outside = root.with_name("results-of-others")
    outside.mkdir()
    (outside / "file").write_text("private")
    (root / "link").symlink_to(outside)
    write(fs, "own", b"own")
    folder = way_out.format(outside=outside)
    path = f"{folder}/file"
    attempts = [
        partial(read, fs, path),
        partial(write, fs, path, b"x"),
        partial(append, fs, path, b"x"),
        partial(listing, fs, folder),
        partial(fs.get_file_info, path),
        partial(fs.create_dir, f"{folder}/new"),
        partial(fs.delete_file, path),
        partial(fs.delete_dir, folder),
        partial(fs.delete_dir_contents, folder),
        partial(fs.move, path, "own"),
        partial(fs.move, "own", path),
        partial(fs.copy_file, path, "own"),
        partial(fs.copy_file, "own", path),
    ]
    for attempt in attempts:
        with pytest.raises(PermissionError, match="outside the storage folder"):
            attempt()
    assert listing(fs) == [("own", FileType.File, 3)]
    with pytest.raises(PermissionError, match="folder itself"):
        fs.delete_dir(str(root))
    fs.delete_dir_contents(str(root))
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("file", "private")]


def test_a_node_without_the_secret_is_refused(node_fs, root):
    stranger = RemoteFolder(replace(node_environment.read_endpoint(), secret="a guess"))
    with pytest.raises(ConnectionError, match="secret"):
        stranger.open_writer(f"{root}/file", append=False)
    assert listing(node_fs) == []


def test_readers_see_the_old_file_until_the_new_one_is_closed(fs):
    write(fs, "file", b"old" * 100_000)
    with fs.open_input_stream("file") as early_reader:
        with fs.open_output_stream("file") as file:
            file.write(bytes(5_000_000))
            file.flush()
            assert listing(fs) == [("file", FileType.File, 300_000)]
        assert early_reader.read() == b"old" * 100_000
    assert read(fs, "file") == bytes(5_000_000)


def test_a_stream_that_is_dropped_stores_nothing(fs, root):
    with pytest.warns(UserWarning, match="never closed"):
        fs.open_output_stream("file").write(b"half")
        gc.collect()
    wait_for(lambda: not staged_files(root))
    assert listing(fs) == []


def test_a_killed_writer_leaves_nothing(node_fs, root):
    script = "import zoo_cluster.storage.remote as r; r.Route.is_shared = lambda *_: False; "
    script += "import zoo_cluster; f = zoo_cluster.get_storage().filesystem.open_output_stream('file'); "
    script += "f.write(bytes(5_000_000)); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as writer:
        wait_for(lambda: any(path.stat().st_size for path in staged_files(root)))
        writer.kill()
    wait_for(lambda: not staged_files(root))
    assert listing(node_fs) == []


def test_the_end_of_the_cluster_fails_an_upload_and_leaves_nothing(service, node_fs, root):
    with pytest.raises(OSError), node_fs.open_output_stream("file") as file:
        file.write(b"half")
        service.close()
    wait_for(lambda: not staged_files(root))
    assert not (root / "file").exists()
    with pytest.raises(ConnectionError, match="cannot be reached"):
        read(node_fs, "file")


def test_what_a_killed_driver_left_is_removed_after_a_day(service, root):
    for name, age_s in [("abandoned", 25 * 3600), ("of another driver", 60)]:
        (root / f"{HIDDEN_PREFIX}{name}").touch()
        os.utime(root / f"{HIDDEN_PREFIX}{name}", (time.time() - age_s,) * 2)
    ClusterStorage(str(root)).open(nodes_are_up=False)
    assert [path.name for path in staged_files(root)] == [f"{HIDDEN_PREFIX}of another driver"]


@pytest.fixture
def small_disk(root):
    need("LAB_HOSTS" in os.environ, "mounts a disk only inside the lab: run scripts/test")
    root.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", root], check=True)
    yield
    subprocess.run(["umount", "--lazy", root], check=True)


@pytest.mark.parametrize("size", [100, 3_000_000, 100_000_000])
def test_a_full_disk_is_a_clear_error_and_keeps_the_old_file(small_disk, fs, copy_files, root, tmp_path, size):
    write(fs, "file", b"old")
    if size < 2**20:
        with suppress(OSError):
            (root / "filler").write_bytes(bytes(3_000_000))
    (tmp_path / "large").write_bytes(bytes(size))
    with pytest.raises(OSError, match=r"disk or quota .* on .* is full.*a URI.*results/file") as raised:
        copy_files(str(tmp_path / "large"), "file", destination_filesystem=fs)
    assert raised.value.errno == errno.ENOSPC
    assert read(fs, "file") == b"old"
    assert staged_files(root) == []
    (root / "filler").unlink(missing_ok=True)
    write(fs, "next", bytes(1_000_000))


def test_a_quota_that_shows_only_at_the_flush_fails_a_copy_and_a_stream(fs, copy_files, tmp_path, monkeypatch):
    """As on NFS, which is simulated here."""

    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 2_500_000:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "fsync", fsync)
    (tmp_path / "large").write_bytes(bytes(3_000_000))
    with pytest.raises(OSError, match="is full"):
        copy_files(str(tmp_path / "large"), "file", destination_filesystem=fs)
    with pytest.raises(OSError, match="is full"), fs.open_output_stream("file") as file:
        file.writelines([bytes(1000)] * 3000)
    assert listing(fs) == []


def test_a_large_file_streams_in_bounded_memory(node_fs, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(100_000_000)
    tracemalloc.start()
    try:
        pyarrow.fs.copy_files(str(tmp_path / "large"), "file", destination_filesystem=node_fs)
        pyarrow.fs.copy_files("file", str(tmp_path / "back"), source_filesystem=node_fs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "back").stat().st_size == 100_000_000
    assert peak < 10_000_000


def test_many_writers_at_once_leave_one_whole_file(node_fs):
    versions = [bytes([number]) * 50_000 for number in range(200)]
    with ThreadPoolExecutor(len(versions)) as pool:
        list(pool.map(partial(write, node_fs, "file"), versions))
    assert read(node_fs, "file") in versions


@pytest.mark.parametrize("user", ["driver_fs", "node_fs", "sharing_node_fs"])
def test_concurrent_appends_keep_every_line_whole(user, request, root):
    fs = request.getfixturevalue(user)

    def add_line(number):
        with fs.open_append_stream("log") as file:
            file.write(b"line ")
            file.write(b"%d\n" % number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_line, range(200)))
    assert sorted((root / "log").read_text().splitlines()) == sorted(f"line {number}" for number in range(200))
    assert os.listdir(root) == ["log"]


def test_a_write_stops_while_the_disk_still_has_room(small_disk, fs, root):
    with pytest.raises(OSError, match="a URI"):
        for _ in range(300):
            append(fs, "log", b"x" * 9_999 + b"\n")
    assert (root / "log").stat().st_size % 10_000 == 0
    with pytest.raises(OSError, match="a URI"):
        for number in range(300):
            write(fs, str(number), bytes(10_000))
    (root / "a file of Spark's").write_bytes(bytes(80_000))


def test_the_pickle_holds_no_secret_and_no_address(node_fs, root):
    write(node_fs, "file", b"data")
    endpoint = node_environment.read_endpoint()
    stored = pickle.dumps(node_fs, protocol=0).decode()
    assert endpoint.secret not in stored
    assert endpoint.hosts[0] not in stored
    assert node_fs.handler.__reduce__()[1][:2] == (2, str(root))
    assert pickle.loads(stored.encode()) == node_fs
    with pytest.raises(ClusterError, match="format 3"):
        filesystem.unpickle(3, str(root))


def test_a_stored_pickle_of_version_1_still_loads(service, root):
    (root / "file").write_text("data")
    handler = pickle.loads(f"czoo_cluster.storage.filesystem\nunpickle\n(I1\nV{root}\ntR.".encode())
    assert read(pyarrow.fs.PyFileSystem(handler), "file") == b"data"


def test_a_node_never_falls_back_to_its_own_disk(driver_fs, monkeypatch):
    monkeypatch.setenv(node_environment.LOCATION, "file:///mnt/shared")
    with pytest.raises(OSError, match="no way to the driver's files"):
        write(driver_fs, "file", b"data")


def test_the_default_folder_is_made_only_at_first_use(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with file_server(None) as variables:
        assert list(tmp_path.iterdir()) == []
        storage = ClusterStorage(variables[node_environment.LOCATION]).open(nodes_are_up=False)
    assert dict(storage) == {"storage_path": f"{tmp_path}/ray_results", "storage_filesystem": storage.filesystem}
    assert Path(storage.path).is_dir()


def test_a_wrong_setting_is_named_without_its_secrets(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="storage: the driver cannot write to"):
        ClusterStorage(f"{tmp_path}/file/results").open(nodes_are_up=False)
    with pytest.raises(ConfigError, match="cannot open example://bucket/path") as unknown:
        location.open_storage("example://bucket/path?signature=hunter2")
    with pytest.raises(ConfigError, match="storage: a URI may not hold a password") as refused:
        settings.parse_value("storage", "s3://key:hunter2/x@bucket/path")
    assert "hunter2" not in f"{unknown.value} {refused.value}"
    for allowed in ["abfs://container@account.dfs.core.windows.net/path", "hdfs://user@host:8020/path", "a:b@c"]:
        assert settings.parse_value("storage", allowed) == allowed
