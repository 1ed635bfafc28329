"""The state of one pool of map_batches: its actors, the Spark tasks that use it, and who gets which actor.

It does no I/O and takes no lock, and time is an input.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from ..wire.messages.streaming import ActorAddress, JoinPool
from .streaming_options import PoolSpec

LEASES_PER_ACTOR = 2  # one batch is on its way while the actor works on another
MIN_WINDOW = 2
START_ATTEMPTS_PER_ACTOR = 3


class ActorState(Enum):
    PENDING = auto()  # Ray has yet to place it
    LOADING = auto()
    READY = auto()
    DRAINING = auto()  # it finishes its batches, and gets no more
    GONE = auto()


@dataclass(eq=False)
class Actor:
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
