"""Between an agent and the runners that it has the fork server start. The first message to a runner is its job."""

from dataclasses import field
from typing import Any

from ..calls import Call, Reply, Request
from ..codec import Message
from ..immutable import immutable
from ..reports import GcsReport
from ..specs import DrainMode, HookSpec, MemoryLimit
from .agent import AgentEvent, FlushOutput, GcsRequest, MeasureSpeed

# The Ray runner.


@immutable
class StartRay(Message):
    """The job of a Ray runner. Calls follow once it has sent RayStarted."""

    options: dict[str, Any] = field(repr=False)  # of `ray start`
    node_dir: str
    env: dict[str, str]
    fast_start: bool
    dashboard: bool
    block_secret: str = field(repr=False)
    is_trial: bool = False  # of the fast start: the node counts as started only once it has run a task
    agent_pid: int = 0
    memory_limit: MemoryLimit | None = None
    store_gcs: bool = False  # if this Ray can
    api_port: int | None = None  # for the tunnel to the API server, with encryption


@immutable
class StepReached(Message):
    """Ray's start has come this far."""

    name: str


@immutable
class RayDaemon:
    pid: int
    name: str


@immutable
class RayStarted(Message):
    """The raylet has registered."""

    ray_node_id: str
    gcs_address: str
    fast_start: bool
    daemons: list[RayDaemon]
    gcs_is_stored: bool = False


@immutable
class RayFailed(Message):
    """The start has failed, or a daemon has died. The flags tell the agent which other way it can try."""

    reason: str
    lacks_private_name: bool = False  # one that the fast start needs
    blames_gcs_store: bool = False


@immutable
class RelaunchGcs(Message):
    """Replace the GCS, and nothing else. `GcsChanged` tells the outcome."""

    attempt: int


@immutable
class GcsChanged(Message):
    """A GCS that has a store has gone, or a new one listens."""

    report: GcsReport
    pid: int | None = None


@immutable
class ApiServerLaunched(Message):
    """Names the leader of the process group to kill first when memory runs out."""

    process: tuple[int, int]  # pid and start time


@immutable
class DrainRaylet(Request[bool]):
    """Gives whether Ray has accepted."""

    mode: DrainMode
    time_left_s: float | None = None


RunnerRequest = GcsRequest | MeasureSpeed | FlushOutput | DrainRaylet
ToRayRunner = Call | RelaunchGcs
FromRayRunner = StepReached | RayStarted | RayFailed | GcsChanged | ApiServerLaunched | AgentEvent | Reply

# The server of `preload`. It sends an AgentEvent if a module that the setting names rules out forking.


@immutable
class Preload(Message):
    modules: list[str]
    node_dir: str


@immutable
class PreloadStarted(Message):
    pid: int


# The hook runner.


@immutable
class RunHook(Message):
    """The job of a hook runner."""

    hook: HookSpec
    interval_s: float | None = None  # None: call it once


@immutable
class HookStarted(Message):
    """Names the process to kill if a call takes too long."""

    process: tuple[int, int]  # pid and start time


@immutable
class HookOutcome(Message):
    """How one call of the hook ended."""

    error: str | None = None
    evacuate: str | None = None  # its reason for raising Evacuate


FromHookRunner = HookStarted | HookOutcome
