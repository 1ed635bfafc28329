import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import lab, wait_for
from support.drivers import Program

from zoo_cluster import ClusterError, ConfigError
from zoo_cluster.node.linux import command, node_dir, procs
from zoo_cluster.process import ProcessInfo, ProcessMonitor, pids_from_gpid, session_execute


def as_master(info):
    info.master_addr = "head:1"
    return info


def sleeps(seconds):
    return [each for each, line in lab.processes().items() if line.endswith(f"sleep {seconds}")]


def test_a_command_runs_in_a_session_of_its_own():
    info = session_execute(
        [sys.executable, "-c", "import os; print(os.getsid(0), os.environ['A']); exit('no')"], {"A": "$HOME"}, "t"
    )
    assert (info.out, info.err, info.errorcode, info.tag, info.pids) == (f"{info.pgid} $HOME", "no", 1, "t", [])
    assert info.pgid != os.getsid(0)
    assert f"pgid: {info.pgid}" in str(info)


def test_it_returns_though_a_child_keeps_the_output_open_and_the_monitor_ends_that():
    leave_the_group = "(setsid sh -c 'echo left; exec sleep 9101' &) | read line"  # returns once it has left
    info = as_master(session_execute(f"sleep 9101 & {leave_the_group}; echo started"))
    assert (info.out, len(info.pids)) == ("started", 1)
    assert info.pids == pids_from_gpid(info.pgid)
    wait_for(lambda: len(sleeps(9101)) == 2)
    assert ProcessMonitor([info], None, None, None).clean_fn() == []
    assert not sleeps(9101)


def test_a_timeout_kills_the_whole_tree():
    with pytest.raises(subprocess.TimeoutExpired):
        session_execute("(setsid env -i /bin/sleep 9102 &); trap '' TERM; sleep 9102", timeout=0.5)
    assert not sleeps(9102)


def test_huge_and_binary_output_do_no_harm():
    info = session_execute(r"head -c 60000000 /dev/zero | tr '\0' '\377'; echo end")
    assert info.out.endswith("\ufffdend")
    assert len(info.out) < 2**21


def test_fail_fast_raises_with_stderr():
    with pytest.raises(ClusterError, match="status 3.*broken"):
        session_execute("echo broken >&2; exit 3", fail_fast=True)


def test_the_monitor_needs_exactly_one_master_and_raises_for_a_failure():
    infos = [ProcessInfo("out", "bad", code, 100 + code, node_ip=f"ip{code}") for code in (0, 1)]
    with pytest.raises(ConfigError, match="0 have"):
        ProcessMonitor(infos, None, None, None)
    monitor = ProcessMonitor([infos[1], as_master(infos[0])], None, None, None)
    assert monitor.master == infos[0]
    assert monitor.slaves == [infos[1]]
    assert monitor.pgids == [101, 100]
    assert monitor.node_ips == ["ip1", "ip0"]
    with pytest.raises(ClusterError, match="bad"):
        monitor.print_ray_remote_err_out()
    with pytest.raises(ConfigError, match="2 have"):
        ProcessMonitor(map(as_master, infos), None, None, None)


def test_a_reused_pid_or_another_hosts_pgid_is_not_killed():
    with Program(["sleep", "9103"]) as bystander:
        pid, start = procs.identity(bystander.pid)
        procs.kill(pid, start - 1)
        assert command.kill(command.Origin(procs.host_id(), pid, start - 9, start - 1, "marker"))
        assert not command.kill(command.Origin("elsewhere", pid, start, start, "marker"))
        with pytest.warns(UserWarning, match="may be left"):
            ProcessMonitor([as_master(ProcessInfo("", "", 0, pid))], None, None, None).clean_fn()
        bystander.process.terminate()
        assert bystander.wait() == -signal.SIGTERM


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 5), ("SIGHUP", -1), ("SIGINT", -2)])
def test_a_shutdown_hook_kills_its_group_and_chains(name, status):
    script = """
import os, signal, sys, time
from zoo_cluster.process import *
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
ProcessMonitor.register_shutdown_hook(session_execute("sleep 9104 &").pgid, lambda: print("closed", flush=True))
os.write(1, b"up\\n")  # a handler cannot print if it interrupts a print
time.sleep(600)
"""
    with Program([sys.executable, "-c", script]) as program:
        program.expect("up")
        wait_for(lambda: sleeps(9104))
        program.process.send_signal(getattr(signal, name))
        program.expect("closed")
        assert program.wait() == status
    assert not sleeps(9104)


