"""No call of the driver hangs, and its process lives, whatever becomes of the head."""

import json

import pytest
from support.drivers import driver

PROGRAM = """
import faulthandler, gc, json, threading, ray, ray.data
from support import lab, wait_for, work
from support.every_call import ActorByName, Calls, outcomes, repeated, repeated_past_dead_actors, start_all
faulthandler.dump_traceback_later(110, exit=True)
folder = os.environ["FOLDER"]

def report(step, started, **keywords):
    found = outcomes(started, **keywords)
    faulthandler.dump_traceback_later(110, exit=True)  # each step has its own time
    say(step, json.dumps(found))
    if "blocked" in found:
        faulthandler.dump_traceback()

def helpers():
    return sum(thread.name == "zoo_cluster-ray-call" for thread in threading.enumerate())

def freeze_the_gcs_and_call(calls, how):
    started = start_all(calls.that_wait_for_work() | calls.that_return_at_once(), how)
    wait_for(lambda: ray.available_resources().get("CPU", 0) < 2)  # Ray Data's task runs
    gcs = lab.daemon(work.members(ctx)[0], "gcs_server")
    helpers_before = helpers()
    gcs.suspend()
    started |= start_all(calls.that_wait_for_the_gcs(), how)
    wait_for(lambda: helpers() >= helpers_before + 8)
    return gcs, started

def connect_without_a_raylet(*arguments, **keywords):
    ray._private.worker.connect = connect
    raylet = lab.daemon(ctx.status().nodes[-1], "raylet")
    raylet.kill()
    wait_for(lambda: not lab.is_alive(raylet))
    connect(*arguments, **keywords)

connect, ray._private.worker.connect = ray._private.worker.connect, connect_without_a_raylet
# With a fixed port, the calls that were given up reach the next head.
ctx = RayContext(sc, num_ray_nodes=1, ray_node_cpu_cores=2, redis_port=26379)
with ctx:
    generation = ctx.status().generation
    assert sum(node["Alive"] for node in ray.nodes()) == 2, "Ray could still put an actor on the killed raylet"
    say("generation", generation)
    can_restart = hasattr(ray._private.node.Node, "_is_rocksdb_gcs")
    say("can restart", can_restart)
    if can_restart:
        calls = Calls(folder)
        gcs, started = freeze_the_gcs_and_call(calls, lambda call: call)
        gcs.kill()
        calls.release()
        report("restarted", started, timeout=60)  # these calls wait for new workers
        wait_for(lambda: ctx.status().state == "RUNNING")

    old = Calls(folder)
    ctx.pause()  # so that no new head comes
    head = work.members(ctx)[0]
    _, started = freeze_the_gcs_and_call(old, repeated_past_dead_actors)
    lost_at = time.time()
    lab.process(head.host, head.agent_pid).kill()
    report("lost", started)
    say("slowest", max(getattr(call, "ended_at", 0) for call in started.values()) - lost_at)
    wait_for(lambda: not ray.is_initialized())
    report("headless", start_all(old.of_every_kind()))

    ctx.resume()
    wait_for(lambda: ctx.status().generation > generation)
    ctx.wait_for_nodes(1, 60)
    report("void", start_all(old.that_use_what_was_made()))
    del old, started
    gc.collect()
    new = Calls(folder)
    new.release()
    while_unpickling = {"get_actor while unpickling": lambda: ray.get(ray.put(ActorByName(new.name)))}
    report("rebuilt", start_all(new.of_every_kind() | while_unpickling), timeout=60)

    last = Calls(folder)
    started = start_all(last.of_every_kind(), repeated)
    wait_for(lambda: ray.available_resources().get("CPU", 0) < 2)
report("stopped", started)
assert "returned" not in outcomes(start_all(last.that_wait_for_work()))
say("connected", ray.is_initialized())
"""


@pytest.mark.slow
@pytest.mark.corner
def test_every_call_waits_for_a_gcs_and_ends_with_its_session_and_the_process_lives(sc, tmp_path):
    with driver(sc, PROGRAM, FOLDER=str(tmp_path)) as program:

        def ends(step):
            return json.loads(program.expect(f"SAY {step}"))

        assert int(program.expect("SAY generation")) == 2
        if program.expect("SAY can restart") == "True":
            assert ends("restarted").keys() == {"returned"}
        assert ends("lost").keys() == {"HeadLostError"}
        assert float(program.expect("SAY slowest")) < 10
        assert ends("headless").keys() == {"HeadLostError"}
        assert ends("void").keys() == {"HeadLostError"}
        assert ends("rebuilt").keys() == {"returned"}
        assert ends("stopped").keys() == {"ClusterError"}
        assert program.expect("SAY connected") == "False"
        assert program.wait() == 0
