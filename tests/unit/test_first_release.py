"""The command line against a stand-in for a cluster of release 0.1.0, which replies with that release's own files."""

import json
import socket

import pytest
from support import ROOT, wait_for

from zoo_cluster import ClusterError, cli
from zoo_cluster.driver import discovery
from zoo_cluster.driver.connect import open_handle
from zoo_cluster.wire.channel import Channel
from zoo_cluster.wire.messages import client as api
from zoo_cluster.wire.threaded_server import ThreadedServer

RELEASED = ROOT / "tests/released/0.1.0"
STATUS = json.loads((RELEASED / "status.json").read_text())
EVENTS = [json.loads(line) for line in (RELEASED / "events.jsonl").read_text().splitlines()]
REPLIES = {
    "status": [{"value": STATUS}],
    "events": [{"value": {"events": EVENTS, "count": len(EVENTS)}}],
    "logs": [{"value": {"files": {"node.log": "hello"}, "cursors": {"kept": {}}}}],
    "scale": [{"error": "this application can hold at most 4"}],
    "attach": [{"value": {"door": ["head:1", "ip", "/tmp/ray", "ab"], "token": "t", "lease": 30}}],
    "end": [],
    "stop": [{"value": ["host2"]}, {"failed": False, "reason": "`zoo-cluster stop` was run"}],
}


@pytest.fixture
def record(monkeypatch):
    def serve(connection):
        channel = Channel(connection, "secret", caller=False)
        while True:
            for call in wait_for(channel.read):
                for reply in REPLIES[call["what"]]:
                    channel.wire.send(reply)
                channel.drain(10)

    server = ThreadedServer(socket.create_server(("127.0.0.1", 0)), serve, "first release")
    server.start()
    record = discovery.ClusterRecord(STATUS["id"], 7, server.port, "secret")
    monkeypatch.setattr(discovery, "running", lambda: [record])
    yield record
    server.close()


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("ls", 0, STATUS["state"]),
        ("status", 0, f"head at {STATUS['address']}"),
        ("events", 0, EVENTS[-1]["message"]),
        ("logs 0", 0, "hello"),
        ("scale 9", 1, "at most 4"),
        ("stop", 0, "No answer from host2"),
    ],
)
def test_each_released_command_still_reaches_it(record, capsys, words, status, said):
    assert cli.main(words.split()) == status
    assert said in "".join(capsys.readouterr())


def test_a_driver_can_attach_and_a_newer_request_says_why_not(record):
    with open_handle(record) as handle:
        assert handle.request(api.GetAttachInfo()).raylet.gcs_address == "head:1"
        with pytest.raises(ClusterError, match="0.1.0, which cannot do that"):
            handle.request(api.Pause())
