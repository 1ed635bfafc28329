"""What a RayContext can be asked and told while its cluster runs."""

from typing import TYPE_CHECKING, Any

from .driver import node_check
from .driver.cluster import Cluster
from .driver.logbook import NodeLogs
from .driver.monitor import ClusterMonitor
from .model import parsers, settings
from .model.errors import ClusterError
from .model.events import Event
from .view.status import Status

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from ray.data import Dataset


class Operations:
    @property
    def _cluster(self) -> Cluster | None:
        raise NotImplementedError

    def _started(self) -> Cluster:
        if (cluster := self._cluster) is None:
            raise ClusterError("The cluster has not been started in this process. Call init() first.")
        return cluster

    def _live(self) -> Cluster:
        cluster = self._started()
        if cluster.is_ending:
            cluster.controller.commands.require_running()
        return cluster

    def _tell(self, command: str, *arguments: object) -> None:
        """Returns after the pass that acts on it, so that the next status() shows it."""
        cluster = self._live()
        cluster.call(lambda: getattr(cluster.controller.commands, command)(*arguments))
        cluster.await_pass()

    def status(self) -> Status:
        """The cluster now. It costs no Spark job and no Ray call, and answers in every state."""
        return Status.of(self._cluster.snapshot()) if self._cluster else Status()

    def events(self) -> list[Event]:
        """What has happened, oldest first: the last 10,000 events."""
        return self._cluster.events() if self._cluster else []

    def logs(self, rank: int | str = 0, *, previous: bool = False) -> NodeLogs:
        """The end of a node's output and of Ray's log files there, as text whose `files` has them by name.

        `rank` may also be "driver" or a node's id. `previous` gives the last words of the rank's last failure.
        """
        return self._started().logs(rank, previous)

    @property
    def monitor(self) -> ClusterMonitor:
        return ClusterMonitor(self.status)

    def scale(self, nodes: int | str | tuple[int, int]) -> None:
        """Change `num_ray_nodes` to N or "MIN:MAX". It does not wait. The highest ranks drain first."""
        self._tell("scale", settings.parse_value("num_ray_nodes", nodes))

    def wait_for_nodes(self, n: int | None = None, timeout: float | str | None = None) -> Status:
        """Wait until at least `n` nodes run, by default MIN, and the driver is connected. Raises `WaitTimeout`."""
        count = None if n is None else parsers.integer(0)(n)
        self._live().wait_for_nodes(count, None if timeout is None else parsers.seconds(0)(timeout))
        return self.status()

    def replace(self, rank: int, force: bool = False) -> None:
        """Give a rank a new node, and wait for it. Where there is room it comes up before the old one drains."""
        cluster = self._live()
        cluster.replace(rank, force, cluster.settings.start_timeout)

    def isolate(self, host: str, force: bool = False) -> None:
        """Move the nodes off a host, given by name or address, and start none there. The head's needs `force`."""
        self._tell("isolate", host, force)

    def readmit(self, host: str) -> None:
        self._tell("readmit", host)

    def check_nodes(self) -> dict[str, Any]:
        """Test each node's CPU, memory, disk and network. Gives MB/s under `nodes`, and `outliers`, both by rank."""
        return node_check.check_nodes(self._live().controller)

    def pause(self) -> None:
        """Stop all management, for debugging: nothing is restarted, launched or removed until `resume()`."""
        self._tell("pause")

    def resume(self) -> None:
        """Leave PAUSED or PROTECTED."""
        self._tell("resume")

    def from_spark(self, df: "DataFrame") -> "Dataset":
        """Compute a DataFrame, and hand its rows to Ray. They do not pass through the driver."""
        return self._live().exchange.from_spark(df)

    def to_spark(self, ds: "Dataset") -> "DataFrame":
        """Compute a Dataset, and hand its rows to Spark. The DataFrame outlives the Ray cluster."""
        return self._live().exchange.to_spark(ds)
