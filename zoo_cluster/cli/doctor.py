"""`zoo-cluster doctor` runs a start's checks on the driver and on every executor, without starting Ray."""

import socket
import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from functools import partial

from ..cluster import listen_for
from ..controller.core import sizing
from ..driver.cluster_spec import build_cluster_spec, container_advice
from ..driver.config import SettingsSources
from ..driver.spark import app as spark_app
from ..driver.spark.application import Application
from ..driver.spark.classic import SparkApp
from ..environment import installed, plan
from ..environment.catalog import Catalog
from ..environment.conda import Conda
from ..node import bundle, versions
from ..view.text import describe_libraries, printable, some
from ..wire import codec, network
from ..wire.allocation import Allocation, Shape
from ..wire.channel import Channel
from ..wire.errors import ClusterError
from ..wire.immutable import immutable
from ..wire.messages.environment import Inventory
from ..wire.messages.task import ExecutorCheck, ProbeMe, ProbeResult
from ..wire.settings import Settings, from_arguments
from ..wire.specs import DEFAULT_GROUP
from ..wire.threaded_server import ThreadedServer
from ..wire.units import format_size
from .launching import settings_in, spark

EXECUTOR_TIMEOUT_S = 60.0
PROBE_REQUEST_TIMEOUT_S = 10.0
PROBE_CONNECT_TIMEOUT_S = 5.0


def doctor(options: Namespace) -> int:
    """Returns the exit status: 1 if there is a problem."""
    arguments = from_arguments(settings_in(options))
    with spark(options, "zoo-cluster doctor") as sc:
        app = SparkApp(sc)
        findings = examine(app, SettingsSources(app.conf, arguments).settings)
    for finding in findings:
        verdict = "PROBLEM" if finding.is_problem else "ok"
        print(printable(f"{verdict:8}{finding.where}: {finding.text}"))
    return int(any(finding.is_problem for finding in findings))


@immutable
class Finding:
    """One line of the doctor's report."""

    where: str
    is_problem: bool
    text: str


def examine(app: Application, settings: Settings) -> list[Finding]:
    """Checks the driver, then whether the settings fit the application, then each executor."""
    ray_version = versions.check_driver(app.version)
    if settings.include_webui:
        versions.check_dashboard()
    findings = [Finding("driver", False, f"Ray {ray_version}, Spark {app.version} on {app.master}")]
    findings += [Finding("driver", True, advice) for advice in container_advice(app, settings)]
    if app.dynamic:
        app.context.parallelize([0], 1).count()  # so that there is an executor to examine
    allocation = spark_app.settled_allocation(app, EXECUTOR_TIMEOUT_S)
    try:
        shape = _node_shape(allocation, settings)
    except ClusterError as error:
        findings.append(Finding("driver", True, str(error)))
        shape = Shape()
    if allocation.executors:
        findings += _examine_executors(app, settings, ray_version, shape)
    else:
        findings.append(Finding("driver", True, f"Spark gave the application no executor in {EXECUTOR_TIMEOUT_S:g} s."))
    return findings


def _node_shape(allocation: Allocation, settings: Settings) -> Shape:
    fitted = sizing.fit(allocation, settings)
    if fitted is None:
        return Shape()
    return fitted[DEFAULT_GROUP].shape


def _examine_executors(app: Application, settings: Settings, ray_version: str, shape: Shape) -> list[Finding]:
    cluster = build_cluster_spec(settings, app, ray_version, None)
    with listen_for(cluster, cluster.driver_hosts) as listener:
        cluster = replace(cluster, driver_port=listener.getsockname()[1])
        server = ThreadedServer(listener, partial(_answer_probe, cluster.secret), "zoo_cluster-doctor")
        with closing(server):
            server.start()
            outcome = spark_app.run_on_executors(
                app,
                "examine",
                codec.to_plain(cluster),
                shape.cores,
                shape.nodes_per_executor,
                settings.ray_node_memory,
                settings.object_store_memory,
                about="check executors",
                timeout=EXECUTOR_TIMEOUT_S,
            )
    inventories = {}
    if outcome.results and settings.environment != "executor":
        describe = bundle.portable("environment.spark_tasks", "describe", settings.environment, ray_version)
        inventories = app.on_executors(describe, "list libraries", EXECUTOR_TIMEOUT_S).results
    catalog = Catalog(installed.library_folders(sys.path), Conda(sys.base_prefix))
    findings = []
    for executor_id, plain_check in sorted(outcome.results.items()):
        check = codec.from_plain(ExecutorCheck, plain_check)
        runs = "the executor's libraries"
        if executor_id in inventories:
            inventory = codec.from_plain(Inventory, inventories[executor_id])
            mix = plan.decide(inventory, catalog)
            runs = _describe_libraries(inventory, mix)
            if "ray" in mix.refusals:
                check = replace(check, problems=[*check.problems, f"Ray cannot be imported: {mix.refusals['ray']}"])
        findings += _findings_of(executor_id, check, runs)
    for host in outcome.missed_hosts:
        findings.append(Finding(host, True, outcome.error or "no task slot came free there"))
    return findings


def _answer_probe(secret: str, connection: socket.socket) -> None:
    """Tells a task whether the driver can connect to the port that it has opened."""
    channel = Channel(connection, secret, caller=False)
    probe: ProbeMe = channel.receive(ProbeMe, PROBE_REQUEST_TIMEOUT_S)
    problem = None
    try:
        socket.create_connection((probe.ip, probe.port), PROBE_CONNECT_TIMEOUT_S).close()
    except OSError as error:
        problem = f"the driver cannot reach it at {network.join(probe.ip, probe.port)} ({error}). {network.FIREWALL}"
    channel.send(ProbeResult(problem))


def _describe_libraries(inventory: Inventory, mix: plan.Mix) -> str:
    text = describe_libraries(mix.summary(inventory))
    if inventory.keeps_own and mix.supplied:
        text += f"; it lacks, and gets at first use: {some(sorted(mix.supplied))}"
    if mix.refusals:
        name = min(mix.refusals)
        text += f"; it cannot import {some(sorted(mix.refusals))}. For {name}: {mix.refusals[name]}"
    return text


def _findings_of(executor_id: str, check: ExecutorCheck, runs: str) -> list[Finding]:
    where = f"executor {executor_id} on {check.host}"
    if check.problems:
        return [Finding(where, True, problem) for problem in check.problems]
    sizes = f"{format_size(check.memory)} of memory, {format_size(check.object_store)} of it for objects"
    return [Finding(where, False, f"a node gets {check.cores} CPUs and {sizes}. It runs {runs}")]
