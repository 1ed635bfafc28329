"""Clusters that a Spark Connect client starts, on a server that other sessions share."""

import signal
import sys

import pyspark
import pytest
from support import EMPTY_PYTHON, connect, lab, wait_for
from support.drivers import Program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(pyspark.__version__.startswith("3."), reason="Spark Connect needs Spark 4"),
]
WITH_AN_ACTOR = """
import ray
ctx = RayContext(spark, **{settings})
ctx.init()
actor = work.actor_on(work.members(ctx)[-1])
ray.get(actor.call.remote(work.leave_stubborn_children))
say("up", ctx.status().membership.size)
"""
UNTIL_STOPPED = """
wait_for(lambda: ctx.status().state == "STOPPED", 120)
say("stopped", ctx.status().reason)
input()
"""


def with_an_actor(rest, **settings):
    return connect.client(WITH_AN_ACTOR.format(settings=settings) + rest)


class TestOnOneServer:
    @pytest.fixture(scope="class", autouse=True)
    def server(self, request):
        conf = {"spark__executor__isolatedSessionCache__size": 2, "spark__storage__cachedPeersTtl": 15_000}
        with connect.server(**conf) as program:
            wait_for(lambda: program.output.count("Registered executor") == 2)
            request.cls.log = program
            yield

    def test_it_heals_scales_and_moves_data(self, baseline):
        script = """
        from pyspark.ml.linalg import Vectors
        ctx = RayContext(spark, ray_node_cpu_cores=1)
        ctx.init()
        say("hosts", sorted(work.on_every_node(ctx, work.hostname)), ctx.status().slots)
        node = work.members(ctx)[1]
        lab.process(node.host, node.agent_pid).kill()
        work.await_successor(ctx, node)
        ctx.scale(4)
        say("scaled", sorted(ctx.wait_for_nodes(4, 60).membership.hosts))
        ctx.scale(2)
        wait_for(lambda: len(ctx.status().nodes) == 3)

        frame = spark.createDataFrame([(n, Vectors.dense(n, 1)) for n in range(100)], ["id", "features"])
        back = ctx.to_spark(ctx.from_spark(frame))
        doubled = ctx.map_batches(frame.select("id"), lambda batch: {"id": batch["id"] * 2}, schema="id long")
        say("doubled", doubled.groupBy().sum().first()[0])
        ctx.purge()
        say("back", sorted(back.collect()) == frame.collect())
        input()
        """
        with connect.client(script) as program:
            assert program.expect("SAY hosts") == f"{lab.HOSTS} share"
            assert program.expect("SAY scaled") == str(sorted(lab.HOSTS * 2))
            assert program.expect("SAY doubled") == "9900"
            assert program.expect("SAY back") == "True"
            assert baseline.left(but=[lab.process("driver", program.pid)]) == []

    def test_a_long_conversion_shows_its_progress_and_an_interrupt_or_a_tag_frees_its_slots(self):
        script = """
        import contextlib, io, signal, threading
        from pyspark.errors import PySparkException

        def stall(batches):
            time.sleep(600)
            yield from batches

        def convert_until(cancel):
            def cancel_at_bar():
                wait_for(lambda: "0 of 4 tasks to hand a DataFrame to Ray" in stderr.getvalue(), 120)
                cancel()

            with contextlib.redirect_stderr(io.StringIO()) as stderr:
                threading.Thread(target=cancel_at_bar).start()
                ctx.from_spark(spark.range(4, numPartitions=4).mapInArrow(stall, "id long"))

        signal.signal(signal.SIGINT, signal.default_int_handler)
        spark.addTag("mine")
        with RayContext(spark) as ctx:
            try:
                convert_until(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
            except KeyboardInterrupt:
                say("tags", spark.getTags())
            try:
                convert_until(lambda: spark.interruptTag("mine"))
            except PySparkException as error:
                say("cancelled", "OPERATION_CANCELED" in str(error))
            say("rows", ctx.from_spark(spark.range(5)).count())  # the stalled tasks had every slot
        """
        with connect.client(script) as program:
            assert program.expect("SAY tags", 240) == "{'mine'}"
            assert program.expect("SAY cancelled", 240) == "True"
            assert program.expect("SAY rows", 240) == "5"
            assert program.wait() == 0

    def test_nodes_keep_the_sessions_files_when_the_executors_delete_its_folder(self, tmp_path):
        (tmp_path / "table.txt").write_text("rows")
        (tmp_path / "shipped.py").write_text("ANSWER = 42")
        script = f"""
        import ray
        spark.addArtifact("{tmp_path}/table.txt", file=True)
        spark.addArtifact("{tmp_path}/shipped.py", pyfile=True)

        def use_files():
            import shipped
            return open("table.txt").read(), shipped.ANSWER

        def report_folder(batches):
            import pyarrow, socket
            yield pyarrow.record_batch({{"host": [socket.gethostname()], "folder": [os.getcwd()]}})

        def folders_of(session):
            tasks = session.range(4, numPartitions=4)
            rows = tasks.mapInArrow(report_folder, "host string, folder string", barrier=True).collect()
            return {{lab.path_on(*row) for row in rows}}

        with RayContext(spark) as ctx:
            folders = folders_of(spark)
            assert [folder.exists() for folder in folders] == [True, True], folders
            for _ in range(2):  # they take its place in the executors' caches
                folders_of(SparkSession.builder.remote("sc://{connect.HOST}:{connect.PORT}").create())
            wait_for(lambda: not any(folder.exists() for folder in folders))
            actors = [work.actor_on(node) for node in work.members(ctx)]
            say("old nodes", ray.get([actor.call.remote(use_files) for actor in actors]))
            node = work.members(ctx)[1]
            lab.process(node.host, node.agent_pid).kill()
            say("new node", ray.get(work.on(work.await_successor(ctx, node), use_files)))
        """
        with connect.client(script) as program:
            assert program.expect("SAY old nodes") == str([("rows", 42)] * 2)
            assert program.expect("SAY new node") == "('rows', 42)"
            assert program.wait() == 0

    def test_the_drop_in_reserves_slots_gets_them_back_and_frees_them_when_the_client_is_killed(self, baseline):
        script = """
        import ray
        from zoo_cluster.spark import MAX_NUM_WORKER_NODES, setup_ray_cluster
        setup_ray_cluster(max_worker_nodes=MAX_NUM_WORKER_NODES, slots="reserve")
        ray.init()
        ctx = RayContext.get()
        node = work.members(ctx)[1]
        lab.process(node.host, node.agent_pid).kill()
        say("replaced", work.await_successor(ctx, node).host == node.host, ctx.total_cores)
        input()
        """
        with connect.client(script) as program:
            assert program.expect("SAY replaced") == "True 4"
            program.process.kill()
            baseline.await_nothing_left()
        count_together = """
        together = spark.range(4, numPartitions=4).mapInArrow(lambda batches: batches, "id long", barrier=True)
        say("slots", len(together.collect()))
        """
        with connect.client(count_together) as program:
            assert program.expect("SAY slots", 60) == "4"

    def test_executors_that_cannot_reach_the_client_say_so_with_the_address_and_the_setting(self):
        script = """
        import zoo_cluster
        began = time.monotonic()
        try:
            RayContext(spark, port_range="20000:20999").init()
        except zoo_cluster.StartupError as error:
            say("refused", error)
        say("after", time.monotonic() - began)
        """
        with lab.firewall("driver", "iifname br0 tcp dport 20000-20999 drop"), connect.client(script) as program:
            error = program.expect("SAY refused", 60)
            assert program.wait() == 0
        assert "cannot reach the driver at 10.77.0.1:20" in error
        assert "Check driver_host" in error

    def test_a_dataframe_outlives_the_cluster_and_either_executor(self):
        script = """
        def is_whole(df):
            return [row.id for row in df.collect()] == list(range(1000))

        with RayContext(spark, head="driver") as ctx:
            ds = ctx.from_spark(spark.range(0, 1000, 1, 4))
            first = ctx.to_spark(ds)
            survivor, lost = work.members(ctx)
            lab.executor(lost).kill()
            say("first", is_whole(first))
            work.await_successor(ctx, lost)
            second = ctx.to_spark(ds)  # the survivor has just found no peer, and remembers that
        lab.executor(survivor).kill()
        say("second", is_whole(second))
        """
        with connect.client(script) as program:
            assert (program.expect("SAY first"), program.expect("SAY second")) == ("True", "True")
        wait_for(lambda: self.log.output.count("Registered executor") == 4)

    def test_a_closed_session_ends_only_its_own_cluster_and_a_dead_server_the_other(self, baseline):
        closes = with_an_actor("input()\nspark.stop()" + UNTIL_STOPPED)
        stays = with_an_actor("input()\nsay('count', work.count(actor), ctx.status().state)" + UNTIL_STOPPED)
        with closes, stays:
            assert (closes.expect("SAY up"), stays.expect("SAY up")) == ("2", "2")
            closes.go_on()
            assert closes.expect("SAY stopped") == "its Spark Connect session was closed"
            agents = [line for line in baseline.processes().values() if "zoo_cluster-agent" in line]
            assert len({line.split()[-1] for line in agents}) == 3
            stays.go_on()
            assert stays.expect("SAY count") == "2 RUNNING"
            connect.server_process().kill()
            assert stays.expect("SAY stopped") == "its Spark Connect server has ended"
            baseline.await_nothing_left(but=[lab.process("driver", each.pid) for each in (closes, stays)])


