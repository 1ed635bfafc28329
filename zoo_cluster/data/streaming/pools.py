"""The pools of map_batches: their actors, the Spark tasks that use them, who gets which actor, and how many there are.

It runs in the user's process. It does no I/O and takes no lock, and time is an input, so tests drive it directly.

A pool has an actor for each of its tasks, within its range, and loses those that stay idle. The hard case is a pool
for which Ray has no room: its tasks hold Spark's slots while they wait, so waiting may never end. Such a pool is
*starving*, and gets these remedies, the mildest first: the actors of unused pools go; one actor does without its CPU;
a rival pool gives up an actor; and after `start_timeout` its tasks fail.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ...wire.immutable import immutable
from ...wire.messages.streaming import ActorAddress, JoinPool
from ...wire.reports import Resources
from ...wire.states import NodeState
from ...wire.views import NodeView

LEASES_PER_ACTOR = 2  # one batch is on its way while the actor works on another
MIN_WINDOW = 2
START_ATTEMPTS_PER_ACTOR = 3
PLACEMENT_PATIENCE_S = 3.0  # after this, an actor that Ray has not placed is taken to lack resources
SLOW_START_S = 30.0  # or after this, if Ray seems to have its resources: an actor may also wait for a placement group
MIN_IDLE_S = 1.0  # a shorter pause is only the gap between two batches


@immutable
class PoolSpec:
    """What a pool's actors run and need."""

    fingerprint: str  # the same for equal calls of map_batches
    name: str  # of the function, for messages
    min_actors: int
    max_actors: int | None  # None: as many as there are Spark tasks
    resources: Resources = field(default_factory=dict)  # what each actor reserves, by Ray's names
    ray_options: dict[str, Any] = field(default_factory=dict, repr=False)
    pickled_function: bytes = field(default=b"", repr=False)  # the arguments of BatchFunction


class ActorState(Enum):
    PENDING = auto()  # Ray has yet to place it
    LOADING = auto()
    READY = auto()
    DRAINING = auto()  # it finishes its batches, and gets no more
    GONE = auto()


@dataclass(eq=False)
class Actor:
    """An actor that should exist. Ray's own follows, at the supervisor's next pass."""

    id: str
    last_active: float  # when it was asked for, placed, loaded or used
    preferred_node: str | None = None  # Ray's id
    reserves_cpu: bool = True
    state: ActorState = ActorState.PENDING
    address: ActorAddress | None = None
    leases: int = 0

    @property
    def ray_node_id(self) -> str | None:
        """Where it is, or is expected."""
        return self.address.ray_node_id if self.address else self.preferred_node

    @property
    def host(self) -> str | None:
        return self.address.host if self.address else None


@dataclass(eq=False)
class Task:
    """One attempt of a Spark task."""

    host: str
    stage_id: int
    links: int = 0
    error: str | None = None


@dataclass(eq=False)
class Lease:
    """A task's claim to an actor for one batch. `wake` is called when it is granted or its task has failed."""

    task: Task
    wake: Callable[[], None] = field(repr=False)
    actor: Actor | None = None


