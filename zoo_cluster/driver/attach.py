"""For processes other than the one that started the cluster: tasks, actors and second drivers."""

import json
import os
from contextlib import ExitStack

from ..node import lost_hosts
from ..node.ray import gcs, options
from ..storage import program
from ..wire.errors import ClusterError
from ..wire.messages.client import GcsRestarted, GetAttachInfo, GetClientSpec, Notice
from ..wire.snapshot import Membership
from ..wire.views import RayletAddress
from . import discovery
from .connect import open_handle
from .ray import driver, environment, subscriptions, trial_dirs

GCS_PATIENCE_BEYOND_LEASE_S = 30
_library_patches = ExitStack()


def membership() -> Membership:
    """The cluster's nodes by rank, and the caller's own rank. For tasks, actors and connected drivers."""
    if not driver.is_connected():
        return _membership_from_environment()
    published = gcs.read_membership()
    if published is None:
        raise ClusterError("This Ray cluster has no membership: zoo_cluster did not start it, or is rebuilding it.")
    return published.membership


def _membership_from_environment() -> Membership:
    """`zoo-cluster run` gives it to a script that has not called ray.init() yet."""
    text = os.environ.get("ZOO_CLUSTER_MEMBERSHIP")
    if not text:
        raise ClusterError("membership() needs a connection to Ray. Call init() or attach() first.")
    return Membership.from_dict(json.loads(text))


def prepare_to_attach(cluster: str | None) -> RayletAddress:
    """Sets this process's environment for the cluster, and returns the raylet to connect to.

    It is for a Ray session that is not ours to reconnect, as that of a script under `zoo-cluster run`.
    """
    record = discovery.find(cluster)
    with open_handle(record) as handle:
        info = handle.request(GetAttachInfo())
        node_variables = {} if record.protocol is None else handle.request(GetClientSpec()).env  # 0.1.0 has none
    os.environ.update(options.driver_environment(info.lease_ttl))
    os.environ.update(options.auth_environment(info.token))
    os.environ.update(options.caller_environment(info.raylet.gcs_address, os.environ))
    # Nobody reconnects this process, so it must not wait for a lost head for good.
    patience_s = int(info.lease_ttl) + GCS_PATIENCE_BEYOND_LEASE_S
    os.environ.update(RAY_gcs_rpc_server_reconnect_timeout_s=str(patience_s))
    environment.reread()
    _library_patches.close()  # those of an earlier attach
    _library_patches.callback(environment.ignore())
    program.join(node_variables, _library_patches)
    trial_dirs.install(_library_patches)
    _library_patches.enter_context(open_handle(record)).subscribe(_on_notice)
    lost_hosts.watch(os.path.dirname(info.raylet.temp_dir))
    return info.raylet


def _on_notice(notice: Notice) -> None:
    if isinstance(notice, GcsRestarted):
        subscriptions.renew()
