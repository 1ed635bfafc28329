"""A real agent with its guard, fork server and runners. Ray is a stand-in whose raylet only sleeps."""

import errno
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from unittest.mock import Mock

import pytest
from support.agent_peers import FakeController, run_until

from zoo_cluster.node import bundle, forkserver, lost_hosts
from zoo_cluster.node.linux import procs
from zoo_cluster.wire.calls import Call, Reply, Request
from zoo_cluster.wire.event_loop import EventLoop
from zoo_cluster.wire.messages.agent import (
    Acknowledge,
    AgentHello,
    AgentLeaving,
    AgentReport,
    FromAgent,
    Heartbeat,
    LogTail,
    PollGcs,
    ReadLogs,
    SetDesiredState,
    StopAgent,
)
from zoo_cluster.wire.specs import ClusterSpec, DesiredState, HookSpec, NodeSpec

STAND_IN_FOR_RAY = {
    "ray/__init__.py": "import types\n_raylet = types.SimpleNamespace(Config=None)",
    "ray/_version.py": 'version = "2.61.0"',
    "ray/scripts/scripts.py": """
import subprocess, sys
raylet = "open('/proc/self/comm', 'w').write('raylet'); print(flush=True); import time; time.sleep(600)"
subprocess.Popen([sys.executable, "-c", raylet, "--node_id=abc"], stdout=subprocess.PIPE).stdout.readline()
""",
}
# While the file `stalled` exists, the agent cannot list a temp folder: not to sweep, trim, read logs or clear one.
STALLING_DISK = """
import os, sys, time
def stalling(function):
    def stall(path, *rest):
        while str(path).startswith(("/tmp", "/var/tmp")) and os.path.exists(os.path.dirname(__file__) + "/stalled"):
            time.sleep(0.01)
        return function(path, *rest)
    return stall
if "zoo_cluster-agent" in " ".join(sys.orig_argv):
    os.listdir = stalling(os.listdir)
    os.scandir = stalling(os.scandir)
"""
RUN = SetDesiredState(DesiredState(epoch=1, run_ray=True, gcs_address="127.0.0.1:1", report_interval_s=0.05))


class Agent:
    def __init__(self, loop, controller, folder, **settings):
        self.loop = loop
        settings = {"ray_version": "2.61.0", "fast_start": False, **settings}
        cluster = ClusterSpec("cluster", ["127.0.0.1"], controller.port, controller.SECRET, **settings)
        node = NodeSpec("node", cores=1, executor_cores=1, parent=procs.identity(os.getpid()), ip="127.0.0.1")
        bundle.spawn_agent(bundle.archive(), cluster, node, {**os.environ, "PYTHONPATH": str(folder)})
        self.peer = controller.accept()
        self.hello = self.peer.receive(AgentHello)
        self.process = procs.identity(self.hello.info.agent_pid)
        self.history = []

    def wait_for(self, message_type, condition=lambda message: True):
        def has_arrived():
            message = self.peer.receive(FromAgent)
            self.history.append(message)
            self.peer.send(Acknowledge(self.peer.channel.wire.bytes_received))
            return isinstance(message, message_type) and condition(message)

        run_until(self.loop, has_arrived)
        return self.history[-1]

    def report_with(self, condition):
        return self.wait_for(AgentReport, lambda message: condition(message.report)).report

    def call(self, request):
        self.peer.send(Call.of(41, request))
        return self.wait_for(Reply, lambda reply: reply.id == 41)

    def wait_for_end(self):
        run_until(self.loop, lambda: not procs.is_alive(*self.process))


@pytest.fixture
def start_agent(tmp_path):
    for name, text in {**STAND_IN_FOR_RAY, "sitecustomize.py": STALLING_DISK}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    agents = []
    with closing(EventLoop()) as loop, closing(FakeController(loop)) as controller:

        def start(**settings):
            agents.append(Agent(loop, controller, tmp_path, **settings))
            return agents[-1]

        yield start
        (tmp_path / "stalled").unlink(missing_ok=True)
        controller.close()
        for agent in agents:
            agent.wait_for_end()


def test_the_nodes_processes_can_read_which_hosts_are_lost_and_since_when(start_agent):
    agent = start_agent()

    def tell(*ips):
        agent.peer.send(SetDesiredState(DesiredState(epoch=0, run_ray=False, lost_hosts=list(ips))))
        run_until(agent.loop, lambda: tuple(lost_hosts.read(agent.hello.info.node_dir)) == ips)
        return lost_hosts.read(agent.hello.info.node_dir)

    first = tell("127.0.0.5")
    both = tell("127.0.0.5", "127.0.0.6")
    assert first["127.0.0.5"] == both["127.0.0.5"] < both["127.0.0.6"]
    assert tell() == {}


