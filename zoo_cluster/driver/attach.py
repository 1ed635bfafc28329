"""For processes other than the one that started the cluster: tasks, actors and second drivers."""

import os
from contextlib import ExitStack

from ..node.ray import addressing, lost_connections, options
from ..storage import program
from ..wire.messages.client import GcsRestarted, GetAttachInfo, GetClientSpec, Notice
from ..wire.views import RayletAddress
from . import discovery
from .connect import open_handle
from .ray import auth, subscriptions, trial_dirs, uv_run

GCS_PATIENCE_BEYOND_LEASE_S = 30
_library_patches = ExitStack()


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
    os.environ.update(addressing.caller_environment(info.raylet.gcs_address, os.environ))
    # Nobody reconnects this process, so it must not wait for a lost head for good.
    patience_s = int(info.lease_ttl) + GCS_PATIENCE_BEYOND_LEASE_S
    os.environ.update(RAY_gcs_rpc_server_reconnect_timeout_s=str(patience_s))
    auth.reread()
    _library_patches.close()  # those of an earlier attach
    _library_patches.callback(uv_run.ignore())
    program.join(node_variables, _library_patches)
    trial_dirs.install(_library_patches)
    _library_patches.enter_context(open_handle(record)).subscribe(_on_notice)
    lost_connections.watch(os.path.dirname(info.raylet.temp_dir))
    return info.raylet


def _on_notice(notice: Notice) -> None:
    if isinstance(notice, GcsRestarted):
        subscriptions.renew()
