"""Between the controller and its owner, over the pair of sockets that they share.

The owner is a client like any other, so its link also carries calls and notices. The messages here are what only it
has: it lends the controller its Spark application, and it keeps what is left when the controller has exited.
"""

from dataclasses import field
from typing import Any

from ..allocation import Allocation, Shape
from ..codec import Message
from ..events import Event
from ..immutable import immutable
from ..snapshot import Snapshot
from ..specs import NO_DRIVER_SHARE, ClusterSpec, DriverShare, NodeSpec
from ..views import Progress
from ..workers import WorkerRecord

LINK_SECRET = "no other process has these sockets"
MAX_MESSAGE_BYTES = 60 * 2**20  # more than on other links: enough for the status of 10,000 nodes


@immutable
class DriverPython:
    """Where the owner has its libraries."""

    library_folders: list[str] = field(default_factory=list)
    base_prefix: str = ""  # a venv may be on top of a conda environment


@immutable
class DriverHadoop:
    """What the owner's Spark says of Hadoop."""

    has_jvm: bool = False  # which then has the configuration. Spark Connect has none
    properties: dict[str, str] = field(default_factory=dict, repr=False)
    jars: list[str] = field(default_factory=list)
    secure_root: str | None = None  # the default file system, if Hadoop uses Kerberos


@immutable
class ControllerOrders:
    """What a controller reads from its standard input. It holds the secrets, which no command line may show."""

    cluster: ClusterSpec
    settings: dict[str, Any] = field(repr=False)
    owner: tuple[int, int]  # pid and start time
    sockets: dict[str, int]  # the descriptors that it inherits, by use: see `controller/main.py`
    app_name: str = ""
    dashboard_url: str | None = None
    log_folder: str | None = None
    driver_share: DriverShare = NO_DRIVER_SHARE
    driver_is_in_cluster: bool = False
    page_token: str = field(default="", repr=False)
    python: DriverPython = DriverPython()
    hadoop: DriverHadoop = DriverHadoop()
    authority: str | None = field(default=None, repr=False)  # of a cluster that encrypts: see `controller/authority.py`


# What the controller asks of the launcher.


@immutable
class RequestTasks(Message):
    """One Spark task for each request id, on the executor that is named with it, or anywhere.

    Each makes an offer to the controller, or is reported in TasksEnded.
    """

    tasks: dict[str, str | None]
    group: str
    shape: Shape


@immutable
class WithdrawTasks(Message):
    """Takes back the tasks that still wait for a slot."""

    in_use: list[str]


@immutable
class TaskReleased(Message):
    request_id: str


@immutable
class StartDriverAgent(Message):
    """The answer is DriverAgentSpawned."""

    node: NodeSpec


LauncherOrder = RequestTasks | WithdrawTasks | TaskReleased | StartDriverAgent

# What the launcher tells the controller.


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

# What the owner keeps.


@immutable
class NewEvents(Message):
    """They come as they happen, so the owner has them even if the controller is killed."""

    events: list[Event]
    count: int  # of all events so far


@immutable
class KeptLogs(Message):
    """The last output of one node."""

    names: list[int | str]  # by which `logs()` finds it
    previous: bool
    files: dict[str, str]


@immutable
class KeptWorker(Message):
    record: WorkerRecord


@immutable
class FinalState(Message):
    progress: Progress
    snapshot: Snapshot
    snapshot_before_stop: Snapshot
    last_failure_logs: dict[str, str]


Keepsake = NewEvents | KeptLogs | KeptWorker | FinalState
