"""The Spark task: it offers its executor to the controller, and starts an agent there if it is accepted.

Spark may run a task anywhere, and twice. So the task decides nothing: the controller accepts it only if a node is
needed there at that moment. The task holds its slot until the controller closes the link, and the agent outlives it.
"""

import socket
import uuid
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from ..wire import codec, network
from ..wire.channel import Channel
from ..wire.messages.task import AgentSpawned, StartAgent, TaskOffer
from ..wire.specs import ClusterSpec, NodeSpec
from . import bundle, executor, session_folder

CONNECT_TIMEOUT_S = 3


def run(archive: bytes, plain_cluster: codec.Plain, group: str, endings: Any, request_ids: Iterable[str]) -> list[None]:
    """Serves the requests. A failure goes to the accumulator `endings` and is not raised: Spark would only retry it."""
    for request_id in list(request_ids):
        endings.add([serve(archive, plain_cluster, group, request_id)])
    return []


def serve(
    archive: bytes, plain_cluster: codec.Plain, group: str, request_id: str
) -> tuple[str, str | None, str | None]:
    """Serves one request. Returns its id, and after a failure the error and the executor's id."""
    cluster = codec.from_plain(ClusterSpec, plain_cluster)
    try:
        with closing(connect_to_driver(cluster)) as channel:
            _offer_executor(archive, cluster, request_id, group, channel)
    except OSError as cause:
        return request_id, f"the executor on {network.host_name()} {cause}", executor.whereabouts().executor
    return request_id, None, None


def lend_slot(archive: bytes, plain_cluster: codec.Plain) -> None:
    """Offers the executor from a task that has other work, and that the controller has not asked for."""
    cluster = codec.from_plain(ClusterSpec, plain_cluster)
    with suppress(OSError), closing(connect_to_driver(cluster)) as channel:
        _offer_executor(archive, cluster, uuid.uuid4().hex, None, channel)


def connect_to_driver(cluster: ClusterSpec) -> Channel:
    try:
        return Channel.connect(
            cluster.driver_hosts, cluster.driver_port, cluster.secret, CONNECT_TIMEOUT_S, cluster.lease_ttl
        )
    except OSError as error:
        raise OSError(
            f"cannot reach the driver at {error}. Check {cluster.address_setting}, "
            "or set port_range to ports that the firewall lets through."
        ) from None


def node_address(channel: Channel) -> str:
    """Returns this host's address on the network that leads to the driver."""
    return network.own_address(channel.socket.getsockname()[0], socket.gethostname())


def _offer_executor(archive: bytes, cluster: ClusterSpec, request_id: str, group: str | None, channel: Channel) -> None:
    here = executor.whereabouts()
    network.keep_alive(channel.socket, cluster.lease_ttl)
    channel.send(TaskOffer(request_id, here.executor, network.host_name(), here.cores, here.gpus, group))
    with suppress(OSError):  # the controller closes the link to decline the offer, or to free the slot
        while True:
            order: StartAgent = channel.receive(StartAgent, None)
            node = replace(order.node, parent=here.jvm, ip=node_address(channel), local_dir=here.local_dir)
            reached_host = channel.socket.getpeername()[0]
            channel.send(_spawn_agent(archive, replace(cluster, driver_hosts=[reached_host]), node))


def _spawn_agent(archive: bytes, cluster: ClusterSpec, node: NodeSpec) -> AgentSpawned:
    try:
        session_folder.enter()
        bundle.spawn_agent(archive, cluster, node, executor.environment(cluster.keep_env) | executor.spark_files())
    except OSError as error:
        return AgentSpawned(f"its agent did not start: {error}")
    return AgentSpawned()
