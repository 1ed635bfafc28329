"""The agent's link over real loopback sockets. Only a silent host is simulated, since loopback always answers."""

import time
from contextlib import closing

import pytest
from support.agent_peers import FakeController, run_until

from zoo_cluster.node import link as link_module
from zoo_cluster.node.link import Link
from zoo_cluster.wire import network
from zoo_cluster.wire.event_loop import EventLoop
from zoo_cluster.wire.messages.agent import Acknowledge, AgentHello, AgentLeaving, LogTail, StopAgent
from zoo_cluster.wire.reports import AgentInfo, NodeReport
from zoo_cluster.wire.specs import ClusterSpec

HELLO = AgentHello("node", AgentInfo("127.0.0.1"), NodeReport())


class Agent:
    def __init__(self, loop, controller, lease_ttl=30):
        self.heard = []
        self.lost = []
        cluster = ClusterSpec("cluster", ["127.0.0.1"], controller.port, controller.SECRET, lease_ttl=lease_ttl)
        self.link = Link(loop, cluster, lambda: HELLO, self.heard.append, self.lost.append)
        self.link.start()


@pytest.fixture
def loop():
    with closing(EventLoop()) as loop:
        yield loop


@pytest.fixture
def controller(loop):
    with closing(FakeController(loop)) as controller:
        yield controller


def greeted(controller):
    peer = controller.accept()
    assert peer.receive(AgentHello) == HELLO
    return peer


def test_a_broken_link_is_made_again_and_begins_with_a_hello(loop, controller):
    agent = Agent(loop, controller)
    greeted(controller).close()
    greeted(controller).send(StopAgent())
    run_until(loop, lambda: agent.heard)
    assert agent.heard == [StopAgent()]
    assert agent.lost == []


def test_the_drivers_end_is_seen_without_waiting_for_the_lease(loop, controller):
    agent = Agent(loop, controller, lease_ttl=3600)
    greeted(controller)
    controller.close()
    run_until(loop, lambda: agent.lost)
    assert agent.lost == ["the driver has ended"]


def test_a_program_without_the_secret_is_told_nothing(loop, controller):
    agent = Agent(loop, controller)
    stranger = controller.accept(secret="another")
    run_until(loop, stranger.is_closed)
    assert agent.lost == ["another program has the driver's port"]
    assert stranger.channel.wire.bytes_received == 0


def test_a_paused_driver_keeps_its_node_beyond_the_lease(loop, controller):
    lease_s = 1.5
    agent = Agent(loop, controller, lease_s)
    peer = greeted(controller)
    paused_until = time.monotonic() + 2 * lease_s
    run_until(loop, lambda: time.monotonic() > paused_until)
    assert agent.lost == []
    agent.link.send(AgentLeaving("still linked"))
    assert peer.receive(AgentLeaving).reason == "still linked"


def test_a_silent_host_loses_its_node_when_the_lease_ends(loop, controller, monkeypatch):
    monkeypatch.setattr(link_module, "DOUBT_AFTER_S", 0.2)
    agent = Agent(loop, controller, lease_ttl=1)
    greeted(controller)
    cut_at = time.monotonic()
    monkeypatch.setattr(network, "silence", lambda _: time.monotonic() - cut_at)
    run_until(loop, lambda: agent.lost)
    assert agent.lost == ["the driver was silent for the whole lease of 1 s"]
    assert time.monotonic() - cut_at >= 1 - link_module.LEASE_MARGIN_S


def test_a_silent_link_is_replaced_by_one_that_answers(loop, controller, monkeypatch):
    agent = Agent(loop, controller)
    first = greeted(controller)
    silent_address = first.channel.socket.getpeername()
    real_silence = network.silence

    def silence(connection):
        return 10 if connection.getsockname() == silent_address else real_silence(connection)

    monkeypatch.setattr(network, "silence", silence)
    second = greeted(controller)
    run_until(loop, first.is_closed)
    agent.link.send(AgentLeaving("on the new link"))
    assert second.receive(AgentLeaving).reason == "on the new link"
    assert agent.lost == []


def fill(link):
    assert link.has_room
    link.send(LogTail({"log": "x" * link_module.MAX_UNACKNOWLEDGED_BYTES}, complete=False))
    assert not link.has_room


def test_there_is_no_room_until_the_controller_acknowledges(loop, controller):
    agent = Agent(loop, controller)
    assert not agent.link.has_room
    peer = greeted(controller)
    fill(agent.link)
    peer.receive(LogTail)
    assert not agent.link.has_room
    peer.send(Acknowledge(peer.channel.wire.bytes_received))
    run_until(loop, lambda: agent.link.has_room)
    assert agent.heard == []


def test_a_new_link_counts_its_room_afresh(loop, controller):
    agent = Agent(loop, controller)
    peer = greeted(controller)
    fill(agent.link)
    peer.receive(LogTail)
    peer.send(Acknowledge(peer.channel.wire.bytes_received))
    run_until(loop, lambda: agent.link.has_room)
    peer.close()
    greeted(controller)
    fill(agent.link)


def test_a_message_larger_than_the_sockets_buffers_does_not_block_and_arrives_whole(loop, controller):
    agent = Agent(loop, controller)
    peer = greeted(controller)
    large = LogTail({"log": "x" * 12 * 2**20}, complete=True)
    agent.link.send(large)
    assert peer.receive(LogTail) == large
