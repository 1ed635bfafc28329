"""Ray's GCS: when to poll it, when to give it orders, and how it is started again.

The agent on the driver's host makes the calls, so that the controller cannot hang on a dead head. After a failed poll
the head's agent takes its turn, in case the fault is the caller's. Autoscaling and auto_stop need fresh answers, so
when neither gets one for BLIND_AFTER_S, the status, an event and the drivers' output say that.

A GCS with a store on the head's disk can be started again while all other raylets run on. To restart the GCS alone,
the controller raises `gcs_attempt` in the head's DesiredState. If the head's raylet must restart too, its next epoch
has `resume_gcs`, and starts on the old store and ports, which is Ray's own way to replace a head's raylet.

While the GCS is down, Ray is started on no other node, and no failure of Ray on another node is acted on. A new GCS is
not polled until it has warmed up, because it would report idle nodes and no demand. Its store has the membership, but
neither drains nor request_resources(), so those are sent again. Clients keep their Ray sessions.
"""

import math
from dataclasses import dataclass
from typing import cast

from ...wire.calls import refuse
from ...wire.events import EventKind
from ...wire.messages.agent import (
    EndRayNodes,
    GcsRequest,
    PollGcs,
    PublishMembership,
    RestoreRequest,
    TellDrivers,
    WithdrawRequest,
)
from ...wire.messages.client import GcsRestarted
from ...wire.reports import GcsState
from ...wire.settings import Settings
from ...wire.specs import DrainMode
from ...wire.states import ClusterState, NodeState
from . import demand, health, hosts
from .effects import CallAgent
from .fleet import Fleet, GcsPhase
from .health import Fault, FaultKind
from .node import SERVING, Node
from .store import Action, Clock, ClusterStore

# An answer lists every node, so an interval in proportion to their number keeps the cost of polls level.
POLL_INTERVAL_PER_NODE_S = 0.004
MIN_POLL_INTERVAL_S = 0.9
MAX_POLL_INTERVAL_S = 10.0
ANSWER_IS_FRESH_S = 5.0
PUBLISH_RETRY_S = 0.5
BLIND_AFTER_S = 15.0  # longer than two timeouts of a call, so that both callers have had a turn
MAX_ERROR_CHARS = 500

MAX_ATTEMPTS = 10  # in one outage
MAX_OUTAGE_S = 60.0  # raylets end by themselves a little later
WARM_UP_S = 3.0  # raylets reconnect after two seconds, and only then does a new GCS learn of their load


# The restart.


@dataclass
class Outage:
    """The latest time that the GCS was not steady. It is over when `Fleet.gcs` says so."""

    since: float = 0
    attempts: int = 0
    back_at: float = -math.inf  # when a GCS last came back
    request_is_lost: bool = False  # the new GCS has not been told of request_resources() yet


def can_keep_state(head: Node, fleet: Fleet, settings: Settings, clock: Clock) -> bool:
    """Returns whether one more attempt may be made to go on from the store."""
    if not health.can_restart_gcs(head, settings):
        return False
    return fleet.gcs.is_steady or (fleet.topic(Outage).attempts < MAX_ATTEMPTS and not _is_overdue(fleet, clock))


def overdue_fault(fleet: Fleet, clock: Clock) -> Fault | None:
    """Returns the fault of a head that reports none, although its GCS does not come back."""
    if fleet.gcs.is_down and _is_overdue(fleet, clock):
        return Fault(FaultKind.GCS, f"its GCS was not back within {MAX_OUTAGE_S:g} s")
    return None


def _is_overdue(fleet: Fleet, clock: Clock) -> bool:
    return clock.has_reached(fleet.topic(Outage).since + MAX_OUTAGE_S)


def was_down_during_start(node: Node, fleet: Fleet) -> bool:
    """Returns whether a failed start of Ray may be the GCS's fault."""
    return node.state is NodeState.STARTING and node.since < fleet.topic(Outage).back_at


