"""The Spark application's executors, and how they are cut into nodes. The launcher tells the controller."""

from collections import Counter
from dataclasses import field
from fractions import Fraction
from functools import cache, cached_property

from .immutable import immutable


@immutable
class ExecutorProfile:
    """Executors of a size that the application does not have by itself. Only dynamic allocation can get them."""

    cores: int
    gpus: int = 0
    memory: int | None = None  # beside the JVM; None: as the application's own executors


@immutable
class Executor:
    """One executor as Spark lists it, or as far as a task on it can tell."""

    id: str
    host: str
    cores: int
    gpus: tuple[str, ...] = ()
    decommissioning: bool = False
    profile: ExecutorProfile | None = None  # None: one of the application's own


@immutable
class Allocation:
    """What the Spark application has, and what it can get."""

    executors: dict[str, Executor] = field(default_factory=dict)
    is_partial: bool = False  # only executors with a node are listed, and no task can be steered
    local: bool = False
    dynamic: bool = False
    expected_executors: int | None = None  # those that it should have without further work; None: too early to tell
    initial_executors: int = 0  # those that dynamic allocation starts with
    max_executors: int | None = None  # under dynamic allocation, of each profile
    executor_cores: int | None = None  # of the largest one that it can get
    executor_gpus: int = 0
    task_cpus: float = 1
    task_gpus: float = 0
    whole_gpus: bool = True  # False: a task that asks for a GPU gets only a part of one
    gpu_profile_obstacle: str | None = None  # why Spark could not start an executor with GPUs for a profile
    has_other_jobs: bool = False

    def tasks_on(self, cores: int) -> float:
        """Returns how many tasks so many cores stand for. Spark reckons a task's share of a core in decimals."""
        return _tasks_on(cores, self.task_cpus)

    @cached_property
    def executors_per_host(self) -> Counter[str]:
        return Counter(executor.host for executor in self.executors.values())

    @cached_property
    def executors_per_profile(self) -> Counter[ExecutorProfile | None]:
        return Counter(executor.profile for executor in self.executors.values())


@immutable
class Shape:
    """How executors are cut into the nodes of one group."""

    cores: int | None = None
    gpus: int | None = None
    nodes_per_executor: int = 1
    reserves_slots: bool = False
    uses_profile: bool = False  # one task with a resource profile holds a node, instead of one plain task per slot
    executor: ExecutorProfile | None = None  # each node has such an executor to itself


@cache  # the policy asks for each executor, in each pass
def _tasks_on(cores: int, task_cpus: float) -> float:
    return float(cores / Fraction(str(task_cpus)))
