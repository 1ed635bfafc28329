"""RayContext: a Ray cluster inside a Spark application. It adds starting and stopping to the calls of every client."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from . import owner, sessions
from .attachment import ScriptCluster
from .cluster import Cluster, ClusterCalls, check_argument
from .driver.config import SettingsSources
from .driver.ray import driver
from .driver.spark import app as spark_app
from .node.linux import node_dir
from .owner import InitArguments, OwnedCluster
from .process import ProcessInfo, ProcessMonitor
from .view.card import card
from .view.monitor import ClusterMonitor
from .wire import parsers
from .wire import settings as model
from .wire.errors import ClusterError, ConfigError, StartupError
from .wire.messages import client as api
from .wire.snapshot import NodeStatus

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


class RayContext(ClusterCalls):
    """A Ray cluster in the executors of a Spark application.

    `sc` is a SparkContext, a classic or a Spark Connect session, or None for the active one, or else a new local one.
    Every other argument is a setting: `zoo-cluster run --help` lists them all. One that is left out comes from the
    `config` file, then from the Spark property `spark.zoo.NAME`, then from its default.

    In a script under `zoo-cluster run` it is the command's cluster, and `stop()` only disconnects the script.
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
        self._process_monitor: ProcessMonitor | None = None
        self.sc = self._given_sc
        self.settings = self._read_settings_early()
        if self.settings.redis_password is not None:
            warnings.warn("redis_password is ignored: Ray has no Redis now, and a token replaces it.", stacklevel=2)
        if ScriptCluster.current:
            self._adopt(ScriptCluster.current)
        if RayContext._current is None or not RayContext._current.initialized:
            RayContext._current = self

    # Starting and stopping.

    @classmethod
    def get(cls, initialize: bool = True) -> "RayContext":
        """The context that runs, or else the newest one, which is started if `initialize` is true."""
        context = RayContext._current
        if context is None and ScriptCluster.current:
            context = RayContext()
        if context is None:
            raise ClusterError("There is no RayContext yet. Create one with RayContext(sc).")
        if initialize and not context.initialized:
            context.init()
        return context

    @property
    def initialized(self) -> bool:
        """Whether the cluster has started, and has not begun to stop."""
        if isinstance(self._cluster, OwnedCluster):
            return self._cluster.is_running
        return self._cluster is not None and self._cluster.is_ours and driver.is_connected()

    def init(self, driver_cores: int = 0, *, driver_gpus: int = 0, **ray_init_kwargs: Any) -> dict[str, Any]:
        """Start the cluster and connect this process. Returns Ray's address info once MIN nodes take tasks.

        `driver_cores` and `driver_gpus` are what Ray may use on the driver's host. Other keywords go to `ray.init`.
        If the cluster runs and they have changed, the driver connects again, and the nodes stay up.
        """
        arguments = check_init_arguments(driver_cores, driver_gpus, ray_init_kwargs)
        if isinstance(self._cluster, ScriptCluster):
            self._connect_script(self._cluster, arguments)
        else:
            start(self, arguments)
        return self.address_info

    def stop(self) -> None:
        """End the cluster. When this returns nothing of it is left, except on hosts that a warning names."""
        if isinstance(self._cluster, OwnedCluster):
            self._cluster.stop("stop() was called")
        elif self._cluster and self._cluster.is_ours and not self._cluster.session.end_reason:
            self._cluster.session.hand_over()

    def purge(self) -> None:
        """`stop()`, and remove what dead clusters of this user left, here and on the executors' hosts."""
        self.stop()
        node_dir.sweep()
        if self.sc is None or spark_app.is_stopped(self.sc):
            return
        outcome = spark_app.run_on_executors(
            spark_app.describe(self.sc), "sweep", about="sweep", timeout=SWEEP_TIMEOUT_S
        )
        if outcome.missed_hosts:
            warnings.warn(f"The sweep did not reach {', '.join(outcome.missed_hosts)}.", stacklevel=2)

    def __enter__(self) -> "RayContext":
        self.init()
        RayContext._open_blocks.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the cluster, unless another `with` block that shares it is still open."""
        with suppress(ValueError):  # as after ExitStack.push(), which does not enter
            RayContext._open_blocks.remove(self)
        if not any(other._cluster is self._cluster for other in RayContext._open_blocks):
            self.stop()

    # Looking at the cluster.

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
        if isinstance(self._cluster, OwnedCluster) and self._cluster.is_running:
            return self._cluster.status_url
        return None

    @property
    def total_cores(self) -> int:
        """The CPUs of the nodes on executors."""
        return int(sum(node.cpus for node in self.status().nodes if node.rank is not None))

    @property
    def process_monitor(self) -> ProcessMonitor | None:
        """The nodes' processes. After `stop()`, it still lists them. None before `init()`."""
        cluster = self._cluster
        if cluster is None or not cluster.is_ours:
            return None
        snapshot = cluster.handle.request(api.GetStatus(before_stop=True))
        nodes = [node for node in snapshot.nodes if node.rank is not None or node.role == "head"]
        infos = [_process_info(cluster, node, snapshot.address) for node in nodes if node.pgid]
        if any(info.master_addr for info in infos):
            first_rdd = cluster.first_rdd if isinstance(cluster, OwnedCluster) else None
            self._process_monitor = ProcessMonitor(infos, self.sc, first_rdd, self)
        return self._process_monitor

    ray_processesMonitor = process_monitor

    def __repr__(self) -> str:
        headline = str(self.status()).splitlines()[0]
        return f"<RayContext: {headline}>"

    def _repr_html_(self) -> str:
        return card(self.status(), status_url=self.status_url)

    def _read_settings_early(self) -> model.Settings:
        """So that a wrong one is reported where the context is made. init() reads them again."""
        if self.sc is not None:
            with suppress(StartupError):  # init() will say that Spark is stopped
                app = spark_app.describe(self.sc)
                return SettingsSources(app.conf, self._given_settings, app.files_folder).settings
        return SettingsSources({}, self._given_settings).settings

    def _start_or_share(self, arguments: InitArguments) -> OwnedCluster:
        self.sc = self._given_sc or spark_app.active_context_or_session() or sessions.init_spark_on_local("*")
        app, sources = owner.read_settings(self.sc, self._given_settings)
        self.settings = sources.settings
        self._process_monitor = None
        latest = OwnedCluster.latest
        if latest and latest.is_running and latest.app.context is self.sc:
            if differences := latest.differences(self.settings, arguments):
                raise ConfigError(
                    f"A cluster is running, and these differ from it: {', '.join(differences)}. "
                    "Stop it first, with RayContext.get().stop()."
                )
            self._cluster = latest
            return latest
        OwnedCluster.make_way()
        cluster = OwnedCluster(app, sources, arguments)
        try:
            self._cluster = cluster
            cluster.start()
        except BaseException:  # an interrupt may come before start() can catch it
            cluster.stop("its start was interrupted")
            raise
        return cluster

    def _adopt(self, cluster: ScriptCluster) -> None:
        """Takes the cluster that `zoo-cluster run` has started, which a script cannot shape any more."""
        self._cluster = cluster
        self.settings = cluster.settings
        self.sc = self.sc or spark_app.active_context()
        if differences := cluster.differences(self._given_settings):
            raise ConfigError(
                f"`zoo-cluster run` has started the cluster, and these differ from it: {', '.join(differences)}. "
                "Give them only to that command, or run the script with Python or spark-submit."
            )

    def _connect_script(self, cluster: ScriptCluster, arguments: InitArguments) -> None:
        if arguments.driver_cores or arguments.driver_gpus:
            raise ConfigError("`zoo-cluster run` has started the driver's node, without driver_cores and driver_gpus.")
        cluster.await_ray()
        if arguments.ray_init_keywords or not driver.is_connected():
            cluster.session.renew(arguments.ray_init_keywords)


