"""Every process of the driver is suspended, while its kernel still answers."""

import json
import time

import psutil
import pytest
from support import lab
from support.drivers import driver

pytestmark = pytest.mark.slow
JOB = """
import json, ray
from support import work

@ray.remote(max_retries=0)
def outlast(seconds, refs):
    time.sleep(seconds)
    return ray.get(refs[0]) + b"!"  # its owner is suspended by now

@ray.remote(max_retries=0)
def count_to(end):
    for number in range(end):
        time.sleep(0.1)
        yield number

with RayContext(sc, **json.loads(os.environ["SETTINGS"])) as ctx:
    nodes = work.members(ctx)
    actors = [work.actor_on(node) for node in nodes]
    kept = [work.on(node, lambda: bytes(10**6), max_retries=0) for node in nodes]
    ray.wait(kept, num_returns=2, fetch_local=False)
    tasks = [outlast.remote(4, [ray.put(bytes(size))]) for size in (1, 10**6)]
    calls = [actor.call.remote(lambda: time.sleep(4) or bytes(90_000)) for actor in actors for _ in range(2)]
    numbers = count_to.remote(50)
    assert ray.get(next(numbers)) == 0
    say("up")
    input()
    assert [len(result) for result in ray.get(tasks + calls + kept)] == [2, 10**6 + 1, *[90_000] * 4, 10**6, 10**6]
    assert ray.get(list(numbers)) == list(range(1, 50))
    assert [work.count(actor) for actor in actors] == [2, 2]
    assert sc.parallelize(range(4)).sum() == 6
    assert [node["Alive"] for node in ray.nodes()] == [True] * 3
    status = ctx.status()
    assert (status.state, status.generation) == ("RUNNING", 1)
    assert [(node.state, node.restarts) for node in status.nodes] == [("RUNNING", 0)] * 3
    say("lives")
"""
# Ray's clients ping after five minutes, so a real pause meets a ping only now and then.
QUICK = {"lease_ttl": 3, "env": {"RAY_grpc_client_keepalive_time_ms": "2000"}}
QUICK |= {"health_check": "true", "health_failures": 1, "health_grace": 0, "hook_timeout": 10}


@pytest.mark.parametrize(
    ("pause_s", "settings"),
    [
        pytest.param(25, QUICK, id="beyond the lease"),
        pytest.param(100, {}, id="default settings", marks=pytest.mark.long),
        pytest.param(100, {"head": "driver"}, id="with the head", marks=pytest.mark.long),
    ],
)
def test_nothing_is_lost_within_sparks_own_timeout(baseline, pause_s, settings):
    with driver(None, JOB, SETTINGS=json.dumps(settings)) as program:
        program.expect("SAY up")
        python = psutil.Process(program.pid)
        processes = list(
            filter(lab.is_alive, {python, *python.children(recursive=True), *baseline.processes("driver")})
        )
        processes.sort(key=lambda each: each.pid, reverse=True)  # children first, so the guard sees its agent stop
        assert {"java", "raylet"} <= set(map(lab.name_of, processes))
        try:
            for process in filter(lab.is_alive, processes):
                process.suspend()
                time.sleep(0.02)
            time.sleep(pause_s)
        finally:
            for process in filter(lab.is_alive, reversed(processes)):
                process.resume()
        program.go_on()
        program.expect("SAY lives", 60)
        assert program.wait() == 0
