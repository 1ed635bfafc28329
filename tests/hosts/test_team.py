"""A cluster from `zoo-cluster start`, with clients on its own host and on others."""

import json
import os
import signal
import stat
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from support import ROOT, apps, lab, wait_for
from support.drivers import Program, driver

from zoo_cluster.driver import connection_file
from zoo_cluster.wire import codec
from zoo_cluster.wire.snapshot import Snapshot

pytestmark = pytest.mark.slow
PRELUDE = """
import os, sys, time
import ray, zoo_cluster
def say(*words): print("SAY", *words, flush=True)
def answer(): return ray.get(ray.remote(lambda: 42).remote(), timeout=60)
def blocked():
    ref = ray.remote(lambda: time.sleep(600)).remote()
    say("waiting")
    try:
        ray.get(ref)
    except zoo_cluster.ClusterError as error:
        say("raised", type(error).__name__, error)
"""


def enter(host):
    return [] if host == "driver" else ["nsenter", "-t", str(lab.init_of(host)), "-m", "-u", "-n", "-p"]


def command(*words, host="driver", status=0):
    line = [*enter(host), sys.executable, "-m", "zoo_cluster", *map(str, words)]
    result = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr * bool(status)


def start_flags(name):
    conf = [f"--conf={key}={value}" for key, value in apps.COMMON.items()]
    return ["start", "--name", name, "--master", os.environ["LAB_MASTER"], *conf]


def status(name="team"):
    return codec.from_plain(Snapshot, json.loads(command("status", "--json", "-c", name)))


def client_nodes():
    return [node for node in status().nodes if node.role == "client"]


def client(body, host="driver", python=sys.executable, **keywords):
    return Program([*enter(host), python, "-c", PRELUDE + textwrap.dedent(body)], **keywords)


def python_for(account):
    """Ours may lie in a private home."""
    for python in (sys.executable, f"/usr/bin/python{sysconfig.get_python_version()}"):
        with suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([python, "-c", "import ray, zoo_cluster"], check=True, **account)
            return python
    pytest.skip("no second account can run this environment")


class Team:
    """Is started at first use, and again after a test has ended it."""

    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "a team.json"
        self.before = self.process = self.said = None
        self.join = f"zoo_cluster.attach(connection_file={str(self.file)!r})"

    def ensure_running(self):
        if self.process and lab.is_alive(self.process):
            return self
        apps.stop()
        self.before = lab.Baseline()
        places = ["--log-dir", self.folder / "logs", "--storage", self.folder / "results"]
        self.said = command(*start_flags("Team"), "--num-ray-nodes", "1", "--lease-ttl", "6", *places)
        (listed,) = json.loads(command("ls", "--json"))
        self.process = psutil.Process(listed["pid"])
        command("connection-file", self.file)
        # A driver may have several addresses. The first is now one where clients elsewhere find nothing.
        content = connection_file.read(self.file)
        cluster = replace(content.cluster, driver_hosts=["127.0.0.1", *content.cluster.driver_hosts])
        connection_file.write(str(self.file), replace(content, cluster=cluster))
        return self

    def stop(self):
        if self.process and lab.is_alive(self.process):
            command("stop", "-c", "team")
            self.before.await_nothing_left()


@pytest.fixture(scope="module")
def shared():
    """Its folder is one that the lab's hosts share, in place of copying the connection file."""

    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        team = Team(Path(folder))
        yield team
        team.stop()


@pytest.fixture(autouse=True)
def baseline():
    """The cluster outlives each test, so the check for leaks comes at its end."""


@pytest.fixture
def team(shared):
    return shared.ensure_running()


@pytest.fixture
def alone(shared):
    shared.stop()
    apps.stop()
    before = lab.Baseline()
    yield before
    before.await_nothing_left()


def test_start_says_how_to_go_on_and_its_name_is_taken(team):
    for words in ('attach("team")', "zoo-cluster stop -c team", "idle for 1"):
        assert words in team.said
    assert os.getsid(team.process.pid) == team.process.pid
    assert stat.S_IMODE(team.file.stat().st_mode) == 0o600
    assert "named team already runs" in command(*start_flags("TEAM"), status=1)
    assert "Cluster team (" in command("status", "--connection-file", team.file, host="host2")
    assert "No cluster" in command("status", host="host2", status=3)


def test_a_restarted_kernel_finds_its_detached_actor(team):
    first = """
        info = zoo_cluster.attach("team")
        Box = ray.remote(type("Box", (), {"get": lambda self: "kept"}))
        box = Box.options(name="box", lifetime="detached", num_cpus=0.1).remote()
        say(ray.get(box.get.remote()), isinstance(info, dict), info["gcs_address"] == info.status().address)
        input()
    """
    with client(first) as kernel:
        assert kernel.expect("SAY") == "kept True True"
        assert client_nodes() == [], "it can use the driver's node"
    second = """
        zoo_cluster.attach("team")
        ray.shutdown()
        zoo_cluster.attach("team")
        box = ray.get_actor("box")
        say(ray.get(box.get.remote()))
        ray.kill(box)
    """
    with client(second) as kernel:
        assert kernel.expect("SAY") == "kept"
        assert kernel.wait(30) == 0


