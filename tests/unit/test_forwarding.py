"""Forwarded ports, with real sockets: a client, the driver's forwarder, a node's tunnel, and a server behind it."""

import os
import random
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
from support import wait_for
from support.encryption import ENCRYPTED

from zoo_cluster.driver.forwarder import PortForwards
from zoo_cluster.node.block_store import BlockServer
from zoo_cluster.wire import network
from zoo_cluster.wire.errors import ClusterError
from zoo_cluster.wire.messages import client as api
from zoo_cluster.wire.reports import RayInfo
from zoo_cluster.wire.states import NodeState
from zoo_cluster.wire.threaded_server import Server
from zoo_cluster.wire.views import NodeView

SECRET = "the cluster's secret"


class EagerServer(Server):
    """A user's server, which may speak first."""

    def __init__(self, listener, handle):
        super().__init__(listener, "test", max_strangers=1000)
        self._handle = handle

    def _greet(self, connection):
        self._give_thread(connection, lambda: self._handle(connection))


class Rig:
    """Stands in for the controller, and ends all that a test opens."""

    def __init__(self, opened, folder, secret):
        self.secret = secret
        self._opened = opened
        self._folder = folder
        self.nodes = []
        self.warnings = []
        self.forwards = opened.enter_context(closing(PortForwards(self, secret)))

    def request(self, request):
        if isinstance(request, api.ListNodes):
            return self.nodes
        return self.warnings.append(request.message)

    def start_node(self, rank=0, secret=None):
        listener = socket.create_server(("127.0.0.1", 0), backlog=network.LISTEN_BACKLOG)
        ray = RayInfo("", "", "", block_store_address=network.join(*listener.getsockname()))
        self._opened.enter_context(closing(BlockServer(listener, self._folder, secret or self.secret))).start()
        node = NodeView("id", "host", "executor", NodeState.RUNNING, rank=rank, is_head=rank == 0, ray=ray)
        self.nodes = [other for other in self.nodes if other.rank != rank] + [node]
        return node

    def serve(self, handle):
        listener = socket.create_server(("127.0.0.1", 0), backlog=network.LISTEN_BACKLOG)
        server = self._opened.enter_context(closing(EagerServer(listener, handle)))
        server.start()
        return server.port

    def connect(self, port, rank=None):
        address = network.split(self.forwards.open(port, rank))
        return self._opened.enter_context(socket.create_connection(address, timeout=30))


@pytest.fixture(params=[SECRET, ENCRYPTED], ids=["plain", "encrypted"])
def rig(tmp_path, request):
    with ExitStack() as opened:
        rig = Rig(opened, str(tmp_path), request.param)
        rig.start_node()
        yield rig


def echo(link):
    while data := link.recv(2**16):
        link.sendall(data)


def is_echoed(link):
    with suppress(ConnectionError):
        link.sendall(b"?")
        return link.recv(1) == b"?"
    return False


def read_all(link):
    with link.makefile("rb") as stream:
        return stream.read()


def threads_of(server):
    return [thread for thread in threading.enumerate() if thread.name == f"zoo_cluster-{server}"]


def test_bytes_pass_both_ways_at_once_unchanged(rig):
    data = random.Random(0).randbytes(20_000_000)
    link = rig.connect(rig.serve(echo))
    with ThreadPoolExecutor() as pool:
        echoed = pool.submit(read_all, link)
        link.sendall(data)
        link.shutdown(socket.SHUT_WR)
        assert echoed.result() == data


def test_a_server_may_speak_first_and_listen_after_it_has_finished(rig):
    heard = []

    def greet_and_listen(link):
        link.sendall(b"hello")
        link.shutdown(socket.SHUT_WR)
        heard.append(read_all(link))

    link = rig.connect(rig.serve(greet_and_listen))
    assert read_all(link) == b"hello"
    link.sendall(b"goodbye")
    link.close()
    assert wait_for(lambda: heard) == [b"goodbye"]


def test_a_client_that_has_finished_sending_gets_a_late_answer(rig):
    def answer_late(link):
        question = read_all(link)
        time.sleep(0.2)
        link.sendall(question.upper())

    link = rig.connect(rig.serve(answer_late))
    link.sendall(b"question")
    link.shutdown(socket.SHUT_WR)
    assert read_all(link) == b"QUESTION"


def test_a_crowd_of_connections_ends_none_and_costs_no_thread_at_either_end(rig):
    port = rig.serve(echo)
    first = rig.connect(port)
    assert is_echoed(first)
    crowd = [rig.connect(port) for _ in range(140)]  # more than a server keeps of strangers
    assert all(is_echoed(link) for link in [*crowd, first])
    wait_for(lambda: len(threads_of("forwarder")) == len(threads_of("block-store")) == 1)


def test_a_client_that_vanishes_frees_a_server_that_streams(rig):
    ended = threading.Event()

    def stream(link):
        with suppress(OSError):
            while True:
                link.sendall(bytes(2**16))
        ended.set()

    link = rig.connect(rig.serve(stream))
    link.recv(1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    link.close()
    assert ended.wait(30)
    wait_for(lambda: len(threads_of("forwarder")) == 1, 30)  # the one that accepts


def test_connections_stay_with_their_node_until_that_ends(rig):
    port = rig.serve(echo)
    old = rig.start_node(rank=1)
    to_old = rig.connect(port, rank=1)
    assert is_echoed(to_old)
    rig.start_node(rank=1)
    to_new = rig.connect(port, rank=1)
    assert is_echoed(to_new)
    assert is_echoed(to_old)
    rig.forwards.node_ended(old)  # its host is silent, so its sockets are still open
    assert to_old.recv(1) == b""
    assert is_echoed(to_new)


def test_a_failure_is_explained_once(rig):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        for rank in (0, 0, 1, 1):
            assert read_all(rig.connect(port, rank)) == b""
    unanswered, absent = rig.warnings
    assert f"node 0: nothing answers at port {port}" in unanswered
    assert "node 1: it does not run now" in absent


def test_a_node_lets_nobody_through_without_its_secret(rig):
    reached = []
    rig.start_node(secret=f"another {rig.secret}")
    assert read_all(rig.connect(rig.serve(reached.append))) == b""
    assert "does not know this cluster's secret" in rig.warnings[0]
    assert not reached


def test_closing_ends_the_port_its_connections_and_its_threads(rig):
    port = rig.serve(echo)
    link = rig.connect(port)
    assert is_echoed(link)
    address = link.getpeername()
    rig.forwards.close()
    assert link.recv(1) == b""
    wait_for(lambda: not threads_of("forwarder"), 30)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with pytest.raises(ClusterError, match="has stopped"):
        rig.forwards.open(port, None)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can call as another account")
def test_another_account_is_admitted_only_if_the_port_is_shared(rig):
    def is_admitted(shared):
        address = network.split(rig.forwards.open(port, None, shared))
        os.seteuid(65534)
        try:
            link = socket.socket()  # the kernel notes who has made it
        finally:
            os.seteuid(0)
        with link:
            link.connect(address)
            return is_echoed(link)

    port = rig.serve(echo)
    assert not is_admitted(shared=False)
    assert "forward(shared=True)" in rig.warnings[-1]
    assert is_admitted(shared=True)
    assert is_echoed(rig.connect(port))