def test_a_node_starts_answers_and_leaves_nothing(start_agent):
    @dataclass
    class Unexpected(Request[None]):
        pass

    agent = start_agent(pre_hook=HookSpec(command="echo prepared"))
    assert agent.call(PollGcs()).error == "Ray is not running on this node"
    agent.peer.send(RUN)
    report = agent.report_with(lambda report: report.ray or report.failure)
    assert report.failure is None
    assert report.ray.node_id == "abc"
    assert "prepared" in agent.call(ReadLogs()).result_of(ReadLogs()).files["node.log"]
    assert "GcsClient" in agent.call(PollGcs()).error  # from the runner: the stand-in has none
    assert "'Unexpected' is not expected" in agent.call(Unexpected()).error

    processes = [procs.identity(pid) for pid in report.usage.pids]
    assert len(processes) >= 3  # the fork server, the runner and the raylet
    agent.peer.send(StopAgent())
    assert agent.wait_for(AgentLeaving).reason == "the driver stopped it"
    assert "the node ended" in agent.wait_for(LogTail, lambda tail: tail.complete).files["node.log"]
    run_until(agent.loop, agent.peer.is_closed)
    assert not any(procs.is_alive(*process) for process in processes)
    assert not os.path.exists(agent.hello.info.node_dir)


def test_a_forked_worker_gets_the_callers_arguments_and_environment_and_leaves_no_child(start_agent, tmp_path):
    node_dir = start_agent().hello.info.node_dir
    script = tmp_path / "default_worker.py"
    script.write_text(
        "import os, subprocess, sys\n"
        "subprocess.Popen(['/bin/sleep', '600'], start_new_session=True)\n"
        "print(sys.argv[1:], sum(len(os.environ[name]) for name in 'ABCD'))"
    )
    command = [sys.executable, "-IS", f"{node_dir}/fork_client.py", f"{node_dir}/fork", "setup_worker.py", script, "-x"]
    env = dict.fromkeys("ABCD", "x" * 100_000)  # more than the socket's buffer
    env["ZOO_CLUSTER_HOME"] = node_dir
    # The pipe ends only when the worker's child, which holds it too, has been killed.
    assert subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=20).stdout == b"['-x'] 400000\n"


def test_the_last_output_arrives_before_the_failure(start_agent):
    agent = start_agent()
    agent.peer.send(RUN)
    pids = agent.report_with(lambda report: report.ray).usage.pids
    (raylet,) = [proc for proc in procs.scan(pids) if proc.name == "raylet"]
    procs.kill(*raylet.identity)
    assert agent.report_with(lambda report: report.failure).failure == "its raylet was killed by SIGKILL"
    (last_output,) = [message for message in agent.history if isinstance(message, LogTail) and message.complete]
    assert "its raylet was killed by SIGKILL" in last_output.files["node.log"]


def test_a_hook_that_hangs_is_killed(start_agent):
    agent = start_agent(pre_hook=HookSpec(command=["sleep", "600"]), hook_timeout=0.2)
    # The hook runs while the agent connects, and a failure that the hello has told is not reported again.
    failure = agent.hello.report.failure or agent.report_with(lambda report: report.failure).failure
    assert failure == "pre_hook failed: it took longer than hook_timeout (0.2 s)"


def test_an_agent_that_fails_its_checks_says_why_and_refuses_calls(start_agent):
    agent = start_agent(ray_version="2.50.0")
    assert "its Ray is 2.61.0 and the driver's is 2.50.0" in agent.hello.report.failure
    assert agent.call(PollGcs()).error == "Ray is not running on this node"


def test_an_agent_greets_and_reports_while_its_disk_stalls(start_agent, tmp_path):
    (tmp_path / "stalled").touch()
    agent = start_agent()
    agent.peer.send(RUN)
    agent.report_with(lambda report: report.epoch == 1)
    for _ in range(10):
        agent.wait_for(Heartbeat)
    assert not [message for message in agent.history if isinstance(message, AgentReport) and message.report.ray]
    (tmp_path / "stalled").unlink()
    assert agent.report_with(lambda report: report.ray).failure is None


def test_an_agent_names_the_signal_that_ends_it(start_agent):
    agent = start_agent()
    os.kill(agent.hello.info.agent_pid, signal.SIGTERM)
    assert agent.wait_for(AgentLeaving).reason == "its agent got SIGTERM"


def test_the_guard_kills_an_agent_that_stays_suspended_for_the_lease(start_agent):
    agent = start_agent(lease_ttl=2)
    os.kill(agent.hello.info.agent_pid, signal.SIGSTOP)
    agent.wait_for_end()


def test_the_fork_server_outlives_a_failed_accept_and_a_failed_fork(monkeypatch):
    unlucky, lucky = socket.socketpair()
    listener = Mock()
    listener.accept.side_effect = [OSError(errno.EMFILE, "no descriptor"), (unlucky, ""), (lucky, "")]
    monkeypatch.setattr(os, "fork", Mock(side_effect=[OSError(errno.EAGAIN, "no process"), 0]))
    with lucky:
        assert forkserver.fork_for_each_caller(listener, lambda: None) is lucky
    assert unlucky.fileno() == -1
