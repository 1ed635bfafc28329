import json
import os
from html.parser import HTMLParser

import pytest
from prometheus_client.parser import text_string_to_metric_families

from zoo_cluster import ClusterError, Event, EventKind, NodeState, Status
from zoo_cluster.driver import journal, logbook
from zoo_cluster.model.fleet import Node
from zoo_cluster.model.snapshot import ClientStatus, NodeStatus
from zoo_cluster.view.metrics import metrics

NASTY = '<img src=x onerror="alert(1)">\\ \n\x1b[2J{}'
STATUS = Status(
    id="abc",
    name=NASTY,
    reason=NASTY,
    nodes=[NodeStatus("n", 0, "head", NASTY, NodeState.RUNNING, cpus=4, used_cpus=1, load=[[1, 0.5], [2, 1.5]])],
    clients=[ClientStatus("01", "ip:1", NASTY, 5, NASTY, 2, 61)],
    recent_events=[Event(1.5, EventKind.WARNING, NASTY)],
)


def test_text_stays_text_in_html():
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(STATUS._repr_html_())
    assert "polyline" in tags
    assert "img" not in tags
    assert "".join(texts).count(NASTY) == 6


def test_text_stays_text_in_metrics():
    samples = {
        sample.name: sample for family in text_string_to_metric_families(metrics(STATUS)) for sample in family.samples
    }
    assert (samples["zoo_cluster_node_cpus_used"].labels["host"], samples["zoo_cluster_node_cpus_used"].value) == (
        NASTY,
        1,
    )
    assert (samples["zoo_cluster_client_actors"].labels["script"], samples["zoo_cluster_client_actors"].value) == (
        NASTY,
        2,
    )


def test_text_cannot_steer_the_terminal():
    assert "\x1b" not in str(STATUS)
    assert "1 CPUs used, 3 vacant" in str(STATUS)


def test_a_status_survives_json():
    assert Status(**Status.fields_from(json.loads(json.dumps(STATUS.to_dict())))) == STATUS


def test_stored_events_of_version_1_open():
    line = '{"version": 1, "time": 2.5, "kind": "node_state", "message": "m", '
    line += '"state": "LOST", "node": "a", "rank": 1, "host": "h"}'
    event = Event.from_dict(json.loads(line))
    assert event == Event(2.5, EventKind.NODE_STATE, "m", "LOST", "a", 1, "h")
    assert event.to_json() == line
    with pytest.raises(ClusterError, match="version 1, not 2"):
        Event.from_dict({"version": 2})


def test_the_event_log_is_bounded_and_keeps_secrets_out(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "FILE_LIMIT", 10_000)
    book = journal.Journal(str(tmp_path), ["top-secret"], echo=False)
    for _ in range(journal.KEPT + 50):
        book.record(EventKind.SCALE, "the token is top-secret")
    assert len(book.events) == journal.KEPT
    assert len(book.since(book.count - 3)) == 3
    text = "".join(path.read_text() for path in tmp_path.iterdir())
    assert 10_000 < len(text) < 21_000
    assert "top-secret" not in text


def test_a_full_disk_is_one_event(tmp_path):
    os.symlink("/dev/full", tmp_path / "events.jsonl")
    book = journal.Journal(str(tmp_path), [], echo=False)
    for _ in range(3):
        book.record(EventKind.SCALE, "x")
    assert [event.kind for event in book.events] == ["scale", "disk_full", "scale", "scale"]


def test_kept_logs_are_bounded_and_stay_in_their_folder(tmp_path):
    book, node = logbook.Logbook(str(tmp_path / "logs"), pytest.fail, str), Node("n", "h", "0", 1, 0, 0, rank=1)
    for number in range(100):
        book.add(node, {"node.log": f"line {number}\n" * 500, f"worker-{number}": "x" * 9000}, whole=False)
    kept = book.find(1, previous=False)
    assert kept["node.log"].endswith("line 99\n")
    assert sum(map(len, kept.values())) <= logbook.NODE_LIMIT
    book.add(node, {"../../../escape": "x"}, whole=True)
    assert [path.parent.name for path in tmp_path.rglob("*escape")] == ["start-0"]
