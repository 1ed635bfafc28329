"""Questions and orders to Ray's GCS. The Ray runner makes them for the controller, and tasks read the membership.

Ray has no public client for what an autoscaler needs, so this uses the private one: see `patches.GCS_CLIENT`. Ray's
protobuf messages go no further than this file, which turns them into the records of `wire/reports.py`.
"""

import itertools
import json
import string
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...wire import network
from ...wire.errors import ClusterError
from ...wire.immutable import immutable
from ...wire.reports import Demand, GcsState, LabelConstraint, PendingPlacementGroup, RayJob, RayNodeState, Resources
from ...wire.snapshot import Membership
from ...wire.specs import DrainMode
from . import patches

KEY = b"membership"
NAMESPACE = b"zoo_cluster"
_BLOCK_STORES_FIELD = "shelves"  # the released name
_REQUEST_KEY = b"autoscaler_resource_request"
_SMALLEST_AMOUNT = 1e-4  # Ray's own precision
_LARGEST_AMOUNT = 2**63
_TIMEOUT_S = 5
_READ_MEMBERSHIP_TIMEOUT_S = 30
_JOB_END_TIMEOUT_S = 1.5
_JOB_END_POLL_S = 0.02

# From Ray's autoscaler.proto.
_NODE_STATUS_DEAD = 2
_LABEL_OPERATOR_NOT_IN = 2
_NO_DEADLINE = 0
_DRAIN_REASONS = {DrainMode.IF_IDLE: 1, DrainMode.FORCE: 2}

_HELPER_NAMESPACES = {
    "_dataset_stats_actor",
    "_dataset_stats_summary_actor",
    "_train_state_actor",
    "ActorLocationTracker",
    "AutoscalingCoordinator",
    "AutoscalingRequester",
    "DataUsageCollectionActor",
    "llm_batch_telemetry",
    "llm_serve_telemetry",
}


@immutable
class PublishedMembership:
    membership: Membership  # with the caller's rank
    block_stores: list[str]


def read_membership() -> PublishedMembership | None:
    """Returns what was last published. The calling process must be connected to Ray."""
    import ray

    if not patches.READ_MEMBERSHIP.available():
        raise ClusterError(f"On this release of Ray, {patches.READ_MEMBERSHIP.without}.")
    client = ray._private.worker.global_worker.gcs_client
    stored = client.internal_kv_get(KEY, NAMESPACE, _READ_MEMBERSHIP_TIMEOUT_S)
    if not stored:
        return None
    published = json.loads(stored)
    membership = Membership.from_dict(published, ray.get_runtime_context().get_node_id())
    return PublishedMembership(membership, published.get(_BLOCK_STORES_FIELD, []))


