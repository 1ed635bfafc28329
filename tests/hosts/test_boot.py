import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
import ray
from py4j.protocol import Py4JJavaError
from support import BARE_PYTHON, ROOT, apps, lab, printed, wait_for, work

from zoo_cluster import RayContext, membership


def slots_in_use(sc):
    return sum(
        sc.statusTracker().getStageInfo(stage).numActiveTasks for stage in sc.statusTracker().getActiveStageIds()
    )


@pytest.mark.parametrize("head", ["executor", "driver"])
@pytest.mark.parametrize("slots", ["share", "reserve"])
def test_a_task_runs_on_every_host_and_stop_leaves_nothing(sc, start, baseline, slots, head):
    ctx = start(slots=slots, head=head)
    nodes = ctx.status().nodes
    assert sorted(work.on_every_node(ctx, work.hostname, num_cpus=2)) == lab.HOSTS
    assert [node.executor is None for node in nodes if node.role == "head"] == [head == "driver"]
    assert [node.rank for node in nodes] == [0, 1, None]
    assert ctx.total_cores == ray.cluster_resources()["CPU"] == 4
    assert work.on_every_node(ctx, lambda: membership().rank) == [0, 1]
    assert work.on_every_node(ctx, lambda: os.getsid(0)) == [node.pgid for node in nodes[:2]]
    wait_for(lambda: slots_in_use(sc) == (4 if slots == "reserve" else 0))
    if slots == "share":
        assert sc.parallelize(range(4), 4).barrier().mapPartitions(lambda rows: rows).sum() == 6  # needs all 4 at once
    work.on_every_node(ctx, work.leave_stubborn_children)
    ctx.stop()
    assert baseline.left() == []
    assert sc.parallelize(range(8), 4).sum() == 28


@pytest.mark.corner
@pytest.mark.spark35
def test_with_their_own_environment_executors_need_only_plain_ray(start):
    for absent in ("zoo_cluster", "aiohttp", "pyspark"):
        assert subprocess.run([BARE_PYTHON, "-c", f"import {absent}"], cwd="/", capture_output=True).returncode
    ctx = start(environment="executor", env={"GREETING": "$(touch /tmp/x) 'a b'"})
    seen = work.on_every_node(ctx, lambda: (sys.executable, os.environ["GREETING"]))
    assert seen == [(BARE_PYTHON, "$(touch /tmp/x) 'a b'")] * 2

    checkout = str(ROOT)

    def use_the_package():
        sys.path[:] = [each for each in sys.path if each != checkout]  # Ray adds it, and the lab's hosts can read it
        from zoo_cluster import ClusterError, RayContext, membership

        try:
            RayContext.get()
        except ClusterError as error:
            return membership().size, str(error).partition(" is ")[0]

    assert work.on_every_node(ctx, use_the_package) == [(2, "RayContext")] * 2
    lines = " ".join(lab.processes().values())
    assert not [name for name in ("dashboard/", "monitor.py", "client.server", "runtime_env/agent") if name in lines]


def test_workers_get_the_spark_tasks_folder_and_py_files_but_not_its_thread_limit(sc, start, tmp_path):
    (tmp_path / "shipped_early.py").write_text("VALUE = 41")
    sc.addPyFile(str(tmp_path / "shipped_early.py"))
    ctx = start()

    def look():
        import shipped_early

        return shipped_early.VALUE, os.environ["OMP_NUM_THREADS"], os.getcwd()

    seen = work.on_every_node(ctx, look, num_cpus=2)
    folders = sc.parallelize(range(4), 4).barrier().mapPartitions(lambda _: [os.getcwd()]).collect()
    assert set(seen) == {(41, "2", folder) for folder in folders}


@pytest.mark.corner
@pytest.mark.parametrize("fast_start", [True, pytest.param(False, marks=[pytest.mark.slow, pytest.mark.long])])
def test_objects_spill_to_sparks_local_dirs(start, fast_start):
    ctx = start(object_store_memory="80MiB", fast_start=fast_start)
    node = work.members(ctx)[1]
    refs = [work.on(node, lambda n: bytes([n]) * 30_000_000, n) for n in range(5)]
    assert [ray.get(work.on(node, lambda data: data[-1], ref)) for ref in refs] == list(range(5))
    assert list(lab.path_on(node.host, "/tmp").glob("spark-*/*/*/zoo-*-spill/spill/ray_spilled_objects*/*"))