class Pool:
    """The state of one call of map_batches. Whoever reads or changes it holds the dispatcher's lock."""

    def __init__(self, spec: PoolSpec) -> None:
        self.spec = spec
        self.actors: dict[str, Actor] = {}
        self.tasks: dict[str, Task] = {}
        self.waiting: list[Lease] = []  # the oldest first
        self.has_started = False
        self.last_active = -math.inf
        self.starving_since: float | None = None  # batches wait, and Ray has placed no actor
        self.last_remedy = -math.inf  # when room was last made for it
        self._failed_starts = 0
        self._refused_stages: dict[int, str] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting) or any(actor.leases for actor in self.actors.values())

    @property
    def window(self) -> int:
        """How many batches each task should have in flight, so that together they keep every actor busy."""
        return max(MIN_WINDOW, math.ceil(LEASES_PER_ACTOR * len(self.actors) / max(1, len(self.tasks))))

    def actors_in(self, *states: ActorState) -> list[Actor]:
        return [actor for actor in self.actors.values() if actor.state in states]

    def tasks_by_host(self) -> Counter[str]:
        return Counter(task.host for task in self.tasks.values())

    def join(self, join: JoinPool) -> Task:
        new_task = Task(join.host, join.stage_id, error=self._refused_stages.get(join.stage_id))
        task = self.tasks.setdefault(join.task_id, new_task)
        task.links += 1
        return task

    def leave(self, task_id: str) -> None:
        self.tasks[task_id].links -= 1
        if not self.tasks[task_id].links:
            del self.tasks[task_id]

    def acquire(self, lease: Lease, now: float) -> None:
        if lease.task.error:
            lease.wake()
            return
        self.waiting.append(lease)
        self._dispatch(now)

    def release(self, lease: Lease, now: float) -> None:
        """Ends a lease, granted or not."""
        if lease.actor:
            lease.actor.leases -= 1
            lease.actor.last_active = now
        elif lease in self.waiting:
            self.waiting.remove(lease)
        self._dispatch(now)

    def actor_placed(self, actor: Actor, address: ActorAddress, now: float) -> None:
        actor.state = ActorState.LOADING
        actor.address = address
        actor.last_active = now
        self.starving_since = None

    def actor_loaded(self, actor: Actor, now: float) -> None:
        if actor.state is ActorState.LOADING:
            actor.state = ActorState.READY
            actor.last_active = now
            self._failed_starts = 0
            self._dispatch(now)

    def actor_died(self, actor: Actor, reason: str) -> None:
        """A start is tried again, because its node may have been lost, but not for ever."""
        if actor.state in (ActorState.PENDING, ActorState.LOADING):
            self._failed_starts += 1
        self.remove(actor)
        if self._failed_starts >= START_ATTEMPTS_PER_ACTOR * max(self.spec.min_actors, len(self.actors) + 1):
            self.fail(f"The actors of map_batches({self.spec.name}) keep dying as they start. The last one: {reason}")

    def remove(self, actor: Actor) -> None:
        actor.state = ActorState.GONE
        self.actors.pop(actor.id, None)

    def fail(self, reason: str, *, refuse_retries: bool = False) -> None:
        """Fails the tasks that use the pool now. Later ones start afresh, but for retries if those are refused."""
        for task in self.tasks.values():
            task.error = reason
            if refuse_retries:
                self._refused_stages[task.stage_id] = reason
        for lease in self.waiting:
            lease.wake()
        self.waiting.clear()
        self.starving_since = None
        self._failed_starts = 0

    def _dispatch(self, now: float) -> None:
        """Grants leases while an actor has room. Rows leave their host only if no actor there can take them."""
        self.last_active = now
        ready = self.actors_in(ActorState.READY)
        served_hosts = {actor.host for actor in ready}
        free = [actor for actor in ready if actor.leases < LEASES_PER_ACTOR]
        while free and self.waiting:
            lease = self._next_lease({actor.host for actor in free}, served_hosts)
            nearby = [actor for actor in free if actor.host == lease.task.host]
            chosen = min(nearby or free, key=lambda actor: actor.leases)
            chosen.leases += 1
            if chosen.leases == LEASES_PER_ACTOR:
                free.remove(chosen)
            self.waiting.remove(lease)
            lease.actor = chosen
            lease.wake()

    def _next_lease(self, free_hosts: set[str | None], served_hosts: set[str | None]) -> Lease:
        """A task whose host has no actor keeps its place in the queue, or it would wait for all the others."""
        for lease in self.waiting:
            if lease.task.host in free_hosts or lease.task.host not in served_hosts:
                return lease
        return self.waiting[0]


# Which actors start, and which go.


@immutable
class ClusterView:
    """What the scaler must know of the cluster."""

    nodes: dict[str, NodeView]  # by Ray's id
    idle_timeout_s: float
    start_timeout_s: float
    may_grow: bool = False  # nodes are on their way, or autoscale can add some
    node_resources: list[Resources] = field(default_factory=list)  # each node's totals; empty if they are unknown
    unplaced_work: int = 0  # how many tasks and actors wait for resources, in all of Ray


