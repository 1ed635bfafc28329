"""The byte stream and its server, on real sockets."""

import errno
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pyarrow as pa
import pytest
from support import ROOT
from support.encryption import ENCRYPTED

from zoo_cluster import ClusterError
from zoo_cluster.data.streaming.task import _Lane
from zoo_cluster.wire import network
from zoo_cluster.wire import stream as stream_module
from zoo_cluster.wire.channel import MAGIC, NONCE_BYTES, PeerClosed
from zoo_cluster.wire.codec import ProtocolError
from zoo_cluster.wire.messages.streaming import DispatcherAddress, JoinPool
from zoo_cluster.wire.stream import CHUNK_BYTES, Done, Patience, Payload, Stream, StreamServer

LOOPBACK = "127.0.0.1"
SECRET = "secret"
TIMEOUT_S = 20


@pytest.fixture(params=[SECRET, ENCRYPTED], ids=["plain", "encrypted"])
def serve(opened, request, monkeypatch):
    monkeypatch.setitem(globals(), "SECRET", request.param)

    def serve(handle):
        listener = socket.create_server((LOOPBACK, 0), backlog=network.LISTEN_BACKLOG)
        server = opened(StreamServer(listener, SECRET, handle, "stream-server"))
        server.start()
        return server.port

    return serve


def connect(port, hosts=(LOOPBACK,)):
    return Stream.connect(hosts, port, SECRET, Patience(TIMEOUT_S))


def read(stream):
    return b"".join(map(bytes, stream.read_chunks(stream.receive(Payload))))


def echo(stream):
    while True:
        item = stream.receive(Payload | Done)
        if isinstance(item, Payload):
            stream.send_payload(b"".join(map(bytes, stream.read_chunks(item))))
        else:
            stream.send(item)


def is_served(stream):
    stream.send(Done())
    return stream.receive(Done) == Done()


def test_messages_and_payloads_follow_each_other_without_a_round_trip(serve):
    payloads = [random.Random(size).randbytes(size) for size in (5, 0, 1, 1000, 2 * CHUNK_BYTES + 1)]
    with connect(serve(echo)) as stream:
        for payload in payloads:
            stream.send(Done())
            stream.send_payload(payload)
        assert [(stream.receive(Done), read(stream)) for _ in payloads] == [(Done(), each) for each in payloads]


def test_a_handlers_error_reaches_a_caller_that_is_still_sending(serve):
    def refuse(stream):
        raise OSError(errno.EACCES, "not yours", "/a/path")

    with connect(serve(refuse)) as stream:
        stream.send_payload(bytes(2**25))
        with pytest.raises(PermissionError, match="not yours: '/a/path'"):
            stream.receive(Done)


def test_a_file_that_is_cut_short_is_never_filled_up_with_the_error(serve, tmp_path):
    (tmp_path / "file").write_bytes(b"0123456789")

    def send(stream):
        with open(tmp_path / "file", "rb") as file:
            stream.send_file(file, 2, 3)
            stream.send_file(file, 0, 11)

    with connect(serve(send)) as stream:
        assert read(stream) == b"234"
        with pytest.raises(PeerClosed):
            read(stream)


def test_a_payload_is_refused_where_a_message_is_expected(serve):
    with connect(serve(lambda stream: stream.send_payload(b"x"))) as stream, pytest.raises(ProtocolError):
        stream.receive(Done)


def test_patience_decides_about_a_silent_process(serve):
    silences = []

    def on_silence():
        silences.append(1)
        if len(silences) == 3:
            raise TimeoutError("enough")

    with connect(serve(echo)) as stream:
        stream.wait_with(Patience(0.01, on_silence))
        with pytest.raises(TimeoutError, match="enough"):
            stream.receive(Done)


