"""However the application dies, nothing is left. And when it does not die, the cluster lives."""

import json
import os
import random
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from support import lab, wait_for, work
from support.drivers import driver

from zoo_cluster.wire import codec
from zoo_cluster.wire.snapshot import Snapshot

pytestmark = pytest.mark.slow
BOTH_MODES = pytest.mark.parametrize("slots", ["share", "reserve"])
UP = """
from support import work
ctx = RayContext(sc, slots=os.environ.get("SLOTS", "share"), lease_ttl=os.environ.get("LEASE", 30))
ctx.init()
import ray
actors = [work.actor_on(node) for node in work.members(ctx)]
ray.get([actor.call.remote(work.leave_stubborn_children) for actor in actors])
"""
LIVES = """
assert [work.count(actor) for actor in actors] == [2, 2]
assert ctx.status().state == "RUNNING" and not any(node.restarts for node in ctx.status().nodes)
assert ctx.status().membership.size == 2 and len(ray.nodes()) == 3
say("lives")
"""
BLOCK = "say('up'); ray.get(ray.remote(lambda: time.sleep(600)).remote())\n"


def stubborn(host=None):
    """Only those that have become `sleep`: the lines of `sh`, `setsid` and `env` end in the same words."""
    sleeps = [line for each, line in lab.processes(host).items() if lab.name_of(each) == "sleep"]
    return [line for line in sleeps if line.endswith(("sleep 9001", "sleep 9002"))]


def with_stubborn_children(ctx):
    actors = [work.actor_on(node) for node in work.members(ctx)]
    pids = ray.get([actor.call.remote(work.leave_stubborn_children) for actor in actors])
    wait_for(lambda: len(stubborn()) == 4)
    return actors, pids


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("1 / 0", 1), ("sys.exit(7)", 7)])
def test_an_exit_leaves_nothing_and_keeps_its_status(sc, baseline, ending, status):
    with driver(sc, UP + ending) as program:
        assert program.wait() == status
        assert baseline.left() == []


@pytest.mark.corner
@pytest.mark.parametrize(
    ("name", "slots"), [("SIGTERM", "share"), ("SIGTERM", "reserve"), ("SIGINT", "reserve"), ("SIGHUP", "share")]
)
def test_a_signal_leaves_nothing_and_keeps_its_meaning(sc, baseline, name, slots):
    with driver(sc, UP + BLOCK, SLOTS=slots) as program:
        program.expect("SAY up")
        wait_for(lambda: len(stubborn()) == 4)
        program.process.send_signal(getattr(signal, name))
        assert program.wait() == -getattr(signal, name)
        assert baseline.left() == []


def test_sigterm_inside_a_log_call_does_not_hang(sc, baseline):
    logs = """
import logging
logging.basicConfig(level=logging.INFO)
with logging.root.handlers[0].lock:
    os.kill(os.getpid(), signal.SIGTERM); time.sleep(600)
"""
    with driver(sc, UP + logs) as program:
        assert program.wait() == -signal.SIGTERM
        assert baseline.left() == []


def test_the_users_own_handlers_can_use_ray_and_end_the_cluster_only_with_the_process(sc, baseline):
    handlers = """
# The signal may land inside a print, which cannot be entered again.
def save(*_): os.write(1, b"SAY saved %d\\n" % ray.get(ray.remote(lambda: 7).remote()))
signal.signal(signal.SIGHUP, save)
signal.signal(signal.SIGTERM, lambda *_: save() or sys.exit(42))
"""
    with driver(sc, handlers + UP + "say('up'); time.sleep(600)") as program:
        program.expect("SAY up")
        for number in (signal.SIGHUP, signal.SIGTERM):
            program.process.send_signal(number)
            assert program.expect("SAY saved") == "7"
        assert program.wait() == 42
        assert baseline.left() == []


@pytest.mark.corner
@pytest.mark.parametrize(("ending", "slots"), [("os.kill(os.getpid(), 9)", "share"), ("os._exit(0)", "reserve")])
def test_a_sudden_death_leaves_nothing_though_a_forked_child_lives_on(sc, baseline, ending, slots):
    fork = "if (child := os.fork()) == 0: time.sleep(600)\nsay('child', child)\n"
    with driver(sc, UP + fork + ending, SLOTS=slots) as program:
        child = psutil.Process(int(program.expect("SAY child")))
        program.wait()
        baseline.await_nothing_left(but=[child])
        assert lab.is_alive(child)
        child.kill()


