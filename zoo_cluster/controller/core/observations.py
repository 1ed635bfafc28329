"""Turns what agents, Spark and Ray tell the controller into facts. The next pass decides what follows from them.

Whatever a policy could act on must ask for that pass, because none comes by itself.
"""

from dataclasses import replace

from ...wire.allocation import Allocation, Executor
from ...wire.events import EventKind
from ...wire.messages.agent import AgentEvent, AgentHello, Heartbeat
from ...wire.messages.client import WorkerKilled
from ...wire.messages.task import TaskOffer
from ...wire.reports import NodeReport
from ...wire.states import ClusterState, NodeState
from . import clients, health, hosts, recovery
from .effects import CallAgent, ProbeAgent
from .fleet import Offer
from .gcs import GcsCalls
from .node import Node
from .store import ClusterStore

MIN_LOAD_INTERVAL_S = 0.5


class Observations:
    """Every method ignores an id that is no longer known."""

    def __init__(self, store: ClusterStore, gcs_calls: GcsCalls) -> None:
        self._store = store
        self._fleet = store.fleet
        self._gcs_calls = gcs_calls

    def owner_was_away(self, seconds: float) -> None:
        clients.excuse_owner(self._store, seconds)

    # Spark and its tasks.

    def allocation_changed(self, allocation: Allocation) -> None:
        hosts.set_allocation(self._fleet, allocation)
        self._store.request_pass()

    def task_offered(self, offer: TaskOffer) -> None:
        """The task waits for its answer, which the next pass gives to all offers at once."""
        hosts.learn_name(self._fleet, offer.executor_id, offer.host)
        gpus = tuple(offer.gpus)
        profile = self._fleet.groups[offer.group].shape.executor if offer.group else None
        executor = Executor(offer.executor_id, offer.host, offer.cores or 1, gpus, profile=profile)
        self._fleet.launches.offers[offer.request_id] = Offer(offer.request_id, executor, gpus, offer.group)
        self._store.request_pass()

    def executor_lost(self, executor_id: str, reason: str) -> None:
        if not self._fleet.is_ending:
            recovery.explain_executor_loss(self._store, executor_id, reason)

    def agent_spawned(self, request_id: str, error: str | None) -> None:
        """A task that holds no slot has done its job now."""
        node = self._fleet.launches.assigned.get(request_id)
        if node is None:
            return
        self._note_spawn(node, error)
        if not node.slots.needed:
            self._store.release_task(request_id)
        elif error:  # the task ends, but its slot is not asked for again
            del self._fleet.launches.assigned[request_id]

    def driver_agent_spawned(self, node_id: str, error: str | None) -> None:
        node = self._fleet.find_node(node_id)
        if node is not None:
            self._note_spawn(node, error)

    def _note_spawn(self, node: Node, error: str | None) -> None:
        node.agent.spawned_at = self._store.now
        if error:
            node.run.failure = error
        self._store.request_pass()

    def task_left(self, request_id: str) -> None:
        """The task's link has closed."""
        self._store.forget_task(request_id)

    def tasks_ended(self, request_ids: tuple[str, ...], error: str | None, executor_id: str | None = None) -> None:
        """Only the tasks that never made an offer are of interest. The error counts once."""
        launches = self._fleet.launches
        unheard = (launches.requests.keys() & request_ids) - launches.offers.keys()
        if not unheard:
            return
        for request_id in unheard:
            del launches.requests[request_id]
        self._store.request_pass()
        if not error:
            return
        executor = self._fleet.allocation.executors.get(executor_id or "")
        host = executor.host if executor else None
        is_starting = self._fleet.state is ClusterState.STARTING
        if is_starting and (host is None or not hosts.can_start_without(self._fleet, host)):
            self._store.end(f"A node cannot start: {error}", failed=True)
        else:
            hosts.count_failed_start(self._store, error, host)

    # Agents.

    def agent_greeted(self, hello: AgentHello) -> bool:
        """Returns False for an agent that is not ours any more."""
        store = self._store
        node = self._fleet.find_node(hello.node_id)
        if node is None:
            if not self._fleet.is_ending:
                store.log(EventKind.ORPHAN, f"the agent at {hello.info.ip} was declared lost before, and is ended")
            return False
        node.agent.info = hello.info
        node.agent.link_closed_at = None
        store.request_pass()
        if node.id in self._fleet.nodes:
            self._take_advice(node, hello.info.advice)
        is_new = node.state is NodeState.LAUNCHING
        if is_new:
            store.move(node, NodeState.WAITING)
        self._take_report(node, hello.report)
        if not is_new:  # a new agent waits without being told
            store.send_desired_state(node)

        # Ray needs links both ways, and would only hang without them.
        on_this_host = node is self._fleet.driver or self._fleet.allocation.local
        if on_this_host or hello.info.probe_port is None:
            self.probe_ended(node.id, None)
        elif not node.agent.reachable:
            store.emit(ProbeAgent(node.id, hello.info.ip, hello.info.probe_port))
        return True

    def advised(self, advice: str) -> None:
        """The source has something to say of the nodes' libraries. After the start, init() can no longer warn of it."""
        if self._fleet.state is not ClusterState.STARTING and advice not in self._fleet.advice:
            self._store.tell_drivers_once(advice)
        self._take_advice(None, advice)

    def _take_advice(self, node: Node | None, advice: str | None) -> None:
        if advice and advice not in self._fleet.advice:
            self._fleet.advice.append(advice)
            self._store.log(EventKind.WARNING, advice, node)

    def probe_ended(self, node_id: str, error: str | None) -> None:
        """Ray is started on a node only after a probe that has succeeded."""
        node = self._fleet.find_node(node_id)
        if node is None or node.agent.reachable:
            return
        if error is None:
            node.agent.reachable = True
        elif node.run.failure is None:
            node.run.failure = error
        self._store.request_pass()

    def agent_beat(self, node_id: str, beat: Heartbeat, wall_time: float) -> None:
        """This is nearly all that an idle controller does, so it must stay cheap."""
        node = self._fleet.find_node(node_id)
        if node is None:
            return
        self._hear(node)
        activity = node.activity
        activity.used_memory = beat.used_memory
        if not activity.load or wall_time - activity.load[-1][0] > MIN_LOAD_INTERVAL_S:
            activity.load.append((wall_time, beat.load))

    def _hear(self, node: Node) -> None:
        now = self._store.now
        if now - node.agent.heard_at >= health.MAX_SILENCE_S:  # it is back
            self._store.request_pass()
        node.agent.heard_at = now

    def agent_reported(self, node_id: str, report: NodeReport, wall_time: float) -> None:
        node = self._fleet.find_node(node_id)
        if node is None:
            return
        self._take_report(node, report)
        if report.usage:
            self.agent_beat(node_id, Heartbeat(report.usage.load, report.usage.used_memory), wall_time)

    def _take_report(self, node: Node, report: NodeReport) -> None:
        """An agent does not repeat a report. One that is dropped here is of a start of Ray that no longer counts."""
        store = self._store
        self._hear(node)
        if report.epoch != node.run.epoch or node.state is NodeState.RESTARTING:
            return
        earlier = node.run.report
        node.run.report = report
        if report.fallback and not earlier.fallback:
            text = (
                f"{node.label} falls back to the slower `ray start`, because its fast start failed: {report.fallback}"
            )
            store.log(EventKind.WARNING, text, node)
        if report.ray and report.ray.object_store and node.agent.info:
            node.agent.info = replace(node.agent.info, object_store=report.ray.object_store)
        if report.failure:
            node.run.failure = report.failure
        elif node.state is NodeState.STARTING and report.ray:
            self._ray_came_up(node)
        if not store.has_news and _is_news(report, earlier):
            store.request_pass()

    def _ray_came_up(self, node: Node) -> None:
        store = self._store
        node.run.up_since = store.now
        store.move(node, NodeState.RUNNING)
        if not node.on_executor:
            return
        hosts.note_success(store, node.host)
        if self._fleet.may_launch(store.settings):
            self._fleet.bootstrap_failures.reset()

    def agent_event(self, node_id: str, event: AgentEvent) -> None:
        node = self._fleet.find_node(node_id)
        if node is None:
            return
        message = f"{node.label}: {event.text}"
        self._store.log(event.kind, message, node)
        if event.tell_drivers:
            self._store.tell_drivers_once(event.text)
        if event.kind is EventKind.OUT_OF_MEMORY:
            self._store.notify(WorkerKilled(message))

    def agent_leaving(self, node_id: str, reason: str) -> None:
        """The agent ends by itself, as when its executor has gone."""
        node = self._fleet.find_node(node_id)
        if node is not None and node.state is not NodeState.STOPPING:
            node.agent.exit_reason = reason
            self._store.request_pass()

    def link_closed(self, node_id: str) -> None:
        """For a node that is STOPPING this is the proof that nothing is left. Any other agent may call again."""
        node = self._fleet.find_node(node_id)
        if node is None:
            return
        node.agent.link_closed_at = self._store.now
        self._store.request_pass()
        if node.state is NodeState.STOPPING:
            self._store.move(node, NodeState.STOPPED)

    def call_ended(self, call: CallAgent, result: object, error: str | None) -> None:
        """`result` is of the type that the request names."""
        self._gcs_calls.call_ended(call, result, error)


def _is_news(report: NodeReport, earlier: NodeReport) -> bool:
    """A busy node's processes come and go all the time, and no policy looks at them unless a daemon hangs."""
    if any(usage and usage.frozen_daemon for usage in (report.usage, earlier.usage)):
        return True
    return replace(report, usage=earlier.usage) != earlier
