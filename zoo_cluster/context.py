"""RayContext: a Ray cluster inside a Spark application."""

import numbers
import warnings
from collections.abc import Mapping
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any, ClassVar

from . import lifecycle, sessions
from .driver import node_check
from .driver.cluster_spec import DropInOptions
from .driver.launchers import executor_jobs
from .driver.monitor import ClusterMonitor
from .driver.node_logs import NodeLogs
from .driver.owned_cluster import InitArguments, OwnedCluster
from .driver.ray import driver
from .driver.settings_sources import SettingsSources
from .driver.spark import app as spark_app
from .driver.spark.classic import SparkApp
from .lifecycle import Run
from .node.linux import node_dir
from .process import ProcessInfo, ProcessMonitor
from .storage.location import Storage
from .view.status import Status
from .wire import groups, parsers
from .wire import settings as model
from .wire.errors import ClusterError, ConfigError, StartupError
from .wire.events import Event
from .wire.messages import client as api
from .wire.snapshot import NodeStatus
from .wire.specs import DEFAULT_GROUP

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType
    from ray.data import Dataset

SWEEP_TIMEOUT_S = 15
MAX_DRIVER_GPUS = 1024
_KEYWORDS_THAT_SHAPE_A_CLUSTER = (
    "address",
    "num_cpus",
    "num_gpus",
    "resources",
    "labels",
    "object_store_memory",
    "_system_config",
)