def start(context: RayContext, arguments: InitArguments) -> OwnedCluster:
    """Does `init()`. The drop-in for `ray.util.spark` calls it with the options that `init()` does not take."""
    if ScriptCluster.current:
        raise ClusterError("`zoo-cluster run` has started a cluster for this script already. Call ray.init().")
    with owner.start_lock:
        cluster = context._cluster
        if not isinstance(cluster, OwnedCluster) or not _already_runs_with(cluster, arguments):
            cluster = context._start_or_share(arguments)
            keywords = arguments.ray_init_keywords
        else:
            keywords = cluster.arguments.ray_init_keywords
        RayContext._current = context
        cluster.wait.until(lambda progress: True, context.settings.start_timeout, "Ray was not back")
        cluster.use_init_keywords(keywords)
        cluster.session.reconnect()
        return cluster


def _already_runs_with(cluster: OwnedCluster, arguments: InitArguments) -> bool:
    return cluster.is_running and arguments in (InitArguments(), cluster.arguments)


def check_init_arguments(driver_cores: int, driver_gpus: int, ray_init_kwargs: dict[str, Any]) -> InitArguments:
    cores = check_argument("driver_cores", driver_cores, parsers.integer(0))
    gpus = check_argument("driver_gpus", driver_gpus, parsers.integer(0, MAX_DRIVER_GPUS))
    for name in _KEYWORDS_THAT_SHAPE_A_CLUSTER:
        if name in ray_init_kwargs:
            raise ConfigError(f"init() cannot pass {name} to ray.init: the settings of RayContext shape the cluster.")
    keywords = driver.copy_containers(ray_init_kwargs)  # the caller may edit its runtime_env
    return InitArguments(cores, keywords, gpus)


def _process_info(cluster: Cluster, node: NodeStatus, head_address: str | None) -> ProcessInfo:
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
