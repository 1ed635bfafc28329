"""The one client. Every user's process that works with a cluster holds a `Cluster`, however it came by it.

A Cluster is a handle on the controller, a Ray session that follows the controller's notices, and the conversions that
use both. What differs between clients is only how they begin and end:

    owner.py        `RayContext`: starts the controller, lends it a Spark application, and takes the cluster along
    attachment.py   `attach()`, and a script under `zoo-cluster run`: joins, perhaps with a node, and leaves it running

`ClusterCalls` is what users see of a Cluster. `RayContext` and the result of `attach()` both have it.
"""

import numbers
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .data.frames.transfer import DataTransfer
from .data.streaming.service import Streaming
from .driver import node_check
from .driver.forwarder import PortForwards
from .driver.handle import LastingHandle
from .driver.ray import driver, serve_ports, subscriptions, worker_queries
from .driver.ray.call_gate import FORKED_CHILD
from .driver.ray_driver import RayDriver
from .driver.ray_session import RaySession, Role
from .driver.spark import app as spark_app
from .driver.spark.application import Application
from .driver.startup import Waiter
from .environment.added_files import AddedFile
from .environment.program import Program
from .storage import node_environment
from .storage.location import Storage
from .storage.lookup import ClusterStorage
from .view.logs import NodeLogs, WorkerLogs
from .view.progress import ProgressBar
from .view.status import Status
from .wire import groups, network, parsers
from .wire import settings as model
from .wire.errors import ClusterError, ConfigError, StartupError
from .wire.events import Event
from .wire.messages import client as api
from .wire.settings import Settings
from .wire.snapshot import Snapshot
from .wire.specs import DEFAULT_GROUP, ClusterSpec
from .wire.states import ClusterState
from .wire.views import describe_end

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType
    from ray.data import Dataset


class Cluster(ABC):
    """One process's hold on one run of a cluster. It talks to the controller only through `handle`."""

    def __init__(
        self, handle: LastingHandle, spec: ClusterSpec, settings: Settings, role: Role, init_keywords: Mapping[str, Any]
    ) -> None:
        """Starts nothing. `init_keywords` are for `ray.init`."""
        self.handle = handle
        self.spec = spec
        self.own_hosts = spec.driver_hosts  # where the nodes reach this process
        self.resources = ExitStack()  # closed when this client's use of the cluster ends, however it does
        self._pid = os.getpid()
        self._apps: dict[Any, Application] = {}  # by SparkContext or Spark Connect session

        self._progress_bar = ProgressBar()

        self.program = Program(spec, spark_app.files_folder)
        self._ray = RayDriver(spec, init_keywords, self.program)
        self.session = RaySession(handle, self._ray, role)
        self.wait = Waiter(handle, self.session)
        self.storage = ClusterStorage(spec.env[node_environment.LOCATION])
        self.forwards = PortForwards(handle, spec.block_secret)
        self.data = DataTransfer(
            handle,
            self._find_app,
            spec.block_secret,
            settings.start_timeout,
            self._holds_the_nodes,
            spec.encrypts_disks,
        )
        self.streaming = Streaming(
            handle,
            spec,
            self.program,
            lambda: self.settings,
            self._open_streaming_port,
            self._find_app,
            self._holds_the_nodes,
        )

    @property
    @abstractmethod
    def settings(self) -> Settings:
        """The settings in force, with the changes that the config file has made since the start."""

    @abstractmethod
    def _holds_the_nodes(self, app: Application) -> bool:
        """Whether this is the Spark application in which the cluster runs."""

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which has a copy of this object but none of its threads."""
        return self._pid == os.getpid()

    def require_running(self) -> None:
        """Raises why this process cannot use the cluster any more."""
        self.handle.progress().require_running()
        if self.session.end_reason:
            raise ClusterError(self.session.end_reason)

    def snapshot(self) -> Snapshot:
        """The cluster's status for this process, which cannot use Ray until its session has followed the cluster."""
        snapshot = self.handle.request(api.GetStatus())
        session = self.session
        if session.has_followed(snapshot.generation):
            return snapshot
        if not session.has_own_node:
            snapshot = replace(snapshot, generation=session.generation)
        if snapshot.state is not ClusterState.RUNNING or session.end_reason:
            return snapshot
        state = ClusterState.RECOVERING if session.generation else ClusterState.STARTING
        return replace(snapshot, state=state, reason="the driver is connecting to Ray")

    def _follow(self) -> None:
        """From now on the Ray session follows the cluster. Its thread must have been started."""
        self.resources.callback(self.forwards.close)
        serve_ports.watch(self.forwards.mirror, self.resources)
        self.resources.callback(self.streaming.close)
        self.resources.callback(self.data.stop)
        self.data.start()
        self.handle.subscribe(self._on_notice, self.data.block_prefix)

    def _on_notice(self, notice: api.Notice) -> None:
        """Runs on the handle's thread for notices. A subclass adds what only it does."""
        match notice:
            case api.RayletReady():
                self.session.raylet_ready(notice.raylet)
            case api.RayletLost():
                self.session.raylet_lost(notice.reason)
            case api.GcsRestarted():
                subscriptions.renew()
            case api.WorkerKilled():
                self._ray.explain_deaths(notice.explanation)
            case api.Copying():
                self._progress_bar.show(notice)
            case api.NodeDraining():
                self.data.nodes_changed()
            case api.NodeEnded():
                self.data.nodes_changed()
                self.forwards.node_ended(notice.node)
            case api.ClusterStopping() | api.ClusterEnded():  # a controller that dies gives no warning
                self.streaming.close()  # first, so that it makes no Ray call while the session ends
                self.session.end(describe_end(notice.reason, notice.failed), awaits_last_prints=not notice.failed)

    def _find_app(self, frame_or_session: Any) -> Application:
        """Returns the Spark application of a DataFrame or a session, or for None the one that this process uses."""
        session = getattr(frame_or_session, "sparkSession", frame_or_session)
        context = spark_app.context_of(session) or self._default_spark()
        if context not in self._apps:
            self._apps[context] = spark_app.describe(context)
            self._apps[context].supply_tasks_from(self.spec)
        return self._apps[context]

    def _default_spark(self) -> Any:
        from pyspark.sql import SparkSession

        return spark_app.active_context_or_session() or spark_app.context_of(SparkSession.builder.getOrCreate())

    def _open_streaming_port(self, app: Application) -> tuple[socket.socket, list[str]]:
        """Returns it with the hosts at which Ray's actors, and the tasks of this application, reach it."""
        hosts = self.own_hosts if self._holds_the_nodes(app) else [*self.own_hosts, *app.driver_hosts()]
        return listen_for(self.spec, hosts), list(dict.fromkeys(hosts))


