"""The parts of Ray's tools that need no cluster."""

import random
import socket
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest
import requests
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from zoo_cluster.controller.metrics import UP, Exporter, merge, ray_metrics
from zoo_cluster.node.memory import MIB, Footprint, shortage
from zoo_cluster.node.ray import options
from zoo_cluster.node.tools import ports
from zoo_cluster.wire.relay import relay
from zoo_cluster.wire.specs import MemoryLimit
from zoo_cluster.wire.threaded_server import ThreadedServer

ACTOR = "ab" * 16
GET_ACTOR = f"/api/v0/actors?timeout=3&filter_keys=actor_id&filter_predicates=%3D&filter_values={ACTOR}&detail=True"


@contextmanager
def serving(handle):
    server = ThreadedServer(socket.create_server(("127.0.0.1", 0)), handle, "test")
    server.start()
    try:
        yield f"127.0.0.1:{server.port}"
    finally:
        server.close()


def samples_of(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_a_client_that_is_still_uploading_reads_a_refusal_whose_text_stays_text():
    def refuse(connection):
        ports.read_head(connection)
        ports.send_json(connection, 503, "no room\r\nSet-Cookie: é", "{}")

    with serving(refuse) as address, pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/", b"x" * 20_000_000)
    assert (caught.value.code, caught.value.reason, caught.value.read()) == (503, "no room Set-Cookie: ?", b"{}")


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\n", b"SSH-2.0\r\n\r\n", b"x" * 200_000])
def test_what_is_no_http_request_is_not_read_as_one(sent):
    near, far = socket.socketpair()

    def send():
        with near:
            near.send(sent, socket.MSG_DONTWAIT)

    send()
    with far:
        assert ports.read_head(far) is None


def test_a_relay_carries_an_answer_that_follows_the_end_of_the_request():
    client, near = socket.socketpair()
    far, server = socket.socketpair()
    request = random.Random(1).randbytes(3_000_000)

    def answer():
        with server, server.makefile("rb") as stream:
            server.sendall(stream.read()[::-1])

    def carry():
        with near, far:
            relay(near, far)

    threads = [threading.Thread(target=answer), threading.Thread(target=carry)]
    for thread in threads:
        thread.start()
    with client, client.makefile("rb") as stream:
        client.sendall(request)
        client.shutdown(socket.SHUT_WR)
        assert stream.read() == request[::-1]
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()


def test_only_the_question_of_get_actor_is_answered_from_the_gcs():
    assert ports.requested_actor(GET_ACTOR) == ACTOR
    others = [
        GET_ACTOR + "&limit=100",
        GET_ACTOR + "&filter_keys=state&filter_predicates=%3D&filter_values=DEAD",
        GET_ACTOR.replace("%3D", "%21%3D"),
        GET_ACTOR.replace("actors", "tasks"),
        GET_ACTOR.replace(ACTOR, "no-id"),
        GET_ACTOR.replace("True", "False"),
    ]
    assert [target for target in others if ports.requested_actor(target)] == []


@pytest.mark.parametrize("exempt", [{}, {"no_proxy": "a.test"}, {"NO_PROXY": "a.test"}, {"no_proxy": "*"}])
def test_calls_to_the_head_pass_no_proxy_and_the_users_exceptions_stay(exempt, monkeypatch):
    inherited = {"http_proxy": "http://proxy.test:1", **exempt}
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    for name, value in (inherited | options.caller_environment("10.1.2.3:6379", inherited)).items():
        monkeypatch.setenv(name, value)
    assert requests.utils.get_environ_proxies("http://10.1.2.3:8265/") == {}
    assert bool(requests.utils.get_environ_proxies("http://a.test/")) == (not exempt)


def test_a_tool_fits_by_the_count_that_its_container_uses():
    needed = Footprint(resident=1000 * MIB, proportional=500 * MIB)
    used = Footprint(resident=600 * MIB, proportional=300 * MIB)
    plenty = 10**12
    assert shortage(needed, used, MemoryLimit(800 * MIB, False, "it"), plenty) is None
    assert shortage(needed, used, MemoryLimit(1600 * MIB, True, "it"), plenty) is None
    assert shortage(needed, used, None, 500 * MIB) is None
    assert shortage(needed, used, MemoryLimit(1599 * MIB, True, "the.overhead"), plenty) == (
        "it needs 1000 MiB, and the node has 999 of its 1599 MiB free. Raise the.overhead."
    )
    assert "has 0 of its 200 MiB" in shortage(needed, used, MemoryLimit(200 * MIB, False, "it"), plenty)
    assert "the host has 499 MiB" in shortage(needed, used, MemoryLimit(plenty, False, "it"), 499 * MIB)


@pytest.mark.parametrize("seed", range(20))
def test_merged_metrics_keep_every_sample_once_whatever_its_labels_hold(seed):
    rng = random.Random(seed)
    pages = []
    expected = []
    for number in range(3):
        registry = CollectorRegistry()
        for name in rng.sample(["a", "a_b", "c"], 2):
            text = "".join(rng.choices('{}"\\\n\r #,=é\u2028x', k=6))
            Gauge(name, "about", ["user"], registry=registry).labels(text).set(rng.random())
        Gauge("plain", "about", registry=registry).set(1)
        Histogram("took", "about", registry=registry, buckets=[1]).observe(rng.random())
        exporter = Exporter(f"n{number}", f"host:{number}")
        pages.append((exporter, generate_latest(registry).decode()))
        origin = {"zoo_node": exporter.node_id, "zoo_exporter": exporter.address}
        expected += [(each.name, origin | each.labels, each.value) for each in samples_of(pages[-1][1])]
    merged = merge(pages)
    found = [(each.name, each.labels, each.value) for each in samples_of(merged) if each.name != UP]
    assert sorted(found, key=str) == sorted(expected, key=str)
    families = [family.name for family in text_string_to_metric_families(merged)]
    assert len(families) == len(set(families))


def test_an_exporter_that_fails_costs_only_its_own_series():
    def export(connection):
        if ports.read_head(connection).headers["authorization"] == "Bearer secret":
            ports.send_json(connection, 200, "OK", "# TYPE a gauge\na 7\n")

    with serving(export) as good, serving(lambda connection: None) as bad:
        text = ray_metrics([Exporter("bad", bad), Exporter("good", good)], "secret")
    found = {(each.name, each.labels["zoo_node"]): each.value for each in samples_of(text)}
    assert found == {(UP, "bad"): 0, (UP, "good"): 1, ("a", "good"): 7}
