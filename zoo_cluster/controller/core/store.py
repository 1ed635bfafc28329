"""The fleet with its clock, and the only code that changes a state. Like all of the core, it does no I/O."""

import itertools
import os

from ...wire.events import EventKind
from ...wire.messages.agent import SetDesiredState, StopAgent
from ...wire.messages.client import ClusterStopping, NodeEnded, Notice
from ...wire.settings import Settings
from ...wire.specs import DesiredState, DrainMode, DriverShare
from ...wire.states import CLUSTER_MOVES, NODE_MOVES, ClusterState, NodeState
from ...wire.views import HoldKind
from . import placement
from .effects import Effect, ForgetNode, KeepFailureLogs, LogEvent, NotifyClients, ReleaseTask, SendToAgent
from .fleet import ClientNode, Fleet, NodeGroup, Orphan
from .host_names import HostNames
from .node import SERVING, AgentState, Node

RUNS_RAY = (*SERVING, NodeState.STARTING, NodeState.DRAINING)
ENDED = (NodeState.STOPPED, NodeState.LOST)
LARGE_CLUSTER_NODES = 100
REPORT_INTERVAL_S = 1.0
LARGE_CLUSTER_REPORT_INTERVAL_S = 2.0
FIRST_BOOTSTRAP_BACKOFF_S = 0.25