@pytest.mark.corner
def test_a_killed_controller_ends_the_owners_calls_and_leaves_nothing(sc, baseline):
    body = """
from zoo_cluster import ClusterError
for call in (lambda: ray.get(ray.remote(lambda: say("up") or time.sleep(600)).remote()), lambda: ctx.scale(1)):
    try:
        call()
    except ClusterError as error:
        say("raised", error)
say("state", ctx.status().state, any(event.state == "RUNNING" for event in ctx.events())); input()
ctx.init()
say("hosts", *sorted(work.on_every_node(ctx, work.hostname)))
"""
    with driver(sc, UP + body, SLOTS="reserve") as program:
        program.expect("SAY up")
        lab.controller_of(program.pid).kill()
        for _ in range(2):
            assert program.expect("SAY raised", 20) == "The cluster's controller was killed by SIGKILL."
        assert program.expect("SAY state") == "FAILED True"
        baseline.await_nothing_left(but=[psutil.Process(program.pid)])
        program.go_on()
        assert program.expect("SAY hosts") == "host1 host2"
        assert program.wait() == 0


def test_status_restarts_and_checkpoints_go_on_while_the_user_holds_the_gil(sc, tmp_path):
    body = f"""
        import ctypes, ray, zoo_cluster
        from support import work
        def save():
            while not os.path.exists("/tmp/save-now"):
                time.sleep(0.05)
            os.unlink("/tmp/save-now")
            storage = zoo_cluster.get_storage()
            with storage.filesystem.open_output_stream(storage.path + "/checkpoint") as file:
                file.write(b"saved")
        ctx = RayContext(sc, storage={str(tmp_path)!r}, status_port=0)
        ctx.init()
        actor = work.actor_on(work.members(ctx)[0])
        work.count(actor)
        saved = actor.call.remote(save)
        say("holds it", ctx.status_url)
        ctypes.PyDLL(None).getchar()  # a PyDLL's calls keep the GIL
        ray.get(saved)
        say("hosts", *sorted(work.on_every_node(ctx, work.hostname)))
    """
    with driver(sc, body, PYSPARK_PYTHON=sys.executable) as program:
        url = program.expect("SAY holds it").replace("/?", "/status.json?")
        system_call = Path(f"/proc/{program.pid}/syscall")  # its number and arguments, or just "running"
        wait_for(lambda: system_call.read_text().split()[1:2] == ["0x0"])  # it reads stdin

        def members():
            status = codec.from_plain(Snapshot, json.load(urllib.request.urlopen(url)))
            return [node for node in status.nodes if node.rank is not None]

        head, other = members()
        lab.daemon(other, "raylet").kill()
        wait_for(lambda: (members()[1].restarts, members()[1].state) == (1, "RUNNING"))
        lab.path_on(head.host, "/tmp/save-now").touch()
        wait_for((tmp_path / "checkpoint").exists)
        assert (tmp_path / "checkpoint").read_bytes() == b"saved"
        program.go_on()
        assert program.expect("SAY hosts") == "host1 host2"
        assert program.wait() == 0


@BOTH_MODES
def test_sc_stop_first_leaves_nothing_and_a_later_stop_is_quiet(baseline, slots):
    body = UP + "sc.stop(); say('stopped'); input(); say('again'); ctx.stop(); say('state', ctx.status().state)"
    with driver(None, body, SLOTS=slots) as program:
        program.expect("SAY stopped")
        baseline.await_nothing_left(but=[psutil.Process(program.pid)])
        program.go_on()
        assert program.expect("SAY state") == "STOPPED"
        assert program.wait() == 0
        assert program.output.partition("SAY again\n")[2] == "SAY state STOPPED\n"


def test_a_killed_driver_jvm_leaves_nothing_and_a_later_stop_is_quiet(baseline):
    body = UP + "say('jvm', sc._gateway.proc.pid); input(); say('again'); ctx.stop(); say('state', ctx.status().state)"
    with driver(None, body) as program:
        os.kill(int(program.expect("SAY jvm")), signal.SIGKILL)
        baseline.await_nothing_left(but=[psutil.Process(program.pid)])
        program.go_on()
        assert program.expect("SAY state") == "STOPPED"
        assert program.wait() == 0
        assert program.output.partition("SAY again\n")[2] == "SAY state STOPPED\n"


