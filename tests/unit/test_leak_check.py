import json
import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from support import wait_for

from zoo_cluster import NodeState, Status
from zoo_cluster.driver.leak_check import LeakCheck
from zoo_cluster.node.linux import node_dir, procs
from zoo_cluster.process import pids_from_gpid
from zoo_cluster.wire.snapshot import NodeStatus


@pytest.fixture
def base(monkeypatch):
    """The only place where the package looks for node folders."""
    with tempfile.TemporaryDirectory() as path:
        monkeypatch.setattr(node_dir, "bases", lambda: [path])
        yield Path(path)


@pytest.fixture
def spawn():
    """Starts a shell command that ends when its input is closed, at the latest after the test."""
    with ExitStack() as processes:

        def spawn(command="exec cat", **keywords):
            return processes.enter_context(subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, **keywords))

        yield spawn


def make_folder(base, number, host_id, owner):
    folder = base / f"zoo-{number:010}"
    folder.mkdir()
    record = {"version": 1, "host": host_id, "owners": [owner], "processes": []}
    (folder / node_dir.OWNER_FILE).write_text(json.dumps(record))
    return str(folder)


def check_for(agent):
    node = NodeStatus("n", 0, "head", os.uname().nodename, NodeState.RUNNING, agent_pid=agent.pid)
    return LeakCheck(Status(nodes=[node]))


def end(process):
    process.stdin.close()
    process.wait(10)


def test_a_folder_is_matched_by_host_id_pid_and_start_time(base, spawn):
    agent = spawn()
    pid, start_time = procs.identity(agent.pid)
    other_namespace = procs.host_id().rpartition("/")[0] + "/1"
    ours = make_folder(base, 0, procs.host_id(), [pid, start_time])
    make_folder(base, 1, other_namespace, [pid, start_time])
    make_folder(base, 2, procs.host_id(), [pid, start_time - 1])
    make_folder(base, 3, procs.host_id(), procs.identity(spawn().pid))

    check = check_for(agent)
    assert check.folders == [ours]
    end(agent)
    assert check.left() == [ours]
    node_dir.remove_tree(ours)
    assert check.left() == []


def test_a_descendant_that_outlives_its_agent_is_a_leak(base, spawn):
    agent = spawn("exec 3<&0; cat <&3 & wait")
    (child,) = wait_for(psutil.Process(agent.pid).children)
    wait_for(lambda: child.name() == "cat")
    folder = make_folder(base, 0, procs.host_id(), procs.identity(agent.pid))
    check = check_for(agent)
    assert str(check) == "2 processes and 1 folders"

    agent.kill()
    wait_for(lambda: psutil.Process(agent.pid).status() == psutil.STATUS_ZOMBIE)
    assert check.left() == [f"cat (pid {child.pid})", folder]
    end(agent)
    wait_for(lambda: check.left() == [folder])


def test_a_later_process_with_a_nodes_marker_is_a_leak(base, spawn):
    agent = spawn()
    folder = make_folder(base, 0, procs.host_id(), procs.identity(agent.pid))
    check = check_for(agent)
    end(agent)
    stray = spawn(env={**os.environ, node_dir.MARKER: folder})
    spawn(env={**os.environ, node_dir.MARKER: f"{folder}-of-another"})
    wait_for(lambda: check.left() == [f"cat (pid {stray.pid})", folder])


def test_a_group_has_only_its_living_members(spawn):
    leader = spawn(start_new_session=True)
    assert pids_from_gpid(leader.pid) == [leader.pid]
    leader.kill()
    wait_for(lambda: psutil.Process(leader.pid).status() == psutil.STATUS_ZOMBIE)
    assert pids_from_gpid(leader.pid) == []
