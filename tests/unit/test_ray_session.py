"""How the driver's Ray session follows the controller. Ray and the controller are fakes that record what they get."""

import threading

import pytest
from support import wait_for

from zoo_cluster import ClusterError, HeadLostError
from zoo_cluster.driver.ray_session import RaySession
from zoo_cluster.wire.messages import client as api
from zoo_cluster.wire.views import RayletAddress


def raylet(generation):
    return RayletAddress("node", generation, f"head:{generation}", "ip", "/tmp", "ray-id")


class World:
    def __init__(self):
        self.steps = []
        self.requests = []
        self.connected_to = None
        self.connect_error = None
        self.connect_hangs = False
        self.current_generation = None
        self.session = RaySession(self, self)
        self.session.start()

    def offer(self, generation):
        self.current_generation = generation
        self.session.raylet_ready(raylet(generation))

    def connected(self, generation):
        self.offer(generation)
        assert self.session.await_generation(generation, 30)
        return self

    def sent(self, kind):
        return [request for request in self.requests if isinstance(request, kind)]

    def request(self, request):
        self.requests.append(request)
        if isinstance(request, api.SetHold):
            if request.hold.generation != self.current_generation:
                raise ClusterError("not the current one")
            self.steps.append("hold")
        if isinstance(request, api.ReleaseHold):
            self.steps.append("release")

    def set_up(self, before_call):
        self.ray_call = before_call

    def import_ahead(self):
        pass

    def tear_down(self, reason, owner):
        self.steps.append("tear down")

    def is_connected(self):
        return self.connected_to is not None

    def is_connected_to(self, address):
        return self.connected_to == address.gcs_address

    def is_connecting_thread(self):
        return False

    def connect(self, address, is_obsolete, reason):
        self.steps.append("connect")
        if self.connect_hangs:
            wait_for(is_obsolete)
            raise ConnectionError("its node went away meanwhile")
        if self.connect_error:
            raise self.connect_error
        self.connected_to = address.gcs_address
        return {"gcs_address": address.gcs_address}

    def await_last_prints(self, request_flush):
        pass

    def advertise(self, address):
        self.advertised = address.gcs_address

    def unblock_calls(self, error, timeout_s, spared_thread):
        self.steps.append(f"unblock with {type(error()).__name__}")

    def disconnect(self, spared_thread):
        self.steps.append("disconnect")
        self.spared_thread = spared_thread
        self.connected_to = None


@pytest.fixture
def world():
    world = World()
    yield world
    world.session.close()
    assert world.session.join(30)


def test_it_holds_the_raylet_from_before_connecting_until_after_disconnecting(world):
    world.connected(1).ray_call()
    world.session.raylet_lost("the GCS died")
    with pytest.raises(HeadLostError, match="the GCS died"):
        world.ray_call()
    wait_for(lambda: "release" in world.steps)
    assert world.steps == ["hold", "connect", "hold", "unblock with HeadLostError", "disconnect", "release"]
    world.connected(2).ray_call()
    assert world.session.address_info == {"gcs_address": "head:2"}


def test_a_connect_whose_raylet_is_lost_is_given_up_and_blamed_on_nobody(world):
    world.connect_hangs = True
    world.offer(1)
    wait_for(lambda: "connect" in world.steps)
    with pytest.raises(ClusterError, match="still starting"):
        world.ray_call()
    world.session.raylet_lost("the GCS died")
    wait_for(lambda: "release" in world.steps)
    world.connect_hangs = False
    world.connected(2)
    assert not world.sent((api.Stop, api.ReportRayletFailure))


def test_a_raylet_that_was_lost_before_the_hold_is_not_connected_to(world):
    world.session.raylet_ready(raylet(1))
    wait_for(lambda: world.sent(api.SetHold))
    world.connected(2)
    assert world.steps.count("connect") == 1


def test_a_first_connect_that_fails_ends_the_cluster(world):
    world.connect_error = TypeError("no such keyword")
    world.offer(1)
    (stop,) = wait_for(lambda: world.sent(api.Stop))
    assert stop == api.Stop("The driver cannot connect to Ray: TypeError: no such keyword", failed=True)


def test_a_later_connect_that_fails_costs_only_the_raylet(world):
    world.connected(1).session.raylet_lost("the GCS died")
    world.connect_error = ConnectionError("refused")
    world.offer(2)
    assert wait_for(lambda: world.sent(api.ReportRayletFailure)) == [
        api.ReportRayletFailure(2, "ConnectionError: refused")
    ]
    assert not world.sent(api.Stop)


def test_a_call_after_the_users_own_shutdown_connects_again(world):
    world.connected(1).connected_to = None
    world.ray_call()
    assert world.connected_to == "head:1"


def test_a_session_that_was_handed_over_only_advertises_the_next_head(world):
    world.connected(1).session.hand_over()
    assert (world.connected_to, "release" in world.steps) == (None, False)
    world.session.raylet_lost("the GCS died")
    world.connected(2)
    assert (world.connected_to, world.advertised) == (None, "head:2")


def test_after_the_end_calls_tell_why_unless_the_user_has_connected_elsewhere(world):
    world.connected(1).session.spare_current_thread()
    world.session.end("The cluster has stopped: it was idle.", awaits_last_prints=True)
    wait_for(lambda: "release" in world.steps)
    assert world.spared_thread == threading.get_ident()
    assert not world.session.await_generation(2, 600)
    with pytest.raises(ClusterError, match="has stopped: it was idle"):
        world.ray_call()
    world.connected_to = "somewhere:else"
    world.ray_call()
