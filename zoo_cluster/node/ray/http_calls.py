"""With encryption, leads those of Ray's HTTP calls through tunnels that RAY_API_SERVER_ADDRESS does not.

Each carries the token. `get_log` and `list_logs` ignore that variable. And the API server itself calls other nodes, for
their runtime_envs and for a job's output. `node/tools/api_tunnel.py` has the usual way.
"""

import functools
import os
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ...wire import network
from . import patches
from .import_hook import after_import


def tunnel_log_calls(undo: ExitStack) -> None:
    def patch(state_api: Any) -> None:
        if patches.LOG_API_ADDRESS.available():
            from ray.dashboard.utils import get_address_for_submission_client

            undo.callback(setattr, state_api, "ray_address_to_api_server_url", state_api.ray_address_to_api_server_url)
            state_api.ray_address_to_api_server_url = get_address_for_submission_client

    after_import("ray.util.state.api", patch, undo)


def tunnel_api_servers_calls(secret: str) -> None:
    """For every process of a node, because the API server's modules start as new interpreters."""
    after_import("ray.util.state.state_manager", functools.partial(_tunnel_runtime_envs, secret), ExitStack())
    after_import("ray.dashboard.modules.job.job_head", functools.partial(_tunnel_job_agents, secret), ExitStack())


def _tunnel_runtime_envs(secret: str, module: ModuleType) -> None:
    if not patches.TUNNEL_RUNTIME_ENVS.available():
        return
    client_class = module.StateDataSourceClient
    ask = client_class.get_runtime_envs_info

    def ask_through_tunnel(client: Any, node_ip: str, runtime_env_agent_port: int, *more: Any, **keywords: Any) -> Any:
        return ask(client, *_entrance_to(node_ip, runtime_env_agent_port, secret), *more, **keywords)

    client_class.get_runtime_envs_info = ask_through_tunnel


def _tunnel_job_agents(secret: str, module: ModuleType) -> None:
    if not patches.TUNNEL_JOB_AGENTS.available():
        return
    client_class = module.JobAgentSubmissionClient
    construct = client_class.__init__

    def construct_with_tunnel(client: Any, dashboard_agent_address: str) -> None:
        ip, port = network.split(dashboard_agent_address.removeprefix("http://"))
        construct(client, f"http://{network.join(*_entrance_to(ip, port, secret))}")

    client_class.__init__ = construct_with_tunnel


@functools.cache
def _entrance_to(ip: str, port: int, secret: str) -> tuple[str, int]:
    """Returns a port on loopback that leads to this one of a node."""
    from ...wire.forwarder import LOOPBACK, Forwarder, Target
    from ..block_store import BlockStore
    from .gcs import Gcs

    def find_store() -> Target | None:
        stores = map(network.split, Gcs(os.environ["RAY_ADDRESS"]).block_stores())
        return next((store for store in stores if store[0] == ip), None)

    forwarder = Forwarder(find_store, lambda store: BlockStore(network.join(*store), secret).open_tunnel(port, ip))
    forwarder.start()
    return LOOPBACK, forwarder.port