@pytest.mark.slow
def test_with_dynamic_allocation_a_gpu_group_comes_from_zero_and_an_expired_session_ends_it_all(baseline):
    """The GPUs are only declared."""
    server = connect.server(
        spark__executor__cores=1,
        spark__dynamicAllocation__enabled="true",
        spark__dynamicAllocation__shuffleTracking__enabled="true",
        spark__connect__session__manager__defaultSessionTimeout="20s",
        spark__connect__session__manager__maintenanceInterval="1s",
    )
    groups = {"gpu": {"num_ray_nodes": "0:1", "ray_node_cpu_cores": 2, "ray_node_gpus": 1}}
    train = "say('trained', *ray.get(ray.remote(num_gpus=1)(work.group_disk_and_devices).remote(), timeout=90))"
    with server as log, with_an_actor(train + UNTIL_STOPPED, groups=groups, autoscale=True) as program:
        assert program.expect("SAY up") == "1"
        assert program.expect("SAY trained") in ("gpu None 0", "gpu None 1")
        program.process.send_signal(signal.SIGSTOP)
        log.expect("that expired and will be closed")
        program.process.send_signal(signal.SIGCONT)
        assert "its Spark Connect session has ended" in program.expect("SAY stopped")
        baseline.await_nothing_left(but=[lab.process("driver", program.pid)])


