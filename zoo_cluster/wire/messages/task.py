"""Between a Spark task and the controller. The controller closes the link to decline a task, or to free its slot."""

from dataclasses import field

from ..codec import Message
from ..immutable import immutable
from ..specs import NodeSpec


@immutable
class TaskOffer(Message):
    """A task has started, and offers its executor."""

    request_id: str
    executor_id: str
    host: str
    cores: int | None = None
    gpus: list[str] = field(default_factory=list)
    group: str | None = None  # that the task was launched for


@immutable
class StartAgent(Message):
    node: NodeSpec


@immutable
class AgentSpawned(Message):
    error: str | None = None


@immutable
class ProbeMe(Message):
    """A task of `zoo-cluster doctor` asks the driver to connect to it."""

    ip: str
    port: int


@immutable
class ProbeResult(Message):
    problem: str | None = None


@immutable
class ExecutorCheck:
    """What a node on one executor would get, or why it could not start there. Sizes are in bytes."""

    host: str
    cores: int
    memory: int = 0
    object_store: int = 0
    problems: list[str] = field(default_factory=list)
