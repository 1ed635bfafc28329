"""Ties a cluster to this process: at most one runs, contexts with equal settings share it, and it ends with us."""

import os
import threading
import warnings

from .driver import exit_hooks, progress
from .driver.cluster_spec import DropInOptions
from .driver.owned_cluster import InitArguments, OwnedCluster
from .driver.ray import driver
from .driver.settings_sources import SettingsSources
from .driver.spark import app as spark_app
from .driver.spark.application import Application
from .driver.web_ui import open_status_page
from .view.status import Status
from .wire import settings as model
from .wire.errors import StartupError
from .wire.settings import Settings

LEAVE_LAST_CLUSTER_TIMEOUT_S = 60
start_lock = threading.RLock()


class Run:
    """A cluster that this process has started, or is starting."""

    latest: "Run | None" = None

    def __init__(self, cluster: OwnedCluster) -> None:
        self.cluster = cluster
        self.status_url: str | None = None
        self._pid = os.getpid()
        self._has_started = False
        self._has_stopped = False

    @classmethod
    def prepare(
        cls, app: Application, sources: SettingsSources, arguments: InitArguments, drop_in: DropInOptions
    ) -> "Run":
        """Finishes the latest run, unless that is healthy, and returns a new one that is ready to start."""
        if cls.latest:
            cls.latest._make_way()
        if driver.is_connected():
            raise StartupError(
                "Ray is already connected to another cluster in this process. Call ray.shutdown() first."
            )
        return cls(OwnedCluster(app, sources, arguments, drop_in, Status.of))

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which has a copy of this object but none of its threads."""
        return self._pid == os.getpid()

    @property
    def is_running(self) -> bool:
        return self.is_ours and self._has_started and not self.cluster.handle.progress().is_ending

    def differences(self, settings: Settings, arguments: InitArguments) -> list[str]:
        """Returns the names of all that keeps another context from sharing this run."""
        names = model.differences(self.cluster.settings, settings)
        if arguments.driver_cores != self.cluster.arguments.driver_cores:
            names.append("driver_cores")
        if arguments.driver_gpus != self.cluster.arguments.driver_gpus:
            names.append("driver_gpus")
        return names

    def start(self) -> None:
        cluster = self.cluster
        show = progress.Progress()
        try:
            Run.latest = self
            exit_hooks.add(self.stop)
            self.status_url = open_status_page(cluster)
            startup = cluster.start(show)
            self._has_started = True
            if failed_nodes := startup.describe_failed_nodes():
                warnings.warn(failed_nodes, stacklevel=4)
            for advice in cluster.handle.progress().advice:
                warnings.warn(advice, stacklevel=4)
        except BaseException:
            self.stop("its start was interrupted")
            show(cluster.snapshot(), "")
            raise
        exit_hooks.run_first_at_exit()
        if cluster.settings.verbose:
            steps = [f"{seconds:7.2f}  {what}" for seconds, what in startup.timeline()]
            print("\n".join(["The start, in seconds:", *steps]))
        if cluster.settings.include_webui:
            progress.say(f"Ray's dashboard is at {cluster.dashboard_url} (it asks for ctx.token)")

    def stop(self, reason: str = "the driver ended") -> None:
        if self._has_stopped or not self.is_ours:
            return
        self.cluster.stop(reason)
        if self._has_stopped:  # by another thread, meanwhile
            return
        self._has_stopped = True
        exit_hooks.remove(self.stop)
        if unreached_hosts := self.cluster.handle.progress().unreached_hosts:
            hosts = ", ".join(unreached_hosts)
            lease_ttl = self.cluster.settings.lease_ttl
            text = f"No answer from {hosts} at the stop. Ray there ends by itself within {lease_ttl:g} s."
            warnings.warn(text, stacklevel=3)

    def _make_way(self) -> None:
        if self.is_running and not spark_app.is_stopped(self.cluster.app.context):  # Spark Connect allows several
            raise StartupError(
                "A cluster is running on another Spark session of this process. "
                "Stop it first, with RayContext.get().stop()."
            )
        self.stop("a new cluster starts")
        if self.is_ours and not self.cluster.session.join(LEAVE_LAST_CLUSTER_TIMEOUT_S):
            raise StartupError("Ray is stuck in leaving the last cluster. Restart this Python process.")