@pytest.mark.slow
def test_a_script_with_its_own_local_server_ends_without_stop_though_it_holds_a_dataframe(baseline):
    script = """
from pyspark.sql import SparkSession
from zoo_cluster import RayContext
spark = SparkSession.builder.remote("local[2]").getOrCreate()
ctx = RayContext()
ctx.init()
frame = ctx.to_spark(ctx.from_spark(spark.range(10)))
print("SAY rows", frame.count(), ctx.total_cores, flush=True)
"""
    with Program([sys.executable, "-c", script]) as program:
        assert program.expect("SAY rows") == "10 2"
        assert program.wait(30) == 0
    baseline.await_nothing_left()


def test_empty_executors_get_libraries_and_own_code_for_nodes_with_a_profile_and_for_dataframes(baseline, tmp_path):
    (tmp_path / "helper.py").write_text("def double(batch): return {'id': batch['id'] * 2}")
    script = f"""
    import sys; sys.path.append({str(tmp_path)!r}); import helper
    frame = spark.range(0, 10, numPartitions=2)
    with RayContext(spark, ray_node_cpu_cores=1, ray_node_gpus=1, num_ray_nodes=1) as ctx:
        say("doubled", ctx.map_batches(frame, helper.double, schema="id long").groupBy().sum().first()[0])
    with RayContext(spark, num_ray_nodes=1, ray_node_cpu_cores=1) as ctx:
        back = ctx.to_spark(ctx.from_spark(frame))
    say("back", back.groupBy().sum().first()[0])
    input()
    """
    gpus = {"spark__executor__resource__gpu__amount": 2, "spark__task__resource__gpu__amount": 0.5}
    with connect.server(EMPTY_PYTHON, **gpus), connect.client(script) as program:
        assert program.expect("SAY doubled", 240) == "90"
        assert program.expect("SAY back", 240) == "45"
        assert not [left for left in baseline.left() if "zoo" in left and "SparkSession" not in left]
