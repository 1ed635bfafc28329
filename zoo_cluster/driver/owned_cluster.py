"""A cluster whose controller runs in this process: its parts, put together, started and stopped."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..controller.log_folder import make_run_folder
from ..controller.service import ControllerService
from ..controller.status import ClusterLabels
from ..data.streaming import Streaming
from ..data.transfer import DataTransfer
from ..node import bundle
from ..storage.service import StorageService
from ..wire import network
from ..wire.calls import refuse
from ..wire.messages import client as api
from ..wire.settings import Settings
from ..wire.snapshot import Snapshot
from ..wire.states import ClusterState
from ..wire.views import NodeView
from . import exit_hooks, heap
from .cluster_spec import DropInOptions, build_cluster_spec, open_driver_port
from .config_watcher import ConfigWatcher
from .driver_checks import check_driver, driver_share
from .forwarder import Forwarder, Target
from .hooks import DriverHooks
from .launchers.base import Launcher
from .launchers.connect import ConnectLauncher
from .launchers.rdd import RddLauncher
from .local_handle import LocalHandle
from .port_forwards import PortForwards
from .ray import environment, subscriptions
from .ray_driver import RayDriver
from .ray_session import RaySession
from .renewal import renew_session
from .settings_sources import SettingsSources
from .spark.application import Application
from .spark.classic import SparkApp
from .spark.connect import ConnectApp
from .startup import ShowProgress, Startup
from .waiting import Waiter

STOP_IN_SIGNAL_HANDLER_S = 6.0  # after that, the agents will see this process end
THREAD_JOIN_S = 1.0
CLIENT_SERVER_TIMEOUT_S = 60.0
USUAL_CLIENT_SERVER_PORT = 10001


@dataclass(frozen=True)
class InitArguments:
    """What init() was called with."""

    driver_cores: int = 0
    ray_init_keywords: Mapping[str, Any] = field(default_factory=dict)
    driver_gpus: int = 0


class OwnedCluster:
    """One run of a cluster, from its start to its end. It talks to its controller only through `handle`."""

    def __init__(
        self,
        app: Application,
        sources: SettingsSources,
        arguments: InitArguments,
        drop_in: DropInOptions,
        present: Callable[[Snapshot], Any],
    ) -> None:
        """Checks all that can be checked, and starts nothing. `present` makes what a driver hook gets."""
        settings = sources.settings
        ray_version = check_driver(app, settings)
        share = driver_share(app, arguments.driver_cores, arguments.driver_gpus)
        token = environment.choose_token(settings.env)
        spec = build_cluster_spec(settings, app, ray_version, token, drop_in)
        log_folder = make_run_folder(settings.log_dir, spec.cluster_id) if settings.log_dir else None
        open_port = partial(open_driver_port, app, spec)
        port = open_port()
        self.storage = StorageService(settings.storage, app.driver_is_in_cluster)
        storage_env = self.storage.listen(open_port, spec.driver_hosts, spec.block_secret, spec.port_range)
        self.spec = replace(spec, driver_port=port.getsockname()[1], env=spec.env | storage_env)
        self.app = app
        self.log_folder = log_folder
        self.arguments = arguments
        self.startup: Startup | None = None
        self.resources = ExitStack()  # closed when the cluster ends, however it does
        self.resources.callback(self.storage.close)

        self._dashboard = Forwarder(self._find_dashboard, listener=open_port(only_loopback=True))
        self.resources.callback(self._dashboard.close)
        self.dashboard_url = self._dashboard.url
        labels = ClusterLabels(spec.cluster_id, app.name, self.dashboard_url)
        self._launcher = self._make_launcher(app.driver_ip(settings.driver_host))
        self._service = ControllerService(self.spec, settings, labels, port, self._launcher, log_folder, share)
        self.handle = LocalHandle(self._service)

        self._ray = RayDriver(self.spec, arguments.ray_init_keywords)
        self.session = RaySession(self.handle, self._ray)
        self.wait = Waiter(self.handle, self.session)
        self.data = DataTransfer(self.handle, app, self.spec.block_secret, settings.start_timeout)
        self.forwards = PortForwards(self.handle, self.spec.block_secret)
        self.resources.callback(self.forwards.close)
        self._hooks = DriverHooks(settings, self.handle, present, self.session.await_generation)
        self._config = ConfigWatcher(sources, self.handle)
        self.streaming = Streaming(self.handle, self.spec, lambda: self.settings, open_port)

    @property
    def settings(self) -> Settings:
        """The settings in force, with the changes that the config file has made since the start."""
        return self._config.settings

    @property
    def first_rdd(self) -> Any:
        return self._launcher.first_rdd

    def start(self, show: ShowProgress) -> Startup:
        """Returns when a task has run on every node. If it raises a ClusterError, nothing is left."""
        startup = self.startup = Startup(self.handle, self.session, self.settings.start_timeout)
        bundle.archive()
        self.session.start()
        self.storage.start()
        self._service.start()
        self.handle.subscribe(self._on_notice)
        for part in (self._hooks, self._config, self.data):
            self.resources.callback(part.stop)
            part.start()
        self._dashboard.start()
        failure = startup.follow(show)
        if failure:
            self.stop(failure, failed=True)
            raise startup.explain_failure()
        show(self.snapshot(), "")
        return startup

    def stop(self, reason: str, *, failed: bool = False) -> None:
        """Returns when nothing is left. It may be called again, from any thread, and from a signal handler."""
        timeout_s = float("inf")
        if exit_hooks.in_signal_handler():
            self.session.spare_current_thread()
            timeout_s = STOP_IN_SIGNAL_HANDLER_S
        self._service.cancel_start(reason)
        self.handle.request(api.Stop(reason, failed))
        self._service.join(timeout_s)
        self.handle.await_last_notice(THREAD_JOIN_S)
        self.resources.close()
        self.session.close()
        self.session.join(THREAD_JOIN_S)
        self._launcher.join(THREAD_JOIN_S)
        heap.release_free_pages()

    def snapshot(self) -> Snapshot:
        """The cluster's status for this process, which cannot use Ray until its session has followed the cluster."""
        snapshot = self.handle.request(api.GetStatus())
        generation = self.session.generation
        if snapshot.state is not ClusterState.RUNNING or generation >= snapshot.generation:
            return replace(snapshot, generation=min(generation, snapshot.generation))
        state = ClusterState.RECOVERING if generation else ClusterState.STARTING
        return replace(snapshot, state=state, reason="the driver is connecting to Ray", generation=generation)

    def use_init_keywords(self, keywords: Mapping[str, Any]) -> None:
        """Connects the driver again if these are not the keywords that its session has."""
        earlier = self.arguments.ray_init_keywords
        if keywords != earlier:
            renew_session(self.handle, self.session, earlier, keywords, self.settings.start_timeout)
            self.arguments = replace(self.arguments, ray_init_keywords=keywords)

    def hand_over_ray_session(self) -> None:
        self.session.hand_over()

    def await_client_server(self) -> Target:
        """Returns where Ray's client server listens, or its usual port if it was not started."""
        head = self._find_head()
        assert head and head.agent and head.ray
        ip = head.agent.ip
        port = head.ray.client_port
        if port is None:
            return ip, USUAL_CLIENT_SERVER_PORT
        deadline = time.monotonic() + CLIENT_SERVER_TIMEOUT_S
        while not network.is_listening(ip, port) and time.monotonic() < deadline:
            time.sleep(0.05)
        return ip, port

    def _make_launcher(self, driver_ip: str) -> Launcher:
        if isinstance(self.app, ConnectApp):
            return ConnectLauncher(self.app, self.spec, driver_ip, on_first_job=self._import_ray)
        assert isinstance(self.app, SparkApp)
        return RddLauncher(self.app, self.spec, driver_ip, on_first_job=self._import_ray)

    def _import_ray(self) -> None:
        """Not sooner than the launcher says: the import would hold up its calls to Spark."""
        self.session.prepare()

    def _find_head(self) -> NodeView | None:
        return next((node for node in self.handle.request(api.ListNodes()) if node.is_head), None)

    def _find_dashboard(self) -> Target | None:
        head = self._find_head()
        if head and head.agent and head.ray and head.ray.dashboard_port:
            return head.agent.ip, head.ray.dashboard_port
        return None

    def _on_notice(self, notice: api.Notice) -> None:
        match notice:
            case api.RayletReady():
                self.session.raylet_ready(notice.raylet)
            case api.RayletLost():
                self.session.raylet_lost(notice.reason)
            case api.GcsRestarted():
                subscriptions.renew()
            case api.WorkerKilled():
                self._ray.explain_deaths(notice.explanation)
            case api.NodeDraining():
                self.data.nodes_changed()
            case api.NodeEnded():
                self.data.nodes_changed()
                self.forwards.node_ended(notice.node)
            case api.SaveRequested():
                self._hooks.save(notice)
            case api.MembershipSettled():
                self._hooks.membership_settled(notice.snapshot)
            case api.ClusterStopping():
                self._hooks.stop()
                self.streaming.close()  # first, so that it makes no Ray call while the session ends
                self.session.cluster_stopping(notice.reason, notice.failed)
            case api.ClusterEnded():
                self.resources.close()
            case _:
                refuse(notice)