@pytest.mark.corner
def test_nothing_is_sent_outside_the_cluster(start):
    rule = "ip daddr != { 10.77.0.0/24, 127.0.0.0/8 } counter drop"
    for host in ["driver", *lab.HOSTS]:
        lab.run_on(
            host, "ip", "route", "add", "default", "dev", "lo"
        )  # so that a packet would get as far as the counter
    try:
        with (
            lab.firewall("driver", rule, "output"),
            lab.firewall("host1", rule, "output"),
            lab.firewall("host2", rule, "output"),
        ):
            ctx = start()
            work.on_every_node(ctx, work.hostname)
            ctx.stop()
            for host in ["driver", *lab.HOSTS]:
                assert "counter packets 0 " in lab.run_on(host, "nft", "list", "ruleset")
    finally:
        for host in ["driver", *lab.HOSTS]:
            lab.run_on(host, "ip", "route", "del", "default")


@pytest.mark.slow
def test_a_wait_for_busy_slots_says_so_and_goes_on(sc, capfd):
    def hold_all_slots():
        with suppress(Py4JJavaError):  # it is cancelled
            sc.parallelize(range(4), 4).foreach(lambda _: time.sleep(600))

    hog = threading.Thread(target=hold_all_slots)
    hog.start()
    wait_for(lambda: slots_in_use(sc) == 4)
    busy, ctx = sc.statusTracker().getActiveJobsIds(), RayContext(sc)
    starter = threading.Thread(target=ctx.init)
    starter.start()
    try:
        wait_for(lambda: "waiting for free task slots" in printed())
    finally:
        sc._jsc.sc().cancelJob(busy[0])
        hog.join()
        starter.join()
    assert len(work.on_every_node(ctx, work.hostname)) == 2
    ctx.stop()


@pytest.mark.slow
@pytest.mark.spark(
    spark__executor__cores=2,
    spark__speculation="true",
    spark__speculation__task__duration__threshold="100ms",
    spark__speculation__interval="50ms",
    spark__speculation__quantile=0.1,
    spark__speculation__multiplier=0,
)
def test_speculative_and_retried_tasks_add_no_node(sc, start):
    ctx = start(slots="reserve", num_ray_nodes=2, ray_node_cpu_cores=1)
    before = [node.id for node in ctx.status().nodes]
    store = sc._jsc.sc().statusStore()

    def attempts():
        jobs = map(sc.statusTracker().getJobInfo, range(sc._jsc.sc().dagScheduler().nextJobId()))
        known_jobs = filter(None, jobs)  # the tracker hears of a job after it has got its id
        return sum(store.taskCount(stage, 0) for job in known_jobs for stage in job.stageIds)

    wait_for(lambda: attempts() >= 4)
    seen = attempts()
    lab.kill_spark_workers()
    wait_for(lambda: attempts() > seen)
    assert [node.id for node in ctx.status().nodes] == before
    assert len(ray.nodes()) == 3


@pytest.mark.slow
def test_a_new_application_gets_a_node_on_each_executor_that_is_still_to_come():
    from pyspark import SparkConf, SparkContext

    apps.stop()
    conf = SparkConf().setAll([*apps.COMMON.items(), ("spark.executor.cores", "1")])
    try:
        with RayContext(SparkContext(os.environ["LAB_MASTER"], "fresh", conf=conf)) as ctx:
            assert len({node.executor for node in work.members(ctx)}) == ctx.total_cores == 4
    finally:
        apps.stop()  # if this application has started the JVM, later ones would inherit its cores


@pytest.mark.slow
def test_python_workers_whose_daemon_was_killed_still_start_nodes(sc, start):
    sc.parallelize(range(4), 4).map(lambda _: time.sleep(1)).count()  # leaves idle workers for Spark to use again
    daemons = [each for each, line in lab.processes().items() if "pyspark.daemon" in line]
    daemons = [each for each in daemons if lab.name_of(each.parent()) == "java"]
    assert daemons
    for daemon in daemons:
        daemon.kill()
    try:
        ctx = start(slots="reserve")
        assert sorted(work.on_every_node(ctx, work.hostname)) == lab.HOSTS
        ctx.stop()
    finally:
        apps.stop()
