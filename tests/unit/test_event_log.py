import os
import threading

from support import wait_for

from zoo_cluster import EventKind, NodeState
from zoo_cluster.controller import event_log, node_logs
from zoo_cluster.wire import worker
from zoo_cluster.wire.events import MAX_KEPT_EVENTS
from zoo_cluster.wire.views import NodeView


def started_folder(path):
    folder = event_log.LogFolder(str(path))
    folder.start()
    return folder


def test_the_event_log_is_bounded_and_keeps_secrets_out(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "MAX_EVENTS_FILE_BYTES", 10_000)
    folder = started_folder(tmp_path)
    log = event_log.EventLog(folder, ["top-secret"])
    for _ in range(MAX_KEPT_EVENTS + 50):
        log.record(EventKind.SCALE, "the token is top-secret")
    folder.close()
    assert len(log.since(0)) == MAX_KEPT_EVENTS
    assert len(log.since(log.count - 3)) == 3
    text = "".join(path.read_text() for path in tmp_path.iterdir())
    assert 10_000 < len(text) < 21_000
    assert "top-secret" not in text


def test_a_full_disk_is_one_event(tmp_path):
    os.symlink("/dev/full", tmp_path / "events.jsonl")
    folder = started_folder(tmp_path)
    log = event_log.EventLog(folder, [])
    for _ in range(3):
        log.record(EventKind.SCALE, "x")
        wait_for(lambda: folder.first_error)
        log.record_folder_error()
    folder.close()
    assert [event.kind for event in log.since(0)] == ["scale", "disk_full", "scale", "scale"]


def test_a_stalled_outlet_drops_what_would_pile_up_and_keeps_the_order_of_the_rest():
    stalled, release, written = worker.Outlet("test"), threading.Event(), []
    stalled.start()
    stalled.submit(release.wait)
    size = worker.MAX_BACKLOG_BYTES // 3
    accepted = [stalled.submit(lambda number=number: written.append(number), size) for number in range(4)]
    release.set()
    stalled.close()
    assert (accepted, written) == ([True, True, False, False], [0, 1])


def test_kept_logs_are_bounded_and_stay_in_their_folder(tmp_path):
    folder = started_folder(tmp_path / "logs")
    cache = node_logs.NodeLogCache(folder, str)
    node = NodeView("n", "h", "0", NodeState.RUNNING, rank=1, last_rank=1)
    for number in range(100):
        cache.add(node, {"node.log": f"line {number}\n" * 500, f"worker-{number}": "x" * 9000}, complete=False)
    kept = cache.find(1)
    assert kept["node.log"].endswith("line 99\n")
    assert sum(map(len, kept.values())) <= node_logs.MAX_NODE_CHARS
    cache.add(node, {"../../../escape": "x"}, complete=True)
    folder.close()
    assert [path.parent.name for path in tmp_path.rglob("*escape")] == ["start-0"]
