"""A host loses power, and its peers hear nothing more from it. A connection that is only reset must not look alike."""

import os
import socket
import sys
import time
from contextlib import ExitStack

import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support import lab, wait_for, work
from support.drivers import Program, environment

from zoo_cluster.node.ray.options import _HEALTH_CHECK_PERIOD_S

LEASE_S = 4
SECOND_CHECK_S = min(LEASE_S + 2.5, 20)  # for which the GCS tries to connect again
PROMISED_S = LEASE_S + SECOND_CHECK_S + 15
ATTACHED_DRIVER = """
import sys, ray, zoo_cluster
zoo_cluster.attach(log_to_driver=False)
submit = ray.cloudpickle.loads(bytes.fromhex(sys.argv[1]))
print("retried on", submit("attached driver"), flush=True)
"""


def hanging_work(node):
    """Returns a function and an actor class whose calls hang on this node's host, and return on any other."""
    host = node.host
    place = NodeAffinitySchedulingStrategy(node.ray_node_id, soft=True)

    def hang(name):
        if os.uname().nodename == host:
            time.sleep(0.5)  # until the call has been acknowledged, and the link is quiet
            open(f"/tmp/hanging {name}", "w").close()
            time.sleep(600)
        return os.uname().nodename

    class Actor:
        def hang(self, name):
            return hang(name)

    # One retry each: none may be spent on the dead address.
    task = ray.remote(num_cpus=0, max_retries=1, scheduling_strategy=place)(hang)
    return task, ray.remote(scheduling_strategy=place, max_task_retries=1)(Actor)


def submitter(task):
    return lambda name: ray.get(task.remote(name))


def listen_in_a_worker():
    os.held_listener = socket.create_server(("", 0))
    return os.held_listener.getsockname()[1]


@pytest.mark.slow
@pytest.mark.corner
def test_all_work_on_a_host_that_loses_power_is_retried_soon_after_the_lease(start):
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ctx = start(num_ray_nodes="1:2", lease_ttl=LEASE_S)
    head, node = ctx.wait_for_nodes(2, 60).nodes[:2]
    task, actor_class = hanging_work(node)
    submit = submitter(task)
    command = [sys.executable, "-c", ATTACHED_DRIVER, ray.cloudpickle.dumps(submit).hex()]
    with ExitStack() as stack:
        attached = stack.enter_context(Program(command, environment(None)))
        actors = [work.actor_on(head), actor_class.options(max_restarts=1).remote(), actor_class.remote()]
        new_interpreter = {"env_vars": {"PYTHONPATH": "/elsewhere"}}
        calls = {
            "driver": task.remote("driver"),
            "task": work.on(head, submit, "task"),
            "actor": actors[0].call.remote(lambda: submit("actor")),
            "runtime_env": work.on(head, submit, "runtime_env", runtime_env=new_interpreter),
            "restarting actor": actors[1].hang.remote("restarting actor"),
        }
        doomed_call = actors[2].hang.remote("mortal actor")
        server = work.actor_on(node)
        port = ray.get(server.call.remote(listen_in_a_worker), timeout=60)
        users_link = stack.enter_context(socket.create_connection((node.host, port)))
        flags = lab.path_on(node.host, "/tmp")
        wait_for(lambda: len(list(flags.glob("hanging *"))) == len(calls) + 2, 120)
        for flag in flags.glob("hanging *"):
            flag.unlink()

        with lab.unplugged(node.host):
            cut_at = time.monotonic()

            def time_left_s():
                return max(0, cut_at + PROMISED_S - time.monotonic())

            names = {ref: name for name, ref in calls.items()} | {doomed_call: "mortal actor"}
            while names:
                ready, _ = ray.wait(list(names), timeout=time_left_s())
                assert ready, f"still waiting after {PROMISED_S} s: {list(names.values())}"
                print(f"{names.pop(ready[0])}: {time.monotonic() - cut_at:.1f} s")
            hosts = {attached.expect("retried on", time_left_s()), *ray.get(list(calls.values()))}
            print(f"attached driver: {time.monotonic() - cut_at:.1f} s at most")
            assert hosts <= {head.host, "driver"}
            with pytest.raises(ray.exceptions.ActorDiedError):
                ray.get(doomed_call)
            assert work.count(actors[0]) == 2
            with pytest.raises(BlockingIOError):  # it is still open
                users_link.recv(1, socket.MSG_DONTWAIT)
            assert attached.wait() == 0
    lab.run_on(node.host, "zoo-cluster", "sweep")


@pytest.mark.slow
def test_a_firewall_that_resets_the_gcs_connection_to_a_raylet_costs_no_node(start):
    ctx = start()
    head, node = work.members(ctx)
    actor = work.actor_on(node)
    raylet = ctx.status().membership.members[1].address

    def ports_of_gcs():
        lines = lab.run_on(head.host, "ss", "-Htnp", "state", "established", "dst", raylet).splitlines()
        return {line.split()[2].rpartition(":")[2] for line in lines if "gcs_server" in line}

    pause_s = 3 * _HEALTH_CHECK_PERIOD_S
    for _ in range(8):  # only some resets meet a check
        ports = ports_of_gcs()
        with lab.firewall(node.host, f"tcp sport {{ {', '.join(ports)} }} reject with tcp reset"):
            wait_for(lambda ports=ports: ports_of_gcs() - ports)
        # The task outlasts a few health checks. Two resets with no good check between them would count as a death.
        assert ray.get(work.on(node, lambda: time.sleep(pause_s) or os.uname().nodename), timeout=60) == node.host
    assert work.count(actor) == 2
    assert work.members(ctx)[1].restarts == 0
