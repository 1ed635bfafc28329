"""What all launchers share: a thread of their own, and the agent on the driver's host, which needs no Spark task."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ...node import bundle, executor
from ...node.linux import procs
from ...wire.allocation import Shape
from ...wire.messages.owner import DriverAgentSpawned, LauncherEvent
from ...wire.specs import ClusterSpec, NodeSpec
from ...wire.worker import Worker
from ..spark.application import Application
from .padding import Job, Padding


def for_driver_node(cluster: ClusterSpec, app: Application, driver_ip: str) -> ClusterSpec:
    """Returns the spec as the agent on the driver's host gets it."""
    return replace(
        cluster,
        driver_hosts=["127.0.0.1" if app.is_on_one_host else driver_ip],
        jvm_heap=app.heap("driver"),
        container=app.container("driver"),
        pre_hook=None,
        health_check=None,
        keep_env=["OMP_NUM_THREADS"],
    )


class Launcher(ABC):
    """Places agents. Requests go in without blocking, and what comes of them goes out as events.

    A subclass's methods run on one thread, so that a slow or dead Spark cannot stall the controller.
    """

    def __init__(self, app: Application, driver_cluster: ClusterSpec, driver_ip: str) -> None:
        self.first_rdd: Any = None  # for ProcessMonitor
        self._driver_cluster = driver_cluster
        self._driver_ip = driver_ip
        self._padding = Padding(app, self._start_empty_tasks)
        self._emit: Callable[[LauncherEvent], None] = lambda event: None
        self._spark_worker = Worker("zoo_cluster-spark", poll=self._poll)
        self._spawn_worker = Worker("zoo_cluster-spawn")

    def start(self, emit: Callable[[LauncherEvent], None]) -> None:
        self._emit = emit
        self._spark_worker.start()
        self._spawn_worker.start()

    def request(self, tasks: dict[str, str | None], group: str, shape: Shape) -> None:
        """Asks Spark for one task per request id, on the executor that is named with it, or anywhere."""
        self._spark_worker.submit(partial(self._submit_tasks, tasks, group, shape))

    def cancel(self, in_use: set[str]) -> None:
        """Takes back the tasks that still wait for a slot. Those in use stay."""
        self._spark_worker.submit(partial(self._cancel_tasks, in_use))

    def note_released(self, request_id: str) -> None:
        """A task has been told to end. Spark Connect would say so only when its whole job has."""
        self._spark_worker.submit(partial(self._padding.remove, [request_id]))

    def start_driver_agent(self, node: NodeSpec) -> None:
        self._spawn_worker.submit(partial(self._spawn_driver_agent, node))

    def close(self) -> None:
        self._spark_worker.submit(self._end_all_tasks)
        self._spark_worker.stop()
        self._spawn_worker.stop()

    def join(self, timeout_s: float) -> None:
        self._spark_worker.join(timeout_s)

    @abstractmethod
    def _poll(self) -> float:
        """Emits what has changed in the application. Returns the seconds until it is called again."""

    @abstractmethod
    def _submit_tasks(self, tasks: dict[str, str | None], group: str, shape: Shape) -> None: ...

    @abstractmethod
    def _start_empty_tasks(self, count: int, shape: Shape) -> Job: ...

    @abstractmethod
    def _cancel_tasks(self, in_use: set[str]) -> None: ...

    @abstractmethod
    def _end_all_tasks(self) -> None: ...

    def _spawn_driver_agent(self, node: NodeSpec) -> None:
        node = replace(node, parent=procs.identity(os.getpid()), ip=self._driver_ip)
        environment = executor.environment(self._driver_cluster.keep_env)
        try:
            bundle.spawn_agent(bundle.archive(), self._driver_cluster, node, environment)
        except OSError as error:
            self._emit(DriverAgentSpawned(node.node_id, f"its agent did not start: {error}"))
        else:
            self._emit(DriverAgentSpawned(node.node_id))
