"""The application behind a Spark Connect session. Its properties tell a part, and tasks find out the rest."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...node import bundle, versions
from ...wire import network
from ...wire.allocation import Allocation, Executor
from ...wire.errors import StartupError
from . import connect_jobs
from .application import Application, ExecutorCounts, Outcome
from .connect_jobs import BackgroundCall

OLDEST_SPARK = (4, 0)
FIRST_ANSWER_TIMEOUT_S = 60.0
SURVEY_SETTLE_S = 5.0  # how long to look for the executors that have the cores which Spark says it has
PROBE_TIMEOUT_S = 1.0


class ConnectApp(Application):
    """Building one calls the server."""

    address_setting = "driver_host"

    def __init__(self, session: Any) -> None:
        import pyspark

        _check_version("client", pyspark.__version__)
        if session.is_stopped:
            raise StartupError("The Spark Connect session is stopped. Create a new one, and pass it to RayContext.")
        self.context = session
        conf, version = self._ask(lambda: (dict(session.conf.getAll), session.version))
        _check_version("server", version)
        if "spark.master" not in conf:
            raise StartupError("This Spark Connect server hides spark.master, so its executors cannot be told apart.")
        super().__init__(session, conf, version, conf["spark.master"], conf.get("spark.app.name", ""))
        self._survey: BackgroundCall | None = None
        self._is_closed = False

    def driver_ip(self, driver_host: str | None = None) -> str:
        return network.own_address(driver_host, self._address_towards_server(), socket.gethostname())

    def driver_hosts(self, driver_host: str | None = None) -> list[str]:
        return [driver_host or self.driver_ip()]

    def heap(self, role: str) -> int:
        return 0 if role == "driver" else super().heap(role)

    def on_executors(self, work: Callable[[], Any], description: str, timeout_s: float) -> Outcome:
        deadline = time.monotonic() + timeout_s
        results, error = connect_jobs.on_executors(self.context, work, lambda: time.monotonic() > deadline)
        return Outcome(results, [], error)

    def allocation(self) -> Allocation:
        """Lists no executor, because such a list would never be brought up to date."""
        executors: dict[str, Executor] = {}
        counts = self._configured_counts(0)
        if counts is None:
            executors = self._surveyed_executors()
            counts = ExecutorCounts(len(executors) or None, len(executors) or None)
        allocation = self._allocation_of(executors, counts)
        if self.local:
            cores = max((executor.cores for executor in executors.values()), default=None)
            allocation = replace(allocation, executor_cores=cores, executor_gpus=0)
        return replace(allocation, executors={}, is_partial=True, has_other_jobs=True)

    def close(self) -> None:
        """Gives up a survey that still waits for a task slot."""
        self._is_closed = True

    def ping(self) -> None:
        """Raises once the session is closed or has expired. It blocks while the server does not answer."""
        self.context.conf.get("spark.app.name", None)

    def server_has_ended(self) -> bool:
        """Returns whether the server's port is closed, which tells more than its silence does."""
        try:
            socket.create_connection(self._server_address(), PROBE_TIMEOUT_S).close()
        except (OSError, ValueError) as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def _server_address(self) -> tuple[str, int]:
        return network.split(self.context.client._builder.endpoint)

    def _address_towards_server(self) -> str | None:
        with suppress(OSError, ValueError):
            return network.address_towards(*self._server_address())
        return None

    def _ask(self, question: Callable[[], Any]) -> Any:
        call = BackgroundCall(question)
        deadline = time.monotonic() + FIRST_ANSWER_TIMEOUT_S
        while not call.is_done(PROBE_TIMEOUT_S):
            if time.monotonic() > deadline or self.server_has_ended():
                raise StartupError(f"The Spark Connect server at {self.context.client.host} does not answer.")
        if call.error:
            raise StartupError(f"The Spark Connect session cannot be used: {call.error}") from call.error
        return call.result

    def _surveyed_executors(self) -> dict[str, Executor]:
        """Returns nothing until the survey is over."""
        if self._survey is None:
            self._survey = BackgroundCall(self._run_survey)
        if self._survey.error:
            raise self._survey.error
        return self._survey.result or {}

    def _run_survey(self) -> dict[str, Executor]:
        describe = bundle.portable("node.executor_jobs", "describe")
        executors: dict[str, Executor] = {}
        settled_at = None
        while not self._is_closed:
            found, error = connect_jobs.on_executors(self.context, describe, lambda: self._is_closed)
            if error:
                raise StartupError(f"A node cannot start: {error}")
            total_cores = connect_jobs.default_parallelism(self.context)
            for executor_id, (host, cores) in found.items():
                executors[executor_id] = Executor(executor_id, host, cores or total_cores)
            settled_at = settled_at or time.monotonic() + SURVEY_SETTLE_S
            has_all_cores = sum(executor.cores for executor in executors.values()) >= total_cores
            if executors and (has_all_cores or time.monotonic() > settled_at):
                break
            time.sleep(0.2)
        return executors


def _check_version(side: str, version: str) -> None:
    if versions.minor(version) < OLDEST_SPARK:
        raise StartupError(
            f"Through Spark Connect, zoo_cluster needs Spark 4.0 or later, and the {side} has {version}. "
            "Upgrade it, or start a classic session with SparkSession.builder.master(...)."
        )