def keep_state(store: ClusterStore, head: Node, reason: str) -> None:
    """Counts an attempt, and has the head's next start go on from the store."""
    assert head.ray
    gcs = store.fleet.gcs
    outage = store.fleet.topic(Outage)
    if gcs.is_steady:
        outage.since = store.now
        outage.attempts = 0
        gcs.kept_address = head.ray.gcs_address
    outage.attempts += 1
    gcs.phase = GcsPhase.DOWN
    gcs.fresh_until = 0
    store.blame(head, reason)
    store.log(EventKind.GCS, f"the GCS is started again from its store: {head.label}: {reason}", head)


def restart(store: ClusterStore, head: Node, reason: str) -> None:
    """Starts the GCS again, and touches no raylet."""
    keep_state(store, head, reason)
    head.run.gcs_attempt += 1
    store.send_desired_state(head)


def follow_restart(fleet: Fleet, settings: Settings, clock: Clock) -> list[Action]:
    """Ends an outage once a new GCS has lived through its warm-up. This also runs while paused."""
    if fleet.gcs.is_steady or fleet.head is None or not _is_up(fleet.head):
        return []
    if fleet.gcs.is_down:
        return [_begin_warm_up]
    if clock.has_reached(fleet.topic(Outage).back_at + WARM_UP_S):
        return [_end_warm_up]
    return []


def _is_up(head: Node) -> bool:
    if head.state not in SERVING or head.run.failure:
        return False
    return not head.run.awaits_gcs and head.run.gcs_failure is None


def _begin_warm_up(store: ClusterStore) -> None:
    fleet = store.fleet
    outage = fleet.topic(Outage)
    outage.back_at = store.now
    fleet.gcs.phase = GcsPhase.WARMING_UP
    store.log(EventKind.GCS, f"the GCS is back after {store.now - outage.since:.1f} s", fleet.head)
    store.notify(GcsRestarted())
    for node in fleet.nodes.values():
        if node.state is NodeState.DRAINING and node.drain.mode is DrainMode.FORCE:
            node.drain.attempt += 1
            store.send_desired_state(node)


def _end_warm_up(store: ClusterStore) -> None:
    fleet = store.fleet
    fleet.gcs.phase = GcsPhase.STEADY
    fleet.gcs.kept_address = None
    fleet.gcs.busy_at = store.now  # nobody has seen what ran meanwhile
    fleet.topic(Outage).request_is_lost = bool(demand.requested(fleet))


def forget_state(fleet: Fleet) -> None:
    """The head is lost with its store, so nothing that its GCS knew holds any more."""
    gcs = fleet.gcs
    gcs.phase = GcsPhase.STEADY
    gcs.kept_address = None
    gcs.state = None
    gcs.orphans.clear()
    fleet.topic(demand.RayWork).request = None
    fleet.topic(Outage).request_is_lost = False


# Polls and orders.


