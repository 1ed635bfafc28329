"""A cluster that this process owns. At most one runs, contexts with equal settings share it, and it ends with us.

The owner is a client like any other, and more in two ways. It starts the controller, which takes the cluster down when
its link to this process ends, however that happens. And it does for the controller what needs the user's own objects:
the launcher uses their Spark application, and `on_save` and `on_change` are their functions.

The exit hook is not needed for the clean-up. It makes the process wait for that, so that nothing is left once it is
gone.
"""

import ctypes
import os
import secrets
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import field, replace
from typing import Any, ClassVar

from .cluster import Cluster, listen_for
from .controller.event_log import make_run_folder
from .driver import discovery, exit_hooks, own_init
from .driver.cluster_spec import DropInOptions, build_cluster_spec, check_driver, driver_share, make_authority
from .driver.config import ConfigWatcher, SettingsSources
from .driver.controller_process import ControllerProcess
from .driver.discovery import LOOPBACK, ClusterRecord
from .driver.hooks import DriverHooks
from .driver.launchers.base import Launcher
from .driver.launchers.connect import ConnectLauncher
from .driver.launchers.rdd import RddLauncher
from .driver.ray import driver, environment
from .driver.ray_session import CONNECTED_GRACE_S, Role
from .driver.spark import app as spark_app
from .driver.spark.application import Application
from .driver.spark.classic import SparkApp
from .driver.spark.connect import ConnectApp
from .driver.startup import StartDisplay, Startup, run_a_task_on_every_node, say
from .node import bundle
from .node.linux import procs
from .storage import grants, location, node_environment
from .storage.hadoop import driver_jvm
from .storage.lookup import ClusterStorage
from .view import links
from .view.status import Status
from .wire import RELEASE, acceptor, network
from .wire import settings as model
from .wire.errors import ClusterError, StartupError
from .wire.events import EventKind
from .wire.forwarder import Forwarder, Target
from .wire.immutable import immutable
from .wire.messages import client as api
from .wire.messages.owner import ControllerOrders, DriverPython
from .wire.messages.storage import Endpoint
from .wire.settings import Settings
from .wire.specs import ClusterSpec
from .wire.views import NodeView

STOP_IN_SIGNAL_HANDLER_S = 6.0  # after that, the controller will see this process end
THREAD_JOIN_S = 1.0
LEAVE_RAY_TIMEOUT_S = 10.0
LEAVE_LAST_CLUSTER_TIMEOUT_S = 60.0
CLIENT_SERVER_TIMEOUT_S = 60.0
USUAL_CLIENT_SERVER_PORT = 10001
start_lock = threading.RLock()


@immutable
class InitArguments:
    """What init() was called with."""

    driver_cores: int = 0
    ray_init_keywords: Mapping[str, Any] = field(default_factory=dict)
    driver_gpus: int = 0
    drop_in: DropInOptions = DropInOptions()