@pytest.mark.parametrize("moment", ["LAUNCHING", "STARTING", "connected"])
def test_sigkill_during_init_leaves_nothing(sc, baseline, moment):
    with driver(sc, "RayContext(sc, verbose=True, slots='reserve').init(); time.sleep(600)") as program:
        program.expect("the driver is connected" if moment == "connected" else f"host1 is {moment}")
        program.process.kill()
        program.wait()
        wait_for(lambda: not sc.statusTracker().getActiveJobsIds())
        baseline.await_nothing_left()


@BOTH_MODES
def test_ctrl_c_at_any_moment_of_init_leaves_nothing_and_the_next_init_works(sc, baseline, slots):
    chance = random.Random(slots)
    body = f"""
        from support import work
        ctx = RayContext(sc, slots={slots!r})
        for delay in {[round(step * 0.3 + chance.random() * 0.3, 2) for step in range(7)]}:
            try:
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
                ctx.init()
                time.sleep(600)
            except KeyboardInterrupt:
                if ctx.initialized:
                    ctx.stop()
            say("interrupted"); input()
        ctx.init()
        say("hosts", *sorted(work.on_every_node(ctx, work.hostname)))
    """
    with driver(sc, body) as program:
        for _ in range(7):
            program.expect("SAY interrupted")
            baseline.await_nothing_left(but=[psutil.Process(program.pid)])
            program.go_on()
        assert program.expect("SAY hosts") == "host1 host2"
        assert program.wait() == 0


@pytest.mark.corner
def test_a_killed_workers_children_go_while_the_cluster_lives(start):
    ctx = start()
    actors, pids = with_stubborn_children(ctx)  # Ray ends an actor whose handle is dropped
    kept, hit = work.members(ctx)
    lab.process(hit.host, pids[1]).kill()
    wait_for(lambda: not stubborn(hit.host))
    assert len(stubborn(kept.host)) == 2
    assert work.count(actors[0]) == 2
    assert [node.ray_node_id for node in work.members(ctx)] == [kept.ray_node_id, hit.ray_node_id]


@pytest.mark.parametrize(
    ("victim", "slots"), [("agent", "share"), ("guard", "reserve"), ("executor", "share"), ("executor", "reserve")]
)
def test_a_killed_agent_guard_or_executor_takes_its_nodes_tree_along(start, victim, slots):
    ctx = start(slots=slots)
    actors, _ = with_stubborn_children(ctx)
    node, check = work.members(ctx)[1], work.start_squares()
    tree, folders = lab.tree(node), lab.folders([node.host])
    (lab.executor(node) if victim == "executor" else lab.process(node.host, getattr(node, f"{victim}_pid"))).kill()
    wait_for(lambda: not any(map(lab.is_alive, tree)) and not folders & lab.folders([node.host]), 15)
    assert not stubborn(node.host)
    assert work.await_successor(ctx, node).id != node.id
    assert work.count(actors[0]) == 2
    check()


