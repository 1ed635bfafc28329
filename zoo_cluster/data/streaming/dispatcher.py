"""The server on the driver that leases actors to Spark tasks, a batch at a time. No row passes through it."""

import math
import socket
import threading
import time
from collections.abc import Callable

from ...wire import network
from ...wire.calls import refuse
from ...wire.channel import Channel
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
from ...wire.threaded_server import ThreadedServer
from .pools import Actor, ActorState, Lease, Pool, Task
from .service import PoolSpec

PEER_CHECK_INTERVAL_S = 0.5
LEND_INTERVAL_S = 3.0
MAX_STRANGERS = 4096  # all tasks of a large stage call at once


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
        self._server = ThreadedServer(listener, self._attend, "zoo_cluster-dispatcher", MAX_STRANGERS)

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

    def pools_in_use(self) -> list[Pool]:
        return [pool for pool in self._pools.values() if pool.tasks or pool.actors]

    def _attend(self, connection: socket.socket) -> None:
        channel = Channel(connection, self.address.secret, caller=False)
        greeting: JoinPool | ActorPlaced = channel.receive(JoinPool | ActorPlaced, self.address.lease_ttl)
        self._server.trust(connection)
        network.keep_alive(connection, self.address.lease_ttl)
        try:
            match greeting:
                case JoinPool():
                    self._attend_task(channel, greeting)
                case ActorPlaced():
                    self._attend_actor(channel, greeting)
                case _:
                    refuse(greeting)
        finally:
            self._on_change()

    def _attend_task(self, channel: Channel, join: JoinPool) -> None:
        with self.lock:
            pool = self._pools[join.pool_id]
            task = pool.join(join)
        try:
            while True:
                channel.receive(AcquireLease, None)
                self._serve_lease(channel, pool, task)
        finally:
            with self.lock:
                pool.leave(join.task_id)

    def _serve_lease(self, channel: Channel, pool: Pool, task: Task) -> None:
        """The lease ends with its link, so a task that is killed keeps no actor."""
        answered = threading.Event()
        lease = Lease(task, answered.set)
        with self.lock:
            pool.acquire(lease, time.monotonic())
            if not pool.actors:
                self._on_change()
        try:
            self._borrow_slot(channel, task)
            while not answered.wait(PEER_CHECK_INTERVAL_S):
                channel.read()  # raises if the task is gone
                self._borrow_slot(channel, task)
            if lease.actor and lease.actor.address:
                channel.send(LeaseGranted(lease.actor.id, lease.actor.address, pool.window))
                self._await_release(channel, pool, task, lease.actor)
            else:
                channel.send(LeaseRefused(str(task.error)))
        finally:
            with self.lock:
                pool.release(lease, time.monotonic())

    def _borrow_slot(self, channel: Channel, task: Task) -> None:
        """A new node needs a Spark task to start it, and the tasks that wait for that node may hold every slot."""
        if not self.wants_slots:
            return
        now = time.monotonic()
        with self.lock:
            if now - self._lent_at.get(task.host, -math.inf) < LEND_INTERVAL_S:
                return
            self._lent_at[task.host] = now
        channel.send(LendSlot())

    def _await_release(self, channel: Channel, pool: Pool, task: Task, actor: Actor) -> None:
        message = channel.receive(CheckLease | ReleaseLease, None)
        while isinstance(message, CheckLease):
            self._borrow_slot(channel, task)
            channel.send(LeaseStatus(is_valid=actor.state is not ActorState.GONE))
            message = channel.receive(CheckLease | ReleaseLease, None)
        if message.actor_lost:
            with self.lock:
                pool.remove(actor)

    def _attend_actor(self, channel: Channel, placed: ActorPlaced) -> None:
        with self.lock:
            pool = next((pool for pool in self._pools.values() if placed.actor_id in pool.actors), None)
            if pool is None:  # it is being killed
                return
            actor = pool.actors[placed.actor_id]
            pool.actor_placed(actor, placed.address, time.monotonic())
        try:
            while True:
                self._hear_actor(pool, actor, channel.receive(ActorLoaded | ActorFailed, None))
        finally:
            with self.lock:
                pool.actor_died(actor, f"its process on {placed.address.host} ended. See ctx.events() and ctx.logs().")

    def _hear_actor(self, pool: Pool, actor: Actor, message: ActorLoaded | ActorFailed) -> None:
        with self.lock:
            match message:
                case ActorLoaded():
                    pool.actor_loaded(actor, time.monotonic())
                case ActorFailed():
                    if actor.state is not ActorState.GONE:
                        pool.fail(f"map_batches could not load {pool.spec.name} on {actor.host}:\n{message.traceback}")
                    pool.remove(actor)
                case _:
                    refuse(message)
