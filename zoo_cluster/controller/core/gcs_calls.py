"""Decides when to poll the GCS and when to give it orders, and takes in the results.

The agent on the driver's host makes the calls, so that no thread of the user's process can hang on a dead head.
After a failed poll the head's agent takes its turn, in case the fault is the caller's. Autoscaling and auto_stop need
fresh answers, so when neither gets one for BLIND_AFTER_S, the status, an event and the drivers' output say that.
"""

from typing import Any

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
from ...wire.reports import GcsState
from ...wire.states import ClusterState, NodeState
from . import demand, new_nodes
from .effects import CallAgent
from .infeasible_work import InfeasibleWork
from .node import Node
from .store import LARGE_CLUSTER_NODES, ClusterStore

POLL_INTERVAL_S = 0.9
LARGE_CLUSTER_POLL_INTERVAL_S = 2.9
PUBLISH_RETRY_S = 0.5
BLIND_AFTER_S = 15.0  # longer than two timeouts of a call, so that both callers have had a turn
MAX_ERROR_CHARS = 500


class GcsCalls:
    """Has at most one call of each type under way."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store
        self._fleet = store.fleet
        self._under_way: set[type] = set()
        self._infeasible_work = InfeasibleWork(store)
        self._poll_began_at = 0.0
        self._restoring_began_at = 0.0
        self._poll_not_before = 0.0
        self._publish_not_before = 0.0
        self._polls_by_head = False
        self._polls_fail_since: float | None = None

    def make_due_calls(self) -> None:
        driver = self._fleet.driver
        if driver is None or driver.state is not NodeState.RUNNING or self._fleet.gcs.is_down:
            return
        now = self._store.now
        may_publish = PublishMembership not in self._under_way and now >= self._publish_not_before
        if may_publish and not self._fleet.membership.is_published:
            self._publish(driver)
        # A poll that overtook a withdrawal would take the old request for a new one.
        must_wait = self._under_way & {PollGcs, WithdrawRequest, RestoreRequest}
        if must_wait or now < self._poll_not_before or self._fleet.gcs.outage:
            return
        if self._fleet.gcs.request_is_lost:
            self._restore_request(driver)
        else:
            self._poll((self._running_head() or driver) if self._polls_by_head else driver)

    def call_ended(self, call: CallAgent, result: Any, error: str | None) -> None:
        self._under_way.discard(type(call.request))
        match call.request:
            case PollGcs():
                if error is None:
                    self._poll_succeeded(call, result)
                else:
                    self._poll_failed(call, error)
            case PublishMembership(membership):
                self._publish_ended(membership.version, error)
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

    def _publish(self, driver: Node) -> None:
        block_stores = [node.ray.block_store_address for node in self._fleet.nodes.values() if node.ray]
        self._call(driver, PublishMembership(self._fleet.membership.current, block_stores))

    def _publish_ended(self, version: int, error: str | None) -> None:
        if error is None:
            self._fleet.membership.published_version = version
            self._store.request_pass()
        else:
            self._publish_not_before = self._store.now + PUBLISH_RETRY_S

    def _restore_request(self, driver: Node) -> None:
        self._restoring_began_at = self._store.now
        self._call(driver, RestoreRequest(self._fleet.gcs.requested))

    def _restoring_ended(self, error: str | None) -> None:
        """It is tried once, because no poll is made until then."""
        if self._has_gcs_changed_since(self._restoring_began_at):
            return
        self._fleet.gcs.request_is_lost = False
        if error is not None:
            self._store.log(EventKind.WARNING, f"the new GCS was not told what request_resources() asked for: {error}")

    def _has_gcs_changed_since(self, time: float) -> bool:
        gcs = self._fleet.gcs
        return gcs.outage is not None or (gcs.restarted_at is not None and gcs.restarted_at >= time)

    def _poll(self, caller: Node) -> None:
        is_large = len(self._fleet.nodes) > LARGE_CLUSTER_NODES
        interval_s = LARGE_CLUSTER_POLL_INTERVAL_S if is_large else POLL_INTERVAL_S
        self._poll_began_at = self._store.now
        self._poll_not_before = self._store.now + interval_s
        self._call(caller, PollGcs())

    def _running_head(self) -> Node | None:
        head = self._fleet.head
        return head if head and head.state is NodeState.RUNNING else None

    def _poll_failed(self, call: CallAgent, error: str) -> None:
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
            store.request_pass()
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
        gcs.request = demand.follow_request(gcs.request, gcs.state, state)
        gcs.state = state
        gcs.seen_at = now
        gcs.last_seen = new_nodes.remember_nodes(self._fleet)
        self._end_orphans(node, state)
        self._withdraw_lapsed_request(node)
        self._store.untold += self._infeasible_work.report_new(state)
        self._tell_drivers(node)

    def _withdraw_lapsed_request(self, driver: Node) -> None:
        """Clears it in the GCS, where a later job's equal request could otherwise not be told from it."""
        request = self._fleet.gcs.request
        if request and request.has_lapsed and WithdrawRequest not in self._under_way:
            self._call(driver, WithdrawRequest(request.bundles))

    def _request_withdrawn(self) -> None:
        gcs = self._fleet.gcs
        if gcs.request and gcs.request.has_lapsed:
            gcs.request = None
            self._store.log(
                EventKind.SCALE, "request_resources() has lapsed: a job that could have called it has ended"
            )

    def _tell_drivers(self, driver: Node) -> None:
        if self._store.untold and TellDrivers not in self._under_way:
            self._call(driver, TellDrivers(list(self._store.untold)))

    def _end_orphans(self, driver: Node, state: GcsState) -> None:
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
                    self._fleet.lost_hosts.dead_since[orphan.ip] = self._store.now
        if not living or EndRayNodes in self._under_way:
            return
        new = [orphans[ray_node_id] for ray_node_id in living if not orphans[ray_node_id].announced]
        for orphan in new:
            orphan.announced = True
        if new:
            self._store.log(EventKind.ORPHAN, f"Ray still has {len(new)} nodes that were declared lost. They are ended")
        self._call(driver, EndRayNodes(living))

    def _ending_orphans_failed(self, ray_node_ids: list[str], error: str) -> None:
        orphans = self._fleet.gcs.orphans
        remaining = [orphans[ray_node_id] for ray_node_id in ray_node_ids if ray_node_id in orphans]
        if any(orphan.last_error != error for orphan in remaining):
            message = f"{len(remaining)} lost nodes could not be ended, and are tried again: {error}"
            self._store.log(EventKind.WARNING, message)
        for orphan in remaining:
            orphan.last_error = error
