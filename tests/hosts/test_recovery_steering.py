"""What a user steers: replacing and isolating nodes, hooks, and protection."""

import json
import time
from pathlib import Path

import pytest
import ray
from support import lab, wait_for, work
from support.flags import flag, no_flags  # noqa: F401

from zoo_cluster import ClusterError, membership

slow = pytest.mark.slow


@pytest.mark.parametrize("cores", [1, pytest.param(2, marks=slow)], ids=["with room", "without room"])
@pytest.mark.corner
def test_replace_lets_running_work_finish(start, cores):
    ctx = start(num_ray_nodes=2, ray_node_cpu_cores=cores)
    node = work.members(ctx)[1]

    def work_a_while():
        Path("/tmp/began").touch()
        time.sleep(3)
        return "finished"

    running = work.on(node, work_a_while, num_cpus=1, max_retries=0)
    wait_for(flag(node.host, "began").exists)
    with pytest.raises(ClusterError, match="force=True"):
        ctx.replace(0)
    ctx.replace(1)
    new = work.members(ctx)[1]
    assert ray.get(running) == "finished"
    assert work.on_every_node(ctx, lambda: membership().rank) == [0, 1]
    steps = [(event.node, event.state) for event in ctx.events()]
    assert (steps.index((new.id, "RUNNING")) < steps.index((node.id, "DRAINING"))) == (cores == 1)


@slow
def test_hooks_may_be_commands(start, tmp_path):
    saved, changed = tmp_path / "saved", tmp_path / "changed"
    hooks = {"on_save": f"cat >{saved}", "on_change": ["tee", str(changed)], "health_check": "test ! -e /tmp/sick"}
    ctx = start(**hooks, health_interval=0.1, health_grace=0, recovery="restart", max_restarts=1)
    node = work.members(ctx)[1]
    flag(node.host, "sick").touch()
    wait_for(lambda: "the command exited with status 1" in " ".join(work.messages(ctx, "node_state")))
    flag(node.host, "sick").unlink()
    new = work.await_successor(ctx, node)
    assert new.ray_node_id in wait_for(lambda: changed.exists() and changed.read_text())
    lab.process(new.host, new.agent_pid).kill()
    wait_for(lambda: ctx.status().state == "FAILED")
    assert json.loads(saved.read_text())["id"] == ctx.status().id


@slow
def test_the_head_is_replaced_by_force(start):
    ctx = start()
    head = work.members(ctx)[0]
    ctx.replace(0, force=True)
    assert work.members(ctx)[0].id != head.id
    ctx.wait_for_nodes(2, 60)
    assert sorted(work.on_every_node(ctx, work.hostname)) == lab.HOSTS


@slow
def test_isolate_moves_work_off_a_host_and_readmit_lets_it_back(start):
    ctx = start(num_ray_nodes=2, ray_node_cpu_cores=1)
    head, node = work.members(ctx)
    ctx.isolate(node.node_ip)
    assert work.await_successor(ctx, node).host == head.host
    ctx.scale("2:3")
    wait_for(lambda: len(ctx.status().nodes) == 3 and ctx.status().isolated == [node.host])
    ctx.readmit(node.host.upper())
    assert ctx.wait_for_nodes(3, 60).membership.hosts == [head.host, head.host, node.host]


@slow
def test_check_nodes_tests_each_node_and_names_the_one_with_a_slow_network(start):
    ctx = start()
    node = work.members(ctx)[1]
    lab.run_on(
        node.host,
        "tc",
        "qdisc",
        "add",
        "dev",
        "eth0",
        "root",
        "tbf",
        "rate",
        "200mbit",
        "burst",
        "256k",
        "latency",
        "50ms",
    )
    try:
        report = ctx.check_nodes()
    finally:
        lab.run_on(node.host, "tc", "qdisc", "del", "dev", "eth0", "root")
    assert all(row[test] > 0 for row in report["nodes"].values() for test in ("cpu", "memory", "disk", "network"))
    assert [rank for rank, found in report["outliers"].items() if "network" in str(found)] == [1]


@slow
def test_bootstrap_failures_protect_the_cluster_until_resume(start):
    ctx = start(
        num_ray_nodes=1,
        ray_node_cpu_cores=1,
        pre_hook="echo checking; test ! -e /tmp/broken",
        protected_failure_count=3,
    )
    actor = work.actor_on(work.members(ctx)[0])
    for host in lab.HOSTS:
        flag(host, "broken").touch()
    ctx.scale("1:2")
    wait_for(lambda: ctx.status().state == "PROTECTED")
    assert "pre_hook failed" in ctx.status().reason
    assert "checking" in ctx.logs(1)
    assert work.count(actor) == 2
    for host in lab.HOSTS:
        flag(host, "broken").unlink()
    assert len(work.messages(ctx, "bootstrap_failure")) == 3
    ctx.resume()
    ctx.wait_for_nodes(2, 60)
