"""Turns a new interpreter, from a Spark task or a user's process, into a detached guard with an agent below it.

The starter waits only for the first fork. From then on output goes to the node's folder, and errors to the controller.
"""

import os
import resource
import signal

from ..wire import codec
from ..wire.specs import ClusterSpec, NodeSpec
from .disk import OUTPUT
from .linux import host, procs
from .linux.guard import STOP_SIGNALS, guard
from .linux.node_dir import NodeDir
from .supervisor import Supervisor

MAX_INHERITED_DESCRIPTOR = 64


def main(archive: bytes, plain_cluster: codec.Plain, plain_node: codec.Plain) -> None:
    cluster: ClusterSpec = codec.from_plain(ClusterSpec, plain_cluster)
    node: NodeSpec = codec.from_plain(NodeSpec, plain_node)
    detach()
    node_dir = None
    failure = None
    try:
        node_dir = NodeDir.create()
    except OSError as error:
        failure = str(error)  # the agent still runs, to tell the driver
    redirect_output(node_dir)
    os.closerange(3, MAX_INHERITED_DESCRIPTOR)
    guard_process = procs.identity(os.getpid())  # now: by the time the agent asks, its parent may be another

    def run_agent() -> None:
        Supervisor(archive, cluster, node, node_dir, failure, guard_process).run()

    def clean_up() -> None:
        if node_dir:
            node_dir.remove()

    guard(run_agent, clean_up, max_stopped_s=cluster.lease_ttl)


def detach() -> None:
    # No setsid: YARN finds an orphan by its session. A group of its own is enough to miss Spark's signals.
    os.setpgid(0, 0)
    for number in (*STOP_SIGNALS, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    host.raise_limit(resource.RLIMIT_AS)
    if os.fork():
        os._exit(0)


def redirect_output(node_dir: NodeDir | None) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    output = null
    if node_dir:
        output = os.open(node_dir.file(OUTPUT), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    os.dup2(null, 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