class OwnedCluster(Cluster):
    """One run of a cluster, from its start to its end."""

    latest: ClassVar["OwnedCluster | None"] = None
    handle: ControllerProcess

    def __init__(self, app: Application, sources: SettingsSources, arguments: InitArguments) -> None:
        """Checks all that can be checked and opens the ports, but starts nothing. Call `make_way` first."""
        settings = sources.settings
        ray_version = check_driver(app, settings)
        self._driver_share = driver_share(app, arguments.driver_cores, arguments.driver_gpus)
        self._authority = make_authority(settings, app)
        token = environment.choose_token(settings.env)
        spec = build_cluster_spec(settings, app, ray_version, token, arguments.drop_in, self._authority)
        self.log_folder = make_run_folder(settings.log_dir, spec.cluster_id) if settings.log_dir else None
        self.app = app
        self.arguments = arguments
        self.startup: Startup | None = None
        self._page_token = secrets.token_urlsafe(24)
        self._has_started = False
        self._has_stopped = False

        with ExitStack() as on_failure:
            self._sockets = _open_sockets(spec, settings, on_failure)
            dashboard_port = on_failure.enter_context(listen_for(spec, list(LOOPBACK)))
            spec = _with_ports(spec, settings, app, self._sockets)
            app.supply_tasks_from(spec)
            self._launcher = self._make_launcher(spec, app.driver_ip(settings.driver_host))
            self.status_url = _page_url(self._sockets.get("page"), self._page_token)
            self._dashboard = Forwarder(self._find_dashboard, listener=dashboard_port)
            self.dashboard_url = links.for_browser(f"http://{self._dashboard.address}/")
            self._display = StartDisplay(self.status_url)

            record = ClusterRecord(spec.cluster_id, os.getpid(), spec.driver_port, spec.secret, RELEASE, settings.name)
            handle = ControllerProcess(record, self._launcher, verbose=settings.verbose)
            on_failure.callback(handle.stop, "its start failed")
            super().__init__(handle, spec, settings, Role.OWNER, arguments.ray_init_keywords)
            self._apps[app.context] = app
            self.storage = ClusterStorage(spec.env[node_environment.LOCATION], app.driver_is_in_cluster)
            self._hooks = DriverHooks(settings, handle, Status.of, self.session.await_generation)
            self._config = ConfigWatcher(sources, handle)
            on_failure.pop_all()
        self.resources.callback(self._dashboard.close)
        for each in self._sockets.values():
            self.resources.enter_context(each)

    @classmethod
    def make_way(cls) -> None:
        """Finishes the latest cluster of this process, unless that is healthy."""
        latest = cls.latest
        if latest and latest.is_ours:
            if latest.is_running and not spark_app.is_stopped(latest.app.context):  # Spark Connect allows several
                raise StartupError(
                    "A cluster is running on another Spark session of this process. "
                    "Stop it first, with RayContext.get().stop()."
                )
            latest.stop("a new cluster starts")
            if not latest.session.join(LEAVE_LAST_CLUSTER_TIMEOUT_S):
                raise StartupError("Ray is stuck in leaving the last cluster. Restart this Python process.")
        if driver.is_connected():
            raise StartupError(
                "Ray is already connected to another cluster in this process. Call ray.shutdown() first."
            )

    @property
    def settings(self) -> Settings:
        return self._config.settings

    @property
    def first_rdd(self) -> Any:
        return self._launcher.first_rdd

    @property
    def is_running(self) -> bool:
        return self.is_ours and self._has_started and not self.handle.progress().is_ending

    def differences(self, settings: Settings, arguments: InitArguments) -> list[str]:
        """Returns the names of all that keeps another context from sharing this cluster."""
        names = model.differences(self.settings, settings)
        if arguments.driver_cores != self.arguments.driver_cores:
            names.append("driver_cores")
        if arguments.driver_gpus != self.arguments.driver_gpus:
            names.append("driver_gpus")
        return names

    # Starting.

    def start(self) -> None:
        """Returns when a task has run on every node. If it raises, nothing is left."""
        show = self._display
        try:
            OwnedCluster.latest = self
            exit_hooks.add(self.stop)
            startup = self._launch()
            if failure := startup.follow(show):
                self.stop(failure, failed=True)
                raise startup.explain_failure()
            show(self.snapshot(), "")
            self._has_started = True
            if self.arguments.drop_in == DropInOptions():  # the drop-in leaves the whole session to Ray's own init
                self._accept_own_init()
            for advice in filter(None, [startup.describe_failed_nodes(), *self.handle.progress().advice]):
                warnings.warn(advice, stacklevel=5)
        except BaseException:
            self.stop("its start was interrupted")
            show(self.snapshot(), "")
            raise
        exit_hooks.run_first_at_exit()
        if self.settings.verbose:
            steps = [f"{seconds:7.2f}  {what}" for seconds, what in startup.timeline()]
            print("\n".join(["The start, in seconds:", *steps]))
        if self.settings.include_webui:
            say(f"Ray's dashboard is at {self.dashboard_url} (it asks for ctx.token)")
            if tunnel := links.tunnel_advice([self.dashboard_url]):
                say(tunnel)

    def _accept_own_init(self) -> None:
        def await_ray() -> None:
            self.wait.until(lambda progress: True, self.settings.start_timeout, "Ray was not back")

        self.session.is_unused = True  # the start's own tasks do not count
        undo = own_init.redirect(self.session, await_ray, lambda: self.arguments.ray_init_keywords)
        self.resources.callback(undo)
        if not self.is_running:  # another thread has stopped it meanwhile
            undo()

    def _launch(self) -> Startup:
        self.startup = Startup(self.handle, self.session, self.settings.start_timeout)
        self.session.start()
        if isinstance(self.app, SparkApp):
            sharing = driver_jvm.share(self.app.context, self.spec.block_secret, self.spec.port_range)
            self.resources.enter_context(closing(sharing)).start()
        self.handle.start(self._orders(), self._sockets)
        # This process keeps the controller's port. Should the controller be killed, the agents then wait, as for one
        # that is suspended, until this process has left Ray: Ray may end a driver whose raylet goes first.
        for use, passed_down in self._sockets.items():
            if use != "port":
                passed_down.close()
        bundle.archive()  # while the controller's interpreter starts
        self.handle.start_launcher()
        self._follow()
        for part in (self._hooks, self._config):
            self.resources.callback(part.stop)
            part.start()
        self._dashboard.start()
        return self.startup

    def _orders(self) -> ControllerOrders:
        return ControllerOrders(
            cluster=self.spec,
            settings=model.to_plain(self.settings),
            owner=procs.identity(os.getpid()),
            sockets={},
            app_name=self.app.name,
            dashboard_url=self.dashboard_url,
            log_folder=self.log_folder,
            driver_share=self._driver_share,
            driver_is_in_cluster=self.app.driver_is_in_cluster,
            page_token=self._page_token,
            python=DriverPython(self.program.search.library_folders, sys.base_prefix),
            hadoop=self.app.hadoop(),
            authority=self._authority,
        )

    def _make_launcher(self, spec: ClusterSpec, driver_ip: str) -> Launcher:
        def import_ray() -> None:  # not sooner than the launcher says: the import would hold up its calls to Spark
            self.session.prepare()

        if isinstance(self.app, ConnectApp):
            return ConnectLauncher(self.app, spec, driver_ip, on_first_job=import_ray)
        assert isinstance(self.app, SparkApp)
        return RddLauncher(self.app, spec, driver_ip, on_first_job=import_ray)

    # While it runs.

    def use_init_keywords(self, keywords: Mapping[str, Any]) -> None:
        """Connects the driver again if these are not its session's keywords. If it raises, the earlier ones hold."""
        earlier = self.arguments.ray_init_keywords
        if keywords == earlier:
            return
        driver.check_keywords(keywords)
        changed = ", ".join(name for name in {**earlier, **keywords} if earlier.get(name) != keywords.get(name))
        text = f"init() got another {changed}, so the driver connects again. Its earlier objects and actors end"
        self.handle.request(api.RecordEvent(EventKind.DRIVER, text))
        try:
            self.session.renew(keywords)
            run_a_task_on_every_node(self.handle, self.settings.start_timeout)
        except BaseException as error:
            with suppress(ClusterError):  # the next Ray call tries again, and says why it cannot
                self.session.renew(earlier)
            if not isinstance(error, Exception):
                raise
            raise ClusterError(f"The new {changed} does not work, so the earlier arguments stay: {error}") from error
        self.arguments = replace(self.arguments, ray_init_keywords=keywords)
        self.session.is_unused = True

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

    def _find_head(self) -> NodeView | None:
        return next((node for node in self.handle.request(api.ListNodes()) if node.is_head), None)

    def _find_dashboard(self) -> Target | None:
        if self.spec.is_encrypted:
            nodes = self.handle.request(api.ListNodes())
            own = next((node.ray for node in nodes if node.executor is None and not node.is_client), None)
            return (LOOPBACK[0], own.api_port) if own and own.api_port else None
        head = self._find_head()
        if head and head.agent and head.ray and head.ray.dashboard_port:
            return head.agent.ip, head.ray.dashboard_port
        return None

    def _holds_the_nodes(self, app: Application) -> bool:
        return app is self.app

    def _default_spark(self) -> Any:
        return self.app.context

    def _on_notice(self, notice: api.Notice) -> None:
        if isinstance(notice, api.ClusterStopping | api.ClusterEnded):
            self._hooks.stop()
        super()._on_notice(notice)
        match notice:
            case api.SaveRequested():
                self._hooks.save(notice)
            case api.MembershipSettled():
                self._hooks.membership_settled(notice.snapshot)
            case api.WorkerDied() if self._display.in_notebook:
                self._display(self.snapshot(), "")
            case api.ClientLeft():
                self.data.delete_blocks(notice.block_prefix)
            case api.ClusterEnded():
                others_have_left_at = time.monotonic() + (CONNECTED_GRACE_S if self.handle.has_died else 0)
                self.session.await_left(LEAVE_RAY_TIMEOUT_S)
                time.sleep(max(0, others_have_left_at - time.monotonic()))
                self.resources.close()

    # Stopping.

    def stop(self, reason: str = "the driver ended", *, failed: bool = False) -> None:
        """Returns when nothing is left. It may be called again, from any thread, and from a signal handler."""
        if self._has_stopped or not self.is_ours:
            return
        timeout_s = float("inf")
        leave_timeout_s = LEAVE_RAY_TIMEOUT_S
        if exit_hooks.in_signal_handler():
            self.session.spare_current_thread()
            timeout_s = STOP_IN_SIGNAL_HANDLER_S
            leave_timeout_s = THREAD_JOIN_S
        self.handle.stop(reason, failed=failed, timeout_s=timeout_s)
        self.handle.await_last_notice(leave_timeout_s)
        self.resources.close()
        self.session.close()
        self.session.join(THREAD_JOIN_S)
        self._launcher.join(THREAD_JOIN_S)
        _release_free_pages()
        if self._has_stopped:  # by another thread, meanwhile
            return
        self._has_stopped = True
        exit_hooks.remove(self.stop)
        if unreached_hosts := self.handle.progress().unreached_hosts:
            hosts = ", ".join(unreached_hosts)
            text = f"No answer from {hosts} at the stop. Ray there ends by itself within {self.spec.lease_ttl:g} s."
            warnings.warn(text, stacklevel=3)