def test_clients_elsewhere_bring_a_node_that_goes_with_them(team):
    body = f"""
        info = {team.join}
        with info.storage.filesystem.open_output_stream(os.uname().nodename) as file:
            file.write(b"saved")
        say(answer(), info.storage.filesystem.type_name, os.getpid())
        input()
        if os.uname().nodename == "host2":
            while not (dead := [node for node in ray.nodes() if not node["Alive"]]):
                time.sleep(0.1)
            say("death", ray.core.generated.common_pb2.NodeDeathInfo.Reason.Name(dead[-1]["DeathReason"]))
            input()
        ray.shutdown()
        say("detached")
        input()
    """
    wait_for(lambda: status().state == "RUNNING")
    folders = lab.folders()
    with client(body, "host1") as polite, client(body, "host2") as killed:
        assert polite.expect("SAY").startswith("42 ")
        process = lab.process("host2", killed.expect("SAY").split()[-1])
        nodes = client_nodes()
        assert sorted((node.host, node.cpus, node.state) for node in nodes) == [(h, 0, "RUNNING") for h in lab.HOSTS]
        wait_for(lambda: sorted(each.host for each in status().clients) == lab.HOSTS, 10)
        assert (team.folder / "results/host2").read_bytes() == b"saved"
        processes = [each for node in nodes for each in lab.tree(node)]
        polite.go_on()
        polite.expect("SAY detached")
        assert [node.host for node in client_nodes()] == ["host2"]
        killed.go_on()
        assert killed.expect("SAY death") == "EXPECTED_TERMINATION", "Ray warns every driver of any other"
        process.kill()
        wait_for(lambda: not any(map(lab.is_alive, processes)) and lab.folders() == folders, 10)
        wait_for(lambda: not client_nodes(), 10)
        polite.go_on()
        assert polite.wait(30) == 0
    assert "RECOVERING" not in command("events")


def test_a_colleague_elsewhere_has_the_owners_calls_with_a_spark_and_files_of_their_own(team):
    body = f"""
        import socket, tempfile
        from pyspark.sql import SparkSession
        info = {team.join}
        spark = SparkSession.builder.master("local[2]").config(map={apps.COMMON!r}).getOrCreate()
        ds = info.from_spark(spark.range(6, numPartitions=2))
        say("back", sorted(row.id for row in info.to_spark(ds).collect()))
        doubled = info.map_batches(spark.range(3), lambda batch: {{"id": batch["id"] * 2}}, schema="id long")
        say("mapped", sorted(row.id for row in doubled.collect()))
        with tempfile.TemporaryDirectory() as own:
            ds.write_parquet(own)
            say("own files", spark.read.parquet(own).count(), ray.data.read_parquet(own).count())

        @ray.remote(num_cpus=0.1)
        def greet():
            with socket.create_server(("127.0.0.1", 8765)) as server:
                server.accept()[0].sendall(b"hello")
        greeted, (host, port) = greet.remote(), info.forward(8765).split(":")
        while not (answer := socket.create_connection((host, int(port))).recv(5)):
            time.sleep(0.1)
        say("reached", answer, "raylet.out" in info.logs(0).files, os.getpid())
        input()
    """
    spare = next(host for host in lab.HOSTS if host not in status().membership.hosts)
    with client(body, spare, env=os.environ | {"PYSPARK_PYTHON": sys.executable}) as colleague:
        assert colleague.expect("SAY back") == "[0, 1, 2, 3, 4, 5]"
        assert colleague.expect("SAY mapped") == "[0, 2, 4]"
        assert colleague.expect("SAY own files") == "6 6"
        *answers, pid = colleague.expect("SAY reached").split()
        assert answers == ["b'hello'", "True"]
        assert lab.stored_blocks()
        lab.process(spare, pid).kill()
        wait_for(lambda: not lab.stored_blocks() and not client_nodes(), 20)