def test_agent_and_guard_killed_together_still_take_ray_along(start, baseline):
    ctx = start()
    with_stubborn_children(ctx)
    ctx.pause()
    node = work.members(ctx)[1]
    pair = [lab.process(node.host, pid) for pid in (node.guard_pid, node.agent_pid)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for each in pair:
            each.send_signal(number)
    baseline.await_nothing_left(host=node.host)


@pytest.mark.parametrize("sweeper", ["command", "next start", "purge"])
def test_a_sweep_removes_what_is_left_when_all_keepers_are_killed_at_once(start, baseline, sweeper):
    ctx = start()
    actors, _ = with_stubborn_children(ctx)
    ctx.pause()
    node = work.members(ctx)[1]
    sleeps = [each for each in lab.tree(node) if lab.name_of(each) == "sleep"]
    sleep_pids = set(map(lab.pid_on_its_host, sleeps))
    wait_for(lambda: len(sleep_pids.intersection(work.members(ctx)[1].pids)) == 2)
    keepers = [each for each in lab.tree(node) if each not in sleeps]
    # Children are killed first, because a parent's death can wake them.
    for number, order in ((signal.SIGSTOP, keepers), (signal.SIGKILL, keepers[::-1])):
        for each in order:
            with suppress(psutil.NoSuchProcess):  # a worker of the start's own tasks
                each.send_signal(number)
    wait_for(lambda: not any(map(lab.is_alive, keepers)))
    assert len(stubborn(node.host)) == 2
    if sweeper == "command":
        assert "Removed 2 processes and 1 folders" in lab.run_on(
            node.host, sys.executable, "-m", "zoo_cluster", "sweep"
        )
        assert baseline.left(node.host) == []
    elif sweeper == "next start":
        ctx.resume()
        work.await_successor(ctx, node)
        assert not stubborn(node.host)
    else:
        ctx.purge()
        assert baseline.left() == []
    assert sweeper == "purge" or work.count(actors[0]) == 2


def test_a_host_that_is_cut_off_clears_itself_and_stop_names_it(start, baseline):
    ctx = start(lease_ttl=5)
    with_stubborn_children(ctx)
    host = work.members(ctx)[1].host
    with lab.cut(host):
        with pytest.warns(UserWarning, match=f"No answer from {host} "):
            ctx.stop()
        baseline.await_nothing_left()


@pytest.mark.corner
@BOTH_MODES
def test_a_caught_ctrl_c_stops_the_work_and_keeps_the_cluster(sc, slots):
    body = UP + f"try:\n    {BLOCK}except KeyboardInterrupt:\n    pass\n" + LIVES
    body += "from support import wait_for\n"
    body += "wait_for(lambda: sc.statusTracker().getActiveJobsIds() or ctx.status().slots == 'share')\n" + "say('held')"
    with driver(sc, body, SLOTS=slots) as program:
        program.expect("SAY up")
        os.killpg(program.pid, signal.SIGINT)
        program.expect("SAY lives")
        program.expect("SAY held")
        assert program.wait() == 0


def test_a_driver_that_is_paused_beyond_its_lease_keeps_its_cluster(sc):
    chatter = """
def chatter():
    for _ in range(1200):
        print("x" * 2000); time.sleep(0.01)
    open("/tmp/chatter-done", "w").close()
refs = [actor.call.remote(chatter) for actor in actors]
say("up"); input(); ray.get(refs); time.sleep(2)
"""
    with driver(sc, UP + chatter + LIVES, LEASE="3") as program:
        program.expect("SAY up")
        wait_for(lambda: "xxxx" in program.output)
        program.process.send_signal(signal.SIGSTOP)
        for host in lab.HOSTS:  # twelve seconds of printing
            wait_for(lab.path_on(host, "/tmp/chatter-done").exists)
            lab.path_on(host, "/tmp/chatter-done").unlink()
        program.process.send_signal(signal.SIGCONT)
        program.go_on()
        program.expect("SAY lives")
        assert program.wait() == 0


def test_a_forked_child_that_exits_or_is_terminated_keeps_the_cluster(sc):
    forks = """
for ending in (lambda: sys.exit(0), lambda: os.kill(os.getpid(), signal.SIGTERM), lambda: (ctx.stop(), os._exit(0))):
    if (child := os.fork()) == 0:
        ending(); time.sleep(600)
    say("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    with driver(sc, UP + "say('up')" + forks + LIVES) as program:
        program.expect("SAY up")
        assert [program.expect("SAY child", 30) for _ in range(3)] == ["0", "-15", "0"]
        program.expect("SAY lives")
        assert program.wait() == 0


def test_a_second_cluster_a_users_own_ray_and_a_users_folder_are_left_alone(sc, start, tmp_path):
    shared = lab.path_on("driver", os.environ["LAB_LOGS"]).resolve() / "users folder"
    shared.mkdir()
    (shared / "thesis.txt").write_text("mine")
    own = "import ray; ray.init(num_cpus=1, include_dashboard=False); say('up'); input()\n"
    own += "say('answer', ray.get(ray.remote(lambda: 42).remote()))"
    second = UP.replace("sc, ", f"sc, temp_dir={str(shared)!r}, ") + "say('up'); input()" + LIVES
    with driver(sc, second) as other, driver(sc, own, RAY_TMPDIR="/dev/shm/own", RAY_AUTH_MODE="disabled") as users:
        other.expect("SAY up")
        users.expect("SAY up")
        theirs = set(shared.iterdir())
        ctx = start(temp_dir=shared)
        assert len(set(shared.iterdir()) - theirs) >= 3
        ctx.purge()
        assert set(shared.iterdir()) == theirs
        for program, proof in ((other, "SAY lives"), (users, "SAY answer 42")):
            program.go_on()
            program.expect(proof)
            assert program.wait() == 0
    subprocess.run(["rm", "-r", "/dev/shm/own"], check=True)
    assert [path.name for path in shared.iterdir()] == ["thesis.txt"]