def read_settings(sc: Any, given: Mapping[str, Any]) -> tuple[Application, SettingsSources]:
    """Returns the application that a cluster is about to use, with its settings. `given` are parsed."""
    app = spark_app.describe(sc)
    if isinstance(app, SparkApp):
        app.prefer_own_python()
    return app, SettingsSources(app.conf, given, app.files_folder)


@contextmanager
def serving_others(sc: Any, given: Mapping[str, Any]) -> Iterator[OwnedCluster]:
    """Runs a cluster for a command, whose own process makes no use of Ray."""
    cluster = OwnedCluster(*read_settings(sc, given), InitArguments())
    try:
        cluster.start()
        cluster.session.hand_over()
        yield cluster
    finally:
        cluster.stop("its command has ended")


def _open_sockets(spec: ClusterSpec, settings: Settings, undo: ExitStack) -> dict[str, socket.socket]:
    """Opens those that `controller/main.py` lists."""
    sockets = {}
    if settings.name is not None:
        sockets["name"] = undo.enter_context(discovery.claim(settings.name))
    if settings.status_port is not None:
        sockets["page"] = undo.enter_context(_open_page_port(spec, settings.status_host, settings.status_port))
    for use in ("port", "files", "source"):
        sockets[use] = undo.enter_context(listen_for(spec, spec.driver_hosts))
    sockets["grants"] = undo.enter_context(grants.open_listener(spec.block_secret))
    for each in sockets.values():
        acceptor.close_in_forks(each)
    return sockets


