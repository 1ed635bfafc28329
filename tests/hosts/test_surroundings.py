"""Hosts that are not as one would wish, and neighbours who are not friendly."""

import os
import random
import signal
import socket
import stat
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from support import lab, need, wait_for, work
from support.drivers import Program, driver

from zoo_cluster.process import ProcessMonitor, session_execute

slow = pytest.mark.slow
LONG = f"{os.environ.get('LAB_LOGS')}/{'a long folder ' * 9}x"
WORKS = """
from support import work
with RayContext(sc) as ctx:
    import ray
    ray.get(ray.remote(lambda: print("printed")).options(runtime_env={"env_vars": {"A": "b"}}).remote())
    print("SAY hosts", *sorted(work.on_every_node(ctx, work.hostname)), file=sys.__stdout__, flush=True)
"""


def test_garbage_and_silence_on_the_drivers_port_do_no_harm(start):
    ctx, chance = start(), random.Random(8)
    controller = lab.controller_of(os.getpid())
    address, before = ("10.77.0.1", ctx._cluster.spec.driver_port), controller.num_fds()
    with ExitStack() as stack:
        for number in range(700):
            link = stack.enter_context(socket.create_connection(address))
            link.sendall(
                [b"", b"zoo1", b"GET / HTTP/1.1\r\n\r\n", b"zoo1" + chance.randbytes(500)][number % 4 * (number < 100)]
            )
        ctx.replace(1)
        assert controller.num_fds() - before < 530
    assert len(work.on_every_node(ctx, work.hostname)) == 2
    assert not work.messages(ctx, "error")


def test_a_client_without_the_token_is_refused(start):
    ctx = start()
    script = (
        f"import ray; print(len(ray._raylet.GcsClient(address={ctx.redis_address!r}).get_all_node_info(timeout=5)))"
    )
    clean = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}

    def call(**env):
        env = clean | env | {"RAY_py_gcs_connect_timeout_s": "2"}
        return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=60)

    assert call(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=ctx.token).stdout == "3\n"
    for ended in (call(RAY_AUTH_MODE="disabled"), call(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="guess")):
        assert ended.returncode
        assert "token" in ended.stderr.lower()


@slow
@pytest.mark.spark(spark__ui__enabled="true")
def test_no_secret_shows_anywhere_and_folders_are_private(sc, start, baseline, tmp_path, capfd):
    ctx = start(slots="reserve", log_dir=tmp_path, verbose=True, env={"KEY": "the-users-secret"})
    work.on_every_node(ctx, work.hostname)
    spec = ctx._cluster.spec
    shown = [
        *lab.processes().values(),
        repr(ctx),
        str(ctx.status().to_dict()),
        str(ctx.events()),
        ctx.logs(0),
        ctx.logs(1),
    ]
    api = f"{sc.uiWebUrl}/api/v1/applications/{sc.applicationId}"
    shown += [
        urllib.request.urlopen(f"{api}/{page}").read().decode()
        for page in ("jobs", "stages?details=true", "environment")
    ]
    for folder in lab.folders() - baseline.folders:
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        shown += [path.read_text(errors="replace") for path in folder.glob("ray/session_2*/logs/*.*")]
    assert [
        stat.S_IMODE(path.stat().st_mode)
        for folder in lab.folders() - baseline.folders
        for path in folder.glob("cluster.json")
    ] == [0o600]
    ctx.stop()
    text = "".join(
        [*shown, *capfd.readouterr(), *(path.read_text() for path in tmp_path.rglob("*.*") if path.is_file())]
    )
    assert "zoo_cluster: hold the slots" in text
    assert not [secret for secret in (spec.token, spec.secret, spec.block_secret, "the-users-secret") if secret in text]


@slow
@pytest.mark.corner
def test_port_range_holds_every_port_so_a_firewall_may_close_the_rest(start, baseline):
    rule = "iifname != lo tcp flags syn / syn,ack tcp dport != 21000-21199 reject with tcp reset"
    before = {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    work.on_every_node(ctx := start(), work.hostname)  # lets Spark make its own links first
    ctx.stop()
    with lab.firewall("host1", rule), lab.firewall("host2", rule):
        ctx = start(port_range="21000:21199")
        big = [work.on(node, lambda: bytes(10**6), runtime_env={"env_vars": {"A": "b"}}) for node in work.members(ctx)]
        assert [work.on_every_node(ctx, lambda data: len(data), ref) for ref in big] == [[10**6] * 2] * 2
        ports = {
            each.laddr.port
            for process in (psutil.Process(), lab.controller_of(os.getpid()))
            for each in process.net_connections()
            if each.status == "LISTEN" and each.laddr not in before
        }
        for host in ["driver", *lab.HOSTS]:
            listing = lab.run_on(host, "ss", "-Hltnp").splitlines()
            ours = {f"pid={pid}," for node in ctx.status().nodes if node.host == host for pid in node.pids}
            ports |= {int(line.split()[3].rpartition(":")[2]) for line in listing if any(pid in line for pid in ours)}
        assert len(ports) > 12
        assert ports <= set(range(21000, 21200))
        ctx.stop()
    assert {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"} == before


@slow
def test_an_awkward_driver_and_awkward_executors(sc):
    Path(LONG).mkdir(exist_ok=True)
    awkward = {"TMPDIR": LONG, "HOME": "/no/such/home", "RAY_ADDRESS": "10.77.0.1:1"}
    awkward |= dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "grpc_proxy"), "http://127.0.0.1:1")
    body = "import io; sys.stdout = sys.stderr = io.StringIO(); "
    body += f"sc.environment.update({awkward | {'SPARK_LOCAL_DIRS': LONG}})"
    body += "; sys.excepthook = lambda *error: __import__('traceback').print_exception(*error, file=sys.__stdout__)"
    with driver(sc, body + WORKS, before="import ray", **awkward) as program:
        assert program.expect("SAY hosts") == "host1 host2"
        assert program.wait() == 0
    assert not list(Path(LONG).glob("zoo-*"))


