"""The fleet with its clock, and the only code that changes a state.

A *policy* is a function of the fleet, the settings and the clock. It changes no fact, and returns *actions*: calls
that are still to be made on the store. So a policy judges all nodes by one state of the fleet, and may loop over what
its actions will change.
"""

import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Concatenate, ParamSpec

from ...wire.events import EventKind
from ...wire.messages.agent import SetDesiredState, StopAgent
from ...wire.messages.client import ClusterStopping, NodeEnded, Notice
from ...wire.reports import NodeReport
from ...wire.settings import Settings
from ...wire.specs import DesiredState, DrainMode, DriverShare
from ...wire.states import CLUSTER_MOVES, NODE_MOVES, ClusterState, NodeState
from ...wire.views import HoldKind
from .effects import Effect, ForgetNode, KeepFailureLogs, LogEvent, NotifyClients, ReleaseTask, SendToAgent
from .fleet import Fleet, NodeGroup, Orphan
from .node import SERVING, AgentState, ClientNode, Node

RUNS_RAY = (*SERVING, NodeState.STARTING, NodeState.DRAINING)
ENDED = (NodeState.STOPPED, NodeState.LOST)
MAX_BACKOFF_S = 10.0
MAX_DOUBLINGS = 10


@dataclass(slots=True)
class Clock:
    """The core's time, and its alarm. No pass runs on a schedule: one runs after news, or when the alarm rings.

    So a rule that comes true by the mere passing of time must ask `has_reached`. One that compares with `now` itself
    is looked at again only when something else happens.
    """

    now: float = 0
    alarm: float = math.inf

    def has_reached(self, deadline: float) -> bool:
        """If not, there will be a pass then."""
        if self.now >= deadline:
            return True
        self.alarm = min(self.alarm, deadline)
        return False


Arguments = ParamSpec("Arguments")
Action = Callable[["ClusterStore"], object]
Policy = Callable[[Fleet, Settings, Clock], list[Action]]


def do(
    change: Callable[Concatenate["ClusterStore", Arguments], object], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Action:
    """Returns the action that calls `change` with the store and these arguments."""
    return lambda store: change(store, *args, **kwargs)


def backoff_s(failures: int, first_s: float, limit_s: float = MAX_BACKOFF_S) -> float:
    """Returns a wait that doubles with each failure."""
    return min(limit_s, first_s * 2.0 ** min(failures - 1, MAX_DOUBLINGS))


class ClusterStore:
    """Keeps the facts, and queues the effects that each change of them has. A change that the tables forbid raises."""

    def __init__(self, settings: Settings, driver_host: str, driver_share: DriverShare) -> None:
        self.settings = settings
        self.driver_host = driver_host
        self.driver_share = driver_share
        self.fleet = Fleet(groups={name: NodeGroup(name, group) for name, group in settings.node_groups().items()})
        self.clock = Clock()
        self.has_news = True  # a fact has changed since the last pass began
        self.untold: list[str] = []  # what the drivers are yet to print
        self._told_once: set[str] = set()
        self._effects: list[Effect] = []
        self._id_prefix = os.urandom(3).hex()
        self._numbers = itertools.count()

    @property
    def now(self) -> float:
        return self.clock.now

    def next_number(self) -> int:
        return next(self._numbers)

    def new_id(self) -> str:
        return f"{self._id_prefix}-{self.next_number()}"

    def request_pass(self) -> None:
        self.has_news = True

    # Effects.

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def take_effects(self) -> list[Effect]:
        """Returns them in the order in which they must be carried out."""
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
        """The reason is updated also when the state stays."""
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
        """Notes the cause of the current trouble, unless an earlier one is known. A client's is not the cluster's."""
        losses = self.fleet.losses
        if losses.first_cause is None and not node.is_client:
            losses.first_cause = f"{node.label}: {reason}"
            losses.first_node_id = node.id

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

    def move(self, node: Node, state: NodeState, reason: str = "", *, keep_logs: bool = False) -> None:
        """The last output of a node that has failed or is lost is always kept."""
        if state not in NODE_MOVES[node.state]:
            raise RuntimeError(f"{node.label} cannot go from {node.state} to {state}")
        node.state = state
        node.since = self.now
        self._announce(node, reason)
        if keep_logs or node.run.failure or state is NodeState.LOST:
            self.emit(KeepFailureLogs(node.view()))
        if state in ENDED:
            self._forget(node)
        self.request_pass()

    def _announce(self, node: Node, reason: str) -> None:
        message = _state_message(node.label, node.state, reason)
        self.emit(LogEvent(EventKind.NODE_STATE, message, node.view(), node.state.value))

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

    def start_ray(self, node: Node) -> None:
        """Begins the node's next epoch."""
        head = self.fleet.head
        run = node.run
        run.epoch += 1
        run.report = NodeReport()
        run.gcs_address = head.ray.gcs_address if head and head.ray else None
        run.resumes_gcs = node is head and not self.fleet.gcs.is_steady
        run.gcs_attempt = 0
        node.drain.mode = None
        self.move(node, NodeState.STARTING)
        self.send_desired_state(node)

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
        """Sends an agent all that is wanted of it, so that a lost or repeated message does no harm."""
        if node.state is NodeState.STOPPING:
            self.emit(SendToAgent(node.id, StopAgent()))
            return
        # A client's process may crash if its raylet goes before it has left Ray.
        raylet_in_use = not node.on_executor and self.fleet.is_held(node, HoldKind.RAYLET)
        drains = node.state is NodeState.DRAINING and not node.drain.awaits_holds
        desired = DesiredState(
            epoch=node.run.epoch,
            run_ray=node.state in RUNS_RAY or raylet_in_use,
            gcs_address=node.run.gcs_address,
            drain=node.drain.mode if drains else None,
            drain_attempt=node.drain.attempt,
            drain_time_left_s=self._drain_time_left_s(node) if drains else None,
            report_interval_s=self.fleet.report_interval_s,
            resume_gcs=node.run.resumes_gcs,
            gcs_attempt=node.run.gcs_attempt,
            lost_hosts=self.fleet.lost_hosts,
        )
        self.emit(SendToAgent(node.id, SetDesiredState(desired)))

    def tell_all_agents(self) -> None:
        for node in self.fleet.all_nodes():
            self.send_desired_state(node)

    def _drain_time_left_s(self, node: Node) -> float | None:
        if node.drain.mode is not DrainMode.FORCE:
            return None
        return max(0.0, node.since + self.settings.drain_timeout - self.now)

    # Spark tasks.

    def release_task(self, request_id: str) -> None:
        self.forget_task(request_id)
        self.emit(ReleaseTask(request_id))

    def forget_task(self, request_id: str) -> None:
        """The task has ended, or is told to. A slot that it held is missing from now on."""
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
