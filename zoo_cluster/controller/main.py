"""The controller's process: the service, the file server, the source of libraries and the status page.

They have a process of their own because they must go on while the user's code holds the GIL, sits in a debugger or
handles a signal. It is a new interpreter and no fork, which would copy the user's memory and the locks of their
threads. Without encryption it needs only the standard library, so it starts in a fraction of a second, while the owner
asks Spark for its executors.

The owner opens every socket and passes it down. So a port that is taken is an error in the owner's call, and nodes can
be told the ports before this process is up. The sockets, by use:

    owner     the link to the owner; its end is how this process learns of the owner's death
    port      for tasks, agents and the other clients
    name      holds the cluster's name, if it has one
    files     the file server's port
    source    where nodes fetch libraries, own code and added files
    grants    where programs on this host name the paths to serve
    page      the status page, with `status_port`
"""

import gc
import json
import os
import resource
import signal
import socket
import sys
from contextlib import ExitStack, closing
from typing import NoReturn

from ..node.linux import host
from ..storage import node_environment
from ..storage.hadoop.service import HadoopService
from ..storage.service import StorageService
from ..wire import codec, settings
from ..wire.messages.owner import ControllerOrders
from .service import ControllerService

ENOUGH_OPEN_FILES = 65536
OBJECTS_PER_COLLECTION = 20_000  # by default an eighth of a large cluster's start goes to collecting no garbage
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> NoReturn:
    try:
        orders: ControllerOrders = codec.from_plain(ControllerOrders, json.load(sys.stdin.buffer))
    except json.JSONDecodeError:  # the owner was interrupted as it wrote them
        os._exit(0)
    host.raise_limit(resource.RLIMIT_NOFILE, ENOUGH_OPEN_FILES)
    gc.freeze()  # it was off for the imports
    gc.enable()
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    sockets = {use: socket.socket(fileno=descriptor) for use, descriptor in orders.sockets.items()}
    service = ControllerService(orders, settings.from_plain(orders.settings), sockets["owner"], sockets["port"])
    for number in STOP_SIGNALS:
        signal.signal(number, lambda got, _: service.stop_soon(f"its controller got {signal.Signals(got).name}"))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the owner's thread may have blocked some
    with ExitStack() as servers:
        _start_servers(orders, sockets, service, servers)
        service.run()
    service.say_goodbye()  # only now, so that whoever hears of the end finds the ports and the name free
    os._exit(0)  # a thread may be stuck on a stalled disk


def _start_servers(
    orders: ControllerOrders, sockets: dict[str, socket.socket], service: ControllerService, servers: ExitStack
) -> None:
    cluster = orders.cluster
    if "name" in sockets:
        servers.enter_context(sockets["name"])
    if "files" in sockets:
        location = cluster.env[node_environment.LOCATION]
        hadoop = HadoopService(orders.hadoop, cluster.block_secret, service.share_tokens)
        servers.enter_context(closing(hadoop)).start()
        ports = sockets["files"], sockets["grants"]
        files = StorageService(location, orders.driver_is_in_cluster, *ports, cluster.block_secret, hadoop.access)
        servers.enter_context(closing(files)).start()
    if "source" in sockets:
        servers.enter_context(closing(service.open_source(sockets["source"]))).start()
    if "page" in sockets:
        from .page import StatusPage  # http.server is slow to import

        page = StatusPage(sockets["page"], service.snapshot_for_thread, orders.page_token, cluster.token)
        servers.enter_context(closing(page))
