"""RayContext: a Ray cluster inside a Spark application."""

import os
import threading
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, ClassVar

from . import sessions
from .adapters import ray_session, spark_app
from .driver import errands
from .driver.cluster import Cluster
from .driver.sources import Sources
from .model import parsers
from .model import settings as model
from .model.errors import ClusterError, ConfigError, StartupError
from .model.states import ClusterState
from .operations import Operations
from .policy import standing
from .process import ProcessInfo, ProcessMonitor
from .system import exit_hooks, home
from .view import progress
from .windows import open_windows

_SIZES_THE_CLUSTER = ("address", "num_cpus", "num_gpus", "resources", "labels", "object_store_memory", "_system_config")
_starting = threading.RLock()


class _Run:
    """A started cluster, and all that contexts with the same settings share."""

    def __init__(self, cluster: Cluster, request: tuple[int, dict[str, Any]]) -> None:
        self.cluster, self.request, self.pid = cluster, request, os.getpid()
        self.windows = ExitStack()
        self.status_url: str | None = None
        self.ready = self.stopped = False

    @property
    def is_running(self) -> bool:
        return self.ready and not self.cluster.is_ending

    def stop(self, reason: str = "the driver ended") -> None:
        if self.stopped or os.getpid() != self.pid:
            return
        self.cluster.stop(reason, threading.get_ident() if exit_hooks.in_signal_handler() else None)
        self.windows.close()
        if not self.stopped:
            self.stopped = True
            exit_hooks.remove(self.stop)
            if hosts := self.cluster.controller.unreached:
                lease = self.cluster.settings.lease_ttl
                text = f"No answer from {', '.join(hosts)} at the stop. Ray there ends by itself within {lease:g} s."
                warnings.warn(text, stacklevel=3)


