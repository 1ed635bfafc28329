"""A real controller, in its own process, or only its file server. No Spark application is behind them."""

import os
import socket
from contextlib import closing, contextmanager

from zoo_cluster.driver.controller_process import ControllerProcess
from zoo_cluster.driver.discovery import ClusterRecord
from zoo_cluster.node.linux import procs
from zoo_cluster.storage import grants, location, node_environment
from zoo_cluster.storage.service import StorageService
from zoo_cluster.wire import RELEASE
from zoo_cluster.wire import settings as model
from zoo_cluster.wire.messages.owner import ControllerOrders
from zoo_cluster.wire.messages.storage import Endpoint


def record_of(spec):
    return ClusterRecord(spec.cluster_id, os.getpid(), spec.driver_port, spec.secret, RELEASE)


def start_controller(spec, listener, launcher, log_folder=None, **settings):
    """Returns the owner's handle. The listener is the controller's from now on."""
    plain_settings = model.to_plain(model.merge(model.from_arguments(settings)))
    orders = ControllerOrders(spec, plain_settings, procs.identity(os.getpid()), {}, log_folder=log_folder)
    handle = ControllerProcess(record_of(spec), launcher)
    with listener:
        handle.start(orders, {"port": listener})
    handle.start_launcher()
    return handle


@contextmanager
def file_server(setting, driver_is_in_cluster=False):
    """Runs it in this process, and gives the nodes' variables."""
    where, secret = location.resolve(setting), os.urandom(8).hex()
    port = socket.create_server(("127.0.0.1", 0))
    endpoint = Endpoint(["127.0.0.1"], port.getsockname()[1], secret, os.getcwd(), None)
    with closing(StorageService(where, driver_is_in_cluster, port, grants.open_listener(secret), secret)) as service:
        service.start()
        yield node_environment.variables(where, endpoint)
