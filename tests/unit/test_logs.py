import os

import pytest

from zoo_cluster.agent import logs
from zoo_cluster.system.home import Home


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "ray/session_latest/logs").mkdir(parents=True)
    return path


def test_a_nodes_output_is_cut_to_its_end_under_its_writer(tmp_path):
    with open(tmp_path / logs.OUTPUT, "ab", buffering=0) as output:
        output.write(bytes(logs.OUTPUT_LIMIT) + b"before ")
        logs.Logs(Home(str(tmp_path))).trim()
        output.write(b"after")
    kept = (tmp_path / logs.OUTPUT).read_bytes()
    assert kept.endswith(b"before after")
    assert len(kept) < logs.OUTPUT_LIMIT / 2


@pytest.mark.parametrize(("limit", "value"), [("FOLDER_LIMIT", 350), ("FILE_COUNT_LIMIT", 2)])
def test_the_oldest_logs_of_dead_workers_go_first(tmp_path, folder, monkeypatch, limit, value):
    dead = 2**22  # above every pid
    kept = ["raylet.out", f"worker-a-01-{dead}.out", f"worker-b-01-{dead}.err", f"worker-c-01-{os.getpid()}.out"]
    for age, name in enumerate([*kept, f"worker-d-01-{dead}.out.1", f"python-core-worker-e_{dead}.log"]):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (1000 - age,) * 2)
    monkeypatch.setattr(logs, limit, value)
    logs.Logs(Home(str(tmp_path))).trim()
    assert sorted(os.listdir(folder)) == kept
