"""Ray's tools beside other clusters, short of memory, under Ray Train, and as Prometheus sees them."""

import select
import socket
import subprocess
import sys
import time
import urllib.error
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families
from ray.job_submission import JobSubmissionClient
from ray.util import state
from ray.util.state.exception import RayStateApiException
from support import lab, tools, wait_for, work

from zoo_cluster.node import versions

pytestmark = [pytest.mark.slow, pytest.mark.corner]
MIB = 2**20
SERVER_START_S = 120  # for a call that starts the API server


@pytest.fixture
def other_cluster(tmp_path):
    """Shows a port that nobody may call wherever Ray looks for a cluster. Gives the variables that point there."""
    with socket.create_server(("0.0.0.0", 0)) as listener:
        port = listener.getsockname()[1]
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray/ray_current_cluster").write_text(f"10.77.0.1:{port}")
        # Ray takes any of the addresses in raylets' command lines, so many make a lucky choice unlikely.
        flags = [f"--gcs-address=127.0.1.{number}:{port}" for number in range(1, 20)]
        with subprocess.Popen(["raylet", "-c", "read _", *flags], executable="sh", stdin=subprocess.PIPE):
            url = f"http://127.0.0.1:{port}"
            yield {"RAY_TMPDIR": str(tmp_path), "RAY_API_SERVER_ADDRESS": url, "http_proxy": url}
        assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize("fast_start", [True, False])
def test_no_call_goes_to_another_cluster_or_a_proxy(other_cluster, start, monkeypatch, fast_start):
    for name, value in other_cluster.items():
        monkeypatch.setenv(name, value)
    ctx = start(fast_start=fast_start, env=other_cluster)
    ours = sorted(node.ray_node_id for node in ctx.status().nodes)

    def node_ids():
        from ray.util.state import list_nodes

        return sorted(node.node_id for node in list_nodes(timeout=SERVER_START_S))

    assert node_ids() == ours
    assert work.on_every_node(ctx, node_ids, runtime_env={"env_vars": {"A": "b"}}) == [ours]
    jobs = JobSubmissionClient()
    job = jobs.submit_job(entrypoint=f'{sys.executable} -c "{tools.JOB}"')
    wait_for(lambda: jobs.get_job_status(job).is_terminal())
    assert f"JOB SEES {ctx.redis_address}" in jobs.get_job_logs(job)
    script = "import zoo_cluster, ray.util.state as s; zoo_cluster.attach(); print(s.list_nodes()[0].node_id)"
    env = {"PATH": "/usr/bin:/bin", **other_cluster}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()[-1] in ours


def test_the_api_server_gives_its_memory_to_workers_and_says_what_it_lacks(start):
    # Without preloading, or the actor's size would depend on how far that has come at its fork.
    ctx = start(ray_node_cpu_cores=1, ray_node_memory="1400MiB", object_store_memory="80MiB", preload=[])
    actor = work.actor_on(work.members(ctx)[0])
    assert len(state.list_nodes(timeout=SERVER_START_S)) == 2
    # The node takes about 170 MiB and the server 190, so this is 100 MiB from the limit both with it and without.
    ray.get(actor.call.remote(lambda: setattr(sys, "ballast", b"x" * (1130 * MIB))))
    wait_for(lambda: any("API server has ended" in text for _, text in tools.tool_events(ctx)))
    assert any("to leave its memory to the workers" in text for text in work.messages(ctx, "warning"))
    with pytest.raises(RayStateApiException, match=r"needs \d+ MiB.* of its 1400 MiB free. Raise ray_node_memory"):
        state.list_nodes()
    assert work.count(actor) == 2
    ray.get(actor.call.remote(lambda: delattr(sys, "ballast")))
    assert len(state.list_nodes(timeout=SERVER_START_S)) == 2


def test_ray_train_watches_its_controller_without_the_api_server(start, tmp_path):
    pytest.importorskip("ray.train.v2._internal.execution.controller.placement_group_cleaner")
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def loop():
        (tmp_path / "training").touch()
        time.sleep(600)

    def poll_interval_of_a_new_controller():
        import ray.train.v2._internal.execution.controller.controller as controller

        return float(controller.DEFAULT_HEALTH_CHECK_INTERVAL_S)

    def group_states():
        return [group["state"] for group in ray.util.placement_group_table().values()]

    ctx = start()
    trainer = DataParallelTrainer(loop, run_config=train.RunConfig(storage_path=str(tmp_path)))
    with ThreadPoolExecutor() as pool:
        fitting = pool.submit(trainer.fit)
        try:
            wait_for((tmp_path / "training").exists)
            assert group_states() == ["CREATED"]
            assert work.on_every_node(ctx, poll_interval_of_a_new_controller) == [0.05]
            next(each for each, line in lab.processes().items() if line.startswith("ray::TrainController")).kill()
            wait_for(lambda: group_states() == ["REMOVED"])
            wait_for(lambda: not any("PlacementGroupCleaner" in line for line in lab.processes().values()))
            assert (tools.tool_events(ctx), tools.api_server_modules()) == ([], [])
            assert isinstance(fitting.exception(60), ray.exceptions.RayActorError)
        finally:
            ctx.stop()


@pytest.mark.parametrize("encryption", ["auto", "on"])
def test_rays_metrics_of_all_nodes_are_on_one_page(start, encryption):
    ctx = start(status_port=0)
    base, _, token = ctx.status_url.partition("/?token=")
    with pytest.raises(urllib.error.HTTPError, match="503") as caught:
        tools.fetch(f"{base}/ray/metrics", token)
    assert b"include_webui=True" in caught.value.read()
    ctx.stop()

    env = {"RAY_metrics_report_interval_ms": "500"}
    ctx = start(
        status_port=0, include_webui=True, num_ray_nodes=2, ray_node_cpu_cores=1, env=env, encryption=encryption
    )
    base, _, token = ctx.status_url.partition("/?token=")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        tools.fetch(f"{base}/ray/metrics")

    def count_once():  # not a gauge: one that is set once can expire between two slow scrapes
        from ray.util.metrics import Counter

        sys.counter = Counter("answer")
        sys.counter.inc(42)

    seen = defaultdict(dict)  # over all scrapes, because a gauge expires after two of these short intervals

    def values_by_node(name):
        families = text_string_to_metric_families(tools.fetch(f"{base}/ray/metrics", token))
        samples = [sample for family in families for sample in family.samples]
        assert len({(sample.name, *sorted(sample.labels.items())) for sample in samples}) == len(samples)
        for sample in samples:
            seen[sample.name][sample.labels["zoo_node"]] = sample.value
        return seen[name]

    every_node = {node.id for node in ctx.status().nodes}
    work.on_every_node(ctx, count_once)
    wait_for(lambda: values_by_node("ray_node_mem_total").keys() == every_node)
    wait_for(lambda: values_by_node("zoo_cluster_ray_scrape_up") == dict.fromkeys(every_node, 1))  # also the dashboard
    if versions.minor(ray.__version__) < ((2, 54) if encryption == "on" else (2, 53)):
        # RAY_enable_open_telemetry=0 is no way out: Ray 2.52 then counts each `inc` as 1.
        pytest.skip("this Ray sends a worker's metrics without the token or without TLS, so its agent refuses them")
    wait_for(lambda: values_by_node("ray_answer_total") == {node.id: 42 for node in work.members(ctx)})
