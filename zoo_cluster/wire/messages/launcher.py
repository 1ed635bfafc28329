"""What a launcher tells the controller."""

from ..allocation import Allocation
from ..codec import Message
from ..immutable import immutable


@immutable
class AllocationChanged(Message):
    allocation: Allocation


@immutable
class TasksEnded(Message):
    """One task, or all tasks of a job. An error counts once."""

    request_ids: tuple[str, ...]
    error: str | None = None
    executor_id: str | None = None  # where the error was met


@immutable
class ExecutorLost(Message):
    executor_id: str
    reason: str  # in Spark's words


@immutable
class DriverAgentSpawned(Message):
    node_id: str
    error: str | None = None


@immutable
class LauncherError(Message):
    text: str


@immutable
class ApplicationEnded(Message):
    reason: str = "its Spark application ended"
    failed: bool = False


LauncherEvent = AllocationChanged | TasksEnded | ExecutorLost | DriverAgentSpawned | LauncherError | ApplicationEnded