@pytest.mark.parametrize("serve", [SECRET], indirect=True)
def test_strangers_cost_no_thread_whatever_they_send_and_only_so_many_descriptors(serve, opened, monkeypatch):
    monkeypatch.setattr(stream_module, "MAX_STRANGERS", 100)
    earlier_threads = set(threading.enumerate())
    port = serve(echo)
    trusted = opened(connect(port))
    assert is_served(trusted)
    strangers = [opened(socket.create_connection((LOOPBACK, port), TIMEOUT_S)) for _ in range(300)]
    assert all(stranger.recv(1) == b"" for stranger in strangers[:200])  # before garbage frees places
    for index, stranger in enumerate(strangers[-90:]):
        stranger.sendall([b"z", MAGIC + bytes(NONCE_BYTES), b"GET / HTTP/1.1\r\n\r\n"][index % 3])
    assert is_served(opened(connect(port)))
    assert is_served(trusted)
    assert [thread.name for thread in set(threading.enumerate()) - earlier_threads].count("stream-server") == 3


@pytest.mark.parametrize("serve", [SECRET], indirect=True)
def test_a_caller_without_the_secret_reaches_no_handler(serve):
    reached = []
    port = serve(reached.append)
    with pytest.raises(ConnectionError, match="secret"):
        Stream.connect([LOOPBACK], port, "guess")
    with socket.create_connection((LOOPBACK, port), TIMEOUT_S) as guesser, guesser.makefile("rb") as answers:
        guesser.sendall(MAGIC + bytes(NONCE_BYTES + 32))
        assert len(answers.read()) == NONCE_BYTES + 32  # the server's greeting, and then its end
    assert not reached


def test_a_silent_host_does_not_hide_the_next_one(serve, opened, monkeypatch):
    monkeypatch.setattr(stream_module, "CONNECT_TIMEOUT_S", 0.1)
    port = serve(echo)
    opened(socket.create_server(("127.0.0.9", port)))
    assert is_served(opened(Stream.connect(["127.0.0.9", LOOPBACK], port, SECRET)))


# A dispatcher whose pool fails every task, so that an answer needs no actor. Its child outlives it, as a user's may.
DISPATCHER = """
import os, socket, sys
from zoo_cluster.data.streaming.dispatcher import Dispatcher
from zoo_cluster.data.streaming.pools import PoolSpec
from zoo_cluster.wire.messages.streaming import DispatcherAddress

listener = socket.create_server(("127.0.0.1", 0))
dispatcher = Dispatcher(listener, DispatcherAddress([], 0, 1, "secret"))
dispatcher._pools[dispatcher.add_pool(PoolSpec("", "fn", 1, 1))]._refused_stages[0] = "answered"
dispatcher.start(lambda: None)
print(listener.getsockname()[1], flush=True)
sys.stdin.readline()
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
"""


def test_a_task_waits_for_a_suspended_dispatcher_and_not_for_a_dead_one(opened, monkeypatch):
    monkeypatch.setattr(stream_module, "CONNECT_TIMEOUT_S", 0.2)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        ThreadPoolExecutor() as tasks,
        subprocess.Popen([sys.executable, "-c", DISPATCHER], cwd=ROOT, **pipes) as driver,
    ):
        try:
            address = DispatcherAddress([LOOPBACK], int(driver.stdout.readline()), 1, SECRET)

            def new_lane():
                return opened(_Lane(address, JoinPool("0", "task", 0, "host"), None))

            def ask(lane=None):
                with pytest.raises(ClusterError) as raised:
                    (lane or new_lane()).process(pa.py_buffer(b""))
                return str(raised.value)

            def suspend_and_ask():
                driver.send_signal(signal.SIGSTOP)
                os.waitpid(driver.pid, os.WUNTRACED)
                return [tasks.submit(ask, running), tasks.submit(ask)]

            running = new_lane()
            assert ask(running) == "answered"
            asking = suspend_and_ask()
            assert not wait(asking, 3 * address.lease_ttl).done
            driver.send_signal(signal.SIGCONT)
            assert [each.result(TIMEOUT_S) for each in asking] == ["answered"] * 2

            os.write(driver.stdin.fileno(), b"fork\n")
            driver.stdout.readline()
            old, new = suspend_and_ask()
            driver.kill()
            assert "its driver was lost" in old.result(TIMEOUT_S)
            assert "does not answer" in new.result(TIMEOUT_S)
        finally:
            driver.kill()
