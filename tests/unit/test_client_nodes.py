"""The nodes that attached clients bring, in simulated time. No trouble of theirs may reach the cluster."""

from unittest import mock

import pytest
from ray.core.generated.gcs_pb2 import JobTableData
from support.simulation import World

from zoo_cluster.controller.core.effects import NotifyClients
from zoo_cluster.node.ray.gcs import Gcs
from zoo_cluster.wire.errors import ClusterError
from zoo_cluster.wire.messages.client import RayletLost, RayletReady
from zoo_cluster.wire.specs import NodeSpec
from zoo_cluster.wire.views import Hold, HoldKind


class TeamWorld(World):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.told = {}  # by client node
        self.run(10)

    def attach(self, host="laptop"):
        node_id = self.command.add_client_node(host, 7)
        self.told[node_id] = []
        node = self.fleet.client_nodes[node_id]
        self._spawn(NodeSpec(node_id, 0, 1, on_driver=True), host, None)
        self.run(3)
        return node

    def hold(self, node):
        self.command.set_hold(Hold(node.id, HoldKind.RAYLET, (node.id,), node.raylet.generation, 2))

    def news(self, node):
        return [type(notice) for notice in self.told[node.id]]

    def was_undisturbed(self):
        return self.said("cluster_state") == ["the cluster is RUNNING"] and self.fleet.raylet.generation == 1

    def _carry_out(self, effect):
        if isinstance(effect, NotifyClients) and effect.client_node_id:
            self.told[effect.client_node_id].append(effect.notice)
        else:
            super()._carry_out(effect)


@pytest.fixture
def world():
    return TeamWorld()


def test_several_join_without_a_rank_and_leave(world):
    one, other = world.attach(), world.attach()
    assert [world.told[node.id][0].raylet.node_id for node in (one, other)] == [one.id, other.id]
    snapshot = world.query.snapshot(str)
    assert [node.role for node in snapshot.nodes[-3:]] == ["driver", "client", "client"]
    assert snapshot.membership.size == 3
    world.hold(one)
    world.command.remove_client_node(one.id)
    world.run(4)
    assert (one.state, other.state) == ("STOPPED", "RUNNING")
    assert one.id not in world.agents and one.id not in world.fleet.holds
    assert world.was_undisturbed()


@pytest.mark.parametrize(
    ("fault", "state", "news"),
    [
        ("raylet", "RUNNING", [RayletReady, RayletLost, RayletReady]),
        ("agent", "LOST", [RayletReady, RayletLost]),
        (8, "RUNNING", [RayletReady]),
        (80, "LOST", [RayletReady, RayletLost]),
    ],
)
def test_a_fault_concerns_only_its_client(world, fault, state, news):
    node = world.attach()
    if isinstance(fault, int):
        world.cut_off(node, fault)
    else:
        world.inflict(fault, node)
    world.run(130)
    assert (node.state, world.news(node)) == (state, news)
    assert world.was_undisturbed()


def test_a_raylet_that_keeps_dying_is_given_up(world):
    node = world.attach()
    for _ in range(world.settings.max_restarts + 1):
        assert world.inflict("raylet", node)
        world.run(3)
    assert node.state == "STOPPED"
    assert "SIGKILL" in world.told[node.id][-1].reason


@pytest.mark.parametrize(("hosts", "why"), [("broken_hosts", "not installed"), ("unreachable_hosts", "cannot reach")])
def test_failed_starts_say_why_and_do_not_protect_the_cluster(world, hosts, why):
    getattr(world, hosts).add("laptop")
    for _ in range(world.settings.protected_failure_count + 1):
        node = world.attach()
        assert why in world.told[node.id][-1].reason
    assert not world.fleet.client_nodes
    assert world.was_undisturbed()


def test_a_stuck_client_holds_up_only_its_own_node_after_a_lost_head(world):
    stuck, quick = world.attach(), world.attach()
    world.hold(stuck)
    world.inflict("agent", world.fleet.head)
    world.run(200)
    assert world.query.state == "RUNNING"
    assert world.news(quick) == [RayletReady, RayletLost, RayletReady]
    assert stuck.state == "RESTARTING" and world.agents[stuck.id].raylet_lives
    world.command.release_hold(stuck.id)
    world.run(3)
    assert world.told[stuck.id][-1].raylet.gcs_address == world.fleet.head.ray.gcs_address


def test_a_stuck_client_on_the_drivers_raylet_is_waited_for_only_briefly(world):
    world.command.set_hold(Hold("stuck", HoldKind.RAYLET, (), 1, leave_timeout_s=15))
    world.inflict("agent", world.fleet.head)
    assert not world.run(12).query.progress().is_ready
    assert world.run(12).query.progress().is_ready


def test_a_paused_cluster_takes_clients_and_tells_them_of_a_dead_head(world):
    world.command.pause()
    node = world.attach()
    world.inflict("agent", world.fleet.head)
    world.run(5)
    assert world.news(node) == [RayletReady, RayletLost]
    world.command.resume()
    assert world.run(30).news(node) == [RayletReady, RayletLost, RayletReady]


def test_the_stop_ends_them_and_takes_no_more(world):
    node = world.attach()
    world.command.add_client_node("slow", 8)
    world.command.stop("enough")
    with pytest.raises(ClusterError, match="enough"):
        world.command.add_client_node("late", 9)
    world.run(1).command.retire_nodes()
    world.run(1)
    assert node.state == "STOPPED" and not world.query.has_nodes()


def test_a_node_signs_off_only_when_the_gcs_has_stored_the_end_of_its_job():
    def jobs(is_dead):
        own = JobTableData(driver_address={"node_id": b"\x01"}, is_dead=is_dead)
        return {1: own, 2: JobTableData(driver_address={"node_id": b"\x02"})}

    with mock.patch("ray._raylet.GcsClient") as client:
        client().get_all_job_info.side_effect = [jobs(False), jobs(False), jobs(True)]
        Gcs("nowhere:1").end_nodes(["01"])
    assert [call[0] for call in client().method_calls] == ["get_all_job_info"] * 3 + ["drain_nodes"]
