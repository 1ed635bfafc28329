import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from support import lab, need, wait_for, work
from support.drivers import Program

from zoo_cluster import ConfigError, Event

slow = pytest.mark.slow


def cli(*words, status=0):
    ended = subprocess.run(["zoo-cluster", *words], capture_output=True, text=True)
    assert ended.returncode == status, ended.stderr
    return ended.stdout or ended.stderr


def fetch(url, **headers):
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=30) as reply:
        return reply.read().decode()


@pytest.mark.corner
def test_the_monitor_follows_nodes_and_clients_without_a_spark_job(sc, start):
    ctx = start(num_ray_nodes=2)
    jobs, actor = sc.statusTracker().getJobIdsForGroup(), work.actor_on(work.members(ctx)[1], num_cpus=1)
    wait_for(lambda: ctx.monitor.get_status_info() == "has 1 used cpus, 3 vacant cpus.")
    attach = "import ray, zoo_cluster; zoo_cluster.attach(); a = ray.get_actor('shared'); "
    attach += "print('SAY', ray.get(a.add.remote()), zoo_cluster.membership().size, flush=True); input()"
    named = work.actor_on(work.members(ctx)[0], name="shared")
    with Program(
        [sys.executable, "-c", attach], {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    ) as second:
        assert second.expect("SAY") == "2 2"
        wait_for(
            lambda: (
                [client.actors for client in sorted(ctx.monitor.clients, key=lambda c: c.pid == second.pid)] == [2, 0]
            )
        )
        second.go_on()
        assert second.wait() == 0
    wait_for(lambda: len(ctx.monitor.clients) == 1)
    with ThreadPoolExecutor(8) as pool:
        status = list(pool.map(lambda _: pickle.loads(ctx.monitor.get_status()), range(40)))[-1]
    worker, (client,) = status["workers"][work.members(ctx)[1].address], status["clients"].values()
    assert (worker["hostname"], worker["used_cpus"], worker["vacant_cpus"]) == ("driver", 1, 1)
    assert 0 < worker["used_memory"] < worker["vacant_memory"]
    assert 0 < len(worker["load_time"]) == len(worker["load_value"]) <= 10
    assert (client["actor_num"], client["file_path"]) == (2, sys.modules["__main__"].__file__)
    assert {"client_address", "time"} < set(client)
    assert json.loads(json.dumps(ctx.status().to_dict()))["nodes"][0]["role"] == "head"
    assert sc.statusTracker().getJobIdsForGroup() == jobs
    assert work.count(actor) + work.count(named) == 5


@pytest.mark.corner
def test_prints_arrive_once_and_logs_and_events_are_kept(start, tmp_path, capfd):
    ctx = start(num_ray_nodes=2, log_dir=tmp_path)
    assert capfd.readouterr() == ("", "")
    heartbeat = Path(ctx.status().heartbeat_file)
    first_beat = heartbeat.read_text()
    for node, word in zip(work.members(ctx), ("apple", "pear"), strict=True):
        ray.get(work.on(node, lambda text: print(text), f"<{word}>"))
    assert "<pear>" in ctx.logs(1)
    assert {"raylet.out", "gcs_server.out"} <= set(ctx.logs(0).files)
    wait_for(lambda: heartbeat.read_text() != first_beat)
    ray.get(work.on(work.members(ctx)[0], lambda: print("<last>")))
    ctx.stop()
    assert sorted(re.findall(r"<(\w+)>\n", capfd.readouterr().out)) == ["apple", "last", "pear"]
    assert "<pear>" in ctx.logs(1)
    assert [path.parts[-3][:6] for path in tmp_path.rglob("worker-*.out") if "<pear>" in path.read_text()] == ["node-1"]
    stored = [
        Event.from_dict(json.loads(line)) for line in next(tmp_path.glob("*/events.jsonl")).read_text().splitlines()
    ]
    assert stored == ctx.events()
    assert [event.state for event in stored if event.kind == "cluster_state"] == [
        "STARTING",
        "RUNNING",
        "STOPPING",
        "STOPPED",
    ]


def test_the_command_line_shows_scales_and_stops(start, baseline):
    ctx = start(ray_node_cpu_cores=1)
    name, controller = ctx.status().id, lab.controller_of(os.getpid())
    assert re.search(rf"{name} +{os.getpid()} +RUNNING +1 ", cli("ls"))
    assert json.loads(cli("status", "--json", "-c", name[:3]))["address"] == ctx.redis_address
    assert "the cluster is RUNNING" in cli("events")
    assert "The ranks are [0]" in cli("logs", "7", status=1)
    assert "at most 4" in cli("scale", "9", status=1)
    with Program(["zoo-cluster", "logs", "0", "-f"]) as logs, Program(["zoo-cluster", "status", "--watch"]) as watch:
        logs.expect("==> raylet.out <==")
        work.on_every_node(ctx, lambda: print("fresh news"))
        logs.expect("fresh news")
        cli("scale", "2")
        watch.expect("2 of 2 nodes")
        assert "has stopped" in cli("stop")
        assert [logs.wait(), watch.wait()] == [0, 0]
    assert baseline.left(but=[controller]) == []  # it tells its clients of the end before it exits
    assert "No cluster" in cli("status", status=3)
    baseline.await_nothing_left()


def test_status_answers_while_ray_is_broken(start):
    ctx = start()
    ctx.pause()
    head = work.members(ctx)[0]
    lab.daemon(head, "gcs_server").suspend()
    assert ctx.status().state == "PAUSED"
    assert "is PAUSED" in cli("status")
    assert "raylet.out" in ctx.logs(0).files


def test_the_status_page_needs_a_token_and_serves_metrics(start):
    ctx = start(status_port=0)
    base, _, token = ctx.status_url.partition("/?token=")
    assert base.startswith("http://127.0.0.1:")
    for path in ("/", "/metrics", "/card?token=wrong", "/status.json?token=%C3%A9"):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(base + path)
    families = text_string_to_metric_families(fetch(f"{base}/metrics", Authorization=f"Bearer {ctx.token or token}"))
    samples = {
        (s.name, s.labels.get("role") or s.labels.get("state")): s.value for family in families for s in family.samples
    }
    assert (samples["zoo_cluster_node_cpus", "head"], samples["zoo_cluster_state", "RUNNING"]) == (4, 1)
    ctx.stop()
    with pytest.raises(urllib.error.URLError, match="refused"):
        fetch(base)


@slow
def test_the_page_refreshes_itself_in_a_real_browser_and_keeps_text_as_text(tmp_path):
    import socket

    from zoo_cluster import Status
    from zoo_cluster.controller.page import StatusPage

    need(shutil.which("chromium"), "needs chromium")
    loads = []

    def snapshot():
        loads.append(None)
        return Status(id=f"load-{len(loads)}", name="<script>document.title='taken'</script><b>bold</b>")

    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/?token=its-own"
    page = StatusPage(listener, snapshot, "its-own", None)
    try:
        options = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            f"--user-data-dir={tmp_path}",
            "--virtual-time-budget=5000",
        ]
        dom = subprocess.run(
            ["chromium", *options, "--dump-dom", url], capture_output=True, text=True, timeout=120
        ).stdout
    finally:
        page.close()
    assert len(loads) >= 2
    assert f"load-{len(loads)}" in dom
    assert "<title>zoo_cluster</title>" in dom
    assert "&lt;b&gt;bold&lt;/b&gt;" in dom


@slow
def test_a_full_disk_on_a_node_is_an_event(start, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "none", tmp_path], check=True)
    try:
        ctx = start(temp_dir=tmp_path)
        assert not work.messages(ctx, "disk_full")
        (tmp_path / "filler").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 2**22))
        assert str(tmp_path) in wait_for(lambda: work.messages(ctx, "disk_full"))[0]
        ctx.stop()
    finally:
        subprocess.run(["umount", "-l", tmp_path], check=True)


def test_the_dashboard_without_its_packages_says_what_to_install(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp_cors", None)
    with pytest.raises(ConfigError, match=r"pip install 'ray\[default\]"):
        start(include_webui=True)
