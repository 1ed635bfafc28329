"""The fast start takes nothing away from Ray."""

import inspect
import json
import os
import re
import urllib.request

import pytest
import ray
from support import lab, printed, wait_for, work

pytestmark = [pytest.mark.slow, pytest.mark.corner]


def check_runtime_env(ctx, folder):
    (folder / "note.txt").write_text("shipped")
    (folder / "library.py").write_text("VALUE = 3")
    ctx.init(
        runtime_env={"working_dir": str(folder), "worker_process_setup_hook": lambda: os.environ.update(HOOKED="yes")}
    )

    def look():
        import library

        return open("note.txt").read(), library.VALUE, os.environ["A"], os.environ["HOOKED"]

    assert work.on_every_node(ctx, look, runtime_env={"env_vars": {"A": "b"}}) == [("shipped", 3, "b", "yes")] * 2


@pytest.mark.parametrize("way", ["fast", "public", pytest.param("unknown ray", marks=pytest.mark.long)])
def test_runtime_env_logs_and_recovery_work_on_each_way_to_start(sc, tmp_path, capfd, baseline, way):
    from zoo_cluster import RayContext

    env = {}
    if way == "unknown ray":  # the check for Ray's private parts finds one missing
        (tmp_path / "site").mkdir()
        (tmp_path / "site/sitecustomize.py").write_text(
            "import sys\nif 'forkserver' in ' '.join(sys.orig_argv): sys.modules['ray._private.log_monitor'] = None"
        )
        env = {"PYTHONPATH": str(tmp_path / "site")}
    ctx = RayContext(sc, num_ray_nodes=2, ray_node_cpu_cores=1, fast_start=way != "public", env=env)
    try:
        check_runtime_env(ctx, tmp_path)
        assert any("log_monitor.py" in line for line in lab.processes().values()) == (way != "fast")
        assert any("log_monitor" in text for text in work.messages(ctx, "warning")) == (way == "unknown ray")
        work.on_every_node(ctx, work.leave_stubborn_children)
        ray.get(work.on(node := work.members(ctx)[1], lambda: print("streamed")))
        wait_for(lambda: "streamed" in printed())
        lab.daemon(node, "raylet").kill()
        work.await_successor(ctx, node)
        assert len(work.on_every_node(ctx, work.hostname)) == 2
    finally:
        ctx.stop()
    assert baseline.left() == []


def test_ray_data(start):
    start(num_ray_nodes=2)
    ds = ray.data.range(1000).map_batches(lambda batch: {"id": batch["id"] * 2}).random_shuffle().sort("id")
    assert [row["id"] for row in ds.take_all()] == list(range(0, 2000, 2))


def test_ray_train(start, tmp_path):
    from ray import train

    if "v2" in inspect.getfile(train.RunConfig.__post_init__):
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    else:
        from ray.train.data_parallel_trainer import DataParallelTrainer

    def loop():
        total = sum(row["id"] for row in train.get_dataset_shard("train").iter_rows())
        (tmp_path / f"rank-{train.get_context().get_world_rank()}").write_text(str(total))
        train.report({"total": total})

    start(num_ray_nodes=2)
    places = {
        "scaling_config": train.ScalingConfig(num_workers=2),
        "run_config": train.RunConfig(storage_path=str(tmp_path)),
    }
    DataParallelTrainer(loop, datasets={"train": ray.data.range(100)}, **places).fit()
    assert sum(int((tmp_path / f"rank-{rank}").read_text()) for rank in range(2)) == 4950


def test_ray_serve(start):
    from ray import serve

    @serve.deployment
    def double(request):
        return 2 * int(request.query_params["n"])

    start()
    try:
        serve.run(double.bind())
        assert urllib.request.urlopen("http://127.0.0.1:8000/?n=21", timeout=30).read() == b"42"
    finally:
        serve.shutdown()


def test_the_dashboard_has_a_link_for_jupyterhub_and_calls_nobody_outside(start, monkeypatch, capsys):
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/me/")
    lab.run_on("driver", "ip", "route", "add", "default", "dev", "lo")
    try:
        with lab.firewall("driver", "ip daddr != { 10.77.0.0/24, 127.0.0.0/8 } counter drop", "output"):
            ctx = start(include_webui=True)
            port = re.search(r"at /user/me/proxy/(\d+)/", capsys.readouterr().err)[1]

            def fetch(path):
                request = urllib.request.Request(
                    f"http://127.0.0.1:{port}/{path}", headers={"Authorization": f"Bearer {ctx.token}"}
                )
                return urllib.request.urlopen(request, timeout=120).read().decode()  # it may still be starting

            assert 'src="./static/' in fetch("")  # relative, so it loads under any prefix
            wait_for(lambda: len(json.loads(fetch("nodes?view=summary"))["data"]["summary"]) == 2)
            ctx.stop()
            assert "127.0.0.0/8 } counter packets 0 " in lab.run_on("driver", "nft", "list", "ruleset")
    finally:
        lab.run_on("driver", "ip", "route", "del", "default")