class Scaler:
    """Adds actors to pools and removes them. The supervisor then makes Ray agree."""

    def __init__(self) -> None:
        self._actor_ids = map(str, itertools.count(1))
        self.warnings: list[str] = []

    def run_pass(self, pools: Sequence[Pool], cluster: ClusterView, now: float) -> None:
        for pool in pools:
            _follow_nodes(pool, cluster, now)
            _remove_idle_actors(pool, cluster, now)
            _note_starvation(pool, now)
            _succeed_equal_pools(pool, pools)
        for pool in pools:
            rivals = [other for other in pools if other is not pool and _compete(pool, other)]
            if _lacks_resources(pool, now):
                self._make_room(pool, rivals, cluster, now)
            # What a starving rival was given must not be taken back before Ray has placed its actor.
            defers = pool.starving_since is None and any(rival.starving_since is not None for rival in rivals)
            if pool.is_busy and not defers:
                self._grow(pool, cluster, now)

    def _grow(self, pool: Pool, cluster: ClusterView, now: float) -> None:
        staying = pool.actors_in(ActorState.PENDING, ActorState.LOADING, ActorState.READY)
        for _ in range(_wanted_actors(pool, cluster) - len(staying)):
            self._add_actor(pool, now, preferred_node=_choose_node(pool, cluster))

    def _add_actor(self, pool: Pool, now: float, preferred_node: str | None = None, reserves_cpu: bool = True) -> None:
        actor = Actor(next(self._actor_ids), now, preferred_node, reserves_cpu)
        pool.actors[actor.id] = actor

    def _make_room(self, pool: Pool, rivals: list[Pool], cluster: ClusterView, now: float) -> None:
        """Takes the mildest step that may get the pool an actor."""
        pool.last_remedy = now
        unused = [rival for rival in rivals if rival.actors and not rival.tasks]
        if pool.starving_since is not None and not _can_ever_fit(pool, cluster):
            _give_up(pool, "which no node has. Ask for less, or start the cluster with larger nodes")
        elif unused:
            for rival in unused:
                _remove_all(rival)
        elif pool.starving_since is not None and not _awaits_worker(pool, cluster, now - pool.starving_since):
            self._end_starvation(pool, rivals, cluster, now, now - pool.starving_since)

    def _end_starvation(
        self, pool: Pool, rivals: list[Pool], cluster: ClusterView, now: float, starved_s: float
    ) -> None:
        pending = pool.actors_in(ActorState.PENDING)
        holders = [rival for rival in rivals if rival.actors_in(ActorState.LOADING, ActorState.READY)]
        if "CPU" in pool.spec.resources and all(actor.reserves_cpu for actor in pending):
            # CPUs are only counted, so doing without is safe, and the Spark task that waits leaves its core idle.
            pool.remove(pending[-1])
            self._add_actor(pool, now, reserves_cpu=False)
            self.warnings.append(f"map_batches({pool.spec.name}) found no free CPU, so one actor reserves none")
        elif holders:
            self._take_from_rival(pool, holders, now)
        elif starved_s > cluster.start_timeout_s:
            _give_up(
                pool,
                f"and Ray placed none within start_timeout ({cluster.start_timeout_s:g} s). "
                "Other Ray work holds the resources, or the cluster lacks nodes: see ctx.status()",
            )

    def _take_from_rival(self, pool: Pool, holders: list[Pool], now: float) -> None:
        """Two steps of one query that need the same GPU would wait for each other for ever."""
        rival = max(holders, key=lambda holder: len(holder.actors_in(ActorState.READY)))
        ready = rival.actors_in(ActorState.READY)
        for actor in rival.actors_in(ActorState.PENDING):
            rival.remove(actor)
        if len(ready) == 1:
            ready = [actor for actor in ready if _idle_s(actor, now) >= MIN_IDLE_S]
        if ready:
            min(ready, key=lambda actor: actor.leases).state = ActorState.DRAINING
            self.warnings.append(
                f"map_batches({rival.spec.name}) gives up an actor, because map_batches({pool.spec.name}) has none. "
                "Ask for less, such as a fraction of a GPU, so that both fit"
            )


def _follow_nodes(pool: Pool, cluster: ClusterView, now: float) -> None:
    for actor in pool.actors_in(ActorState.LOADING, ActorState.READY, ActorState.DRAINING):
        node = cluster.nodes.get(actor.ray_node_id or "")
        if node is None:
            if now - actor.last_active > PLACEMENT_PATIENCE_S:  # Ray may use a new node before the controller knows it
                pool.remove(actor)
        elif node.state is NodeState.DRAINING:
            actor.state = ActorState.DRAINING
    for actor in pool.actors_in(ActorState.DRAINING):
        if not actor.leases:
            pool.remove(actor)