class ClusterStore:
    """Keeps the facts, and queues the effects that each change of them has."""

    def __init__(self, settings: Settings, driver_host: str, driver_share: DriverShare) -> None:
        self.settings = settings
        self.driver_host = driver_host
        self.driver_share = driver_share
        self.fleet = Fleet(groups={name: NodeGroup(name, group) for name, group in settings.node_groups().items()})
        self.host_names = HostNames(self.fleet)
        self.now = 0.0
        self.pass_is_due = True  # something happened that should not wait for the next routine pass
        self.untold: list[str] = []  # what the drivers are yet to print
        self._told_once: set[str] = set()
        self._effects: list[Effect] = []
        self._id_prefix = os.urandom(3).hex()
        self._numbers = itertools.count()

    def next_number(self) -> int:
        return next(self._numbers)

    def new_id(self) -> str:
        return f"{self._id_prefix}-{self.next_number()}"

    def request_pass(self) -> None:
        self.pass_is_due = True

    # Effects.

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def take_effects(self) -> list[Effect]:
        effects = self._effects
        self._effects = []
        return effects

    def log(self, kind: EventKind, message: str, node: Node | None = None, host: str | None = None) -> None:
        view = node.view() if node else None
        self.emit(LogEvent(kind, message, view, host=host))

    def notify(self, notice: Notice) -> None:
        self.emit(NotifyClients(notice))

    def tell_drivers_once(self, message: str) -> None:
        if message not in self._told_once:
            self._told_once.add(message)
            self.untold.append(message)

    # The cluster.

    def move_cluster(self, state: ClusterState, reason: str = "") -> None:
        fleet = self.fleet
        fleet.reason = reason
        if state is fleet.state:
            return
        if state not in CLUSTER_MOVES[fleet.state]:
            raise RuntimeError(f"the cluster cannot go from {fleet.state} to {state}")
        fleet.state = state
        self.emit(LogEvent(EventKind.CLUSTER_STATE, _state_message("the cluster", state, reason), state=state.value))
        self.request_pass()

    def end(self, reason: str, *, failed: bool) -> None:
        """Begins the cluster's end. The first reason stands."""
        if self.fleet.is_ending:
            return
        self.fleet.ending.failed = failed
        self.fleet.ending.began_at = self.now
        self.move_cluster(ClusterState.STOPPING, reason)
        self.notify(ClusterStopping(reason, failed))

    def blame(self, node: Node, reason: str) -> None:
        """Notes the cause of the current trouble, unless an earlier one is known."""
        losses = self.fleet.losses
        if losses.first_cause is None:
            losses.first_cause = f"{node.label}: {reason}"

    def count_bootstrap_failure(self, cause: str, host: str | None, node: Node | None) -> None:
        failures = self.fleet.bootstrap_failures
        failures.in_a_row += 1
        failures.last_cause = cause
        failures.last_at = self.now
        failures.last_was_driver = node is not None and node is self.fleet.driver
        self.fleet.launches.not_before = self.now + placement.backoff_s(failures.in_a_row, FIRST_BOOTSTRAP_BACKOFF_S)
        self.log(EventKind.BOOTSTRAP_FAILURE, cause, node, host)

    # Nodes.

    def new_node(self, host: str, executor: str | None, cores: int) -> Node:
        """Returns a node that is not yet in the fleet."""
        return Node(self.new_id(), host, executor, cores, since=self.now, agent=AgentState(heard_at=self.now))

    def add_node(self, node: Node) -> None:
        if isinstance(node, ClientNode):
            self.fleet.client_nodes[node.id] = node
        else:
            self.fleet.nodes[node.id] = node
        self._announce(node, "")

    def move(self, node: Node, state: NodeState, reason: str = "") -> None:
        if state not in NODE_MOVES[node.state]:
            raise RuntimeError(f"{node.label} cannot go from {node.state} to {state}")
        node.state = state
        node.since = self.now
        self._announce(node, reason)
        if state in ENDED:
            self._forget(node)
        self.request_pass()

    def _announce(self, node: Node, reason: str) -> None:
        view = node.view()
        message = _state_message(node.label, node.state, reason)
        self.emit(LogEvent(EventKind.NODE_STATE, message, view, node.state.value))
        if node.run.failure or node.state is NodeState.LOST:
            self.emit(KeepFailureLogs(view))

    def _forget(self, node: Node) -> None:
        fleet = self.fleet
        if isinstance(node, ClientNode):
            del fleet.client_nodes[node.id]
            fleet.holds = {name: active for name, active in fleet.holds.items() if node.id not in active.node_ids}
        else:
            del fleet.nodes[node.id]
        view = node.view()
        self.emit(ForgetNode(view))
        self.notify(NodeEnded(view))
        while node.slots.holders:
            self.release_task(node.slots.holders.pop())

    def give_rank(self, node: Node, rank: int) -> None:
        node.rank = rank
        node.last_rank = rank
        self.request_pass()

    def make_head(self, node: Node) -> None:
        self.fleet.head = node
        node.is_head = True

    def retire(self, node: Node, reason: str, *, unreachable: bool = False) -> None:
        """Ends a node. One whose agent can still answer is STOPPING until that has cleaned up."""
        fleet = self.fleet
        node.rank = None
        self.emit(SendToAgent(node.id, StopAgent()))
        if unreachable:
            if node.ray:
                ip = node.agent.info.ip if node.agent.info else None
                fleet.gcs.orphans[node.ray.node_id] = Orphan(since=self.now, ip=ip)
            self.move(node, NodeState.LOST, reason)
        elif node.state is not NodeState.STOPPING:
            self.move(node, NodeState.STOPPING, reason)
        node.is_head = False
        if fleet.head is node:
            fleet.head = None
        if fleet.driver is node:
            fleet.driver = None
        if fleet.switching is node:
            fleet.switching = None

    def send_desired_state(self, node: Node) -> None:
        if node.state is NodeState.STOPPING:
            self.emit(SendToAgent(node.id, StopAgent()))
            return
        # A client's process may crash if its raylet goes before it has left Ray.
        raylet_in_use = node.executor is None and self.fleet.is_held(node, HoldKind.RAYLET)
        drains = node.state is NodeState.DRAINING and not node.drain.awaits_holds
        is_large = self.fleet.max_nodes > LARGE_CLUSTER_NODES
        desired = DesiredState(
            epoch=node.run.epoch,
            run_ray=node.state in RUNS_RAY or raylet_in_use,
            gcs_address=node.run.gcs_address,
            drain=node.drain.mode if drains else None,
            drain_attempt=node.drain.attempt,
            drain_time_left_s=self._drain_time_left_s(node) if drains else None,
            report_interval_s=LARGE_CLUSTER_REPORT_INTERVAL_S if is_large else REPORT_INTERVAL_S,
            resume_gcs=node.run.resumes_gcs,
            gcs_attempt=node.run.gcs_attempt,
            lost_hosts=self.fleet.lost_hosts.announced,
        )
        self.emit(SendToAgent(node.id, SetDesiredState(desired)))

    def _drain_time_left_s(self, node: Node) -> float | None:
        if node.drain.mode is not DrainMode.FORCE:
            return None
        return max(0.0, node.since + self.settings.drain_timeout - self.now)

    # Spark tasks.

    def release_task(self, request_id: str) -> None:
        self.forget_task(request_id)
        self.emit(ReleaseTask(request_id))

    def forget_task(self, request_id: str) -> None:
        launches = self.fleet.launches
        if launches.offers.pop(request_id, None):
            launches.requests.pop(request_id, None)
        launches.parked.pop(request_id, None)
        self.request_pass()
        node = launches.assigned.pop(request_id, None)
        if node is None:
            return
        if node.agent.spawned_at is None:  # the agent exists by now, or it never will
            node.agent.spawned_at = self.now
        if request_id in node.slots.holders:
            node.slots.holders.remove(request_id)
            self.time_missing_slots(node)

    def time_missing_slots(self, node: Node) -> None:
        """Keeps track of how long the node has been without some of its slots."""
        slots = node.slots
        if slots.missing <= 0:
            slots.short_since = None
        elif slots.short_since is None:
            slots.short_since = self.now


def _state_message(subject: str, state: ClusterState | NodeState, reason: str) -> str:
    if reason:
        return f"{subject} is {state}: {reason}"
    return f"{subject} is {state}"
