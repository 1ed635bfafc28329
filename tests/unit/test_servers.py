"""The shared plumbing, on real sockets and threads."""

import socket
import subprocess
import sys
import threading

import pytest
from support import ROOT, wait_for

from zoo_cluster.node.block_store import BlockStore
from zoo_cluster.wire import network
from zoo_cluster.wire.acceptor import Acceptor
from zoo_cluster.wire.event_loop import EventLoop
from zoo_cluster.wire.threaded_server import ThreadedServer
from zoo_cluster.wire.worker import Worker

LOOPBACK = "127.0.0.1"
SECRET = "secret"
TIMEOUT_S = 20
FOREVER_S = 3600


@pytest.fixture
def loop(opened):
    return opened(EventLoop())


def listen():
    return socket.create_server((LOOPBACK, 0))


def connect(port):
    return socket.create_connection((LOOPBACK, port), TIMEOUT_S)


def run_until(loop, condition):
    def turn():
        loop.run_once(0)
        return condition()

    wait_for(turn, TIMEOUT_S)


# EventLoop


def test_a_file_is_watched_until_it_is_forgotten(loop, opened):
    reader, writer = map(opened, socket.socketpair())
    received = []
    loop.watch(reader, lambda: received.append(reader.recv(1)))
    loop.run_once(0)
    writer.send(b"ab")
    loop.run_once(TIMEOUT_S)
    loop.forget(reader)
    loop.run_once(0)
    assert received == [b"a"]


def test_room_to_write_counts_only_while_it_is_asked_for(loop, opened):
    link, _ = map(opened, socket.socketpair())
    calls = []
    for write in (False, True, False):
        loop.watch(link, lambda write=write: calls.append(write), write=write)
        loop.run_once(0)
    assert calls == [True]


def test_a_file_that_an_earlier_callback_forgot_is_not_called(loop, opened):
    links = [opened(link) for link in socket.socketpair()]
    calls = []

    def forget_both():
        calls.append(1)
        for link in links:
            loop.forget(link)

    for link in links:
        link.send(b"!")
        loop.watch(link, forget_both)
    loop.run_once(TIMEOUT_S)
    assert calls == [1]


def test_timers_end_the_wait_and_run_in_the_order_of_their_times(loop):
    calls = []
    loop.call_later(FOREVER_S, lambda: calls.append("never"))
    loop.call_later(0.01, lambda: calls.append("second"))
    loop.call_later(-FOREVER_S, lambda: calls.append("first"))
    while len(calls) < 2:
        loop.run_once(FOREVER_S)
    assert calls == ["first", "second"]


def test_a_post_wakes_the_loop_and_runs_on_its_thread(loop):
    threads = []
    poster = threading.Timer(0.05, loop.post, [lambda: threads.append(threading.current_thread())])
    poster.start()
    loop.run_once(FOREVER_S)
    poster.join()
    assert threads == [threading.current_thread()]


def test_no_post_blocks_or_is_lost_while_the_loop_is_busy(loop):
    calls = []
    for number in range(5000):  # more than the wake-up socket holds
        loop.post(lambda number=number: calls.append(number))
    loop.run_once(0)
    assert calls == list(range(5000))


def test_the_posts_behind_one_that_raises_run_next_time(loop):
    calls = []
    loop.post(lambda: 1 / 0)
    loop.post(lambda: calls.append(1))
    with pytest.raises(ZeroDivisionError):
        loop.run_once(0)
    loop.run_once(FOREVER_S)
    assert calls == [1]


# Worker


def test_a_worker_finishes_its_work_in_order_although_some_of_it_raises(monkeypatch):
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda failure: reported.append(failure.exc_type))
    done = []
    worker = Worker("test")
    worker.submit(lambda: done.append(worker.is_current_thread))
    worker.submit(lambda: 1 / 0)
    worker.submit(sys.exit)
    worker.submit(lambda: done.append("last"))
    worker.stop()
    worker.start()
    assert worker.join(TIMEOUT_S)
    assert done == [True, "last"]
    assert reported == [ZeroDivisionError, SystemExit]


def test_a_stuck_worker_blocks_no_caller():
    release = threading.Event()
    worker = Worker("test")
    worker.start()
    worker.submit(release.wait)
    worker.submit(lambda: None)
    wait_for(lambda: worker.backlog == 1)
    worker.stop()
    assert not worker.join(0.01)
    release.set()
    assert worker.join(TIMEOUT_S)