class Gcs:
    """For a process that is no driver or worker. Any thread may call it. Calls block, and raise Ray's errors."""

    def __init__(self, address: str) -> None:
        import ray

        self._address = address
        self._marks = itertools.cycle(string.ascii_lowercase)
        self._client = ray._raylet.GcsClient(address=address)

    def publish(self, membership: Membership, block_stores: list[str]) -> None:
        published = {**membership.to_dict(), _BLOCK_STORES_FIELD: block_stores}
        self._client.internal_kv_put(KEY, json.dumps(published).encode(), True, NAMESPACE, _TIMEOUT_S)

    def block_stores(self) -> list[str]:
        stored = self._client.internal_kv_get(KEY, NAMESPACE, _TIMEOUT_S)
        return list(json.loads(stored)[_BLOCK_STORES_FIELD]) if stored else []

    def drain(self, ray_node_id: str, mode: DrainMode, time_left_s: float | None) -> bool:
        """Has a raylet take no new work, and exit once it is idle. Returns False if Ray refuses.

        Ray does not enforce the deadline. Ray Train reads it, and without one assumes that it has two minutes.
        """
        deadline_ms = _NO_DEADLINE
        if time_left_s is not None:
            deadline_ms = int((time.time() + time_left_s) * 1000)
        reply = self._client.drain_node(ray_node_id, _DRAIN_REASONS[mode], "zoo_cluster removes this node", deadline_ms)
        return bool(reply[0])

    def end_nodes(self, ray_node_ids: list[str]) -> None:
        """First lets the GCS store the end of the jobs there. A node's end would finish such a job a second time.

        Ray counts the users of a job's code, so it would then delete the classes of that job's detached actors.
        """
        node_ids = [bytes.fromhex(node_id) for node_id in ray_node_ids]
        deadline = time.monotonic() + _JOB_END_TIMEOUT_S
        while self._has_jobs_on(node_ids) and time.monotonic() < deadline:
            time.sleep(_JOB_END_POLL_S)
        self._client.drain_nodes(node_ids, _TIMEOUT_S)

    def _has_jobs_on(self, node_ids: list[bytes]) -> bool:
        return any(not job.is_dead and job.driver_address.node_id in node_ids for job in self._read_users_jobs())

    def tell_drivers(self, messages: list[str]) -> None:
        """Prints on every driver's output, by the channel that Ray has for its own warnings."""
        import ray

        all_jobs = ray.JobID.nil()
        text = "\n".join(f"zoo_cluster: {message}" for message in messages)
        # A driver holds back a warning that differs from a recent one only in its numbers.
        text += f" [{next(self._marks)}]"
        self._client.publish_error(all_jobs.hex().encode(), "zoo_cluster", text, all_jobs, _TIMEOUT_S)

    def withdraw_request(self, bundles: list[Demand]) -> None:
        """Clears what request_resources() has asked for, if that is still these bundles."""
        from ray.autoscaler.v2.sdk import request_cluster_resources

        if self._read_request(self._read_resource_state()) == bundles:
            self._client.internal_kv_put(_REQUEST_KEY, b"[]", True, None, _TIMEOUT_S)
            request_cluster_resources(self._address, [], _TIMEOUT_S)

    def restore_request(self, bundles: list[Demand]) -> None:
        """Repeats what request_resources() had asked of an earlier GCS, unless it has been called since."""
        state = self._read_resource_state()
        if state.cluster_resource_constraints or self._read_request(state):  # a key is in the store, a constraint not
            return
        resources = [bundle.resources for bundle in bundles]
        selectors = [_label_selector(bundle) for bundle in bundles]
        counts = [bundle.count for bundle in bundles]
        self._client.request_cluster_resource_constraint(resources, selectors, counts, timeout_s=_TIMEOUT_S)

    def read_state(self, asks_drivers: bool = False) -> GcsState:
        state = self._read_resource_state()
        requested = self._read_request(state)  # before the jobs, so that the one that asked is among them
        all_jobs = self._read_users_jobs(asks_drivers)
        actors = self._read_living_actors()
        on_nodes = actors_by_node(actors)
        return GcsState(
            nodes={node.node_id.hex(): _node_state(node, on_nodes[node.node_id]) for node in state.node_states},
            demand=[_demand(pending.request, pending.count) for pending in state.pending_resource_requests],
            placement_groups=[_placement_group(gang) for gang in state.pending_gang_resource_requests],
            jobs=self._living_jobs(all_jobs, actors),
            ended_jobs=sum(job.is_dead for job in all_jobs),
            requested=requested,
            has_unfinished_tasks=any(job.is_running_tasks for job in all_jobs),
        )

    def _read_resource_state(self) -> Any:
        from ray.core.generated import autoscaler_pb2

        reply = self._client.get_cluster_resource_state(timeout_s=_TIMEOUT_S)
        return autoscaler_pb2.GetClusterResourceStateReply.FromString(reply).cluster_resource_state

    def _read_request(self, state: Any) -> list[Demand]:
        """request_resources() writes a key for Ray's first autoscaler, and a constraint for its second."""
        requested = parse_request(self._client.internal_kv_get(_REQUEST_KEY, None, _TIMEOUT_S))
        for constraint in state.cluster_resource_constraints:
            requested += [_demand(each.request, each.count) for each in constraint.resource_requests]
        return sorted((bundle for bundle in requested if _is_valid(bundle.resources)), key=repr)

    def _read_users_jobs(self, asks_drivers: bool = False) -> list[Any]:
        all_jobs = self._client.get_all_job_info(
            skip_submission_job_info_field=True, skip_is_running_tasks_field=not asks_drivers, timeout=_TIMEOUT_S
        )
        return [job for job in all_jobs.values() if not job.config.ray_namespace.startswith("_ray_internal")]

    def _living_jobs(self, all_jobs: list[Any], living_actors: list[Any]) -> list[RayJob]:
        """Returns those that still run, or whose detached actors do."""
        actor_counts = Counter(actor.job_id for actor in living_actors if not is_helper(actor))
        jobs = []
        for job in all_jobs:
            actors = actor_counts[job.job_id]
            is_over = job.is_dead and not actors
            if not is_over:
                jobs.append(_job(job, actors))
        return jobs

    def _read_living_actors(self) -> list[Any]:
        import asyncio

        async def read_living_actors() -> Any:
            return await self._client.async_get_all_actor_info(actor_state_name="ALIVE", timeout=_TIMEOUT_S)

        return list(asyncio.run(read_living_actors()).values())


# The actors that Ray's libraries leave behind for their own books are not the users' work.


@dataclass
class NodeActors:
    """The living actors of one node."""

    helpers: int = 0
    others: int = 0
    held_by_helpers: Counter[str] = field(default_factory=Counter)  # resources


def is_helper(actor: Any) -> bool:
    """`actor` is a row of the GCS's table."""
    if actor.is_detached:
        return actor.ray_namespace in _HELPER_NAMESPACES
    if not actor.function_descriptor.python_function_descriptor.module_name.startswith("ray.train."):
        return False
    # These two outlive `fit()`, because Ray Train's handler of SIGINT keeps the controller's handle.
    if actor.class_name == "TrainController":
        return _is_owned_by_a_driver(actor)  # of a task's `fit()` it may be the only sign on its node
    return bool(actor.class_name == "DatasetManager")  # it is on its controller's node