class RayContext(Operations):
    """A Ray cluster in the executors of a Spark application.

    `sc` is a SparkContext, a SparkSession, or None for the active one, or else a new local one. Every other argument
    is a setting: `zoo-cluster run --help` lists them all. One that is left out comes from the `config` file, then
    from the Spark property `spark.zoo.NAME`, then from its default.
    """

    _current: ClassVar["RayContext | None"] = None
    _running: ClassVar[_Run | None] = None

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
        named = {name: value for name, value in locals().items() if name in model.DEFINITIONS}
        self._arguments = model.from_arguments({**named, **settings})
        self.sc = self._given_sc = spark_app.context_of(sc)
        self._run: _Run | None = None
        self._in_the_way: _Run | None = None  # in a notebook, its own context's name may be gone
        self._extras: dict[str, Any] = {}
        self._monitor: ProcessMonitor | None = None
        app = None
        with suppress(StartupError):  # init() will say that it is stopped
            app = self.sc and spark_app.describe(self.sc)
        self.settings = Sources(app.conf if app else {}, self._arguments, app.files_folder if app else None).settings
        if self.settings.redis_password is not None:
            warnings.warn("redis_password is ignored: Ray has no Redis now, and a token replaces it.", stacklevel=2)
        if not (RayContext._current and RayContext._current.initialized):
            RayContext._current = self

    @classmethod
    def get(cls, initialize: bool = True) -> "RayContext":
        """The context that runs, or else the newest one, which is started if `initialize` is true."""
        if (context := RayContext._current) is None:
            raise ClusterError("There is no RayContext yet. Create one with RayContext(sc).")
        if initialize and not context.initialized:
            context.init()
        return context

    @property
    def _cluster(self) -> Cluster | None:
        return self._run.cluster if self._run and self._run.pid == os.getpid() else None

    @property
    def initialized(self) -> bool:
        return bool(self._run and self._run.is_running)

    def init(self, driver_cores: int = 0, **ray_init_kwargs: Any) -> dict[str, Any]:
        """Start the cluster and connect this process. Returns Ray's address info once every node takes tasks.

        `driver_cores` is the CPUs that Ray may use on the driver's host. Other keywords go to `ray.init`.
        """
        try:
            request = parsers.integer(0)(driver_cores), ray_init_kwargs
        except ConfigError as error:
            raise ConfigError(f"driver_cores: {error}") from None
        if wrong := [name for name in _SIZES_THE_CLUSTER if name in ray_init_kwargs]:
            raise ConfigError(
                f"init() cannot pass {wrong[0]} to ray.init: the settings of RayContext shape the cluster."
            )
        with _starting:
            if not (self.initialized and request in ((0, {}), self._run and self._run.request)):
                self._start_or_share(request)
            RayContext._current = self
            cluster = self._live()
            cluster.wait(
                lambda: standing.is_ready(cluster.controller.fleet), self.settings.start_timeout, "Ray was not back"
            )
            cluster.session.reconnect()
            return self.address_info

    def _start_or_share(self, request: tuple[int, dict[str, Any]]) -> None:
        self.sc = self._given_sc or spark_app.active_context() or sessions.init_spark_on_local("*")
        app = spark_app.describe(self.sc)
        app.prefer_own_python()
        sources, run = Sources(app.conf, self._arguments, app.files_folder), RayContext._running
        self.settings, self._monitor = sources.settings, None
        if run and run.pid == os.getpid() and run.is_running and run.cluster.app.context is self.sc:
            differing = model.differences(run.cluster.controller.ledger.settings, sources.settings)
            if differing := differing + ["the arguments of init()"] * (request != run.request):
                self._in_the_way = run
                raise ConfigError(
                    f"A cluster is running, and these differ from it: {', '.join(differing)}. "
                    "Stop it first: call stop() on this context or on that one."
                )
            self._run = run
            return
        if run:
            run.stop("a new cluster starts")
            if run.pid == os.getpid() and not run.cluster.session.join(60):
                raise StartupError("Ray is stuck in leaving the last cluster. Restart this Python process.")
        if ray_session.is_connected():
            raise StartupError(
                "Ray is already connected to another cluster in this process. Call ray.shutdown() first."
            )
        self._start(_Run(Cluster(app, sources, *request, self._extras), request))

    def _start(self, run: _Run) -> None:
        cluster, show = run.cluster, progress.Progress()
        try:
            self._run = RayContext._running = run
            exit_hooks.add(run.stop)
            run.status_url = open_windows(cluster, run.windows)
            cluster.start(show)
            run.ready = True
        except BaseException:
            run.stop("its start was interrupted")
            show(cluster.snapshot(), "")
            raise
        exit_hooks.run_first_at_exit()
        if cluster.settings.verbose:
            print("The start, in seconds:", *(f"{at:7.2f}  {what}" for at, what in cluster.steps_of_start()), sep="\n")
        if url := cluster.controller.details.get("dashboard_url"):
            progress.say(f"Ray's dashboard is at {url} (it asks for ctx.token)")

    def stop(self) -> None:
        """End the cluster. When this returns nothing of it is left, except on hosts that a warning names."""
        for run in filter(None, (self._run, self._in_the_way)):
            run.stop("stop() was called")

    def purge(self) -> None:
        """`stop()`, and remove what dead clusters of this user left, here and on the executors' hosts."""
        self.stop()
        home.sweep()
        if self.sc is not None and not spark_app.is_stopped(self.sc):
            _, missed, _ = errands.run(spark_app.SparkApp(self.sc), "sweep", about="sweep", timeout=15)
            if missed:
                warnings.warn(f"The sweep did not reach {', '.join(missed)}.", stacklevel=2)

    def __enter__(self) -> "RayContext":
        self.init()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stop()

    @property
    def address_info(self) -> dict[str, Any]:
        return dict(self._live().session.address_info or {})

    @property
    def redis_address(self) -> str:
        """The head's address."""
        return str(self.address_info["redis_address"])

    @property
    def token(self) -> str | None:
        """Ray's token, for its dashboard and for clients on other hosts. Whoever has it can run code as you."""
        return self._live().plan["token"]

    @property
    def status_url(self) -> str | None:
        """The status page, with a token that can only read. None without `status_port`."""
        return self._run.status_url if self._run and self.initialized else None

    @property
    def total_cores(self) -> int:
        """The CPUs of the nodes on executors."""
        return int(sum(node.cpus for node in self.status().nodes if node.rank is not None))

    @property
    def process_monitor(self) -> ProcessMonitor | None:
        """The nodes' processes. After `stop()`, those that were. None before `init()`."""
        if (cluster := self._cluster) is None:
            return None
        snapshot = cluster.snapshot()
        if snapshot.state in (ClusterState.STOPPING, ClusterState.STOPPED, ClusterState.FAILED):
            snapshot = cluster.controller.last_nodes or snapshot
        infos = []
        for node in snapshot.nodes:
            if node.pgid and (node.rank is not None or node.role == "head"):
                kept = cluster.call(lambda: cluster.controller.logbook.find(node.id, previous=False)) or {}  # noqa: B023
                tag = "ray-master" if node.role == "head" else "raylet"
                info = ProcessInfo(
                    kept.get("node.log", ""), kept.get("raylet.err", ""), 0, node.pgid, tag, node.pids, node.node_ip
                )
                info.host, info.master_addr = node.host, snapshot.address if node.role == "head" else None
                infos.append(info)
        if any(info.master_addr for info in infos):
            self._monitor = ProcessMonitor(infos, self.sc, cluster.placer.rdd, self)
        return self._monitor

    ray_processesMonitor = process_monitor

    def __repr__(self) -> str:
        return f"<RayContext: {str(self.status()).splitlines()[0]}>"

    def _repr_html_(self) -> str:
        return self.status()._repr_html_()