def _remove_idle_actors(pool: Pool, cluster: ClusterView, now: float) -> None:
    timeout_s = max(cluster.idle_timeout_s, MIN_IDLE_S)
    pause_s = 0 if pool.is_busy else now - pool.last_active
    if pause_s >= timeout_s:
        _remove_all(pool)
    if pause_s >= MIN_IDLE_S and not pool.tasks:
        for actor in pool.actors_in(ActorState.PENDING):  # autoscale would add nodes for them
            pool.remove(actor)
    for actor in pool.actors_in(ActorState.READY):
        if len(pool.actors) > _wanted_actors(pool, cluster) and _idle_s(actor, now) >= timeout_s:
            pool.remove(actor)


def _succeed_equal_pools(pool: Pool, pools: Sequence[Pool]) -> None:
    """A loop that calls map_batches must not pile up idle copies of its model."""
    if pool.has_started or not pool.is_busy:
        return
    pool.has_started = True
    for other in pools:
        if other.spec.fingerprint == pool.spec.fingerprint and not other.tasks:
            _remove_all(other)


def _remove_all(pool: Pool) -> None:
    for actor in list(pool.actors.values()):
        pool.remove(actor)


def _idle_s(actor: Actor, now: float) -> float:
    return 0 if actor.leases else now - actor.last_active


def _note_starvation(pool: Pool, now: float) -> None:
    if not pool.waiting or pool.actors_in(ActorState.LOADING, ActorState.READY):
        pool.starving_since = None
    elif pool.starving_since is None:
        pool.starving_since = now


def _compete(pool: Pool, other: Pool) -> bool:
    return bool(pool.spec.resources.keys() & other.spec.resources.keys())


def _lacks_resources(pool: Pool, now: float) -> bool:
    if not pool.is_busy or now - pool.last_remedy < PLACEMENT_PATIENCE_S:
        return False
    return any(now - actor.last_active >= PLACEMENT_PATIENCE_S for actor in pool.actors_in(ActorState.PENDING))


def _awaits_worker(pool: Pool, cluster: ClusterView, starved_s: float) -> bool:
    """An actor that has its resources stays PENDING until its worker has started, which imports can delay."""
    return cluster.unplaced_work < len(pool.actors_in(ActorState.PENDING)) and starved_s < SLOW_START_S


def _can_ever_fit(pool: Pool, cluster: ClusterView) -> bool:
    if cluster.may_grow or not cluster.node_resources:
        return True
    needs = pool.spec.resources.items()
    return any(all(node.get(name, 0) >= amount for name, amount in needs) for node in cluster.node_resources)


def _give_up(pool: Pool, why: str) -> None:
    """Spark's retries are refused at once, because each would hold its task slot for just as long."""
    needs = pool.spec.resources or "a node"
    pool.fail(f"An actor of map_batches({pool.spec.name}) needs {needs}, {why}.", refuse_retries=True)
    _remove_all(pool)


def _usable_nodes(cluster: ClusterView) -> dict[str, NodeView]:
    nodes = cluster.nodes.items()
    return {ray_id: node for ray_id, node in nodes if node.state is NodeState.RUNNING and node.rank is not None}


def _wanted_actors(pool: Pool, cluster: ClusterView) -> int:
    """One for each Spark task, within the pool's range."""
    wanted = len(pool.tasks)
    if pool.spec.max_actors is not None:
        wanted = min(wanted, pool.spec.max_actors)
    elif not pool.spec.resources:  # nothing else would limit them
        wanted = min(wanted, sum(node.cores for node in _usable_nodes(cluster).values()))
    return max(wanted, pool.spec.min_actors)


def _choose_node(pool: Pool, cluster: ClusterView) -> str | None:
    """The pool's first actors are spread over the nodes. Those that follow the tasks go where these lack one."""
    nodes = _usable_nodes(cluster)
    if pool.spec.resources or not nodes:
        return None  # only Ray knows what is free
    actors_on_node = Counter(actor.ray_node_id for actor in pool.actors.values())
    unserved_tasks = pool.tasks_by_host()
    for ray_id, node in nodes.items():
        unserved_tasks[node.host] -= actors_on_node[ray_id]
    follows_tasks = len(pool.actors) >= pool.spec.min_actors

    def cost(ray_id: str) -> tuple[float, ...]:
        node = nodes[ray_id]
        load = actors_on_node[ray_id] / max(1, node.cores)
        is_needed = follows_tasks and load < 1 and unserved_tasks[node.host] > 0
        return not is_needed, load, -unserved_tasks[node.host]

    return min(nodes, key=cost)