def _is_owned_by_a_driver(actor: Any) -> bool:
    """A driver's worker id is its job's id, padded."""
    owner_id = actor.owner_address.worker_id
    return bool(owner_id == actor.job_id.ljust(len(owner_id), b"\xff"))


def actors_by_node(actors: Iterable[Any]) -> dict[bytes, NodeActors]:
    nodes: dict[bytes, NodeActors] = defaultdict(NodeActors)
    for actor in actors:
        counts = nodes[actor.node_id]
        if is_helper(actor):
            counts.helpers += 1
            counts.held_by_helpers.update(dict(actor.required_resources))
        else:
            counts.others += 1
    return nodes


# From Ray's messages to ours.


def _job(job: Any, actors: int) -> RayJob:
    return RayJob(
        id=job.job_id.hex(),
        ip=job.driver_address.ip_address,
        address=network.join(job.driver_address.ip_address, job.driver_address.port),
        pid=job.driver_pid,
        script=job.config.metadata.get("zoo_cluster_script") or _script_of(job.entrypoint),
        actors=actors,
        elapsed_s=max(0, time.time() - job.start_time / 1000),
        ended=job.is_dead,
    )


def _script_of(entrypoint: str) -> str:
    """Returns the script alone, because its arguments may hold secrets."""
    return next((word for word in entrypoint.split() if word.endswith(".py")), "(interactive)")


def _node_state(node: Any, actors: NodeActors) -> RayNodeState:
    if node.status == _NODE_STATUS_DEAD:
        return RayNodeState(dead=True)
    total = dict(node.total_resources)
    free = dict(node.available_resources)
    used = {name: amount - free.get(name, 0) - actors.held_by_helpers[name] for name, amount in total.items()}
    in_use = {name for name, amount in used.items() if amount > _SMALLEST_AMOUNT / 2}
    in_use.discard("object_store_memory")
    # The list of activities is not cleared when a node falls idle.
    has_busy_workers = not node.idle_duration_ms and any("Busy workers" in line for line in node.node_activity)
    if actors.helpers:  # Ray calls their workers busy for as long as they live
        has_busy_workers = actors.others > 0  # so there a task counts only if it holds resources at a poll
    working = bool(in_use) or has_busy_workers
    labels = dict(node.labels)
    return RayNodeState(idle_s=node.idle_duration_ms / 1000, working=working, total=total, free=free, labels=labels)


def parse_request(stored: bytes | None) -> list[Demand]:
    """Reads a JSON list of bundles. Ray stores it with few checks, so what makes no sense is left out."""
    try:
        bundles = json.loads(stored or b"[]")
    except ValueError:
        return []
    if not isinstance(bundles, list):
        return []
    counts = Counter(tuple(sorted(bundle.items())) for bundle in bundles if _is_valid(bundle))
    return [Demand(dict(amounts), count) for amounts, count in counts.items()]


def _is_valid(bundle: object) -> bool:
    if not isinstance(bundle, dict):
        return False
    return all(_is_amount(amount) for amount in bundle.values())


def _is_amount(amount: object) -> bool:
    if not isinstance(amount, (int, float)):
        return False
    return amount == 0 or _SMALLEST_AMOUNT <= amount <= _LARGEST_AMOUNT


def _demand(request: Any, count: int) -> Demand:
    selectors = [_selector(selector) for selector in request.label_selectors]
    return Demand(dict(sorted(request.resources_bundle.items())), count, selectors)


def _selector(selector: Any) -> list[LabelConstraint]:
    constraints = [
        LabelConstraint(rule.label_key, sorted(rule.label_values), negated=rule.operator == _LABEL_OPERATOR_NOT_IN)
        for rule in selector.label_constraints
    ]
    return sorted(constraints, key=repr)


def _label_selector(bundle: Demand) -> dict[str, str]:
    """Writes a bundle's selector as users do. request_resources() takes at most one."""
    selector = {}
    for rule in itertools.chain(*bundle.selectors[:1]):
        operator = "!in" if rule.negated else "in"
        selector[rule.key] = f"{operator}({','.join(rule.values)})"
    return selector


def _placement_group(gang: Any) -> PendingPlacementGroup:
    requests = list(gang.requests)
    if not requests and gang.bundle_selectors:
        requests = list(gang.bundle_selectors[0].resource_requests)
    bundles = [_demand(request, 1) for request in requests]
    constraints = [constraint for request in requests for constraint in request.placement_constraints]
    if any(constraint.HasField("affinity") for constraint in constraints):  # STRICT_PACK: all on one node
        bundles = [_sum_of(bundles)]
    spread = any(constraint.HasField("anti_affinity") for constraint in constraints)
    return PendingPlacementGroup(bundles, spread, has_fallback=len(gang.bundle_selectors) > 1)


def _sum_of(bundles: list[Demand]) -> Demand:
    total: Resources = {}
    for bundle in bundles:
        for name, amount in bundle.resources.items():
            total[name] = total.get(name, 0) + amount
    return Demand(total, 1, bundles[0].selectors)
