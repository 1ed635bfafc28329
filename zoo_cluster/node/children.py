"""The agent's hold on the fork server, from which all of a node's other processes descend, and inherit their variables.

The server is a new interpreter and no fork of the agent, because it must have the node's environment from its start.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from ..wire.specs import ClusterSpec, NodeSpec
from . import bundle, executor, fork_client, fork_request
from .linux import procs
from .linux.node_dir import MARKER, NodeDir, write_private
from .ray import options as ray_options

ARCHIVE_NAME = "code.zip"
_RUN_SERVER = ";".join(
    [
        "import sys",
        f"sys.path[0]=sys.argv[3]+'/{ARCHIVE_NAME}'",
        "from zoo_cluster.node.forkserver import main",
        "main(int(sys.argv[1]),int(sys.argv[2]),sys.argv[3],sys.argv[4]!='0')",
    ]
)


def node_environment(cluster: ClusterSpec, node: NodeSpec) -> dict[str, str]:
    """The setting `env` overrides the Spark task's variables, and those override our defaults for Ray."""
    env = {**ray_options.node_environment(cluster), **os.environ, **cluster.env}
    if "PYTHONPATH" in cluster.env:
        paths = [cluster.env["PYTHONPATH"], os.environ.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    env.setdefault("RAY_NODE_TYPE_NAME", "driver" if node.on_driver else node.group)  # `ray status` counts by it
    if not node.on_driver:
        env |= ray_options.group_environment(node, env)
        env[executor.EXECUTOR_PID] = str(node.parent[0])
    if node.gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = executor.visible_devices(node.gpus)
    env |= ray_options.NO_USAGE_REPORT  # an image or a shell may have turned it on for some other Ray
    return ray_options.with_worker_preload(env) | ray_options.auth_environment(cluster.token)


class Forker(Protocol):
    """What a node needs of its fork server."""

    def fork(self, job: str, descriptors: Sequence[int] = ()) -> socket.socket:
        """Starts a child that runs the module `job`, and returns the link to it."""

    def kill_children(self, *, keep_server: bool) -> None:
        """Kills all that descends from the server. One that is not kept starts again at the next `fork`."""


class ForkServer:
    """The process of `forkserver.py`. Only the agent's loop may call it. A `fork` starts it again if it has died."""

    def __init__(self, node_dir: NodeDir, archive: bytes, env: dict[str, str], cores: int) -> None:
        write_private(node_dir.file(ARCHIVE_NAME), archive)
        client_script = bundle.source(archive, "node.fork_client")
        write_private(node_dir.file(fork_request.CLIENT_SCRIPT_NAME), client_script.encode())
        python_path = os.pathsep.join(filter(None, [node_dir.file(ARCHIVE_NAME), env.get("PYTHONPATH")]))
        self._env = {**env, "PYTHONPATH": python_path, MARKER: node_dir.path}
        self._node_dir = node_dir
        self._cores = cores
        self._socket_path = node_dir.file(fork_request.SOCKET_NAME)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pgid(self) -> int | None:
        return self._process.pid if self._process else None

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def ensure_running(self) -> None:
        if self.is_running():
            return
        with suppress(FileNotFoundError):
            os.unlink(self._socket_path)
        # Listening before it starts lets requests queue while it imports Ray.
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._socket_path)
            listener.listen(fork_request.BACKLOG)
            arguments = [listener.fileno(), os.getpid(), self._node_dir.path, self._cores]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _RUN_SERVER, *map(str, arguments)],
                env=self._env,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def fork(self, job: str, descriptors: Sequence[int] = ()) -> socket.socket:
        self.ensure_running()
        link = fork_client.request_fork(self._socket_path, job, [], {}, list(descriptors))
        return socket.socket(fileno=link.detach())

    def kill_children(self, *, keep_server: bool) -> None:
        if keep_server and self._process and self.is_running():
            procs.kill_descendants([self._process.pid])
            return
        procs.kill_descendants()
        self.reap()
        self._process = None

    def reap(self) -> None:
        """Collects the agent's children that have ended."""
        self.is_running()  # first, so that Popen sees its own child end
        procs.reap()