def listen_for(spec: ClusterSpec, hosts: list[str], port: int = 0) -> socket.socket:
    """Opens a port of `port_range` for those who know this host by these names or addresses."""
    ports = network.Ports(spec.port_range, spec.named_ports)
    try:
        if all(map(network.is_loopback, hosts)):
            return ports.listen("127.0.0.1", port)
        if network.family(network.own_address(*hosts, socket.gethostname())) == socket.AF_INET6:
            address = ("::", port or ports.take())
            backlog = network.LISTEN_BACKLOG
            return socket.create_server(address, family=socket.AF_INET6, dualstack_ipv6=True, backlog=backlog)
        return ports.listen("0.0.0.0", port)
    except OSError as error:
        raise StartupError(f"The driver cannot open a port: {error}") from None
    finally:
        ports.release()


class ClusterCalls:
    """What a user can do with a cluster, in its owner's process and in any other."""

    _cluster: Cluster | None = None

    # Looking at the cluster.

    def status(self) -> Status:
        """The cluster now. It costs no Spark job and no Ray call, and answers in every state of the cluster."""
        if self._cluster is None or not self._cluster.is_ours:
            return Status()
        return Status.of(self._cluster.snapshot())

    def events(self) -> list[Event]:
        """What has happened, oldest first: the last 10,000 events."""
        if self._cluster is None or not self._cluster.is_ours:
            return []
        return self._cluster.handle.request(api.GetEvents()).events

    def logs(
        self,
        rank: int | str | BaseException | None = None,
        *,
        previous: bool = False,
        task: Any = None,
        actor: Any = None,
    ) -> NodeLogs | WorkerLogs:
        """The last output of a worker or of a node, as text. In the cluster's driver it also works after `stop()`.

        For a worker, give one of Ray's exceptions; or a `task` by name, id or ObjectRef; or an `actor` by name, class,
        id or handle. Of several that match, it is the last that died, or else the latest.

        For a node, give a rank (by default 0), "driver" or a node's id. `files` has Ray's log files by name.
        `previous` gives the last output of the rank's last failure.
        """
        handle = self._require_started().handle
        if sum(each is not None for each in (rank, task, actor)) > 1:
            raise ConfigError("logs takes only one of a rank, an error, task= and actor=.")
        if task is None and actor is None and not isinstance(rank, BaseException):
            return NodeLogs(handle.request(api.GetLogs(_node_name(rank or 0), bool(previous))).files)
        if previous:
            raise ConfigError("previous=True goes with a rank. Of a task or an actor, logs gives the last that died.")
        query = worker_queries.of_error(rank) if isinstance(rank, BaseException) else worker_queries.of(task, actor)
        return WorkerLogs(handle.request(api.GetWorker(query)))

    # Steering it. Each returns after the controller has acted, so that the next status() shows it.

    def scale(self, nodes: int | str | tuple[int, int], group: str = DEFAULT_GROUP) -> None:
        """Change a group's `num_ray_nodes` to N or "MIN:MAX". It does not wait. The highest ranks drain first."""
        min_nodes, max_nodes = model.parse_value("num_ray_nodes", nodes)
        self._require_started().handle.request(api.Scale(min_nodes, max_nodes, groups.parse_name(group)))

    def wait_for_nodes(
        self, n: int | None = None, timeout: float | str | None = None, group: str | None = None
    ) -> Status:
        """Wait until at least `n` nodes run, and this process is connected. Raises `WaitTimeout`.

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

    def forward(self, port: int, rank: int | None = None, *, shared: bool = False) -> str:
        """Returns "host:port" on this host's loopback, which leads to `port` on the loopback of the head or of a rank.

        The address lasts until the cluster stops or this process detaches. Each new connection goes to the node that
        has that role or rank then. Only this account may use it, unless it is `shared` with all on this host.
        """
        port = check_argument("port", port, parsers.integer(1, parsers.LAST_PORT))
        cluster = self._require_cluster()
        if rank is not None:
            last_rank = cluster.handle.progress().max_nodes - 1
            rank = check_argument("rank", rank, parsers.integer(0, last_rank))
        return cluster.forwards.open(port, rank, check_argument("shared", shared, parsers.boolean))

    # Moving data.

    @property
    def storage(self) -> Storage:
        """Where checkpoints and results go: `RunConfig(**ctx.storage)`, or `.path` and `.filesystem` for Ray Data.

        It also works after `stop()`. With a URI it raises `ConfigError` if a node cannot use that store.
        """
        cluster = self._require_started()
        return cluster.storage.open(nodes_are_up=cluster.session.is_usable and driver.is_connected())

    def filesystem(self, uri: str) -> tuple[Any, str]:
        """Returns a PyArrow file system and the path for a URI, with Spark's connectors and credentials.

        Both can be passed to a task. Where this process has a classic Spark session, they also work after `stop()`.
        """
        self._require_started()
        if not isinstance(uri, str) or ":/" not in uri:
            raise ConfigError(f"filesystem needs a URI such as hdfs:///data, not {uri!r}.")
        from .storage import uris  # it needs PyArrow

        return uris.open_uri(uri)

    def add_file(self, path: str | os.PathLike[str]) -> AddedFile:
        """Offer a file or a folder of any size, here or at a URI. A node copies it at first use, for all its workers.

        Pass the result to a task, an actor or `map_batches`, and use it there as a path.
        """
        return self._require_cluster().program.add_file(path)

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
        such as `num_gpus` and `fn_constructor_args`. The DataFrame works until the cluster stops or this process
        detaches.
        """
        return self._require_cluster().streaming.map_batches(
            df, fn, schema, batch_size, concurrency=concurrency, batch_format=batch_format, **options
        )

    def _require_started(self) -> Cluster:
        """Returns the cluster, which may have ended since."""
        if self._cluster is None:
            raise ClusterError("The cluster has not been started in this process. Call init() first.")
        if not self._cluster.is_ours:
            raise ClusterError(FORKED_CHILD)
        return self._cluster

    def _require_cluster(self) -> Cluster:
        """Returns the cluster, or raises why it does not run."""
        cluster = self._require_started()
        cluster.require_running()
        return cluster


def check_argument(name: str, value: object, parse: parsers.Parser) -> Any:
    try:
        return parse(value)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _node_name(rank: object) -> int | str:
    """Returns a plain int for any whole number, such as NumPy's, and text for anything else."""
    if isinstance(rank, numbers.Real) and float(rank).is_integer():
        return int(float(rank))
    return str(rank)
