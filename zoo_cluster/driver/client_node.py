"""Starts the node without CPUs that a client needs where it cannot use the driver's."""

import os
import socket

from ..node import bundle, executor
from ..node.linux import procs
from ..wire import network
from ..wire.errors import StartupError
from ..wire.specs import ClusterSpec, NodeSpec


def spawn(cluster: ClusterSpec, node_id: str, local_ip: str) -> None:
    """Starts its agent, which ends when this process does. `local_ip` is our end of the link to the controller."""
    node = NodeSpec(
        node_id=node_id,
        cores=0,
        executor_cores=1,
        on_driver=True,
        parent=procs.identity(os.getpid()),
        ip=network.own_address(local_ip, socket.gethostname()),
    )
    try:
        bundle.spawn_agent(bundle.archive(), cluster, node, executor.environment(cluster.keep_env))
    except OSError as error:
        raise StartupError(f"This client's node cannot start: {error}") from None
