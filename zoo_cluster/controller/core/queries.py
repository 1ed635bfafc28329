"""Answers questions about the cluster, with values that never change afterwards, so any thread may keep them."""

from collections.abc import Callable

from ...wire.reports import AgentInfo, RayNodeState, Usage
from ...wire.settings import Settings
from ...wire.snapshot import ClientStatus, GroupStatus, NodeStatus, Snapshot
from ...wire.states import ClusterState, NodeState
from ...wire.views import GroupProgress, NodeView, Progress, RayletAddress, Replacement
from . import capacity, cluster_state, health, hosts
from .fleet import Fleet, NodeGroup
from .node import Node, rank_order
from .store import ClusterStore

Redact = Callable[[str], str]
RESOURCE_DIGITS = 4  # Ray's own precision


class Queries:
    """The properties are cheap. Most methods go over all nodes."""

    def __init__(self, store: ClusterStore) -> None:
        self._store = store
        self._fleet = store.fleet

    @property
    def state(self) -> ClusterState:
        return self._fleet.state

    @property
    def is_ending(self) -> bool:
        return self._fleet.is_ending

    @property
    def settings(self) -> Settings:
        return self._store.settings

    @property
    def max_nodes(self) -> int:
        return self._fleet.max_nodes

    @property
    def node_count(self) -> int:
        return len(self._fleet.nodes)

    def snapshot(self, redact: Redact) -> Snapshot:
        return _take_snapshot(self._store, redact)

    def progress(self) -> Progress:
        fleet = self._fleet
        members = fleet.members()
        healthy = [node for node in members if _is_healthy(node)]
        return Progress(
            state=fleet.state,
            reason=fleet.reason,
            failed=fleet.ending.failed,
            does_not_fit=fleet.ending.does_not_fit,
            waiting_for=cluster_state.waiting_for(fleet),
            min_nodes=fleet.min_nodes,
            max_nodes=fleet.max_nodes,
            wanted_nodes=fleet.wanted,
            follows_executors=fleet.default_group.follows_executors,
            ranked_nodes=len(members),
            serving_nodes=len(fleet.serving()),
            healthy_nodes=len(healthy),
            generation=fleet.raylet.generation,
            is_ready=fleet.is_ready,
            is_settled=fleet.is_settled(),
            settled_version=fleet.membership.settled_version,
            has_free_task_slot=capacity.has_free_task_slot(fleet),
            unplaced_work=sum(each.count for each in fleet.gcs.state.demand) if fleet.gcs.state else 0,
            last_bootstrap_failure=fleet.bootstrap_failures.last_cause,
            unreached_hosts=fleet.ending.unreached_hosts,
            groups={name: _progress_of(group, members, healthy) for name, group in fleet.groups.items()},
            advice=tuple(fleet.advice),
        )

    def nodes(self) -> list[NodeView]:
        return [node.view() for node in self._fleet.nodes.values()]

    def node(self, node_id: str) -> NodeView | None:
        node = self._fleet.find_node(node_id)
        return node.view() if node else None

    def has_nodes(self) -> bool:
        return bool(self._fleet.nodes or self._fleet.client_nodes)

    def driver_node_dir(self) -> str | None:
        driver = self._fleet.driver
        if driver is None or driver.agent.info is None:
            return None
        return driver.agent.info.node_dir

    def replacement(self, rank: int, old_node_id: str) -> Replacement:
        """Says how far a replace() has come."""
        fleet = self._fleet
        rank_runs = any(node.rank == rank and node.state is NodeState.RUNNING for node in fleet.nodes.values())
        if not rank_runs and fleet.state is ClusterState.PROTECTED:
            return Replacement.FAILED
        old = fleet.nodes.get(old_node_id)
        if old is not None and old.rank is not None:
            return Replacement.FAILED if old.departure is None else Replacement.PENDING
        # A cluster may also settle without the rank, if it has shrunk meanwhile.
        is_over = rank_runs or fleet.is_settled()
        if is_over and fleet.is_ready:
            return Replacement.DONE
        return Replacement.PENDING

    def raylet(self, client_node_id: str | None = None) -> RayletAddress | None:
        """Returns the raylet that a client can connect to now: that of its own node, or else the driver's."""
        if self._fleet.is_ending:
            return None
        if client_node_id is None:
            return self._fleet.raylet.address
        node = self._fleet.client_nodes.get(client_node_id)
        return node.raylet.address if node else None

    def stop_must_wait(self) -> bool:
        """Returns whether some hold's grace has not run out. That counts from the stop, or from a later setting."""
        ending = self._fleet.ending
        for active in self._fleet.holds.values():
            if self._store.now < max(ending.began_at, active.set_at) + ending.excused_s + active.hold.stop_grace_s:
                return True
        return False


