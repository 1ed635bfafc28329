"""The commands that watch, steer and share a cluster that another process runs. None imports Ray or PySpark."""

import json
import os
import queue
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ..driver import connection_file as files
from ..driver import discovery, node_check
from ..driver.connection_file import locate
from ..driver.discovery import ClusterRecord
from ..driver.handle import DEFAULT_TIMEOUT_S, ClusterHandle
from ..node import credentials
from ..node.linux import node_dir
from ..node.ray import options as ray_options
from ..view.logs import WorkerLogs
from ..view.status import Status
from ..view.text import printable, table
from ..wire import groups, network, parsers
from ..wire.calls import Request
from ..wire.errors import ClusterError, ClusterGone, ConfigError
from ..wire.events import Event
from ..wire.messages import client as api
from ..wire.settings import parse_value
from ..wire.specs import DEFAULT_GROUP
from ..wire.units import format_time
from ..wire.workers import WorkerQuery, WorkerRecord
from . import finished_run

LIST_TIMEOUT_S = 2.0
REFRESH_INTERVAL_S = 1.0
STOP_TIMEOUT_S = 60.0
CLEAR_SCREEN = "\033[H\033[2J"
Result = TypeVar("Result")
CHECK_TIMEOUT_S = 60.0  # for each node's test
CHECKS = ("cpu", "memory", "disk", "network")


def ls(options: Namespace) -> None:
    rows = []
    for record in discovery.running():
        with suppress(ClusterGone):
            rows.append(_describe(record))
    if options.json:
        print(json.dumps(rows))
        return
    columns = ("ID", "DRIVER", "STATE", "NODES", "UP", "NAME", "APPLICATION")
    print(table(columns, [_cells(row) for row in rows]))


def status(options: Namespace) -> None:
    prefix = CLEAR_SCREEN if options.watch and sys.stdout.isatty() else ""
    with _connect(options) as handle:

        def show() -> None:
            snapshot = handle.request(api.GetStatus())
            if options.json:
                print(json.dumps(snapshot.to_dict()))
            else:
                print(f"{prefix}{Status.of(snapshot)}")

        _show(handle, show, repeat=options.watch)


def events(options: Namespace) -> None:
    if options.log_dir is not None:
        stored = finished_run.read_events(_find_run(options))
        _print_events(stored.events, options.json)
        for where in stored.damaged_lines:
            print(printable(f"zoo-cluster: {where} is damaged, and is left out"), file=sys.stderr)
        return
    shown_count = 0
    with _connect(options) as handle:

        def show() -> None:
            nonlocal shown_count
            page = handle.request(api.GetEvents(since=shown_count))
            shown_count = page.count
            _print_events(page.events, options.json)

        _show(handle, show, repeat=options.follow)


def logs(options: Namespace) -> None:
    if options.rank is None:
        print(printable(WorkerLogs(_find_worker(options)).rstrip(), keep="\n\t"))
        return
    word = options.rank.strip().lower()
    node = int(word) if word.isdecimal() else word
    if options.log_dir is not None:
        _print_files(finished_run.read_logs(_find_run(options), str(node), options.previous))
        return
    cursors: api.LogCursors = {}
    with _connect(options) as handle:

        def show() -> None:
            nonlocal cursors
            page = handle.request(api.GetLogs(node, options.previous, cursors=cursors))
            cursors = page.cursors
            _print_files(page.files)

        _show(handle, show, repeat=options.follow)


def scale(options: Namespace) -> None:
    nodes = parse_value("num_ray_nodes", options.nodes)
    group = groups.parse_name(options.group)
    with _connect(options) as handle:
        try:
            handle.request(api.Scale(nodes.low, nodes.high, group))
        except ValueError as refusal:  # exit status 1: the argument is well formed, and the cluster refuses it
            raise ClusterError(str(refusal)) from None
        of_group = "" if group == DEFAULT_GROUP else f" of group {group}"
        print(f"Cluster {handle.record.id} scales to {nodes} nodes{of_group}.")