def test_a_client_elsewhere_scales_runs_ray_data_and_has_its_raylet_restarted(team):
    body = f"""
        info = {team.join}
        say("rows", ray.data.range(10).count(), ray.data.range(10).sum("id"))
    """
    with client(body, "host2") as first:
        assert first.expect("SAY rows") == "10 45"
        assert first.wait(30) == 0
    more = """
        info.scale(2)
        say("size", info.wait_for_nodes(2, timeout=60).membership.size)
        info.scale(1)
        lost_with_the_raylet = ray.put(bytes(10**6))
        blocked()
        info.wait_for_nodes(timeout=60)
        say("again", answer())
        blocked()
    """
    with client(body + more, "host2") as second:
        assert second.expect("SAY rows") == "10 45", "Ray Data's helpers died with the first client's node"
        assert second.expect("SAY size") == "2"
        second.expect("SAY waiting")
        (node,) = client_nodes()
        lab.daemon(node, "raylet").kill()
        assert second.expect("SAY raised", 30).startswith("HeadLostError")
        assert second.expect("SAY again") == "42"
        second.expect("SAY waiting")
        lab.process(node.host, node.agent_pid).kill()
        second.expect("SAY raised", 30)
        assert second.wait(30) == 0
    assert status().generation == 1, "the others were not disturbed"


def test_ray_job_submit_works_from_another_host(team):
    job = "import ray; ray.init(); print('the job got', ray.get(ray.remote(lambda: 42).remote()))"
    script = 'eval "$(zoo-cluster env --connection-file "$1")" && ray job submit -- "$2" -c "$3"'
    assert "the job got 42" in lab.run_on(
        "host2", "sh", "-c", script, "sh", team.file, sys.executable, job, timeout=120
    )


def test_a_client_that_cannot_be_reached_or_cannot_connect_is_told_why_and_harms_nobody(team):
    body = """
        try:
            zoo_cluster.attach(connection_file=%r, **%r)
        except zoo_cluster.ClusterError as error:
            say(error)
    """
    generation = status().generation
    with client(body % (str(team.file), {"runtime_env": {"working_dir": "/no/such"}})) as wrong:
        assert "cannot connect to Ray" in wrong.expect("SAY")
    spare = next(host for host in lab.HOSTS if host not in status().membership.hosts)
    no_way_in = lab.firewall(spare, "ip saddr 10.77.0.1 tcp flags syn / syn,ack reject with tcp reset")
    with no_way_in, client(body % (str(team.file), {}), spare) as hidden:
        assert "node cannot start: the driver cannot reach it" in hidden.expect("SAY")
    assert (status().state, status().generation, client_nodes()) == ("RUNNING", generation, [])


def test_another_account_needs_the_file_and_brings_a_node(team):
    env = os.environ | {"HOME": "/nonexistent", "PYTHONPATH": f"{ROOT}:{sysconfig.get_path('purelib')}"}
    nobody = {"user": 65534, "group": 65534, "cwd": "/", "env": env}
    python = python_for(nobody)
    body = """
        try:
            zoo_cluster.attach("team")
        except zoo_cluster.ClusterError as error:
            say(error)
        info = zoo_cluster.attach(connection_file=%r)
        info.storage.filesystem.open_output_stream("from nobody").close()
        say(answer(), info.status().nodes[-1].role)
    """
    with tempfile.NamedTemporaryFile() as copy:
        Path(copy.name).write_bytes(team.file.read_bytes())
        os.chown(copy.name, nobody["user"], nobody["group"])
        with client(body % copy.name, python=python, **nobody) as guest:
            assert guest.expect("SAY").startswith("No cluster 'team' of yours")
            assert guest.expect("SAY") == "42 client"
            assert guest.wait(30) == 0
    assert (team.folder / "results/from nobody").exists()


def test_a_client_whose_link_breaks_gets_an_error_and_can_attach_again(team):
    body = f"""
        {team.join}
        blocked()
        input()
        {team.join}
        say("again", answer())
    """
    spare = next(host for host in lab.HOSTS if host not in status().membership.hosts)
    with client(body, spare) as cut_off:
        cut_off.expect("SAY waiting")
        (node,) = client_nodes()
        processes = lab.tree(node)
        with lab.cut(spare):
            assert "cannot be reached" in cut_off.expect("SAY raised", 20)
            wait_for(lambda: not client_nodes() and not any(map(lab.is_alive, processes)), 20)
        cut_off.go_on()
        assert cut_off.expect("SAY again") == "42"
        assert cut_off.wait(30) == 0


