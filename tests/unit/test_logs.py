import os

import pytest

from zoo_cluster.node import disk
from zoo_cluster.node.linux.node_dir import NodeDir
from zoo_cluster.node.ray import worker_output


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "ray/session_latest/logs"
    path.mkdir(parents=True)
    return path


def test_a_nodes_output_is_cut_to_its_end_under_its_writer(tmp_path):
    with open(tmp_path / disk.OUTPUT, "ab", buffering=0) as output:
        output.write(bytes(disk.MAX_OUTPUT_BYTES) + b"before ")
        disk.Logs(NodeDir(str(tmp_path))).trim()
        output.write(b"after")
    kept = (tmp_path / disk.OUTPUT).read_bytes()
    assert kept.endswith(b"before after")
    assert len(kept) < disk.MAX_OUTPUT_BYTES / 2


@pytest.mark.parametrize(("limit", "value"), [("MAX_FOLDER_BYTES", 350), ("MAX_FILES", 2)])
def test_the_oldest_logs_of_dead_workers_go_first(tmp_path, folder, monkeypatch, limit, value):
    dead = 2**22  # above every pid
    kept = ["raylet.out", f"worker-a-01-{dead}.out", f"worker-b-01-{dead}.err", f"worker-c-01-{os.getpid()}.out"]
    for age, name in enumerate([*kept, f"worker-d-01-{dead}.out.1", f"python-core-worker-e_{dead}.log"]):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (1000 - age,) * 2)
    monkeypatch.setattr(disk, limit, value)
    disk.Logs(NodeDir(str(tmp_path))).trim()
    assert sorted(os.listdir(folder)) == kept


def test_a_workers_output_goes_on_in_a_new_file_once_it_is_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_output, "MAX_FILE_BYTES", 5)
    path = tmp_path / "worker.out"
    with open(path, "wb", buffering=0) as file:
        for text in (b"abc", b"def", b"g"):
            file.write(text)
            worker_output.rotate(file.fileno(), str(path))
    assert ((tmp_path / "worker.out.1").read_text(), path.read_text()) == ("abcdef", "g")


def test_a_reader_gets_what_is_new_and_sees_where_text_was_left_out(tmp_path, folder):
    node_logs = disk.Logs(NodeDir(str(tmp_path)))
    limit = disk.ReadLimit(bytes_per_file=4, bytes_in_all=100)
    file = folder / "raylet.err"
    file.write_text("abcdef")
    first = node_logs.read({}, limit)
    assert first.files == {"raylet.err": "[...]\ncdef"}
    assert node_logs.read(first.offsets, limit).files == {}
    file.write_text("abcdefgh")
    assert node_logs.read(first.offsets, limit).files == {"raylet.err": "gh"}
    file.write_text("new")
    assert node_logs.read(first.offsets, limit).files == {"raylet.err": "new"}
