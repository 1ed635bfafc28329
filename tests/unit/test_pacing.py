"""An idle controller does little, and is no slower to notice trouble for that. In simulated time."""

from dataclasses import replace

import pytest
from support.simulation import World, running

from zoo_cluster.wire.messages.agent import AgentReport, Heartbeat, Reporter, StartStep
from zoo_cluster.wire.parsers import Range
from zoo_cluster.wire.reports import AgentInfo, HealthResult, NodeReport, Usage


def test_an_agent_sends_a_report_only_when_more_than_its_figures_has_changed():
    usage = Usage(pids=[1], load=0.1, used_memory=5)
    report = NodeReport(1, usage=usage)
    reporter = Reporter()
    reporter.hello("node", AgentInfo("ip"), report)
    assert reporter.update(replace(report, usage=replace(usage, load=3, used_memory=7)), []) == Heartbeat(3, 7)
    assert isinstance(reporter.update(report, [StartStep("imports", 0)]), AgentReport)
    changes = [{"usage": replace(usage, pids=[1, 2])}, {"usage": replace(usage, frozen_s=1)}, {"failure": "it died"}]
    for change in changes:
        changed = replace(report, **change)
        assert reporter.update(changed, []) == AgentReport(changed)
        assert reporter.update(changed, []) == Heartbeat(0.1, 5)


def test_the_status_follows_the_figures_of_heartbeats_without_a_pass():
    world = running()
    while world.core.pass_is_due:
        world.step()
    world.observe.agent_beat(world.node(1).id, Heartbeat(2.5, 123), 1000)
    status = world.query.snapshot(str).nodes[1]
    assert (status.load[-1], status.used_memory) == ([1000, 2.5], 123)
    assert not world.core.pass_is_due


def test_polls_and_reports_follow_the_present_size_and_an_idle_pass_only_follows_a_poll():
    world = running(500, num_ray_nodes=3, ray_node_cpu_cores=1)

    def pace():
        polls, passes = world.ray.polls, world.passes
        world.run(9)
        polls = world.ray.polls - polls
        assert world.passes - passes <= polls
        return polls, {agent.report_interval_s for agent in world.agents.values()}

    assert pace() == (9, {1})
    world.command.scale(Range(500, 500))
    assert len(world.run(12).ranks()) == 500
    assert pace() == (4, {2})
    world.command.scale(Range(3, 3))
    world.run(8)
    assert pace() == (9, {1})


@pytest.mark.parametrize("nodes", [3, 120])
def test_a_silent_agent_is_found_in_time_although_nothing_else_happens(nodes):
    world = running(nodes, lease_ttl=10)
    world.ray.answer = lambda call: None  # so that no poll brings a pass
    world.run(3)
    node = world.node(1)
    world.cut_off(node, 80)
    heard_at = node.agent.heard_at
    assert world.run(heard_at + 4.25 - world.now).node(1).state == "SUSPECT"
    assert world.run(5.75).node(1).state == "SUSPECT"
    world.step()
    assert node.state == "LOST"


def test_deadlines_are_met_although_nothing_else_happens():
    world = running(health_grace=20, elastic_timeout=15, max_restarts=0)
    world.ray.answer = lambda call: None
    node = world.node(1)
    world.broken_hosts.add(node.host)
    world.tell(world.agents[node.id], health=HealthResult(failures_in_a_row=3, error="no"))
    assert world.run(node.run.up_since + 19.75 - world.now).node(1) is node
    world.step()
    assert node.state == "STOPPING"
    assert not world.run(14.75).query.is_ending
    assert "elastic_timeout" in world.run(2).fleet.reason


def test_the_time_of_a_quiet_pause_does_not_count_against_a_replacement():
    world = World(recovery="reschedule").run(10)
    world.spark.lose_executor(world.node(1).executor)
    world.run(3).command.pause()
    world.ray.answer = lambda call: None
    world.run(100).command.resume()
    assert not world.run(1).query.is_ending
