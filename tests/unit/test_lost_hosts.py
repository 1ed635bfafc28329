"""Which hosts the controller declares lost, and which connections a process then shuts down."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
from support import wait_for
from support.simulation import World, running

from zoo_cluster.controller.core.hosts import ANNOUNCE_FOR_S
from zoo_cluster.node import lost_hosts
from zoo_cluster.node.ray import options, worker_setup
from zoo_cluster.wire.specs import ClusterSpec

LEASE_S = 30
RAYS_TIMEOUT_MS = int(options.link_environment(10)[lost_hosts.TIMEOUT_VARIABLE])
GRPCS_OWN_TIMEOUT_MS = 20_000
LOST_IP = "127.0.0.5"
KERNEL_TICK_S = 0.05  # the kernel's times are coarse


# The controller.


def told(world):
    """Returns the lists of lost hosts that the agents with a link have."""
    return {tuple(agent.lost_hosts) for agent in world.agents.values() if not agent.is_cut_off}


def without_host(world, node):
    """Cuts a node off for good. Spark starts no task there either."""
    world.cut_off(node, 10_000)
    del world.spark.executors[node.executor]
    world.spark._has_news = True


def two_nodes_on_one_host():
    world = World(3, num_ray_nodes="1:3")
    executors = world.spark.executors
    executors["2"] = replace(executors["2"], host="host1")
    world.run(10)
    head = world.fleet.head
    nodes = [node for node in world.fleet.members() if node.host == "host1"]
    assert len(nodes) == 2 and head not in nodes
    return world, nodes


def test_every_agent_hears_of_a_lost_host_for_a_while_and_so_does_a_new_one():
    world = running(4, num_ray_nodes=3)
    node = world.node(1)
    without_host(world, node)
    assert told(world.run(LEASE_S - 2)) == {()}
    assert told(world.run(10)) == {(node.host,)}
    assert world.node(1) is not node
    assert told(world.run(ANNOUNCE_FOR_S)) == {()}


def test_a_cut_that_is_shorter_than_the_lease_loses_no_host():
    world = running()
    node = world.node(1)
    world.agents[node.id].is_cut_off = True
    world.run(LEASE_S - 2)
    world.agents[node.id].is_cut_off = False
    for _ in range(20):
        assert told(world.run(0.5)) == {()}
    assert world.node(1) is node


def test_a_host_is_not_lost_before_ray_calls_its_node_dead():
    world = running(num_ray_nodes="1:3")
    node = world.node(1)
    world.ray.ignores_ends = True
    without_host(world, node)
    assert told(world.run(LEASE_S + 10)) == {()}
    world.ray.ignores_ends = False
    assert told(world.run(5)) == {(node.host,)}


def test_a_host_is_lost_only_with_its_last_node():
    world, (first, second) = two_nodes_on_one_host()
    without_host(world, first)
    assert told(world.run(LEASE_S + 10)) == {()}
    without_host(world, second)
    assert told(world.run(LEASE_S + 10)) == {("host1",)}


def test_a_host_that_has_a_node_again_is_no_longer_lost():
    world = running(num_ray_nodes="1:3")
    node = world.node(1)
    executor = world.spark.executors[node.executor]
    without_host(world, node)
    assert told(world.run(LEASE_S + 10)) == {(node.host,)}
    world.spark.executors["back"] = replace(executor, id="back")
    world.spark._has_news = True
    assert told(world.run(20)) == {()}
    assert node.host in [each.host for each in world.fleet.members()]


# The connections, on loopback.


@pytest.fixture
def sockets():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def connect(sockets):
    def connect(ip=LOST_IP, timeout_ms=RAYS_TIMEOUT_MS, family=socket.AF_INET):
        """Returns both ends."""
        listener = sockets(socket.create_server((ip, 0)))
        link = sockets(socket.socket(family))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
        link.connect((f"::ffff:{ip}" if family == socket.AF_INET6 else ip, listener.getsockname()[1]))
        return link, sockets(listener.accept()[0])

    return connect


def lose(ip=LOST_IP):
    time.sleep(KERNEL_TICK_S)
    hosts = {ip: time.monotonic()}
    time.sleep(KERNEL_TICK_S)
    return hosts


def has_ended(link):
    poller = select.poll()
    poller.register(link, select.POLLHUP)
    return bool(poller.poll(0))


def test_only_rays_connections_to_the_lost_host_are_shut_down(connect, sockets, tmp_path):
    rays = [connect()[0], connect(family=socket.AF_INET6)[0]]
    others = [connect(ip="127.0.0.6")[0], connect(timeout_ms=0)[0], connect(timeout_ms=GRPCS_OWN_TIMEOUT_MS)[0]]
    others += map(sockets, socket.socketpair())
    file = sockets(open(tmp_path / "file", "w"))
    descriptors = os.listdir("/proc/self/fd")
    lost_hosts.shut_down(lose(), RAYS_TIMEOUT_MS)
    assert all(map(has_ended, rays))
    assert not any(map(has_ended, others))
    assert os.listdir("/proc/self/fd") == descriptors
    assert os.write(file.fileno(), b"open") == 4


def test_a_connection_that_was_answered_after_the_loss_stays(connect):
    old, peer = connect()
    hosts = lose()
    peer.sendall(b"alive")
    assert old.recv(5) == b"alive"
    new, _ = connect()
    lost_hosts.shut_down(hosts, RAYS_TIMEOUT_MS)
    assert not has_ended(old) and not has_ended(new)


def test_an_attempt_to_connect_is_ended_once_it_has_gone_unanswered(sockets):
    listener = sockets(socket.create_server((LOST_IP, 0), backlog=0))
    sockets(socket.create_connection(listener.getsockname()))  # with its queue full, it ignores the next
    link = sockets(socket.socket())
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, RAYS_TIMEOUT_MS)
    link.setblocking(False)
    hosts = lose()
    link.connect_ex(listener.getsockname())
    wait_for(lambda: lost_hosts.shut_down(hosts, RAYS_TIMEOUT_MS) or has_ended(link), 10)
    with pytest.raises(ConnectionResetError):
        link.recv(1)


def test_a_default_timeout_does_not_make_the_users_sockets_non_blocking(connect):
    link, _ = connect(timeout_ms=0)
    socket.setdefaulttimeout(5)
    try:
        lost_hosts.shut_down(lose(), RAYS_TIMEOUT_MS)
    finally:
        socket.setdefaulttimeout(None)
    assert os.get_blocking(link.fileno())


def test_one_thread_follows_the_nodes_list_until_its_folder_is_gone(connect, tmp_path, monkeypatch):
    monkeypatch.setenv(lost_hosts.TIMEOUT_VARIABLE, str(RAYS_TIMEOUT_MS))
    monkeypatch.setattr(lost_hosts, "IDLE_INTERVAL_S", 0.01)
    link, _ = connect()
    before = set(threading.enumerate())
    lost_hosts.watch(str(tmp_path))
    lost_hosts.watch(str(tmp_path))
    (thread,) = set(threading.enumerate()) - before
    lost_hosts.write(str(tmp_path), lose())
    wait_for(lambda: has_ended(link))
    lost_hosts.write(str(tmp_path), {})
    tmp_path.rmdir()
    wait_for(lambda: not thread.is_alive())


# Workers.


def test_workers_preload_the_users_modules_too():
    env = options.node_environment(ClusterSpec("id", [], 0, "")) | {"RAY_preload_python_modules": "torch"}
    modules = options.with_worker_preload(env)["RAY_preload_python_modules"]
    ours = [f"zoo_cluster.{part}.worker_preload" for part in ("environment", "storage", "node.ray")]
    assert modules.split(",") == ["torch", *ours]


def test_the_setup_script_starts_a_worker_with_the_users_python_path_before_ours(tmp_path):
    """Ray's own script does the starting. The worker is a line of Python."""
    context = json.dumps({"env_vars": {"PYTHONPATH": "/mine"}})
    flags = [worker_setup.CONTEXT_FLAG + context, "--language=PYTHON"]
    worker = ["-c", "import os; print(os.environ['PYTHONPATH'])"]
    printed = subprocess.check_output([sys.executable, worker_setup.write_script(tmp_path), *worker, *flags], text=True)
    assert printed.strip().split(os.pathsep) == ["/mine", worker_setup.ARCHIVE]
