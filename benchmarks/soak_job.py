"""The soak's driver. For each line of settings on stdin it starts a cluster, runs a job on it, and stops it."""

import asyncio
import faulthandler
import functools
import json
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import ray
from pyspark.sql import SparkSession
from ray.util.placement_group import placement_group, remove_placement_group
from support import work

from zoo_cluster import ClusterError, RayContext

ATTEMPTS = 3
ROWS = 1000
EXPECTED_ERRORS = (ClusterError, ray.exceptions.RayError)


def say(*words):
    print("SAY", *words, flush=True)


def tasks(ctx):
    nodes = [node for node in work.members(ctx) if node.state == "RUNNING"]
    ray.get([work.on(node, work.leave_stubborn_children) for node in nodes])
    square = ray.remote(max_retries=-1)(lambda number: time.sleep(0.05) or number * number)
    assert ray.get([square.remote(number) for number in range(8)]) == [number * number for number in range(8)]


def actor_in_asyncio(ctx):
    @ray.remote(num_cpus=0)
    class Numbers:
        def double(self, number):
            return 2 * number

        def up_to(self, count):
            for number in range(count):
                time.sleep(0.05)
                yield number

    async def use(actor):
        assert await asyncio.gather(*map(actor.double.remote, range(4))) == [0, 2, 4, 6]
        assert [await ref async for ref in actor.up_to.remote(4)] == [0, 1, 2, 3]
        relay = ray.remote(num_cpus=0)(lambda handle: ray.get(handle.double.remote(21)))
        assert await relay.remote(actor) == 42

    asyncio.run(use(Numbers.remote()))


def group(ctx):
    bundles = placement_group([{"memory": 1}])
    assert bundles.wait(600)
    remove_placement_group(bundles)


def dataset(ctx):
    rows = ctx.from_spark(SparkSession(ctx.sc).range(ROWS, numPartitions=1))
    assert sorted(row["id"] for row in rows.iter_rows()) == list(range(ROWS))


def with_retries(part, ctx):
    for attempts_left in reversed(range(ATTEMPTS)):
        try:
            return part(ctx)
        except EXPECTED_ERRORS as error:
            if isinstance(error, TimeoutError) or not attempts_left:
                raise
            say("retries", part.__name__, type(error).__name__)
        time.sleep(0.5)  # Ray's own error may come before the controller knows of the fault
        if ctx.initialized:
            ctx.wait_for_nodes(2)


def keep_calling(stopped):
    """Uses Ray through the fault and through stop(). Its calls may fail, but must end."""
    nothing = ray.remote(num_cpus=0)(lambda: None)
    calls = (ray.nodes, ray.available_resources, lambda: nothing.remote().future().result(), lambda: ray.put(1))
    while not stopped.is_set():
        for call in calls:
            with suppress(*EXPECTED_ERRORS):
                call()
        stopped.wait(0.05)


def run_job(ctx, parts, pool, await_kill):
    with_retries(RayContext.init, ctx)
    stopped = threading.Event()
    bystander = pool.submit(keep_calling, stopped)
    outcomes = [pool.submit(with_retries, part, ctx) for part in parts]
    try:
        wait(outcomes)
        for outcome in outcomes:
            outcome.result()
        await_kill()
        ctx.wait_for_nodes(2)
        assert not work.messages(ctx, "error")
    finally:
        ctx.stop()
        stopped.set()
        bystander.result()
    assert not ray.is_initialized()


def one_round(ctx, parts, pool):
    """A killed controller takes its cluster along. The same process must then be able to run the job on a new one."""

    @functools.cache
    def await_kill():
        input()
        time.sleep(0.3)  # until the victim is missed

    try:
        run_job(ctx, parts, pool, await_kill)
    except EXPECTED_ERRORS:
        if "controller was killed" not in ctx.status().reason:
            raise
        say("retries the whole job")
        run_job(ctx, parts, pool, await_kill)


def serve(sc):
    faulthandler.register(signal.SIGUSR1)  # also works while native code holds the GIL
    say("ready")
    while line := sys.stdin.readline():
        settings = json.loads(line)
        parts = [tasks, actor_in_asyncio, group]
        if settings.pop("dataset"):
            parts.append(dataset)
        ctx = RayContext(sc, **settings)
        pool = ThreadPoolExecutor(len(parts) + 1)
        try:
            one_round(ctx, parts, pool)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            print(*ctx.events()[-30:], sep="\n")
            say("ends badly")
            signal.pause()  # until it is killed: an exit would wait for the pool's threads
        pool.shutdown()
        say("ends well")
