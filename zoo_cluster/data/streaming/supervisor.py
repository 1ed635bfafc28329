"""Keeps the Ray actors of map_batches as the pools want them, on a thread of its own in the user's process.

Each pass gives the scaler a view of the cluster, and then starts and kills actors until Ray's match the pools'. It
keeps no plan between passes, so one that fails because the head is lost is simply made up for by the next.
"""

import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...wire.calls import Requester
from ...wire.errors import ClusterError
from ...wire.events import EventKind
from ...wire.immutable import immutable
from ...wire.messages.client import GetProgress, GetStatus, ListNodes, RecordEvent, ReleaseHold, SetHold
from ...wire.reports import Resources
from ...wire.settings import Settings
from ...wire.views import Hold, HoldKind
from ...wire.worker import Worker
from .dispatcher import Dispatcher
from .pools import Actor, ActorState, ClusterView, Pool, PoolSpec, Scaler

PASS_INTERVAL_S = 0.25
VIEW_MAX_AGE_S = 1.0
WARNING_INTERVAL_S = 60.0
JOIN_TIMEOUT_S = 2.0
_PLACEMENT_OPTIONS = ("scheduling_strategy", "label_selector", "accelerator_type")


@immutable
class _Started:
    job_id: str  # a handle is void in any other Ray session
    handle: Any
    outcome: Any  # the reference to the call that serves, which ends only if something is wrong


class RayActors:
    """Starts and kills Ray's actors, for one thread. Each runs `serve(actor_id, pickled_function)`."""

    def __init__(self, serve: Callable[..., None]) -> None:
        class MapBatches:  # defined here so that it is pickled by value
            def run(self, actor_id: str, pickled_function: bytes) -> None:
                serve(actor_id, pickled_function)

        self._actor_class = ray.remote(MapBatches)
        self._started: dict[str, _Started] = {}

    @property
    def ids(self) -> set[str]:
        return set(self._started)

    def start(self, actor: Actor, spec: PoolSpec) -> str | None:
        """Returns why Ray refuses the actor, if it does. Raises ClusterError while the driver has no Ray session."""
        try:
            handle = self._actor_class.options(**_options_for(actor, spec)).remote()
        except ClusterError:
            raise
        except Exception as error:  # such as a runtime_env that Ray cannot upload
            return f"{type(error).__name__}: {error}"
        outcome = handle.run.remote(actor.id, spec.pickled_function)
        self._started[actor.id] = _Started(_job_id(), handle, outcome)
        return None

    def kill(self, actor_id: str) -> None:
        started = self._started.pop(actor_id)
        if started.job_id == _job_id():
            ray.kill(started.handle)

    def failure_of(self, actor_id: str) -> str | None:
        """Says why an actor that has not called the dispatcher never will, if that is known."""
        started = self._started[actor_id]
        if started.job_id != _job_id():
            return "the driver lost its Ray session"
        ended, _ = ray.wait([started.outcome], timeout=0)
        try:
            ray.get(ended)
        except ray.exceptions.RayError as error:
            return str(error)
        return None