def stop(options: Namespace) -> None:
    with _connect(options) as handle:
        endings = _watch_for_end(handle)
        with suppress(ClusterGone):
            handle.request(api.Stop("`zoo-cluster stop` was run"))
        try:
            end = endings.get(timeout=STOP_TIMEOUT_S)
        except queue.Empty:
            raise ClusterError(f"Cluster {handle.record.id} has not stopped within {STOP_TIMEOUT_S:g} s.") from None
        print(f"Cluster {handle.record.id} has stopped.")
    if end.unreached_hosts:
        hosts = ", ".join(end.unreached_hosts)
        print(printable(f"No answer from {hosts}. Ray there ends by itself within lease_ttl."))


def sweep(options: Namespace) -> None:
    swept = node_dir.sweep()
    print(f"Removed {len(swept.processes)} processes and {len(swept.folders)} folders of dead clusters.")


def _find_worker(options: Namespace) -> WorkerRecord:
    if options.follow or options.previous:
        raise ConfigError("--follow and --previous go with a rank, not with --task or --actor.")
    query = WorkerQuery(options.task, options.actor)
    if options.log_dir is not None:
        return query.find_in(finished_run.read_workers(_find_run(options)))
    with _connect(options) as handle:
        return handle.request(api.GetWorker(query))


def _find_run(options: Namespace) -> Path:
    if options.follow or options.connection_file:
        raise ConfigError("--log-dir reads files once, so it goes with neither --follow nor --connection-file.")
    run = finished_run.find(options.log_dir, options.cluster)
    print(printable(f"From {run}:"), file=sys.stderr)
    return run


def _print_events(shown: list[Event], as_json: bool) -> None:
    for event in shown:
        print(event.to_json() if as_json else printable(str(event)))


def _print_files(files: dict[str, str]) -> None:
    for name, text in files.items():
        print(printable(f"==> {name} <==\n{text.rstrip()}\n", keep="\n\t"))


def _describe(record: ClusterRecord) -> dict[str, Any]:
    """Returns a cluster's row for `ls`. Raises ClusterGone if it has just ended."""
    row = {"id": record.id, "pid": record.pid, "state": "NO ANSWER", "nodes": None, "uptime": None}
    row |= {"cluster_name": record.name, "name": ""}  # the second is the application's
    try:
        with ClusterHandle.connect(record, LIST_TIMEOUT_S) as handle:
            snapshot = handle.request(api.GetStatus())
    except ClusterGone:
        raise
    except ClusterError:
        return row
    size = snapshot.membership.size
    return row | {"state": snapshot.state.value, "nodes": size, "uptime": snapshot.uptime, "name": snapshot.name}


def _cells(row: dict[str, Any]) -> list[str]:
    if row["uptime"] is not None:
        row = row | {"uptime": format_time(row["uptime"])}
    return ["-" if value is None else str(value) for value in row.values()]


def _watch_for_end(handle: ClusterHandle) -> "queue.SimpleQueue[api.ClusterEnded]":
    endings: queue.SimpleQueue[api.ClusterEnded] = queue.SimpleQueue()

    def listen(notice: api.Notice) -> None:
        if isinstance(notice, api.ClusterEnded):
            endings.put(notice)

    handle.subscribe(listen)
    return endings


def _show(handle: ClusterHandle, show: Callable[[], None], *, repeat: bool) -> None:
    """Calls `show`, and with `repeat` again every second until the cluster ends."""
    if not repeat:
        show()
        return
    endings = _watch_for_end(handle)
    show()
    while True:
        sys.stdout.flush()
        try:
            end = endings.get(timeout=REFRESH_INTERVAL_S)
            break
        except queue.Empty:
            with suppress(ClusterGone):
                show()
    if end.failed:
        raise ClusterError(printable(f"Cluster {handle.record.id} has failed: {end.reason}"))
    print(printable(f"Cluster {handle.record.id} has stopped: {end.reason}"), file=sys.stderr)


def pause(options: Namespace) -> None:
    with _connect(options) as handle:
        _steer(handle, api.Pause())
        print(f"Cluster {handle.record.id} is paused. Nothing is managed until `zoo-cluster resume`.")