def test_clients_outlive_a_lost_head_and_get_an_error_when_the_cluster_is_killed(team):
    body = """
        blocked()
        info.wait_for_nodes(timeout=90)
        say("again", answer())
        input()
        blocked()
        while (state := info.status().state) == "STOPPING":
            time.sleep(0.05)
        say("state", state)
        try:
            answer()
        except zoo_cluster.ClusterError as error:
            say("later", error)
        input()
    """
    here = client('        info = zoo_cluster.attach("team")' + body)
    there = client(f"        info = {team.join}" + body, "host2")
    with here, there:
        clients = (here, there)
        for each in clients:
            each.expect("SAY waiting")
        head = next(node for node in status().nodes if node.role == "head")
        lab.process(head.host, head.agent_pid).kill()
        for each in clients:
            assert each.expect("SAY raised", 30).startswith("HeadLostError")
            assert each.expect("SAY again") == "42"
            each.go_on()
            each.expect("SAY waiting")
        team.process.kill()
        for each in clients:
            assert "driver has died" in each.expect("SAY raised", 15)
            assert each.expect("SAY state", 15) == "FAILED"
            assert "driver has died" in each.expect("SAY later", 15)
        alive = [psutil.Process(each.pid) for each in clients]
        team.before.await_nothing_left(but=[*alive, *alive[1].children()])
        for each in clients:
            each.go_on()
            assert each.wait(30) == 0
    logs = team.folder / "logs"
    assert "head_lost" in command("events", "--log-dir", logs, "-c", "team")
    assert "raylet.out <==" in command("logs", "0", "--log-dir", logs)
    assert "has ended, or cannot" in command("status", "--connection-file", team.file, host="host1", status=3)


def test_a_failed_start_shows_its_error_and_leaves_nothing(alone, tmp_path):
    said = command(*start_flags("bad"), "--pre-hook", "echo no licence; exit 3", "--log-dir", tmp_path, status=1)
    assert "no licence" in said
    assert alone.left() == []
    assert "FAILED" in command("events", "--log-dir", tmp_path, "-c", "bad")


def test_an_interrupted_start_leaves_nothing(alone):
    interruptible = ["env", "--default-signal=INT", "zoo-cluster"]  # a shell's background job ignores SIGINT
    with Program([*interruptible, *start_flags("late"), "--pre-hook", "sleep 600"]) as starting:
        wait_for(lambda: "STARTING" in command("ls"))
        starting.process.send_signal(signal.SIGINT)
        assert starting.wait(40) == 130
        assert alone.left() == []


def test_spark_submit_runs_it_in_the_foreground_until_sigterm(alone, tmp_path):
    (script := tmp_path / "cluster.py").write_text("from zoo_cluster.cli import main; raise SystemExit(main())")
    flags = ["start", "--foreground", "--name", "team", "--auto-stop", "none"]
    with Program(["spark-submit", "--master", "local[2]", script, *flags], cwd=tmp_path) as submitted:
        submitted.expect("Stop it:")
        (listed,) = json.loads(command("ls", "--json"))
        assert (listed["cluster_name"], listed["state"]) == ("team", "RUNNING")
        os.kill(listed["pid"], signal.SIGTERM)
        assert submitted.wait(30) == 0
        assert "stops by itself" not in submitted.output


def test_auto_stop_fires_after_ray_data_and_ray_train_while_their_client_stays(alone, tmp_path):
    body = """
        import ray.data
        import ray.train.v2.api.data_parallel_trainer as trainers
        from ray.train import RunConfig, ScalingConfig
        say("imported")
        input()
        info = zoo_cluster.attach("idle")
        ray.data.range(10).sum("id")
        run = RunConfig(**info.storage)
        trainers.DataParallelTrainer(lambda: None, scaling_config=ScalingConfig(num_workers=1), run_config=run).fit()
        say("helpers", len(ray.util.list_named_actors(all_namespaces=True)))
        input()
    """
    flags = [*start_flags("idle"), "--foreground", "--auto-stop", "15", "--num-ray-nodes", "1", "--storage", tmp_path]
    with client(body) as user:
        user.expect("SAY imported")  # first, because the imports may take longer than auto_stop
        with Program(["zoo-cluster", *flags]) as cluster:
            cluster.expect("stops by itself")
            user.go_on()
            assert int(user.expect("SAY helpers")) >= 2
            assert "idle for auto_stop" in cluster.expect("has stopped", 60)
            assert cluster.wait(30) == 0
        user.go_on()
        assert user.wait(30) == 0


def test_a_global_cluster_blocks_until_it_is_interrupted(alone):
    body = """
        from zoo_cluster.spark import setup_global_ray_cluster
        try:
            setup_global_ray_cluster(max_worker_nodes=1)
        except KeyboardInterrupt:
            say("interrupted", RayContext.get(initialize=False).status().state)
    """
    with driver(None, body) as owner:
        wait_for(lambda: "RUNNING" in command("ls"), 90)
        with client('zoo_cluster.attach("global"); say(answer())') as user:
            assert user.expect("SAY") == "42"
        head = next(node for node in status("global").nodes if node.role == "head")
        assert head.cpus == len(os.sched_getaffinity(0))
        wait_for(lambda: any(each.laddr.port == 10001 for each in psutil.net_connections()))
        owner.process.send_signal(signal.SIGINT)
        assert owner.expect("SAY interrupted") == "STOPPED"
        assert owner.wait(30) == 0
