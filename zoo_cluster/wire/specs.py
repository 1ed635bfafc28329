"""What the controller tells agents: how the cluster is set up, what their node is, and what it should be doing."""

from dataclasses import field, replace
from typing import Any

from . import tls
from .immutable import immutable
from .states import Word

DEFAULT_GROUP = "default"


@immutable
class Container:
    """The memory that a cluster manager grants to one Spark process, in bytes."""

    heap: int
    overhead: int
    pyspark_memory: int
    overhead_setting: str  # the Spark property that raises `overhead`
    counts_rss: bool  # YARN adds up resident sizes, so shared pages count once per process

    @property
    def is_pod(self) -> bool:
        return not self.counts_rss

    @property
    def size(self) -> int:
        return self.heap + self.overhead + self.pyspark_memory


@immutable
class MemoryLimit:
    """What all processes of a node may use together, in bytes."""

    total: int
    counts_rss: bool
    setting: str  # what to raise for a larger `total`


@immutable
class HookSpec:
    """A hook that runs on nodes: a command, or a pickled function in base64."""

    command: Any = None  # a shell string or a list of arguments
    pickled: str | None = None


@immutable
class ClusterSpec:
    """What is the same for every node. It holds the secrets, so it travels in the Spark task and never on a link.

    A field that has the name of a setting gets that setting's value. The connection file stores this record, so a
    new field needs a default, and no field may be renamed.
    """

    cluster_id: str
    driver_hosts: list[str]  # where to find the controller, best first
    driver_port: int
    secret: str = field(repr=False)
    block_secret: str = field(default="", repr=False)
    token: str | None = field(default=None, repr=False)
    address_setting: str = "spark.driver.host"  # what to change if `driver_hosts` cannot be reached
    lease_ttl: float = 30
    ray_version: str = ""
    env: dict[str, str] = field(default_factory=dict, repr=False)
    keep_env: list[str] = field(default_factory=list)  # variables of the Spark task that would otherwise be dropped
    extra_params: dict[str, Any] = field(default_factory=dict, repr=False)
    head_options: dict[str, Any] = field(default_factory=dict, repr=False)
    worker_options: dict[str, Any] = field(default_factory=dict, repr=False)
    temp_dir: str | None = None
    port_range: tuple[int, int] | None = None
    named_ports: list[tuple[int, int]] = field(default_factory=list)  # ranges that the user has given another use
    head_port: int | None = None
    jvm_heap: int = 0
    container: Container | None = None
    dashboard: bool = False
    client_server: bool = False
    caps_object_store: bool = False  # one that does not fit is made smaller, instead of being an error
    fast_start: bool = True
    preload: list[str] | None = None  # beside those that a node learns of; None is for no preloading at all
    keep_logs: bool = False
    pre_hook: HookSpec | None = None
    health_check: HookSpec | None = None
    hook_timeout: float = 60
    health_interval: float = 5
    max_pause_s: float = 120  # for which all the driver's processes may be suspended: spark.network.timeout
    gcs_restart: bool = False
    environment: str = "executor"
    source_port: int = 0  # where the controller offers libraries, own code and added files
    has_hadoop_tokens: bool = False  # the controller sends them
    encrypts_disks: bool = False  # as Spark does with spark.io.encryption.enabled
    spills: bool = True

    @property
    def is_encrypted(self) -> bool:
        return tls.identity_of(self.block_secret) is not None

    def for_clients(self) -> "ClusterSpec":
        """Leaves out what is true only of Spark's hosts and of the owner's account."""
        return replace(
            self,
            keep_env=["OMP_NUM_THREADS"],
            extra_params={},
            head_options={},
            worker_options={},
            temp_dir=None,
            jvm_heap=0,
            container=None,
            dashboard=False,
            client_server=False,
            caps_object_store=False,
            keep_logs=False,
            pre_hook=None,
            health_check=None,
        )


@immutable
class DriverShare:
    """What Ray may use of the driver's host."""

    cores: int = 0
    gpus: tuple[str, ...] = ()


NO_DRIVER_SHARE = DriverShare()


@immutable
class NodeSpec:
    """What is particular to one node."""

    node_id: str
    cores: int
    executor_cores: int
    on_driver: bool = False
    group: str = DEFAULT_GROUP
    gpus: list[str] | None = None  # None: Spark manages no GPUs here
    memory: int | None = None  # None: what the JVM leaves
    object_store: int | None = None  # None: fitted to the memory
    resources: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    executors_on_host: int = 1  # they may share one cgroup

    # The process that starts the agent fills these in.
    parent: tuple[int, int] = (0, 0)  # pid and start time of the process whose exit ends the node
    ip: str = ""
    local_dir: str | None = None


class DrainMode(Word):
    """How a raylet is asked to take no more work."""

    IF_IDLE = "if_idle"  # Ray may refuse
    FORCE = "force"


@immutable
class DesiredState:
    """All that the controller wants of one agent. It is complete, so a lost or repeated one does no harm."""

    epoch: int  # a new one starts Ray afresh
    run_ray: bool
    gcs_address: str | None = None  # None: be the head
    drain: DrainMode | None = None
    drain_attempt: int = 0
    drain_time_left_s: float | None = None  # until the node is ended; no time of day, because clocks differ
    report_interval_s: float = 1.0
    resume_gcs: bool = False  # the head of this epoch goes on with the store and the address of the last
    gcs_attempt: int = 0  # a new one starts the GCS again, and nothing else
    lost_hosts: list[str] = field(default_factory=list)  # addresses to which Ray's connections are shut down
