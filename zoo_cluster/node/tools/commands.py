"""The command lines of Ray's tools. Both derive from the one that Ray gives a raylet for its dashboard agent."""

import os

from ..ray.raylet_command import flags_of

API_SERVER_SCRIPT = "dashboard.py"
_SHARED_FLAGS = (
    "--temp-dir",
    "--log-dir",
    "--session-dir",
    "--logging-rotate-bytes",
    "--logging-rotate-backup-count",
    "--gcs-address",
    "--cluster-id-hex",
    "--node-ip-address",
)
_RAYLET_PORT_PLACEHOLDER = "RAY_NODE_MANAGER_PORT_PLACEHOLDER"


def dashboard_agent(agent_command: list[str], raylet_port: int, http_port: int, grpc_port: int) -> list[str]:
    """Returns the script and its arguments for a full agent that exports no metrics."""
    words = agent_command[_script_index(agent_command) :]
    argv = [word.replace(_RAYLET_PORT_PLACEHOLDER, str(raylet_port)) for word in words if word != "--minimal"]
    return [*argv, f"--listen-port={http_port}", f"--grpc-port={grpc_port}", "--disable-metrics-collection"]


def api_server(agent_command: list[str], host: str, port: int) -> list[str]:
    """Returns the script and its arguments."""
    flags = flags_of(agent_command)
    folder = os.path.dirname(agent_command[_script_index(agent_command)])
    return [
        os.path.join(folder, API_SERVER_SCRIPT),
        f"--host={host}",
        f"--port={port}",
        "--port-retries=0",
        *(f"{name}={flags[name]}" for name in _SHARED_FLAGS),
    ]


def _script_index(command: list[str]) -> int:
    return next(index for index, word in enumerate(command) if word.endswith(".py"))
