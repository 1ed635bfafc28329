"""The commands that steer the nodes and hosts of a cluster that another process runs."""

import json
from argparse import Namespace
from typing import TypeVar

from ..driver import node_check
from ..driver.connection_file import locate
from ..driver.handle import DEFAULT_TIMEOUT_S, ClusterHandle
from ..view.text import printable, table
from ..wire import parsers
from ..wire.calls import Request
from ..wire.errors import ClusterError, ConfigError
from ..wire.messages import client as api

Result = TypeVar("Result")
CHECK_TIMEOUT_S = 60.0  # for each node's test
CHECKS = ("cpu", "memory", "disk", "network")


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
