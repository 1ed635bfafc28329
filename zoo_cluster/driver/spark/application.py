"""What a SparkContext and a Spark Connect session have in common: an application, as its properties describe it.

It lives in the user's process. The rest of the package sees Spark through this class, and the controller only through
the `Allocation` that it gives. `classic.py` adds what the JVM can tell, and `connect.py` what tasks can find out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from ...node import bundle
from ...wire import codec
from ...wire.allocation import Allocation, Executor
from ...wire.immutable import immutable
from ...wire.messages.owner import DriverHadoop
from ...wire.specs import ClusterSpec, Container
from . import conf as spark_conf
from .udfs import CallOnLoad

DEFAULT_EXECUTOR_INSTANCES = 2  # Spark's, on YARN and Kubernetes
Result = TypeVar("Result")


@immutable
class ExecutorCounts:
    """How many executors an application should have, and how many it can ever have. None: not known, or no limit."""

    expected: int | None
    maximum: int | None


@immutable
class ExecutorResults:
    """Of some work on every executor."""

    results: dict[str, Any]  # by executor
    missed_hosts: list[str]  # of the executors that are known, and gave no result
    error: str | None  # Spark's


class Application(ABC):
    """`context` is the SparkContext or the session. "The driver" is this process, also under Spark Connect."""

    address_setting = "spark.driver.host"  # what to change if executors cannot reach this process
    files_folder: str | None = None  # where `--files` are

    def __init__(self, context: Any, conf: spark_conf.Conf, version: str, master: str, name: str) -> None:
        self.context = context
        self.conf = conf
        self.version = version
        self.master = master
        self.name = name
        self.local = spark_conf.is_local_master(master)
        self.dynamic = spark_conf.is_true(conf, "spark.dynamicAllocation.enabled") and not self.local
        self.managed = spark_conf.has_containers(master)
        self.profiles = spark_conf.profiles_of(context, conf, self.container("executor"))
        self._supplier: ClusterSpec | None = None

    @abstractmethod
    def allocation(self) -> Allocation:
        """Returns what the application has now, and what it can get. Raises if it has ended."""

    @abstractmethod
    def on_executors(self, work: Callable[[], Any], description: str, timeout_s: float) -> ExecutorResults:
        """Tries to call `work` on each executor. It returns its executor's id and a plain result."""

    @abstractmethod
    def driver_ip(self, driver_host: str | None = None) -> str:
        """Returns an address of this host for Ray's node here. `driver_host` is the setting."""

    @abstractmethod
    def driver_hosts(self, driver_host: str | None = None) -> list[str]:
        """Returns where an executor may find this process, best first."""

    @property
    def is_on_one_host(self) -> bool:
        """Whether the tasks are known to run beside this process."""
        return False

    @property
    def driver_is_in_cluster(self) -> bool:
        return False

    @property
    def configured_executors(self) -> int | None:
        return self._number("spark.executor.instances")

    def executors_by_host(self) -> dict[str, list[str]]:
        """Returns the ids of the executors to which a plain task can be steered."""
        return {}

    def driver_gpus(self) -> tuple[str, ...]:
        """Returns the addresses of the GPUs that Spark has given to this process."""
        return ()

    def virtual_memory_ratio(self) -> float | None:
        """Returns YARN's limit on a container's virtual memory, as far as this process can tell."""
        return None

    def hadoop(self) -> DriverHadoop:
        return DriverHadoop(False, spark_conf.hadoop_properties(self.conf), spark_conf.jars_on_every_host(self.conf))

    def default_storage(self) -> str | None:
        """Returns a URI for checkpoints, if a folder of the driver's would not last."""
        return None

    @abstractmethod
    def run_watched(self, description: str, call: Callable[[], Result]) -> Result:
        """Shows the progress of the jobs that `call` starts, and cancels them at an interrupt."""

    def supply_tasks_from(self, cluster: ClusterSpec) -> None:
        """Has `with_arrow` take its libraries from this cluster's driver."""
        if cluster.environment != "executor" and not self._runs_our_python():
            self._supplier = replace(cluster.for_clients(), secret="", token=None, env={})

    @contextmanager
    def with_arrow(self, function: Callable[..., Any], executors_have_it: bool = False) -> Iterator[Any]:
        """Yields the function for tasks whose executor may lack PyArrow. Give it to Spark inside the block.

        Where the executors are known to have it, the tasks use Spark's Python processes that are warm already.
        """
        if self._supplier is None:
            yield function
            return
        with nullcontext(False) if executors_have_it else self._apart_from_users_functions() as is_apart:
            prepare = bundle.portable(
                "environment.spark_tasks", "prepare", codec.to_plain(self._supplier), not is_apart
            )
            in_order = CallOnLoad(prepare), function  # which may hold an Arrow schema

            def supplied(batches):  # type: ignore[no-untyped-def]  # pickled by value, annotations included
                return in_order[1](batches)

            yield supplied

    def _runs_our_python(self) -> bool:
        return False

    def _apart_from_users_functions(self) -> AbstractContextManager[bool]:
        """Gives whether the functions that Spark is handed meanwhile get Python processes of their own."""
        return nullcontext(False)

    def heap(self, role: str) -> int:
        """Returns the bytes of the JVM heap of the "driver" or an "executor"."""
        if self.local:
            role = "driver"
        return spark_conf.heap(self.conf, role)

    def container(self, role: str) -> Container | None:
        if role == "driver" and not self.driver_is_in_cluster:
            return None
        return spark_conf.container(self.conf, self.master, role)

    def _configured_counts(self, present: int) -> ExecutorCounts | None:
        """Returns None on a standalone cluster without dynamic allocation, where the properties need not tell."""
        if self.dynamic:
            return ExecutorCounts(
                expected=self._number("spark.dynamicAllocation.minExecutors") or 0,
                maximum=self._number("spark.dynamicAllocation.maxExecutors"),
            )
        if self.managed:
            count = max(self.configured_executors or DEFAULT_EXECUTOR_INSTANCES, present)
            return ExecutorCounts(count, count)
        return None

    def _allocation_of(self, executors: dict[str, Executor], counts: ExecutorCounts) -> Allocation:
        own_cores = [executor.cores for executor in executors.values() if executor.profile is None]
        default_cores = 1 if self.managed else None
        task_gpus = float(self.conf.get("spark.task.resource.gpu.amount", 0))
        return Allocation(
            executors=executors,
            local=self.local,
            dynamic=self.dynamic,
            expected_executors=counts.expected,
            initial_executors=spark_conf.initial_executors(self.conf) if self.dynamic else 0,
            max_executors=counts.maximum,
            executor_cores=self._number("spark.executor.cores") or max(own_cores, default=default_cores),
            executor_gpus=self._number("spark.executor.resource.gpu.amount") or 0,
            task_cpus=float(self.conf.get("spark.task.cpus", 1)),
            task_gpus=task_gpus,
            # Spark 3 cuts each GPU into parts by a task's amount, and counts parts even for a task with a profile.
            whole_gpus=not (0 < task_gpus < 1 and self.version.startswith("3.")),
            gpu_profile_obstacle=spark_conf.gpu_obstacle(self.conf, self.master),
        )

    def _number(self, name: str) -> int | None:
        return spark_conf.number(self.conf, name)
