"""Ends the connections of a driver or worker to lost hosts, so that Ray retries the tasks that ran there.

Ray does not fail a call that is under way when its node is marked dead. It waits for a ping to go unanswered, and
quicker pings would also give up on a process that is only stopped.
"""

import os
import threading
import time
from contextlib import suppress

from .. import lost_hosts

# gRPC makes it the TCP_USER_TIMEOUT of each socket that Ray connects, and by that we know them.
TIMEOUT_VARIABLE = "RAY_grpc_client_keepalive_timeout_ms"
IDLE_INTERVAL_S = 1.0
BUSY_INTERVAL_S = 0.5
_watchers: dict[str, threading.Thread] = {}  # by the node's folder


def watch(node_dir: str) -> None:
    """Follows the list of lost hosts in a node's folder, on a thread that ends when that folder is gone."""
    timeout_ms = os.environ.get(TIMEOUT_VARIABLE, "")
    for folder, earlier in list(_watchers.items()):
        if not earlier.is_alive():
            _watchers.pop(folder, None)
    if node_dir in _watchers or not timeout_ms.isdecimal():
        return
    thread = threading.Thread(target=_follow, args=[node_dir, int(timeout_ms)], name="zoo_cluster-lost", daemon=True)
    _watchers[node_dir] = thread
    thread.start()


def _follow(node_dir: str, timeout_ms: int) -> None:
    while os.path.isdir(node_dir):
        hosts = lost_hosts.read(node_dir)
        if hosts:
            with suppress(OSError):  # such as a lack of descriptors
                _shut_down(hosts, timeout_ms)
        time.sleep(BUSY_INTERVAL_S if hosts else IDLE_INTERVAL_S)


def _shut_down(hosts: lost_hosts.LostHosts, timeout_ms: int) -> None:
    from ..linux import dead_connections  # few workers ever need it

    dead_connections.shut_down(hosts, timeout_ms)
