"""Short jobs for a Spark task that start no node. Each returns its executor's id and a plain result."""

import os
import time
from contextlib import closing
from typing import Any

from ..wire import codec, network
from ..wire.errors import StartupError
from ..wire.messages.task import ExecutorCheck, ProbeMe, ProbeResult
from ..wire.specs import ClusterSpec, NodeSpec
from . import executor, preflight, task
from .linux import command, node_dir, procs
from .memory import Budget

PROBE_TIMEOUT_S = 20


def kill_commands(archive: bytes, origins: list[list[Any]]) -> tuple[str, list[int]]:
    """Kills the commands that ran on this host, and gives their positions in `origins`."""
    ended = [index for index, origin in enumerate(origins) if command.kill(command.Origin(*origin))]
    return executor.whereabouts().executor, ended


def describe(archive: bytes) -> tuple[str, tuple[str, int | None]]:
    """Gives the host's name and the executor's cores."""
    here = executor.whereabouts()
    return here.executor, (network.host_name(), here.cores)


def local_dirs(archive: bytes) -> tuple[str, tuple[str, str]]:
    """Gives the host's name, and the folders in which the executor keeps Spark's blocks."""
    return executor.whereabouts().executor, (network.host_name(), os.environ.get("SPARK_LOCAL_DIRS", ""))


def age(archive: bytes) -> tuple[str, float]:
    """Gives the seconds since the executor's JVM started."""
    here = executor.whereabouts()
    _, started_at_ticks = here.jvm
    return here.executor, time.clock_gettime(time.CLOCK_BOOTTIME) - started_at_ticks / procs.TICKS


def sweep(archive: bytes) -> tuple[str, tuple[str, int, int]]:
    """Removes what dead nodes left, and gives the host's name and the numbers of folders and processes."""
    swept = node_dir.sweep()
    return executor.whereabouts().executor, (network.host_name(), len(swept.folders), len(swept.processes))


def examine(
    archive: bytes,
    plain_cluster: codec.Plain,
    cores: int | None,
    nodes_per_executor: int,
    memory: int | None,
    object_store: int | None,
) -> tuple[str, codec.Plain]:
    """Makes the checks of a start without the start, and gives an ExecutorCheck."""
    cluster = codec.from_plain(ClusterSpec, plain_cluster)
    here = executor.whereabouts()
    executor_cores = here.cores or max(1, (cores or 1) * nodes_per_executor)
    node = NodeSpec(
        node_id="",
        cores=cores or max(1, executor_cores // nodes_per_executor),
        executor_cores=executor_cores,
        memory=memory,
        object_store=object_store,
        local_dir=here.local_dir,
    )
    problems = []
    budget = Budget(total=0, object_store=0, tasks=0)
    try:
        budget = _run_preflight(cluster, node)
        if budget.advice:
            problems.append(budget.advice)
    except (StartupError, OSError) as error:
        problems.append(str(error))
    try:
        probe = _probe_both_ways(cluster)
        if probe.problem:
            problems.append(probe.problem)
    except OSError as error:
        problems.append(f"it {error}")
    check = ExecutorCheck(network.host_name(), node.cores, budget.total, budget.object_store, problems)
    return here.executor, codec.to_plain(check)


def _run_preflight(cluster: ClusterSpec, node: NodeSpec) -> Budget:
    folder = node_dir.NodeDir.create()
    try:
        return preflight.check(cluster, node, folder)
    finally:
        folder.remove()


def _probe_both_ways(cluster: ClusterSpec) -> ProbeResult:
    ports = network.Ports(cluster.port_range, cluster.named_ports)
    try:
        with closing(task.connect_to_driver(cluster)) as channel, ports.listen(task.node_address(channel)) as listener:
            ip, port = listener.getsockname()[:2]
            channel.send(ProbeMe(ip, port))
            return channel.receive(ProbeResult, PROBE_TIMEOUT_S)
    finally:
        ports.release()