class GcsCalls:
    """Makes the calls that are due, and takes in their results. At most one call of each type is under way."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store
        self._fleet = store.fleet
        self._outage = store.fleet.topic(Outage)
        self._work = store.fleet.topic(demand.RayWork)
        self._under_way: set[type] = set()
        self._poll_began_at = -math.inf
        self._restoring_began_at = 0.0
        self._publish_not_before = 0.0
        self._polls_by_head = False
        self._polls_fail_since: float | None = None
        self.next_poll_at = math.inf  # when to call `make_due_calls` again. Sending a poll needs no pass

    def make_due_calls(self) -> None:
        fleet = self._fleet
        self.next_poll_at = math.inf
        driver = fleet.driver
        if driver is None or driver.state is not NodeState.RUNNING or fleet.gcs.is_down or fleet.is_ending:
            return
        if self._should_publish():
            block_stores = [node.ray.block_store_address for node in fleet.nodes.values() if node.ray]
            self._call(driver, PublishMembership(fleet.membership.current, block_stores))
        # A poll that overtook a withdrawal would take the old request for a new one.
        if self._under_way & {PollGcs, WithdrawRequest, RestoreRequest} or not fleet.gcs.is_steady:
            return
        interval_s = min(max(MIN_POLL_INTERVAL_S, POLL_INTERVAL_PER_NODE_S * len(fleet.nodes)), MAX_POLL_INTERVAL_S)
        if self._store.now < self._poll_began_at + interval_s:
            self.next_poll_at = self._poll_began_at + interval_s
        elif self._outage.request_is_lost:
            self._restoring_began_at = self._store.now
            self._call(driver, RestoreRequest(demand.requested(fleet)))
        else:
            self._poll_began_at = self._store.now
            caller = (self._running_head() or driver) if self._polls_by_head else driver
            self._call(caller, PollGcs(asks_drivers=self._store.settings.auto_stop is not None))

    def _should_publish(self) -> bool:
        """Returns whether tasks would read an old membership, and a new one is worth sending now."""
        fleet = self._fleet
        if fleet.membership.is_published or PublishMembership in self._under_way:
            return False
        # The membership is sent whole. In a large start it changes in every pass, and nobody reads it yet.
        is_large_start = fleet.state is ClusterState.STARTING and len(fleet.nodes) > health.LARGE_CLUSTER_NODES
        if is_large_start and fleet.below_min(fleet.serving()):
            return False
        return self._store.clock.has_reached(self._publish_not_before)

    def call_ended(self, call: CallAgent, result: object, error: str | None) -> None:
        self._under_way.discard(type(call.request))
        self._store.request_pass()
        match call.request:
            case PollGcs():
                if error is None:
                    self._poll_succeeded(call, cast(GcsState, result))
                else:
                    self._poll_failed(call, error)
            case PublishMembership(membership):
                if error is None:
                    self._fleet.membership.published_version = membership.version
                else:
                    self._publish_not_before = self._store.now + PUBLISH_RETRY_S
            case EndRayNodes(ray_node_ids):
                if error is not None:
                    self._ending_orphans_failed(ray_node_ids, error)
            case TellDrivers(messages):
                if error is None:
                    del self._store.untold[: len(messages)]
            case WithdrawRequest():
                if error is None:
                    self._request_withdrawn()
            case RestoreRequest():
                self._restoring_ended(error)
            case _:
                refuse(call.request)

    def _call(self, node: Node, request: GcsRequest) -> None:
        self._under_way.add(type(request))
        self._store.emit(CallAgent(node.id, node.run.epoch, request))

    def _restoring_ended(self, error: str | None) -> None:
        """It is tried once, because no poll is made until then."""
        if self._has_gcs_changed_since(self._restoring_began_at):
            return
        self._outage.request_is_lost = False
        if error is not None:
            self._store.log(EventKind.WARNING, f"the new GCS was not told what request_resources() asked for: {error}")

    def _has_gcs_changed_since(self, time: float) -> bool:
        return not self._fleet.gcs.is_steady or self._outage.back_at >= time

    def _running_head(self) -> Node | None:
        head = self._fleet.head
        return head if head and head.state is NodeState.RUNNING else None

    def _poll_failed(self, call: CallAgent, error: str) -> None:
        """Passes the next poll to the other caller, and warns once both have failed for long."""
        store = self._store
        gcs = self._fleet.gcs
        if self._running_head() is None or self._has_gcs_changed_since(self._poll_began_at):
            self._polls_fail_since = None  # the cause is known, and is being repaired
            return
        self._polls_by_head = not self._polls_by_head
        if self._polls_fail_since is None:
            self._polls_fail_since = store.now
        if gcs.blindness is None and store.now - self._polls_fail_since >= BLIND_AFTER_S:
            gcs.blindness = (
                f"every poll of the GCS fails, so autoscale and auto_stop cannot act: {error[:MAX_ERROR_CHARS]}"
            )
            store.log(EventKind.WARNING, gcs.blindness)
            store.untold.append(gcs.blindness)
        if caller := self._fleet.nodes.get(call.node_id):
            self._tell_drivers(caller)

    def _end_blindness(self) -> None:
        gcs = self._fleet.gcs
        self._polls_fail_since = None
        if gcs.blindness is not None:
            gcs.blindness = None
            gcs.busy_at = self._store.now  # nobody has seen what ran meanwhile
            self._store.log(EventKind.GCS, "the GCS answers polls again")

    def _poll_succeeded(self, call: CallAgent, state: GcsState) -> None:
        node = self._fleet.nodes.get(call.node_id)
        if node is None or node.run.epoch != call.epoch or node.state is not NodeState.RUNNING:
            return  # the answer may be from a GCS that is gone
        if self._has_gcs_changed_since(self._poll_began_at):
            return  # a new GCS knows of no load and no request yet
        self._end_blindness()
        now = self._store.now
        gcs = self._fleet.gcs
        if gcs.state is None or self._fleet.state is ClusterState.STARTING or demand.is_busy(state):
            gcs.busy_at = now
        # Short tasks fall between two polls, but they reset their node's idle time.
        for in_ray in state.nodes.values():
            if in_ray.idle_s:
                gcs.busy_at = max(gcs.busy_at, now - in_ray.idle_s)
        earlier = gcs.state
        gcs.state = state
        gcs.seen_at = now
        gcs.fresh_until = now + ANSWER_IS_FRESH_S
        demand.follow_poll(self._store, earlier, state)
        self._end_orphans(node, state)
        self._withdraw_lapsed_request(node)
        if earlier and earlier.jobs:  # a driver listens only a moment after its job has begun
            self._tell_drivers(node)

    def _withdraw_lapsed_request(self, caller: Node) -> None:
        """Clears it in the GCS, where a later job's equal request could otherwise not be told from it."""
        request = self._work.request
        if request and request.has_lapsed and WithdrawRequest not in self._under_way:
            self._call(caller, WithdrawRequest(request.bundles))

    def _request_withdrawn(self) -> None:
        if self._work.request and self._work.request.has_lapsed:
            self._work.request = None
            message = "request_resources() has lapsed: a job that could have called it has ended"
            self._store.log(EventKind.SCALE, message)

    def _tell_drivers(self, caller: Node) -> None:
        if self._store.untold and TellDrivers not in self._under_way:
            self._call(caller, TellDrivers(list(self._store.untold)))

    def _end_orphans(self, caller: Node, state: GcsState) -> None:
        """Ends the raylets of lost nodes. It tries after every poll, until the GCS itself says that they are gone."""
        orphans = self._fleet.gcs.orphans
        living = []
        for ray_node_id, orphan in list(orphans.items()):
            in_ray = state.nodes.get(ray_node_id)
            if in_ray is not None and not in_ray.dead:
                living.append(ray_node_id)
            elif orphan.since <= self._poll_began_at:  # an earlier poll may not have known the node yet
                del orphans[ray_node_id]
                if orphan.ip:
                    hosts.note_dead_address(self._store, orphan.ip)
        if not living or EndRayNodes in self._under_way:
            return
        new = [orphans[ray_node_id] for ray_node_id in living if not orphans[ray_node_id].announced]
        for orphan in new:
            orphan.announced = True
        if new:
            self._store.log(EventKind.ORPHAN, f"Ray still has {len(new)} nodes that were declared lost. They are ended")
        self._call(caller, EndRayNodes(living))

    def _ending_orphans_failed(self, ray_node_ids: list[str], error: str) -> None:
        orphans = self._fleet.gcs.orphans
        remaining = [orphans[ray_node_id] for ray_node_id in ray_node_ids if ray_node_id in orphans]
        if any(orphan.last_error != error for orphan in remaining):
            message = f"{len(remaining)} lost nodes could not be ended, and are tried again: {error}"
            self._store.log(EventKind.WARNING, message)
        for orphan in remaining:
            orphan.last_error = error
