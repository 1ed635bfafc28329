"""Keeps the Ray actors of map_batches as the scaler wants them, on a thread of its own."""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import ray

from ..wire.calls import Requester
from ..wire.errors import ClusterError
from ..wire.events import EventKind
from ..wire.messages.client import GetProgress, GetStatus, ListNodes, RecordEvent, ReleaseHold, SetHold
from ..wire.settings import Settings
from ..wire.views import Hold, HoldKind
from ..wire.worker import Worker
from . import streaming_ray
from .streaming_dispatcher import Dispatcher
from .streaming_pool import Actor, ActorState, Pool
from .streaming_ray import RayActors
from .streaming_scaler import ClusterView, Scaler

PASS_INTERVAL_S = 0.25
VIEW_MAX_AGE_S = 1.0
WARNING_INTERVAL_S = 60.0
JOIN_TIMEOUT_S = 2.0
# It names no node: a batch can go to another actor, so a drain needs to wait no longer than drain_timeout.
_HOLD = Hold("map_batches", HoldKind.WORK, node_ids=())


class Supervisor:
    """Ray and the controller can block, so it calls neither while it holds the dispatcher's lock."""

    def __init__(
        self, cluster: Requester, settings: Callable[[], Settings], dispatcher: Dispatcher, ray_actors: RayActors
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
        self._shares_slots: bool | None = None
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
            self._scaler.run_pass(pools, view, time.monotonic())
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
        totals = streaming_ray.node_resources() if is_starving and not may_grow else []
        self._view = ClusterView(nodes, settings.idle_timeout, settings.start_timeout, may_grow, totals)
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
            self._cluster.request(SetHold(_HOLD) if wanted else ReleaseHold(_HOLD.name))
            self._is_holding = wanted

    def _report_warnings(self) -> None:
        while self._scaler.warnings:
            text = self._scaler.warnings.pop(0)
            if time.monotonic() - self._warned_at.get(text, -math.inf) > WARNING_INTERVAL_S:
                self._warned_at[text] = time.monotonic()
                self._cluster.request(RecordEvent(EventKind.WARNING, text))