class PoolSupervisor:
    """Ray and the controller can block, so it calls neither while it holds the dispatcher's lock.

    `may_borrow_slots` is for tasks of the cluster's own application: only their executors can start a missing node.
    """

    def __init__(
        self,
        cluster: Requester,
        settings: Callable[[], Settings],
        dispatcher: Dispatcher,
        ray_actors: RayActors,
        *,
        may_borrow_slots: bool,
    ) -> None:
        self._cluster = cluster
        self._settings = settings
        self._dispatcher = dispatcher
        self._ray_actors = ray_actors
        self._scaler = Scaler()
        self._worker = Worker("zoo_cluster-pools", poll=self._run_pass)
        self._view = ClusterView({}, 0, 0)
        self._viewed_at = -math.inf
        self._warned_at: dict[str, float] = {}
        self._shares_slots: bool | None = None if may_borrow_slots else False
        # It names no node: a batch can go to another actor, so a drain needs to wait no longer than drain_timeout.
        self._hold = Hold(f"map_batches-{secrets.token_hex(4)}", HoldKind.WORK, node_ids=())
        self._is_holding = False
        self._is_closed = False

    def start(self) -> None:
        self._worker.start()

    def close(self) -> None:
        """The actors end with the cluster."""
        self._is_closed = True
        self._worker.stop()
        self._worker.join(JOIN_TIMEOUT_S)

    def request_pass(self) -> None:
        if not self._worker.backlog:
            self._worker.submit(self._run_pass)

    def _run_pass(self) -> float:
        if not self._is_closed:
            with suppress(ClusterError, ray.exceptions.RayError):  # the head is lost, or the cluster is ending
                self._reconcile()
        return PASS_INTERVAL_S

    def _reconcile(self) -> None:
        with self._dispatcher.lock:
            pools = self._dispatcher.pools_in_use()
            has_tasks = any(pool.tasks for pool in pools)
        self._set_hold(has_tasks)
        if not pools and not self._ray_actors.ids:
            return
        view = self._view_cluster(is_starving=any(pool.starving_since is not None for pool in pools))
        with self._dispatcher.lock:
            self._scaler.run_pass(pools, view, self._dispatcher.now())
            wanted = {actor.id: (pool, actor) for pool in pools for actor in pool.actors.values()}
        self._report_warnings()
        for actor_id in self._ray_actors.ids - wanted.keys():
            self._ray_actors.kill(actor_id)
        for pool, actor in wanted.values():
            if actor.state is ActorState.PENDING:
                self._start_or_check(pool, actor)

    def _start_or_check(self, pool: Pool, actor: Actor) -> None:
        if actor.id in self._ray_actors.ids:
            failure = self._ray_actors.failure_of(actor.id)
        else:
            failure = self._ray_actors.start(actor, pool.spec)
        with self._dispatcher.lock:
            if failure and actor.state is ActorState.PENDING:
                pool.actor_died(actor, failure)

    def _view_cluster(self, is_starving: bool) -> ClusterView:
        if time.monotonic() - self._viewed_at < VIEW_MAX_AGE_S:
            return self._view
        settings = self._settings()
        nodes = {node.ray.node_id: node for node in self._cluster.request(ListNodes()) if node.ray}
        progress = self._cluster.request(GetProgress())
        lacks_nodes = progress.healthy_nodes < progress.wanted_nodes
        is_steady = progress.is_ready and progress.is_settled and not lacks_nodes
        may_grow = not is_steady or (settings.autoscale and progress.ranked_nodes < progress.max_nodes)
        totals = _node_resources() if is_starving and not may_grow else []
        self._view = ClusterView(
            nodes, settings.idle_timeout, settings.start_timeout, may_grow, totals, progress.unplaced_work
        )
        self._viewed_at = time.monotonic()
        self._dispatcher.wants_slots = lacks_nodes and self._nodes_share_slots()
        return self._view

    def _nodes_share_slots(self) -> bool:
        """A node that reserves its slots could not give a lent one back."""
        if self._shares_slots is None:
            self._shares_slots = self._cluster.request(GetStatus()).slots == "share"
        return self._shares_slots

    def _set_hold(self, wanted: bool) -> None:
        """Ray sees no work while Spark computes a task's next batch and the actors have gone."""
        if wanted != self._is_holding:
            self._cluster.request(SetHold(self._hold) if wanted else ReleaseHold(self._hold.name))
            self._is_holding = wanted

    def _report_warnings(self) -> None:
        while self._scaler.warnings:
            text = self._scaler.warnings.pop(0)
            if time.monotonic() - self._warned_at.get(text, -math.inf) > WARNING_INTERVAL_S:
                self._warned_at[text] = time.monotonic()
                self._cluster.request(RecordEvent(EventKind.WARNING, text))


def _node_resources() -> list[Resources]:
    if not ray.is_initialized():
        return []
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _job_id() -> str:
    if not ray.is_initialized():
        return ""
    return str(ray.get_runtime_context().get_job_id())


def _options_for(actor: Actor, spec: PoolSpec) -> dict[str, Any]:
    options = {"num_cpus": 0, **spec.ray_options}
    if not actor.reserves_cpu:
        options["num_cpus"] = 0
    if not any(options.get(name) for name in ("num_cpus", "num_gpus", "memory", "resources")):
        options["memory"] = 1  # a byte, which the driver's node does not offer
    if actor.preferred_node and not any(name in options for name in _PLACEMENT_OPTIONS):
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(actor.preferred_node, soft=True)
    options.setdefault("scheduling_strategy", "SPREAD")
    return options
