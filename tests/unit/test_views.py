import json
import pickle
import socket
from contextlib import closing
from html.parser import HTMLParser
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from zoo_cluster import ClusterError, Event, EventKind, Membership, NodeState, Status
from zoo_cluster.controller.metrics import metrics
from zoo_cluster.controller.page import StatusPage
from zoo_cluster.wire import codec
from zoo_cluster.wire.snapshot import ClientStatus, DeadWorker, Member, NodeStatus, Snapshot

NASTY = '<img src=x onerror="alert(1)">\\ \n\x1b[2J{}'
LOAD = [[1, 0.5], [2, 1.5]]
STATUS = Status(
    id="abc",
    name=NASTY,
    reason=NASTY,
    membership=Membership(3, None, (Member(0, "h", "ip:2", "ab"),)),
    nodes=[NodeStatus("n", 0, "head", NASTY, NodeState.RUNNING, address="ip:2", cpus=4, used_cpus=1, load=LOAD)],
    clients=[ClientStatus("01", "ip:1", NASTY, 5, NASTY, 2, 61)],
    recent_events=[Event(1.5, EventKind.WARNING, NASTY)],
    dead_workers=[DeadWorker(1.5, NASTY, [NASTY])],
)


def test_text_stays_text_in_html():
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(STATUS._repr_html_())
    assert "polyline" in tags
    assert "img" not in tags
    assert "".join(texts).count(NASTY) == 8


def test_text_stays_text_in_metrics():
    samples = {
        sample.name: sample for family in text_string_to_metric_families(metrics(STATUS)) for sample in family.samples
    }
    used_cpus = samples["zoo_cluster_node_cpus_used"]
    assert used_cpus.labels["host"] == NASTY
    assert used_cpus.value == 1
    actors = samples["zoo_cluster_client_actors"]
    assert actors.labels["script"] == NASTY
    assert actors.value == 2


def test_text_cannot_steer_the_terminal():
    assert "\x1b" not in str(STATUS)
    assert "1 CPUs used, 3 vacant" in str(STATUS)


def test_a_status_survives_json():
    assert Status.of(codec.from_plain(Snapshot, json.loads(json.dumps(STATUS.to_dict())))) == STATUS


def test_stored_events_of_version_1_open():
    line = '{"version": 1, "time": 2.5, "kind": "node_state", "message": "m", '
    line += '"state": "LOST", "node": "a", "rank": 1, "host": "h"}'
    event = Event.from_dict(json.loads(line))
    assert event == Event(2.5, EventKind.NODE_STATE, "m", "LOST", "a", 1, "h")
    assert event.to_json() == line
    with pytest.raises(ClusterError, match="version 1, not 2"):
        Event.from_dict({"version": 2})


def status_of_a_later_release():
    plain = json.loads(json.dumps(STATUS.to_dict()))
    node = plain["nodes"][0]
    event = plain["recent_events"][0]
    membership = plain["membership"]
    for part in (plain, node, event, membership, membership["members"][0], plain["clients"][0]):
        part["novelty"] = {"a": 1}
    event["kind"] = "eclipse"
    return plain


def test_an_event_of_a_later_release_opens_and_prints():
    event = Event.from_dict(status_of_a_later_release()["recent_events"][0])
    assert event.kind == "eclipse"
    assert str(event).endswith(f" eclipse: {NASTY}")
    assert json.loads(event.to_json())["kind"] == "eclipse"


def test_a_membership_of_a_later_release_opens_and_prints():
    membership = Membership.from_dict(status_of_a_later_release()["membership"], "ab")
    assert membership.rank == 0
    assert membership.addresses == ["ip:2"]
    assert "ip:2" in str(membership)


def test_a_known_state_stays_itself_when_it_is_pickled():
    assert pickle.loads(pickle.dumps(NodeState.LOST)) is NodeState.LOST


def test_the_page_answers_only_with_a_token():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]

    def get(path, **headers):
        with closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    with closing(StatusPage(listener, lambda: STATUS, "its-own-token", "rays-token")):
        query = "?token=its-own-token"
        assert get("/metrics")[0] == 401
        assert get("/metrics?token=wrong")[0] == 401
        assert get("/metrics", Authorization="Bearer rays-token") == (200, metrics(STATUS))
        assert get(f"/status.json{query}") == (200, json.dumps(STATUS.to_dict()))
        assert STATUS._repr_html_() in get(f"/{query}")[1]
        assert get(f"/nothing{query}")[0] == 404