class RayContext:
    """A Ray cluster in the executors of a Spark application.

    `sc` is a SparkContext, a classic or a Spark Connect session, or None for the active one, or else a new local one.
    Every other argument is a setting: `zoo-cluster run --help` lists them all. One that is left out comes from the
    `config` file, then from the Spark property `spark.zoo.NAME`, then from its default.
    """

    _current: ClassVar["RayContext | None"] = None
    _open_blocks: ClassVar[list["RayContext"]] = []  # an entry for each `with` block that has not ended

    def __init__(
        self,
        sc: Any = None,
        redis_port: int | str | None = None,
        redis_password: str | None = None,
        object_store_memory: int | str | None = None,
        verbose: bool | None = None,
        env: Mapping[str, Any] | None = None,
        extra_params: Mapping[str, Any] | None = None,
        include_webui: bool | None = None,
        num_ray_nodes: int | str | tuple[int, int] | None = None,
        ray_node_cpu_cores: int | None = None,
        **settings: Any,
    ) -> None:
        named_settings = {name: value for name, value in locals().items() if name in model.DEFINITIONS}
        self._given_settings = model.from_arguments({**named_settings, **settings})
        self._given_sc = spark_app.context_of(sc)
        self._drop_in = DropInOptions()
        self._run: Run | None = None
        self._process_monitor: ProcessMonitor | None = None
        self.sc = self._given_sc
        self.settings = self._read_settings_early()
        if self.settings.redis_password is not None:
            warnings.warn("redis_password is ignored: Ray has no Redis now, and a token replaces it.", stacklevel=2)
        if RayContext._current is None or not RayContext._current.initialized:
            RayContext._current = self

    # Starting and stopping.

    @classmethod
    def get(cls, initialize: bool = True) -> "RayContext":
        """The context that runs, or else the newest one, which is started if `initialize` is true."""
        context = RayContext._current
        if context is None:
            raise ClusterError("There is no RayContext yet. Create one with RayContext(sc).")
        if initialize and not context.initialized:
            context.init()
        return context

    @property
    def initialized(self) -> bool:
        """Whether the cluster has started, and has not begun to stop."""
        return self._run is not None and self._run.is_running

    def init(self, driver_cores: int = 0, *, driver_gpus: int = 0, **ray_init_kwargs: Any) -> dict[str, Any]:
        """Start the cluster and connect this process. Returns Ray's address info once MIN nodes take tasks.

        `driver_cores` and `driver_gpus` are what Ray may use on the driver's host. Other keywords go to `ray.init`.
        If the cluster runs and they have changed, the driver connects again, and the nodes stay up.
        """
        arguments = _check_init_arguments(driver_cores, driver_gpus, ray_init_kwargs)
        with lifecycle.start_lock:
            has_changed = not self._already_runs_with(arguments)
            if has_changed:
                self._start_or_share(arguments)
            RayContext._current = self
            cluster = self._require_cluster()
            cluster.wait.until(lambda progress: True, self.settings.start_timeout, "Ray was not back")
            if has_changed:
                cluster.use_init_keywords(arguments.ray_init_keywords)
            cluster.session.reconnect()
            return self.address_info

    def stop(self) -> None:
        """End the cluster. When this returns nothing of it is left, except on hosts that a warning names."""
        if self._run:
            self._run.stop("stop() was called")

    def purge(self) -> None:
        """`stop()`, and remove what dead clusters of this user left, here and on the executors' hosts."""
        self.stop()
        node_dir.sweep()
        if self.sc is None or spark_app.is_stopped(self.sc):
            return
        outcome = executor_jobs.run(spark_app.describe(self.sc), "sweep", about="sweep", timeout=SWEEP_TIMEOUT_S)
        if outcome.missed_hosts:
            warnings.warn(f"The sweep did not reach {', '.join(outcome.missed_hosts)}.", stacklevel=2)

    def __enter__(self) -> "RayContext":
        self.init()
        RayContext._open_blocks.append(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Stop the cluster, unless another `with` block that shares it is still open."""
        with suppress(ValueError):  # as after ExitStack.push(), which does not enter
            RayContext._open_blocks.remove(self)
        if not any(other._run is self._run for other in RayContext._open_blocks):
            self.stop()

    # Looking at the cluster.

    def status(self) -> Status:
        """The cluster now. It costs no Spark job and no Ray call, and answers in every state."""
        if self._cluster is None:
            return Status()
        return Status.of(self._cluster.snapshot())

    def events(self) -> list[Event]:
        """What has happened, oldest first: the last 10,000 events."""
        if self._cluster is None:
            return []
        return self._cluster.handle.request(api.GetEvents()).events

    def logs(self, rank: int | str = 0, *, previous: bool = False) -> NodeLogs:
        """The end of a node's output and of Ray's log files there, as text whose `files` has them by name.

        `rank` may also be "driver" or a node's id. `previous` gives the last output of the rank's last failure.
        """
        request = api.GetLogs(_node_name(rank), bool(previous))
        return NodeLogs(self._require_started().handle.request(request).files)

    @property
    def monitor(self) -> ClusterMonitor:
        """The cluster's workers and clients, in the form of PARL's cluster monitor."""
        return ClusterMonitor(self.status)

    @property
    def address_info(self) -> dict[str, Any]:
        """What `ray.init` returned for the current session."""
        return dict(self._require_cluster().session.address_info)

    @property
    def redis_address(self) -> str:
        """The head's address."""
        return str(self.address_info["redis_address"])

    @property
    def token(self) -> str | None:
        """Ray's token, for its dashboard and for clients on other hosts. Whoever has it can run code as you."""
        return self._require_cluster().spec.token

    @property
    def status_url(self) -> str | None:
        """The status page, with a token that can only read. None without `status_port`."""
        if self._run is None or not self._run.is_running:
            return None
        return self._run.status_url

    @property
    def total_cores(self) -> int:
        """The CPUs of the nodes on executors."""
        return int(sum(node.cpus for node in self.status().nodes if node.rank is not None))

    @property
    def process_monitor(self) -> ProcessMonitor | None:
        """The nodes' processes. After `stop()`, it still lists them. None before `init()`."""
        cluster = self._cluster
        if cluster is None:
            return None
        snapshot = cluster.handle.request(api.GetStatus(before_stop=True))
        nodes = [node for node in snapshot.nodes if node.rank is not None or node.role == "head"]
        infos = [_process_info(cluster, node, snapshot.address) for node in nodes if node.pgid]
        if any(info.master_addr for info in infos):
            self._process_monitor = ProcessMonitor(infos, self.sc, cluster.first_rdd, self)
        return self._process_monitor

    ray_processesMonitor = process_monitor

    def __repr__(self) -> str:
        headline = str(self.status()).splitlines()[0]
        return f"<RayContext: {headline}>"

    def _repr_html_(self) -> str:
        return self.status()._repr_html_()

    # Steering it. Each returns after the controller has acted, so that the next status() shows it.

    def scale(self, nodes: int | str | tuple[int, int], group: str = DEFAULT_GROUP) -> None:
        """Change a group's `num_ray_nodes` to N or "MIN:MAX". It does not wait. The highest ranks drain first."""
        min_nodes, max_nodes = model.parse_value("num_ray_nodes", nodes)
        self._require_started().handle.request(api.Scale(min_nodes, max_nodes, groups.parse_name(group)))

    def wait_for_nodes(
        self, n: int | None = None, timeout: float | str | None = None, group: str | None = None
    ) -> Status:
        """Wait until at least `n` nodes run, and the driver is connected. Raises `WaitTimeout`.

        With `group`, only its nodes count. Without `n`, each group needs its MIN.
        """
        count = None if n is None else parsers.integer(0)(n)
        timeout_s = None if timeout is None else parsers.seconds(0)(timeout)
        name = None if group is None else groups.parse_name(group)
        self._require_started().wait.for_nodes(count, timeout_s, name)
        return self.status()

    def replace(self, rank: int, force: bool = False) -> None:
        """Give a rank a new node, and wait for it. Where there is room it comes up before the old one drains."""
        cluster = self._require_cluster()
        whole_rank = _node_name(rank)
        if isinstance(rank, bool) or not isinstance(whole_rank, int):
            raise ConfigError(f"No node has rank {rank!r}. A rank is a whole number.")
        old_node_id = cluster.handle.request(api.Replace(whole_rank, bool(force)))
        cluster.wait.for_replacement(whole_rank, old_node_id, cluster.settings.start_timeout)

    def isolate(self, host: str, force: bool = False) -> None:
        """Move the nodes off a host, given by name or address, and start none there. The head's needs `force`."""
        self._require_started().handle.request(api.Isolate(str(host), bool(force)))

    def readmit(self, host: str) -> None:
        """Let nodes start on an isolated host again."""
        self._require_started().handle.request(api.Readmit(str(host)))

    def check_nodes(self) -> dict[str, Any]:
        """Test each node's CPU, memory, disk and network. Gives MB/s under `nodes`, and `outliers`, both by rank."""
        return node_check.check_nodes(self._require_cluster().handle)

    def pause(self) -> None:
        """Stop all management, for debugging: nothing is restarted, launched or removed until `resume()`."""
        self._require_started().handle.request(api.Pause())

    def resume(self) -> None:
        """Leave PAUSED or PROTECTED."""
        self._require_started().handle.request(api.Resume())

    # Reaching a node.

    def forward(self, port: int, rank: int | None = None) -> str:
        """Returns "host:port" on the driver's loopback, which leads to `port` on the loopback of the head or of a rank.

        The address lasts until `stop()`. Each new connection goes to the node that has that role or rank then.
        """
        port = _check_argument("port", port, parsers.integer(1, parsers.LAST_PORT))
        cluster = self._require_cluster()
        if rank is not None:
            last_rank = cluster.handle.progress().max_nodes - 1
            rank = _check_argument("rank", rank, parsers.integer(0, last_rank))
        return cluster.forwards.open(port, rank)

    # Moving data.

    @property
    def storage(self) -> Storage:
        """Where checkpoints and results go: `RunConfig(**ctx.storage)`, or `.path` and `.filesystem` for Ray Data.

        It also works after `stop()`. With a URI it raises `ConfigError` if a node cannot use that store.
        """
        return self._require_started().storage.open(nodes_are_up=self.initialized and driver.is_connected())

    def from_spark(self, df: "DataFrame", *, vectors: str = "struct") -> "Dataset":
        """Compute a DataFrame, and hand its rows to Ray. They are kept twice, and do not pass through the driver.

        `vectors="dense"` gives each column of Spark ML vectors as a tensor.
        """
        return self._require_cluster().data.from_spark(df, vectors)

    def to_spark(self, ds: "Dataset", *, schema: "StructType | str | None" = None) -> "DataFrame":
        """Compute a Dataset, and hand its rows to Spark. The DataFrame outlives the Ray cluster.

        `schema` is a StructType or DDL text to convert to. A conversion that would lose a value raises ConfigError.
        """
        return self._require_cluster().data.to_spark(ds, schema)

    def map_batches(
        self,
        df: "DataFrame",
        fn: Any,
        *,
        schema: Any,
        concurrency: int | tuple[int, int] | None = None,
        batch_size: int | None = None,
        batch_format: str = "numpy",
        **options: Any,
    ) -> "DataFrame":
        """Return a lazy DataFrame whose batches pass through `fn`, a function or a class, in a pool of Ray actors.

        `schema` describes the result, as a StructType or DDL text. The other keywords are named as in Ray Data,
        such as `num_gpus` and `fn_constructor_args`. The DataFrame works until `stop()`.
        """
        return self._require_cluster().streaming.map_batches(
            df, fn, schema, batch_size, concurrency=concurrency, batch_format=batch_format, **options
        )

    @property
    def _cluster(self) -> OwnedCluster | None:
        if self._run is None or not self._run.is_ours:
            return None
        return self._run.cluster

    def _require_started(self) -> OwnedCluster:
        """Returns the cluster, which may have ended since."""
        if self._cluster is None:
            raise ClusterError("The cluster has not been started in this process. Call init() first.")
        return self._cluster

    def _require_cluster(self) -> OwnedCluster:
        """Returns the cluster, or raises why it does not run."""
        cluster = self._require_started()
        cluster.handle.progress().require_running()
        return cluster

    def _read_settings_early(self) -> model.Settings:
        """So that a wrong one is reported where the context is made. init() reads them again."""
        if self.sc is not None:
            with suppress(StartupError):  # init() will say that Spark is stopped
                app = spark_app.describe(self.sc)
                return SettingsSources(app.conf, self._given_settings, app.files_folder).settings
        return SettingsSources({}, self._given_settings).settings

    def _already_runs_with(self, arguments: InitArguments) -> bool:
        if self._run is None or not self._run.is_running:
            return False
        return arguments in (InitArguments(), self._run.cluster.arguments)

    def _start_or_share(self, arguments: InitArguments) -> None:
        self.sc = self._given_sc or spark_app.active_context_or_session() or sessions.init_spark_on_local("*")
        app = spark_app.describe(self.sc)
        if isinstance(app, SparkApp):
            app.prefer_own_python()
        sources = SettingsSources(app.conf, self._given_settings, app.files_folder)
        self.settings = sources.settings
        self._process_monitor = None
        latest = Run.latest
        if latest and latest.is_running and latest.cluster.app.context is self.sc:
            self._share(latest, arguments)
        else:
            self._start(Run.prepare(app, sources, arguments, self._drop_in))

    def _start(self, run: Run) -> None:
        try:
            self._run = run
            run.start()
        except BaseException:  # an interrupt may come before start() can catch it
            run.stop("its start was interrupted")
            raise

    def _share(self, run: Run, arguments: InitArguments) -> None:
        differences = run.differences(self.settings, arguments)
        if differences:
            raise ConfigError(
                f"A cluster is running, and these differ from it: {', '.join(differences)}. "
                "Stop it first, with RayContext.get().stop()."
            )
        self._run = run


def _check_argument(name: str, value: object, parse: parsers.Parser) -> Any:
    try:
        return parse(value)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _check_init_arguments(driver_cores: int, driver_gpus: int, ray_init_kwargs: dict[str, Any]) -> InitArguments:
    cores = _check_argument("driver_cores", driver_cores, parsers.integer(0))
    gpus = _check_argument("driver_gpus", driver_gpus, parsers.integer(0, MAX_DRIVER_GPUS))
    for name in _KEYWORDS_THAT_SHAPE_A_CLUSTER:
        if name in ray_init_kwargs:
            raise ConfigError(f"init() cannot pass {name} to ray.init: the settings of RayContext shape the cluster.")
    keywords = driver.copy_containers(ray_init_kwargs)  # the caller may edit its runtime_env
    return InitArguments(cores, keywords, gpus)


def _node_name(rank: Any) -> int | str:
    """Returns a plain int for any whole number, such as NumPy's, and text for anything else."""
    if isinstance(rank, numbers.Real) and float(rank).is_integer():
        return int(float(rank))
    return str(rank)


def _process_info(cluster: OwnedCluster, node: NodeStatus, head_address: str | None) -> ProcessInfo:
    files = {}
    with suppress(ClusterError):  # it has sent no logs yet
        files = cluster.handle.request(api.GetLogs(node.id, cached=True)).files
    is_head = node.role == "head"
    info = ProcessInfo(
        out=files.get("node.log", ""),
        err=files.get("raylet.err", ""),
        errorcode=0,
        pgid=node.pgid or 0,
        tag="ray-master" if is_head else "raylet",
        pids=node.pids,
        node_ip=node.node_ip,
    )
    info.host = node.host
    info.master_addr = head_address if is_head else None
    return info
