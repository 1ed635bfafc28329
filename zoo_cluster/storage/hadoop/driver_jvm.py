"""The gateway inside the driver's JVM. It costs no process, and works after the cluster has stopped.

It is compiled at first use, so a program that names no such URI pays nothing. A process with a SparkContext does that
for itself. The owner also does it for the other processes of its host and account, which ask on a Unix socket.
"""

import errno
import os
import socket
import sys
import threading
import weakref
from contextlib import closing
from importlib import resources
from typing import Any

from ...wire import network
from ...wire.channel import Channel
from ...wire.messages.storage import FindGateway, GatewayAddress
from ...wire.stream import Done, Failed
from ...wire.threaded_server import ThreadedServer
from .. import grants
from .gateway import parse_address

SOCKET_USE = "hadoop"
_lock = threading.Lock()
_started: "weakref.WeakKeyDictionary[Any, tuple[Any, GatewayAddress]]" = weakref.WeakKeyDictionary()  # by JVM
_parents_context: Any = None  # in a forked child, which would share its parent's connections to the JVM


def _note_fork() -> None:
    global _lock, _parents_context
    _lock = threading.Lock()
    _parents_context = _active_context()


os.register_at_fork(after_in_child=_note_fork)


def source_of(class_name: str) -> str:
    return resources.files(__package__).joinpath(f"{class_name}.java").read_text(encoding="utf-8")


def own_context() -> Any:
    """Returns this process's SparkContext, if it has one that `start` can use. It does not import PySpark."""
    context = _active_context()
    return None if context and context is _parents_context and context._gateway not in _started else context


def _active_context() -> Any:
    context_class = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    return getattr(context_class, "_active_spark_context", None)


def start(context: Any, port_range: tuple[int, int] | None) -> GatewayAddress:
    """Returns the gateway of this context's JVM, which may have had other contexts before."""
    with _lock:
        if context._gateway not in _started:
            access = _instance_of(context._jvm, "Access")
            access.follow(context._jsc.sc())
            ports = network.Ports(port_range)
            try:
                port = ports.take() if port_range else 0
                address = _instance_of(context._jvm, "Gateway").serveDriver(access, port, os.getpid())
            finally:
                ports.release()
            _started[context._gateway] = access, parse_address(address)
        access, address = _started[context._gateway]
        if context is not _parents_context:
            access.follow(context._jsc.sc())
    return address


def _instance_of(jvm: Any, class_name: str) -> Any:
    compiler = jvm.org.codehaus.janino.SimpleCompiler()
    compiler.cook(source_of(class_name))
    return compiler.getClassLoader().loadClass(class_name).newInstance()


def share(context: Any, secret: str, port_range: tuple[int, int] | None) -> ThreadedServer:
    """Returns the owner's server, which the caller starts and closes."""

    def answer(link: socket.socket) -> None:
        if not grants.is_own_account(link):
            return
        channel = Channel(link, secret, caller=False)
        channel.receive(FindGateway, None)
        try:
            channel.send(start(context, port_range))
        except Exception as error:
            channel.send(Failed(errno.EIO, f"Hadoop's gateway did not start in the driver's JVM: {error}"))
        channel.receive(Done, None)  # until the caller has it all, and closes

    return ThreadedServer(grants.open_listener(secret, SOCKET_USE), answer, "zoo_cluster-hadoop")


def ask_owner(secret: str) -> GatewayAddress | None:
    """Returns None on another host or account, and where the owner has no JVM."""
    with closing(socket.socket(socket.AF_UNIX)) as link:
        try:
            link.connect(grants.socket_name(secret, SOCKET_USE))
            channel = Channel(link, secret, caller=True)
            channel.send(FindGateway())
            reply: GatewayAddress | Failed = channel.receive(GatewayAddress | Failed, None)
        except ConnectionError:
            return None
    if isinstance(reply, Failed):
        raise OSError(reply.errno, reply.reason)
    return reply
