"""This process as a Ray driver: its environment, the patches of Ray, and the calls that connect and disconnect."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any

from ..environment import added_files, own_code
from ..environment.program import Program
from ..node import credentials, lost_hosts
from ..node.depot import Depot
from ..node.ray import copied_variables, full_store, http_calls, log_stream, options, patches, worker
from ..storage import program as storage_program
from ..wire.errors import ClusterError
from ..wire.messages.environment import ProgramRef
from ..wire.specs import ClusterSpec
from ..wire.views import RayletAddress
from .ray import driver, environment, revisions, session_gates, trial, trial_dirs
from .ray.session_gates import Reason, SessionGates
from .spark import udfs

EXPLANATION_LIFE_S = 120.0
MAX_FLUSH_S = 1.25
UNFLUSHED_PRINTS_S = 0.25  # for nodes that `ray start` has started


class RayDriver:
    """All that a RaySession does to Ray. Most of it can block for long."""

    def __init__(self, cluster: ClusterSpec, init_keywords: Mapping[str, Any], program: Program) -> None:
        self._program = program
        self._job_revision: ProgramRef | None = None
        self._last_raylet: RayletAddress | None = None
        self._cluster = cluster
        self.init_keywords = init_keywords  # for the next connect
        self._environment = environment.Environment()
        self._patches = ExitStack()
        self._gates = SessionGates()
        self._explanation = ""
        self._explained_at = 0.0
        environment.warn_of_parent_check()

    def set_up(self, before_call: Callable[[], None]) -> None:
        """Imports Ray, and has `before_call` run at the start of each of Ray's calls."""
        self._environment.set(options.driver_environment(self._cluster.lease_ttl))
        self._environment.set(options.auth_environment(self._cluster.token))
        self._environment.set({"RAY_ADDRESS": None})
        self._environment.set(options.proxy_exemptions(os.environ))
        environment.disarm_parent_check(self._environment)
        import_module("ray")
        patches.check_driver()
        environment.reread()
        self._patches.callback(environment.ignore_uv_run())
        session_gates.guard(before_call)
        self._gates.install(self._patches)
        self._patches.callback(driver.explain_deaths(self._recent_explanation))
        if self._cluster.is_encrypted:
            http_calls.tunnel_log_calls(self._patches)
        if not self._cluster.spills:
            self._patches.callback(full_store.explain())
        storage_program.join(self._cluster.env, self._patches)
        self._program.watch_imports(self._patches)
        if self._cluster.environment != "executor":
            revisions.mark_submissions(self._mark_of_revision, self._patches)
            revisions.mark_deployments(lambda: own_code.describe(self._program.current()), self._patches)
        revisions.pass_broadcasts(self._program, self._patches)
        copied_variables.filter_runtime_envs(self._patches)
        udfs.guard_against_ray(self._patches)
        trial_dirs.install(self._patches)
        worker.import_if_present(worker.TASK_IMPORTS)

    def import_ahead(self) -> None:
        """Does the slowest import of `ray.init`. Arrow and NumPy read their variables now, and never again."""
        worker.import_if_present(("pyarrow",))

    def tear_down(self, reason: Reason, owner: threading.Thread) -> None:
        """Gives Ray back to the user. Threads other than `owner` get the `reason` until Ray is connected again."""
        session_gates.give_back(owner, reason())
        self._patches.close()
        self._environment.restore()
        if not driver.is_connected():
            environment.reread()

    def is_connected(self) -> bool:
        return driver.is_connected()

    def is_connected_to(self, raylet: RayletAddress) -> bool:
        return driver.connected_to() == raylet.gcs_address

    def is_connecting_thread(self) -> bool:
        return threading.current_thread().name == driver.INIT_THREAD

    def connect(self, raylet: RayletAddress, is_obsolete: Callable[[], bool], reason: Reason) -> dict[str, Any]:
        """Returns Ray's address info. It gives up once `is_obsolete` is true, and its calls then raise the `reason`."""
        if driver.is_connected():
            raise ClusterError("Ray is connected to another cluster. Call ray.shutdown() first.")

        def gives_up() -> bool:
            if not is_obsolete():
                return False
            self._gates.close(reason)
            return True

        self._outwait_replaced_raylet(raylet, is_obsolete)
        self._use_credentials_of(os.path.dirname(raylet.temp_dir))
        trial.run(raylet, is_obsolete)
        self._job_revision = self._program.begin_job()
        metadata = {own_code.VARIABLE: own_code.describe(self._job_revision)}
        address_info = driver.connect(raylet, self.init_keywords, gives_up, metadata)
        with suppress(OSError):  # the node has gone meanwhile
            added_files.use(Depot(os.path.dirname(raylet.temp_dir)))
        atexit.unregister(sys.modules["ray"].shutdown)  # it sleeps, and a forked child would run it too
        lost_hosts.watch(os.path.dirname(raylet.temp_dir))
        return address_info

    def advertise(self, raylet: RayletAddress) -> None:
        """Lets a plain ray.init() and Ray's tools find the cluster, here and in child processes."""
        self._environment.set(options.caller_environment(raylet.gcs_address, os.environ, raylet.api_port))

    def await_last_prints(self, request_flush: Callable[[str], int | None]) -> None:
        """Returns when what the workers have printed so far has been printed here."""
        if driver.is_connected() and not log_stream.await_flush(request_flush, MAX_FLUSH_S):
            time.sleep(UNFLUSHED_PRINTS_S)

    def unblock_calls(self, reason: Reason, timeout_s: float, spared_thread: int | None) -> None:
        self._gates.end_calls(reason, timeout_s, spared_thread)

    def disconnect(self, spared_thread: int | None) -> None:
        """Does nothing while the spared thread is inside a Ray call, because Ray would then end the process."""
        if spared_thread not in driver.threads_in_ray():
            driver.disconnect()

    def explain_deaths(self, explanation: str) -> None:
        """For a while, adds this to Ray's errors about dead workers."""
        self._explanation = explanation
        self._explained_at = time.monotonic()

    def _outwait_replaced_raylet(self, raylet: RayletAddress, is_obsolete: Callable[[], bool]) -> None:
        """Until the GCS finds that one dead, it would place new actors there. Asking the GCS could block for good."""
        last, self._last_raylet = self._last_raylet, raylet
        if last and last.gcs_address == raylet.gcs_address and last.ray_node_id != raylet.ray_node_id:
            deadline = time.monotonic() + options.DEATH_VERDICT_S
            while time.monotonic() < deadline:
                if is_obsolete():
                    raise ConnectionError("its node went away meanwhile")
                time.sleep(driver.POLL_INTERVAL_S)

    def _use_credentials_of(self, node_dir: str) -> None:
        if self._cluster.has_hadoop_tokens and credentials.TOKEN_VARIABLE in os.environ:  # YARN's, which grows old
            self._environment.set({credentials.TOKEN_VARIABLE: credentials.token_file(node_dir)})
        if self._cluster.is_encrypted:
            self._environment.set(credentials.tls_variables(node_dir))
            environment.reread()

    def _mark_of_revision(self) -> str | None:
        current = self._program.current()
        return None if current is self._job_revision else own_code.describe(current)

    def _recent_explanation(self) -> str:
        is_recent = time.monotonic() - self._explained_at < EXPLANATION_LIFE_S
        if self._explanation and is_recent:
            return f"\nzoo_cluster: {self._explanation}"
        return ""
