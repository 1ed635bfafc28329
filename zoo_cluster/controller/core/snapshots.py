"""Turns the fleet into a snapshot."""

from collections.abc import Callable

from ...wire.reports import AgentInfo, RayNodeState, Usage
from ...wire.snapshot import ClientStatus, GroupStatus, NodeStatus, Snapshot
from ...wire.states import NodeState
from . import capacity, health
from .fleet import Fleet, NodeGroup
from .node import Node, rank_order
from .store import ClusterStore

Redact = Callable[[str], str]
RESOURCE_DIGITS = 4  # Ray's own precision


def take_snapshot(store: ClusterStore, redact: Redact = str) -> Snapshot:
    fleet = store.fleet
    nodes = sorted(fleet.all_nodes(), key=_display_order)
    return Snapshot(
        state=fleet.state,
        reason=fleet.reason,
        address=_gcs_address(fleet),
        min_nodes=fleet.min_nodes,
        max_nodes=fleet.max_nodes,
        generation=fleet.raylet.generation,
        slots=_slots_setting(fleet),
        isolated=sorted(fleet.exclusions.hosts_out_of_use()),
        membership=fleet.membership.current,
        nodes=[_node_status(store, node, redact) for node in nodes],
        clients=_client_statuses(fleet, nodes),
        groups=[_group_status(fleet, group) for group in fleet.groups.values()],
    )


def _gcs_address(fleet: Fleet) -> str | None:
    if fleet.gcs.outage:
        return fleet.gcs.outage.address
    if fleet.head and fleet.head.ray:
        return fleet.head.ray.gcs_address
    return None


def _display_order(node: Node) -> tuple[bool, bool, int]:
    """Ranked nodes come first, and those of the driver and of clients last."""
    return node.executor is None, node.rank is None, rank_order(node)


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
    failure = health.cause_of_death(node, store.fleet, store.settings, store.now)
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
        used_memory=usage.used_memory,
        object_store=agent.object_store,
        used_object_store=int(_used(in_ray, "object_store_memory")),
        load=list(node.activity.load),
        metrics_addresses=list(ray.metrics_addresses) if ray else [],
        group=None if node.executor is None else node.group,
    )


def _used(in_ray: RayNodeState, resource: str) -> float:
    return round(in_ray.total.get(resource, 0) - in_ray.free.get(resource, 0), RESOURCE_DIGITS)


def _client_statuses(fleet: Fleet, nodes: list[Node]) -> list[ClientStatus]:
    if fleet.gcs.state is None:
        return []
    hosts = {node.agent.info.ip: node.host for node in nodes if node.agent.info}
    return [
        ClientStatus(
            job_id=job.id,
            address=job.address,
            host=hosts.get(job.ip, job.ip),
            pid=job.pid,
            script=job.script,
            actors=job.actors,
            elapsed=job.elapsed_s,
        )
        for job in fleet.gcs.state.jobs
        if not job.ended
    ]
