import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import lab, wait_for
from support.drivers import Program

from zoo_cluster import ClusterError, ConfigError
from zoo_cluster.process import ProcessInfo, ProcessMonitor, pids_from_gpid, session_execute
from zoo_cluster.system import command, home, procs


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
    info = as_master(session_execute("sleep 9101 & (setsid sleep 9101 &); echo started"))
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
    assert (monitor.master, monitor.slaves, monitor.pgids, monitor.node_ips) == (
        infos[0],
        [infos[1]],
        [101, 100],
        ["ip1", "ip0"],
    )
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
import signal, sys, time
from zoo_cluster.process import *
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(5))
ProcessMonitor.register_shutdown_hook(session_execute("sleep 9104 &").pgid, lambda: print("closed", flush=True))
print("up", flush=True); time.sleep(600)
"""
    with Program([sys.executable, "-c", script]) as program:
        program.expect("up")
        wait_for(lambda: sleeps(9104))
        program.process.send_signal(getattr(signal, name))
        program.expect("closed")
        assert program.wait() == status
    assert not sleeps(9104)


def test_zombies_odd_names_and_vanishing_processes_disturb_no_scan(tmp_path):
    (odd := tmp_path / "a) Z (b").symlink_to("/bin/sleep")
    with (
        Program([odd, "9105"]) as named,
        Program(["sh", "-c", "while :; do /bin/true; done"]),
        Program(["true"]) as zombie,
    ):
        wait_for(lambda: psutil.Process(zombie.pid).status() == "zombie")
        for _ in range(100):
            table = {proc.pid: proc for proc in procs.scan()}
            assert (table[named.pid].name, table[named.pid].running, table[zombie.pid].running) == (
                odd.name,
                True,
                False,
            )


def test_a_sweep_spares_living_foreign_and_unknown_folders(monkeypatch, tmp_path):
    monkeypatch.setattr(home, "bases", lambda: [str(tmp_path)])
    living, dead, foreign, newer = (home.Home.create() for _ in range(4))
    dead.make_folder("ray", str(tmp_path / "users"))
    record = {"host": procs.host_id(), "owners": [[os.getpid(), 0]], "processes": []}
    for each, changes in ((dead, {}), (foreign, {"host": "other/boot/1"}), (newer, {"version": 2})):
        home.write_record(each.file(home.OWNER), record | changes)
    assert home.sweep().folders == [dead.path]
    assert sorted(map(str, tmp_path.rglob("zoo-*"))) == sorted(each.path for each in (living, foreign, newer))
    assert (tmp_path / "users").is_dir()
