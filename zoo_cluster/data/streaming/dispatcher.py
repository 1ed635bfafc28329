"""The server in the user's process that leases actors to Spark tasks, a batch at a time. No row passes through it.

Each task and each actor keeps a stream to it, and what they have ends with that stream. So nothing has a deadline, and
this process may be paused for any time: its kernel keeps the streams alive, and tasks wait for their next lease. If it
dies, the kernel ends them, and the tasks fail at once.
"""

import math
import socket
import threading
import time
from collections.abc import Callable

from ...wire.calls import refuse
from ...wire.channel import PeerClosed
from ...wire.messages.streaming import (
    AcquireLease,
    ActorFailed,
    ActorLoaded,
    ActorPlaced,
    CheckLease,
    DispatcherAddress,
    JoinPool,
    LeaseGranted,
    LeaseRefused,
    LeaseStatus,
    LendSlot,
    ReleaseLease,
)
from ...wire.stream import Stream, StreamServer
from .pools import Actor, ActorState, Lease, Pool, PoolSpec, Task

PEER_CHECK_INTERVAL_S = 0.5
LEND_INTERVAL_S = 3.0
MAX_CLOCK_STEP_S = 2.0


class Dispatcher:
    """Applies what tasks and actors say to the pools. Whoever reads or changes a pool holds `lock`."""

    def __init__(self, listener: socket.socket, address: DispatcherAddress) -> None:
        self.lock = threading.Lock()
        self.address = address
        self.wants_slots = False
        self._lent_at: dict[str, float] = {}  # by host
        self._on_change: Callable[[], None] = lambda: None
        self._pools: dict[str, Pool] = {}
        self._specs: dict[str, PoolSpec] = {}  # by fingerprint, so that a large function is kept once
        self._clock_s = 0.0
        self._clock_read_at = time.monotonic()
        self._server = StreamServer(listener, address.secret, self._attend, "zoo_cluster-dispatcher", address.lease_ttl)

    def start(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when actors may have to start or go."""
        self._on_change = on_change
        self._server.start()

    def close(self) -> None:
        self._server.close()

    def add_pool(self, spec: PoolSpec) -> str:
        """Returns its id. It is never forgotten, because a view or a stream may hold its plan.

        An equal call gets a pool of its own, since the files that its model loads may have changed.
        """
        with self.lock:
            pool_id = str(len(self._pools))
            self._pools[pool_id] = Pool(self._specs.setdefault(spec.fingerprint, spec))
        return pool_id

    def now(self) -> float:
        """The pools' time, for one who holds `lock`. The supervisor reads it often, so a long step is a pause.

        That must not count, or a pool would give up on actors that nobody could have started meanwhile.
        """
        read_at = time.monotonic()
        self._clock_s += min(read_at - self._clock_read_at, MAX_CLOCK_STEP_S)
        self._clock_read_at = read_at
        return self._clock_s

    def pools_in_use(self) -> list[Pool]:
        return [pool for pool in self._pools.values() if pool.tasks or pool.actors]

    def _attend(self, stream: Stream) -> None:
        greeting: JoinPool | ActorPlaced = stream.receive(JoinPool | ActorPlaced)
        try:
            match greeting:
                case JoinPool():
                    self._attend_task(stream, greeting)
                case ActorPlaced():
                    self._attend_actor(stream, greeting)
                case _:
                    refuse(greeting)
        finally:
            self._on_change()

    def _attend_task(self, stream: Stream, join: JoinPool) -> None:
        with self.lock:
            pool = self._pools[join.pool_id]
            task = pool.join(join)
        try:
            while True:
                stream.receive(AcquireLease)
                self._serve_lease(stream, pool, task)
        finally:
            with self.lock:
                pool.leave(join.task_id)

    def _serve_lease(self, stream: Stream, pool: Pool, task: Task) -> None:
        """The lease ends with its link, so a task that is killed keeps no actor."""
        answered = threading.Event()
        lease = Lease(task, answered.set)
        with self.lock:
            pool.acquire(lease, self.now())
            if not pool.actors:
                self._on_change()
        try:
            self._borrow_slot(stream, task)
            while not answered.wait(PEER_CHECK_INTERVAL_S):
                if stream.has_news():  # a task says nothing while it waits
                    raise PeerClosed("the task is gone")
                self._borrow_slot(stream, task)
            if lease.actor and lease.actor.address:
                stream.send(LeaseGranted(lease.actor.id, lease.actor.address, pool.window))
                self._await_release(stream, pool, task, lease.actor)
            else:
                stream.send(LeaseRefused(str(task.error)))
        finally:
            with self.lock:
                pool.release(lease, self.now())

    def _borrow_slot(self, stream: Stream, task: Task) -> None:
        """A new node needs a Spark task to start it, and the tasks that wait for that node may hold every slot."""
        if not self.wants_slots:
            return
        with self.lock:
            now = self.now()
            if now - self._lent_at.get(task.host, -math.inf) < LEND_INTERVAL_S:
                return
            self._lent_at[task.host] = now
        stream.send(LendSlot())

    def _await_release(self, stream: Stream, pool: Pool, task: Task, actor: Actor) -> None:
        message = stream.receive(CheckLease | ReleaseLease)
        while isinstance(message, CheckLease):
            self._borrow_slot(stream, task)
            stream.send(LeaseStatus(is_valid=actor.state is not ActorState.GONE))
            message = stream.receive(CheckLease | ReleaseLease)
        if message.actor_lost:
            with self.lock:
                pool.remove(actor)

    def _attend_actor(self, stream: Stream, placed: ActorPlaced) -> None:
        with self.lock:
            pool = next((pool for pool in self._pools.values() if placed.actor_id in pool.actors), None)
            if pool is None:  # it is being killed
                return
            actor = pool.actors[placed.actor_id]
            pool.actor_placed(actor, placed.address, self.now())
        try:
            while True:
                self._hear_actor(pool, actor, stream.receive(ActorLoaded | ActorFailed))
        finally:
            with self.lock:
                pool.actor_died(actor, f"its process on {placed.address.host} ended. See ctx.events() and ctx.logs().")

    def _hear_actor(self, pool: Pool, actor: Actor, message: ActorLoaded | ActorFailed) -> None:
        with self.lock:
            match message:
                case ActorLoaded():
                    pool.actor_loaded(actor, self.now())
                case ActorFailed():
                    if actor.state is not ActorState.GONE:
                        pool.fail(f"map_batches could not load {pool.spec.name} on {actor.host}:\n{message.traceback}")
                    pool.remove(actor)
                case _:
                    refuse(message)
