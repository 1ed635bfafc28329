"""The commands that let other hosts, accounts and programs use a cluster."""

import os
import shlex
from argparse import Namespace

from ..driver import connection_file as files
from ..driver import discovery
from ..driver.handle import ClusterHandle
from ..node.ray import options as addressing
from ..node.ray import options as ray_options
from ..view.text import printable
from ..wire import network
from ..wire.errors import ClusterError
from ..wire.messages import client as api


def connection_file(options: Namespace) -> None:
    record = discovery.find(options.cluster)
    with ClusterHandle.connect(record) as handle:
        cluster = handle.request(api.GetClientSpec())
    files.write(options.file, files.ConnectionFile(cluster, record.pid, record.name, record.release))
    print(printable(f"Wrote {options.file}. Whoever has this file can run code as you on cluster {record.id}."))
    if all(network.is_loopback(host) for host in cluster.driver_hosts):
        print("Spark runs in local mode, so the file works only on this host.")


def env(options: Namespace) -> None:
    """With a connection file the token comes from that, and so does not cross the network."""
    record, from_file = files.locate(options.cluster, options.connection_file)
    with ClusterHandle.connect(record) as handle:
        snapshot = handle.request(api.GetStatus())
        if snapshot.address is None:
            raise ClusterError(f"The cluster is {snapshot.state}, and has no head now.")
        token = (from_file or handle.request(api.GetClientSpec())).token
    variables = addressing.caller_environment(snapshot.address, os.environ) | ray_options.auth_environment(token)
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
