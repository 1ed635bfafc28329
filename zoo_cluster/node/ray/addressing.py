"""Makes Ray's tools find this cluster, whatever else runs on the host."""

import os
from collections.abc import Mapping
from contextlib import suppress

from ...wire import network

_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "https_proxy", "grpc_proxy")
_ADDRESS_FILE = "ray_current_cluster"
_METRICS_AGENT_IP = "127.0.0.1"  # where each of Ray's processes sends its metrics


def caller_environment(gcs_address: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables for a process that may call the state API, submit a job or run `ray status`."""
    # Without an address, Ray follows a file in /tmp/ray or takes any GCS of the host. An empty one counts as unset.
    env = {"RAY_ADDRESS": gcs_address}
    if "RAY_API_SERVER_ADDRESS" in inherited:
        env["RAY_API_SERVER_ADDRESS"] = ""
    head_ip, _ = network.split(gcs_address)
    return env | proxy_exemptions(inherited, head_ip)


def proxy_exemptions(inherited: Mapping[str, str], *ips: str) -> dict[str, str]:
    """Returns the `no_proxy` that keeps calls to `ips` and to a node's own agent from a proxy: they carry the token."""
    listed = inherited.get("no_proxy") or inherited.get("NO_PROXY") or ""
    if listed == "*" or not any(inherited.get(name) for name in _PROXY_VARIABLES):
        return {}
    exempt = [entry for entry in listed.split(",") if entry]
    exempt += [ip for ip in (_METRICS_AGENT_IP, *ips) if ip not in exempt]
    return {"no_proxy": ",".join(exempt)}


def record_address(temp_dir: str, gcs_address: str) -> None:
    """Writes the file that a submitted job follows. It ignores RAY_ADDRESS, and would take any GCS of its host."""
    with open(os.path.join(temp_dir, _ADDRESS_FILE), "w") as file:
        file.write(gcs_address)


def forget_address(temp_dir: str) -> None:
    """`ray start` refuses a head on the recorded address while any raylet of the host uses that."""
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(temp_dir, _ADDRESS_FILE))