def _progress_of(group: NodeGroup, members: list[Node], healthy: list[Node]) -> GroupProgress:
    return GroupProgress(
        min_nodes=group.min_nodes,
        max_nodes=group.max_nodes,
        follows_executors=group.follows_executors,
        ranked_nodes=group.count(members),
        healthy_nodes=group.count(healthy),
    )


def _is_healthy(node: Node) -> bool:
    """Stricter than the state, which follows a failure only with the next pass."""
    return node.state is NodeState.RUNNING and node.run.failure is None and node.agent.link_closed_at is None


def _take_snapshot(store: ClusterStore, redact: Redact) -> Snapshot:
    fleet = store.fleet
    nodes = sorted(fleet.all_nodes(), key=_display_order)
    return Snapshot(
        state=fleet.state,
        reason=fleet.reason,
        address=fleet.gcs_address,
        min_nodes=fleet.min_nodes,
        max_nodes=fleet.max_nodes,
        generation=fleet.raylet.generation,
        slots=_slots_setting(fleet),
        isolated=sorted(hosts.out_of_use(fleet)),
        membership=fleet.membership.current,
        nodes=[_node_status(store, node, redact) for node in nodes],
        clients=_client_statuses(fleet, nodes),
        groups=[_group_status(fleet, group) for group in fleet.groups.values()],
    )


def _display_order(node: Node) -> tuple[bool, bool, int]:
    """Ranked nodes come first, and those of the driver and of clients last."""
    return not node.on_executor, node.rank is None, rank_order(node)


def _slots_setting(fleet: Fleet) -> str | None:
    if not fleet.is_sized:
        return None
    return "reserve" if fleet.default_group.shape.reserves_slots else "share"


def _group_status(fleet: Fleet, group: NodeGroup) -> GroupStatus:
    size = capacity.usual_node(group.shape, fleet.allocation)
    return GroupStatus(
        name=group.name,
        min_nodes=group.min_nodes,
        max_nodes=group.max_nodes,
        wanted_nodes=group.wanted,
        running_nodes=group.count(node for node in fleet.members() if node.state is NodeState.RUNNING),
        cpus=size.cores,
        gpus=size.gpus,
    )


def _node_status(store: ClusterStore, node: Node, redact: Redact) -> NodeStatus:
    ray = node.ray
    agent = node.agent.info or AgentInfo(ip="")
    usage = node.run.report.usage or Usage()
    in_ray = store.fleet.gcs.of(node) or RayNodeState()
    failure = health.cause_of_death(node, store.fleet, store.settings, store.clock)
    return NodeStatus(
        id=node.id,
        rank=node.rank,
        role=node.role,
        host=node.host,
        state=node.state,
        executor=node.executor,
        node_ip=agent.ip or None,
        address=ray.raylet_address if ray else None,
        ray_node_id=ray.node_id if ray else None,
        agent_pid=agent.agent_pid or None,
        guard_pid=agent.guard_pid or None,
        pgid=usage.pgid,
        pids=list(usage.pids),
        restarts=node.restarts.count,
        failure=redact(failure) if failure else None,
        cpus=in_ray.total.get("CPU", 0) if in_ray.total else node.cores,
        used_cpus=_used(in_ray, "CPU"),
        gpus=list(node.gpus),
        used_gpus=_used(in_ray, "GPU"),
        memory=agent.memory,
        used_memory=node.activity.used_memory,
        object_store=agent.object_store,
        used_object_store=int(_used(in_ray, "object_store_memory")),
        load=[[round(time, 3), load] for time, load in node.activity.load],
        metrics_addresses=list(ray.metrics_addresses) if ray else [],
        group=node.group if node.on_executor else None,
    )


def _used(in_ray: RayNodeState, resource: str) -> float:
    return round(in_ray.total.get(resource, 0) - in_ray.free.get(resource, 0), RESOURCE_DIGITS)


def _client_statuses(fleet: Fleet, nodes: list[Node]) -> list[ClientStatus]:
    if fleet.gcs.state is None:
        return []
    host_by_ip = {node.agent.info.ip: node.host for node in nodes if node.agent.info}
    return [
        ClientStatus(
            job_id=job.id,
            address=job.address,
            host=host_by_ip.get(job.ip, job.ip),
            pid=job.pid,
            script=job.script,
            actors=job.actors,
            elapsed=job.elapsed_s,
        )
        for job in fleet.gcs.state.jobs
        if not job.ended
    ]