def _open_page_port(spec: ClusterSpec, host: str, port: int) -> socket.socket:
    ports = network.Ports(spec.port_range, spec.named_ports)
    try:
        return ports.listen(host, port)
    except OSError as error:
        raise StartupError(f"The status page cannot listen on {host}:{port} ({error}). Change status_port.") from None
    finally:
        ports.release()


def _page_url(page: socket.socket | None, token: str) -> str | None:
    if page is None:
        return None
    host, port = page.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://{network.join(host, port)}/?token={token}"


def _with_ports(
    spec: ClusterSpec, settings: Settings, app: Application, sockets: dict[str, socket.socket]
) -> ClusterSpec:
    """Tells the nodes where the controller, the file server and the source are."""
    files_port = sockets["files"].getsockname()[1]
    files = Endpoint(
        spec.driver_hosts, files_port, spec.block_secret, os.getcwd(), spec.port_range, app.driver_is_in_cluster
    )
    storage_variables = node_environment.variables(location.resolve(settings.storage or app.default_storage()), files)
    ports = {"driver_port": sockets["port"].getsockname()[1], "source_port": sockets["source"].getsockname()[1]}
    return replace(spec, env=spec.env | storage_variables, **ports)


def _release_free_pages() -> None:
    """Gives them back to the kernel, because glibc keeps about 10 MB of an ended Ray session in each arena."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
    if trim:
        trim(0)