def resume(options: Namespace) -> None:
    with _connect(options) as handle:
        _steer(handle, api.Resume())
        print(f"Cluster {handle.record.id} is {handle.progress().state}.")


def replace(options: Namespace) -> None:
    timeout_s = parsers.seconds(0)(options.timeout)
    with _connect(options) as handle:
        old_node_id = _steer(handle, api.Replace(options.rank, options.force))
        handle.wait_for_replacement(options.rank, old_node_id, timeout_s)
        print(f"Rank {options.rank} was replaced.")


def isolate(options: Namespace) -> None:
    with _connect(options) as handle:
        _steer(handle, api.Isolate(options.host, options.force))
        print(printable(f"{options.host} is isolated. Its nodes move away."))


def readmit(options: Namespace) -> None:
    with _connect(options) as handle:
        _steer(handle, api.Readmit(options.host))
        print(printable(f"{options.host} is readmitted."))


def check(options: Namespace) -> int:
    """Returns 1 if a node is slow, or could not be tested."""
    with _connect(options, CHECK_TIMEOUT_S) as handle:
        handle.progress().require_running()
        report = node_check.check_nodes(handle)
    if not report["nodes"]:
        raise ClusterError("No node is running, so there is nothing to check.")
    if options.json:
        print(json.dumps(report))
    else:
        rows = []
        for rank, results in report["nodes"].items():
            speeds = [f"{results[name]:.0f}" if name in results else "-" for name in CHECKS]
            rows.append([str(rank), results["host"], *speeds])
        print(table(["RANK", "HOST", *(f"{name.upper()} MB/s" for name in CHECKS)], rows))
        for rank, findings in sorted(report["outliers"].items()):
            print(printable(f"PROBLEM with rank {rank}: {'; '.join(findings)}"))
    return 1 if report["outliers"] else 0


def _connect(options: Namespace, timeout_s: float = DEFAULT_TIMEOUT_S) -> ClusterHandle:
    record, _ = locate(options.cluster, options.connection_file)
    return ClusterHandle.connect(record, timeout_s)


def _steer(handle: ClusterHandle, request: Request[Result]) -> Result:
    """Makes the request. A refusal gives its advice in the words of the command line."""
    try:
        return handle.request(request)
    except ConfigError:
        raise
    except ClusterError as refusal:
        text = str(refusal).replace("force=True", "--force").replace("Call resume()", "Run `zoo-cluster resume`")
        raise type(refusal)(text) from None


def connection_file(options: Namespace) -> None:
    record = discovery.find(options.cluster)
    with ClusterHandle.connect(record) as handle:
        cluster = handle.request(api.GetClientSpec())
    files.write(options.file, files.ConnectionFile(cluster, record.pid, record.name, record.release))
    print(printable(f"Wrote {options.file}. Whoever has this file can run code as you on cluster {record.id}."))
    if all(network.is_loopback(host) for host in cluster.driver_hosts):
        print("Spark runs in local mode, so the file works only on this host.")


def env(options: Namespace) -> None:
    """With a connection file the token comes from that, and so does not cross the network."""
    record, from_file = files.locate(options.cluster, options.connection_file)
    with ClusterHandle.connect(record) as handle:
        snapshot = handle.request(api.GetStatus())
        if snapshot.address is None:
            raise ClusterError(f"The cluster is {snapshot.state}, and has no head now.")
        cluster = from_file or handle.request(api.GetClientSpec())
        nodes = handle.request(api.ListNodes())
    api_port = None
    variables = ray_options.auth_environment(cluster.token)
    if cluster.is_encrypted:
        own = next((node for node in nodes if node.executor is None and not node.is_client), None)
        if from_file or not (own and own.ray and own.agent and own.agent.node_dir):
            raise ClusterError(
                "The cluster encrypts, so Ray's own commands work only on the driver's host and account, "
                "and in a process that has called attach() or in its children."
            )
        api_port = own.ray.api_port
        variables |= credentials.tls_variables(own.agent.node_dir)
    variables = ray_options.caller_environment(snapshot.address, os.environ, api_port) | variables
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
