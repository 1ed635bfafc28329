"""The messages of map_batches: between Spark tasks, the dispatcher on the driver, and Ray actors."""

from dataclasses import field

from ..codec import Message
from ..immutable import immutable

# For both ends of a stream of batches. It is long, because the kernel also gives up on a live peer that reads nothing,
# as one does whose model holds the GIL.
BATCH_GIVE_UP_S = 900.0


@immutable
class DispatcherAddress:
    """How tasks and actors reach the dispatcher. It holds the secret, so it travels with their code, not on a link."""

    hosts: list[str]
    port: int
    lease_ttl: float
    secret: str = field(repr=False)


@immutable
class ActorAddress:
    """Where an actor takes batches."""

    host: str
    ray_node_id: str
    ray_actor_id: str
    ip: str
    port: int


# From a Spark task to the dispatcher. A task has one link for each batch that it may have in flight.


@immutable
class JoinPool(Message):
    """The first message on a task's link."""

    pool_id: str
    task_id: str
    stage_id: int
    host: str


@immutable
class AcquireLease(Message):
    """Asks for an actor for one batch. The answer is LeaseGranted or LeaseRefused, however long that takes."""


@immutable
class CheckLease(Message):
    """Asks whether an actor that is silent is still alive. The answer is LeaseStatus."""


@immutable
class ReleaseLease(Message):
    actor_lost: bool = False


# From the dispatcher to a Spark task.


@immutable
class LeaseGranted(Message):
    actor_id: str
    address: ActorAddress
    window: int  # how many batches the task should keep in flight


@immutable
class LeaseRefused(Message):
    reason: str


@immutable
class LendSlot(Message):
    """The cluster lacks a node, and the task should offer its executor. It may come before the answer to a request."""


@immutable
class LeaseStatus(Message):
    is_valid: bool


# From an actor to the dispatcher. The link stays open for as long as the actor lives.


@immutable
class ActorPlaced(Message):
    """The first message on an actor's link. The actor has its resources, and begins to load the model."""

    actor_id: str
    address: ActorAddress


@immutable
class ActorLoaded(Message):
    pass


@immutable
class ActorFailed(Message):
    traceback: str


# Between a Spark task and an actor.


@immutable
class OpenBatchLink(Message):
    """The first message to an actor. The task names the one that it means, since a port may pass to another.

    Then each batch is a payload in Arrow's stream format, which is answered by another, or by BatchFailed.
    """

    actor_id: str


@immutable
class BatchFailed(Message):
    """The user's function has raised. The actor lives on."""

    traceback: str