def test_a_stuck_worker_does_not_hold_up_the_exit():
    script = """
import time
from zoo_cluster.wire.worker import Worker
worker = Worker("test")
worker.start()
worker.submit(lambda: time.sleep(3600))
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=TIMEOUT_S).returncode == 0


def test_an_idle_worker_polls():
    polls = []

    def poll():
        polls.append(1)
        return 0.001

    worker = Worker("test", poll)
    worker.start()
    wait_for(lambda: len(polls) > 3)
    worker.stop()
    assert worker.join(TIMEOUT_S)


# Acceptor


def test_an_acceptor_hands_over_each_connection_until_it_is_closed(loop, opened):
    listener = listen()
    _, port = listener.getsockname()
    accepted = []
    acceptor = Acceptor(loop, listener, lambda link: accepted.append(opened(link)))
    for _ in range(100):  # more than one turn takes
        opened(connect(port))
    run_until(loop, lambda: len(accepted) == 100)
    acceptor.close()
    loop.run_once(0)
    assert listener.fileno() == -1


# The server takes every descriptor that its lowered limit allows, and raises the limit once accept() has met EMFILE.
STARVED_SERVER = """
import errno, os, resource, socket, sys, threading, time
from zoo_cluster.wire.acceptor import Acceptor
from zoo_cluster.node.block_store import BlockServer
from zoo_cluster.wire.event_loop import EventLoop
from zoo_cluster.wire.threaded_server import ThreadedServer

failures = []

class Listener(socket.socket):
    def accept(self):
        try:
            return super().accept()
        except OSError as error:
            failures.append(error.errno)
            raise

def greet(link):
    link.sendall(b"hello")
    link.close()

def run(loop):
    while True:
        loop.run_once(3600)

kind, folder = sys.argv[1:]
listener = Listener()
listener.bind(("127.0.0.1", 0))
listener.listen()
if kind == "Acceptor":
    loop = EventLoop()
    Acceptor(loop, listener, greet)
    threading.Thread(target=run, args=[loop], daemon=True).start()
elif kind == "ThreadedServer":
    ThreadedServer(listener, lambda link: link.recv(1) and greet(link), "test").start()
else:
    BlockServer(listener, folder, "secret").start()

soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))
try:
    while True:
        os.dup(0)
except OSError:
    print(listener.getsockname()[1], flush=True)
while failures.count(errno.EMFILE) < 3:
    time.sleep(0.01)
print(failures.count(errno.EMFILE), flush=True)
resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
sys.stdin.read()
"""


@pytest.mark.parametrize("kind", ["Acceptor", "ThreadedServer", "BlockServer"])
def test_a_server_outlives_a_time_without_descriptors(kind, tmp_path):
    (tmp_path / "block").write_bytes(b"hello")

    def ask(port):
        if kind == "BlockServer":
            return bytes(BlockStore(network.join(LOOPBACK, port), SECRET).get("block"))
        with connect(port) as link:
            if kind == "ThreadedServer":
                link.sendall(b"?")
            return link.recv(5)

    command = [sys.executable, "-c", STARVED_SERVER, kind, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            assert ask(port) == b"hello"  # this one waited in the backlog
            assert ask(port) == b"hello"
            failed_accepts = int(server.stdout.readline())
            assert 3 <= failed_accepts < 100  # it did not spin meanwhile
        finally:
            server.kill()


# ThreadedServer


def echo(link):
    while data := link.recv(100):
        link.sendall(data)


def is_served(link):
    link.sendall(b"!")
    return link.recv(1) == b"!"


def test_a_handler_that_blocks_or_fails_troubles_no_other(opened):
    def echo_or_fail(link):
        if link.recv(1, socket.MSG_PEEK) == b"x":
            link.recv(1)
            raise ConnectionError
        echo(link)

    server = opened(ThreadedServer(listen(), echo_or_fail, "test"))
    server.start()
    silent = opened(connect(server.port))
    failing = opened(connect(server.port))
    failing.sendall(b"x")
    assert failing.recv(1) == b""
    assert is_served(opened(connect(server.port)))
    assert is_served(silent)


def test_closing_a_server_ends_its_connections_and_threads():
    listener = listen()
    server = ThreadedServer(listener, echo, "closing-server")
    server.start()
    with connect(server.port) as link:
        assert is_served(link)
        server.close()
        assert link.recv(1) == b""
    assert listener.fileno() == -1
    wait_for(lambda: all(thread.name != "closing-server" for thread in threading.enumerate()))


def test_a_server_that_never_started_closes_its_port():
    listener = listen()
    server = ThreadedServer(listener, echo, "test")
    server.close()
    server.close()
    assert listener.fileno() == -1


def test_a_crowd_of_strangers_ends_its_oldest_and_no_trusted_peer(opened):
    def trust_the_first(link):
        if not trusted_links:
            server.trust(link)
            trusted_links.append(link)
        echo(link)

    trusted_links = []
    server = opened(ThreadedServer(listen(), trust_the_first, "test", max_strangers=2))
    server.start()
    trusted = opened(connect(server.port))
    assert is_served(trusted)
    oldest, *others = [opened(connect(server.port)) for _ in range(3)]
    assert oldest.recv(1) == b""
    assert all(is_served(link) for link in [trusted, *others])


def test_a_caller_gets_no_thread_before_its_first_byte(opened):
    server = opened(ThreadedServer(listen(), echo, "idle-server"))
    server.start()
    idle = [opened(connect(server.port)) for _ in range(100)]
    assert is_served(opened(connect(server.port)))
    assert [thread.name for thread in threading.enumerate()].count("idle-server") == 2
    assert is_served(idle[0])
    server.close()
    assert all(link.recv(1) == b"" for link in idle)