@slow
def test_a_name_that_resolves_to_loopback_and_a_second_network(start):
    names, original = Path("/etc/hosts"), Path("/etc/hosts").read_text()
    lab.run_on(
        "host2",
        "sh",
        "-c",
        "ip link add a0 type veth peer name a1; ip address add 10.1.0.5/24 dev a0; "
        "ip link set a0 up; ip link set a1 up; ip route add default dev a0",
    )
    try:
        names.write_text(original.replace("10.77.0.11 ", "127.0.1.1 ").replace("10.77.0.12 ", "10.1.0.5 "))
        ctx = start()
        assert sorted(node.node_ip for node in work.members(ctx)) == ["10.77.0.11", "10.77.0.12"]
        assert sorted(work.on_every_node(ctx, work.hostname)) == lab.HOSTS
        ctx.stop()
    finally:
        names.write_text(original)
        lab.run_on("host2", "ip", "link", "delete", "a0")


@slow
def test_pythons_that_differ_in_patch_level(sc):
    """The driver's Ray is told another patch level, so that no second Python is needed."""
    before = """
import sys
fields = dict(zip(("major", "minor", "micro", "releaselevel", "serial"), (*sys.version_info[:2], 99, "final", 0)))
sys.version_info = type("Version", (tuple,), fields)(fields.values())
"""
    with driver(
        sc, "import ray; say('version', ray._private.utils.compute_version_info()[1])" + WORKS, before=before
    ) as program:
        assert program.expect("SAY version").endswith(".99")
        assert program.expect("SAY hosts") == "host1 host2"
        assert program.wait() == 0


@slow
def test_two_ordinary_users_share_a_host(baseline):
    need(Path("/proc/self/uid_map").read_text().split()[2] != "1", "only root can become other users")
    script = """
import os, ray
from zoo_cluster import *
with RayContext(init_spark_on_local(1, {"spark.ui.enabled": False})) as ctx:
    print("SAY up", flush=True); input()
    ctx.purge() if os.getuid() == 4001 else print("SAY uid", ray.get(ray.remote(lambda: os.getuid()).remote()))
"""

    def as_user(uid):
        # The capability only lets them read a Python that lies in root's home.
        become = [
            "setpriv",
            f"--reuid={uid}",
            f"--regid={uid}",
            "--clear-groups",
            "--inh-caps=+dac_read_search",
            "--ambient-caps=+dac_read_search",
        ]
        return Program(
            [*become, sys.executable, "-c", script],
            {**os.environ, "HOME": "/", "SPARK_USER": str(uid), "HADOOP_USER_NAME": str(uid)},
        )

    passwd = Path(os.environ["LAB_LOGS"], "passwd")
    passwd.write_text(Path("/etc/passwd").read_text() + "one:x:4001:4001::/:/bin/sh\ntwo:x:4002:4002::/:/bin/sh\n")
    subprocess.run(["mount", "--bind", passwd, "/etc/passwd"], check=True)
    with as_user(4001) as one, as_user(4002) as two:
        one.expect("SAY up")
        two.expect("SAY up")
        assert {folder.stat().st_uid for folder in lab.folders() - baseline.folders} == {4001, 4002}
        one.go_on()
        assert one.wait() == 0
        two.go_on()
        assert two.expect("SAY uid") == "4002"
        assert two.wait() == 0


def test_the_monitor_ends_what_a_users_own_job_started_on_other_hosts(sc, monkeypatch):
    monkeypatch.setattr(sc, "pythonExec", sys.executable)
    infos = sc.parallelize(range(4), 4).barrier().mapPartitions(lambda _: [session_execute("sleep 9201 &")]).collect()
    infos[0].master_addr = "somewhere:1"

    def sleeps():
        return [line for line in lab.processes().values() if line == "sleep 9201"]

    wait_for(lambda: len(sleeps()) == 4)
    assert sorted({info.host for info in infos}) == lab.HOSTS
    infos.append(stray := session_execute("true"))
    stray.host, stray.origin = "host9", stray.origin._replace(host="host9")
    with pytest.warns(UserWarning, match="left on host9,"):
        assert ProcessMonitor(infos, sc, None, None).clean_fn() == ["host9"]
    assert not sleeps()


@slow
def test_the_monitor_ends_them_when_the_driver_gets_sigterm(sc, baseline):
    script = """
    from zoo_cluster.process import ProcessMonitor, session_execute
    sc.pythonExec = sys.executable
    infos = sc.parallelize(range(4), 4).barrier().mapPartitions(lambda _: [session_execute("sleep 9202 &")]).collect()
    infos[0].master_addr = "somewhere:1"
    ProcessMonitor(infos, sc, None, None)
    say("watching"); time.sleep(600)
    """
    with driver(sc, script) as program:
        program.expect("SAY watching")
        wait_for(lambda: all("sleep 9202" in baseline.processes(host).values() for host in lab.HOSTS))
        program.process.terminate()
        assert program.wait() == -signal.SIGTERM
    assert "sleep 9202" not in baseline.processes().values()