def test_zombies_odd_names_and_vanishing_processes_disturb_no_scan(tmp_path):
    odd = tmp_path / "a) Z (b"
    odd.symlink_to("/bin/sleep")
    with (
        Program([odd, "9105"]) as named,
        Program(["sh", "-c", "while :; do /bin/true; done"]),
        Program(["true"]) as zombie,
    ):
        wait_for(lambda: psutil.Process(zombie.pid).status() == "zombie")
        for _ in range(100):
            table = {proc.pid: proc for proc in procs.scan()}
            assert table[named.pid].name == odd.name
            assert table[named.pid].running
            assert not table[zombie.pid].running


@pytest.fixture
def base(monkeypatch, tmp_path):
    """Gives the only place where node folders are made and swept."""
    monkeypatch.setattr(node_dir, "bases", lambda: [str(tmp_path)])
    return tmp_path


def dead_node_dir(**changes):
    folder = node_dir.NodeDir.create()
    record = {"host": procs.host_id(), "owners": [[os.getpid(), 0]], "processes": [], **changes}
    node_dir.write_record(folder.file(node_dir.OWNER_FILE), record)
    return folder


def test_a_sweep_spares_living_foreign_and_unknown_folders(base):
    dead = dead_node_dir()
    dead.make_folder("ray", str(base / "users"))
    spared = [node_dir.NodeDir.create(), dead_node_dir(host="other/boot/1"), dead_node_dir(version=2)]
    assert node_dir.sweep().folders == [dead.path]
    assert sorted(map(str, base.rglob("zoo-*"))) == sorted(folder.path for folder in spared)
    assert (base / "users").is_dir()


def test_a_sweep_kills_recorded_processes_unless_the_host_has_rebooted(base):
    with Program(["sleep", "9106"]) as leftover, Program(["sleep", "9107"]) as bystander:
        dead_node_dir(processes=[procs.identity(leftover.pid)])
        dead_node_dir(host=f"{os.uname().nodename}/earlier-boot/1", processes=[procs.identity(bystander.pid)])
        assert node_dir.sweep().processes == [leftover.pid]
        assert leftover.wait() == -signal.SIGKILL
        assert bystander.process.poll() is None
    assert os.listdir(base) == []


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\0",
        b"[]",
        pytest.param(b"[" * 100_000, id="deep"),
        b'{"version": 1}',
        {"host": None},
        {"host": os.uname().nodename},
        {"owners": None},
        {"owners": [1]},
        {"owners": [[1, 2, 3]]},
        {"owners": [["\0", 1]]},
        {"processes": "text"},
        {"processes": [[[], {}]]},
    ],
)
def test_a_sweep_goes_past_a_damaged_record_and_leaves_its_folder(base, damage):
    if isinstance(damage, dict):
        damaged = dead_node_dir(**damage)
    else:
        damaged = dead_node_dir()
        node_dir.write_private(damaged.file(node_dir.OWNER_FILE), damage)
    dead = dead_node_dir()
    assert node_dir.sweep().folders == [dead.path]
    assert os.path.isdir(damaged.path)


def test_the_record_of_a_node_folder_has_its_released_form(base):
    folder = node_dir.NodeDir.create()
    folder.note_processes([(129, 513862)])
    with open(folder.file("owner.json")) as file:
        record = json.load(file)
    own_identity = list(procs.identity(os.getpid()))
    assert record == {"version": 1, "host": procs.host_id(), "owners": [own_identity], "processes": [[129, 513862]]}
