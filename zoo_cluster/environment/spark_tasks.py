"""Gives PyArrow to the Spark tasks that move DataFrames, where their executor lacks it or has another Ray's.

Such a task may run on an executor without a node, and its Python process outlives any node. So it uses no node's depot.
The executor gets a *keeper* instead: a small guarded process with a depot of its own, which ends with the cluster or
with the executor. Where a node is beside it, the two link each other's files, and copy nothing twice.

`prepare` runs while Spark unpickles the task's function, because Spark imports PyArrow before it calls that.
"""

import os
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..node import bundle, entry, executor
from ..node.depot import Depot, is_in_a_depot, locked
from ..node.linux import node_dir, procs
from ..node.linux.guard import guard
from ..wire import codec, network
from ..wire.errors import SupplyError
from ..wire.messages.environment import GetPlan, Inventory, Keep, Plan
from ..wire.specs import ClusterSpec, NodeSpec
from ..wire.stream import Done, Stream
from . import installed, libraries
from .libraries import SITE, LibraryFinder, NodeSite

NEEDED = {"pyarrow", "numpy", "pandas"}
PARENT_CHECK_INTERVAL_S = 0.25

_prepared_for: str | None = None  # a cluster's id
_finder: LibraryFinder | None = None


def prepare(archive: bytes, plain_cluster: codec.Plain, is_shared: bool) -> None:
    """`is_shared` says that the user's own functions run in this process too. Then it gets only what it lacks."""
    global _prepared_for, _finder
    cluster: ClusterSpec = codec.from_plain(ClusterSpec, plain_cluster)
    if _prepared_for == cluster.cluster_id and (_finder is None or os.path.isdir(_finder.depot.folder)):
        return
    if _finder:
        _finder.uninstall()
        _finder = None
    loaded = [name for name, module in list(sys.modules.items()) if not is_in_a_depot(_file_of(module))]
    inventory = libraries.take_inventory(cluster.environment, cluster.ray_version, loaded)
    inventory = replace(inventory, keeps_own=inventory.keeps_own or is_shared)
    plan = _ask_for_plan(cluster, inventory)
    if NEEDED & plan.supplied.keys():
        depot = _keepers_depot(archive, cluster)
        _finder = LibraryFinder(depot, lambda: NodeSite(depot, NodeSite.make(depot, plan, libraries.own_folders())))
        _finder.install()
        _adopt_loaded_modules(_finder.site())
    _prepared_for = cluster.cluster_id


def describe(archive: bytes, environment: str, ray_version: str) -> tuple[str, codec.Plain]:
    """For `zoo-cluster doctor`: gives the executor's id, and the inventory that a node there would take."""
    return executor.whereabouts().executor, codec.to_plain(libraries.take_inventory(environment, ray_version))


def _ask_for_plan(cluster: ClusterSpec, inventory: Inventory) -> Plan:
    try:
        with Stream.connect(cluster.driver_hosts, cluster.source_port, cluster.block_secret) as stream:
            stream.send(GetPlan("", inventory))
            plan: Plan = stream.receive(Plan)
            return plan
    except ConnectionError as error:
        if "pyarrow" in inventory.top_level:  # another application's executor may reach the nodes, and not the driver
            return Plan("")
        raise SupplyError(
            f"{network.host_name()} lacks PyArrow, and the cluster has stopped or its driver is out of reach: {error}"
        ) from None


def _file_of(module: Any) -> str:
    return str(installed.attributes_of(module).get("__file__"))


def _adopt_loaded_modules(site: NodeSite) -> None:
    """Spark reuses this process, whose modules may be from the depot of an earlier cluster, and still import more."""
    for name, module in list(sys.modules.items()):
        if is_in_a_depot(_file_of(module)):
            if name in site.index.parcels:
                site.supply(name)
            for index, folder in enumerate(installed.attributes_of(module).get("__path__", ())):
                module.__path__[index] = site.folder + folder.partition(SITE)[2]


def _keepers_depot(archive: bytes, cluster: ClusterSpec) -> Depot:
    here = executor.whereabouts()
    name = "keeper-{}-{}-{}".format(cluster.cluster_id, *here.jvm)
    with locked(f"/proc/{here.jvm[0]}"):  # one folder for each executor
        for path in node_dir.own_node_dirs():
            with suppress(OSError):
                if (depot := Depot(path)).record.holder.node_id == name:
                    return depot
        node = NodeSpec(name, cores=0, executor_cores=1, parent=here.jvm, local_dir=here.local_dir)
        return Depot(bundle.spawn(archive, "environment.spark_tasks", cluster, node, "keeper", os.environ))


def main(archive: bytes, plain_cluster: codec.Plain, plain_node: codec.Plain) -> None:
    """Becomes a keeper, and prints its folder."""
    cluster: ClusterSpec = codec.from_plain(ClusterSpec, plain_cluster)
    node: NodeSpec = codec.from_plain(NodeSpec, plain_node)
    stream = Stream.connect(
        cluster.driver_hosts, cluster.source_port, cluster.block_secret, give_up_s=cluster.lease_ttl
    )
    stream.send(Keep())
    node = replace(node, ip=network.own_address(stream.own_ip, socket.gethostname()))
    listener = network.Ports(cluster.port_range, cluster.named_ports).listen(node.ip)
    folder = node_dir.NodeDir.create()
    try:
        depot = Depot.create(folder, cluster, node, listener.getsockname()[1])
    except BaseException:
        folder.remove()
        raise
    print(folder.path, end="", flush=True)
    entry.detach()
    folder.add_owner()
    entry.redirect_output(None)

    def keep() -> None:
        folder.add_owner()
        depot.serve(listener)
        while procs.is_alive(*node.parent) and not stream.has_news(PARENT_CHECK_INTERVAL_S):
            pass
        with suppress(OSError):
            stream.send(Done())
        depot.close()
        folder.remove()  # the guard may have been killed

    # The guard has the stream too, so the source hears of our end only once the folder is gone.
    guard(keep, folder.remove, max_stopped_s=cluster.lease_ttl)
