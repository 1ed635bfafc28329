"""A node as Ray is told of it: options of `ray start`, environment variables, and the command lines that come of them.

The agent builds them. A user's process checks the user's options here, and takes its own variables from here, because
both ends of Ray's links must agree. Only `validate` imports Ray.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...wire import network
from ...wire.errors import ConfigError, StartupError
from ...wire.groups import GROUP_LABEL
from ...wire.parsers import LAST_PORT, suggestion
from ...wire.specs import ClusterSpec, NodeSpec
from ..memory import Budget
from . import full_store, worker_output

Options = dict[str, Any]
HEAD_ONLY = {"port", "include-dashboard", "dashboard-host", "dashboard-port", "ray-client-server-port", "system-config"}
FOR_EXECUTORS = {"num-cpus", "num-gpus", "memory", "resources", "labels", "labels-file", "object-store-memory"}
AS_SETTINGS = {"temp-dir": "temp_dir", "port": "redis_port", "include-dashboard": "include_webui"}
# Options that the user may not give, each with the setting to use instead.
OWNED = {"head": "head", "address": "head", "block": None, "node-ip-address": None, "temp-dir": None}
TRIAL_NAMESPACE = "_ray_internal_zoo_cluster_trial"  # lists of jobs leave out Ray's internal ones
UV_RUN_SWITCH = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
# With statistics off, Ray's API server still posts a report that says so. Without a URL that fails before it connects.
NO_USAGE_REPORT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
_JSON_OPTIONS = ("resources", "system-config")
_TRUE_FLAG_VALUES = ("true", "yes", "on", "1", "", "none")
_DAEMON_PORTS = (
    "node-manager-port",
    "object-manager-port",
    "runtime-env-agent-port",
    "dashboard-agent-listen-port",
    "dashboard-agent-grpc-port",
    "metrics-export-port",
)
_HEAD_PORTS = ("port", "dashboard-port", "ray-client-server-port")
_PORT_OPTION = re.compile(r"(.*-)?port(s|-list)?")

_PRELOAD_VARIABLE = "RAY_preload_python_modules"
_WORKER_PRELOAD = ",".join(f"zoo_cluster.{part}.worker_preload" for part in ("environment", "storage", "node.ray"))

_TIMEOUT_MARK_MS = 7  # no other library's sockets have so odd a timeout, so `lost_hosts` can tell Ray's by it
_WEEK_S = 7 * 86400
_NEVER_MS = 2**31 - 1  # to gRPC
_RAYS_PING_INTERVAL_S = 300
# A driver whose raylet dies has one period to leave Ray, which takes it 0.2 s. When the GCS declares the node dead, Ray
# writes an error for each lost `put` into the dead object store, and ends the process when that fails.
_HEALTH_CHECK_PERIOD_S = 1.0
_FAILED_CHECKS = 2
DEATH_VERDICT_S = _FAILED_CHECKS * _HEALTH_CHECK_PERIOD_S  # from the kill of a raylet until the GCS knows
_SILENCE_BEYOND_LEASE_S = 2.5  # the agent of a host that is cut off ends its node first
_PAUSE_MARGIN_S = 10
GCS_SILENCE_VARIABLE = "ZOO_CLUSTER_GCS_SILENCE_MS"

_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY", "https_proxy", "grpc_proxy")
_LOOPBACK = "127.0.0.1"
HIDDEN_API_HOST = "127.0.0.4"  # Ray does not take it for localhost, so it publishes the head's own address
_ADDRESS_FILE = "ray_current_cluster"
_METRICS_AGENT_IP = "127.0.0.1"  # where each of Ray's processes sends its metrics


# Options.


def for_node(
    cluster: ClusterSpec, node: NodeSpec, budget: Budget, node_dir: str, gcs_address: str | None, ports: network.Ports
) -> Options:
    """Returns the options for one start of Ray, and claims its ports. Without a `gcs_address` it is the head."""
    options: Options = {
        "node-ip-address": node.ip,
        "num-cpus": node.cores,
        "num-gpus": len(node.gpus or ()),
        "memory": budget.tasks if node.cores else 0,
        "object-store-memory": budget.object_store,
        "temp-dir": f"{node_dir}/ray",
        "object-spilling-directory": f"{node_dir}/spill",
        "min-worker-port": 0,
        "max-worker-port": 0,
        **{name: ports.take() for name in _DAEMON_PORTS},
    }
    if budget.store_is_on_disk:
        options["plasma-directory"] = f"{node_dir}/spill"
    is_head = gcs_address is None
    from_user = _users_options(cluster, node, is_head)
    if cluster.caps_object_store and node.on_driver:
        from_user.pop("object-store-memory", None)  # the budget has as much of it as fits
    worker_ports = ports.for_workers()
    if worker_ports and not from_user.get("min-worker-port"):  # Ray would prefer the list
        options["worker-port-list"] = ",".join(map(str, worker_ports))
    if is_head:
        options |= _head_options(cluster, node, ports)
    else:
        options["address"] = gcs_address
    options |= from_user
    if is_head and cluster.is_encrypted:  # see `tools/api_tunnel.py`
        options["dashboard-host"] = HIDDEN_API_HOST
    return options


def _head_options(cluster: ClusterSpec, node: NodeSpec, ports: network.Ports) -> Options:
    if cluster.head_port and not network.can_bind("0.0.0.0", cluster.head_port):
        raise StartupError(f"redis_port {cluster.head_port} is taken. Choose another, or leave it unset.")
    options: Options = {
        "head": True,
        "port": cluster.head_port or ports.take(),
        "no-monitor": True,
        "include-dashboard": str(cluster.dashboard),
        "dashboard-host": node.ip,
        "dashboard-port": ports.take(),
    }
    if cluster.client_server:
        options["ray-client-server-port"] = ports.take()
    return options


def named_ports(options: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Returns the ranges of ports that these options of the user's name."""
    ranges = []
    for name, value in options.items():
        numbers = [int(word) for word in re.findall(r"\d+", str(value))] if _PORT_OPTION.fullmatch(name) else []
        if name == "min-worker-port" and any(numbers):
            ranges.append((numbers[0], _last_worker_port(options)))
        else:
            ranges += [(port, port) for port in numbers if port]
    return ranges


def _last_worker_port(options: Mapping[str, Any]) -> int:
    last = str(options.get("max-worker-port", "")).strip()
    return (last.isdecimal() and int(last)) or LAST_PORT


def head_ports(options: Options) -> dict[str, int]:
    """Returns the ports that others know a head by."""
    return {name: options[name] for name in _HEAD_PORTS if name in options}


def _users_options(cluster: ClusterSpec, node: NodeSpec, is_head: bool) -> Options:
    left_out = set()
    if not is_head:
        left_out |= HEAD_ONLY
    if node.on_driver:
        left_out |= FOR_EXECUTORS
    for_all = {name: value for name, value in cluster.extra_params.items() if name not in left_out}
    for_role = cluster.head_options if is_head else cluster.worker_options
    return for_all | for_role


def arguments(options: Mapping[str, Any]) -> list[str]:
    """Returns the options as words for the command line."""
    words = []
    for name, value in options.items():
        if value is True or value == "":
            words.append(f"--{name}")
        elif value is not False and value is not None:
            words.append(f"--{name}={_as_text(value)}")
    return words


def _as_text(value: object) -> str:
    if isinstance(value, (dict, list)):
        return json.dumps(value)
    return str(value)


def validate(extra_params: Mapping[str, Any], where: str = "extra_params") -> Options:
    """Checks the user's options with Ray's own parser. Returns them with flags and booleans told apart."""
    if not extra_params:
        return {}
    from ray.scripts.scripts import start

    known = {flag[2:]: option for option in start.params for flag in option.opts if flag.startswith("--")}
    checked: Options = {}
    for name, value in extra_params.items():
        if name in OWNED:
            instead = f" See the setting {OWNED[name]}." if OWNED[name] else ""
            raise ConfigError(f"{where}: {name} is set by zoo_cluster for each node.{instead}")
        if name not in known:
            raise ConfigError(f"{where}: `ray start` has no option {name!r}.{suggestion(name, known)}")
        try:
            checked[name] = _convert(name, value, known[name])
        except Exception:
            raise ConfigError(f"{where}: `ray start` does not accept the value given for {name}") from None
    return checked


def _convert(name: str, value: object, click_option: Any) -> object:
    if click_option.is_flag:
        return str(value).strip().lower() in _TRUE_FLAG_VALUES
    if name == "labels" and isinstance(value, dict):
        value = ",".join(f"{key}={label}" for key, label in value.items())
    text = _as_text(value)
    parsed = click_option.type.convert(text, None, None)
    if name in _JSON_OPTIONS:
        return dict(json.loads(text))
    if type(parsed) is int:
        return parsed
    return text


# Variables.


def link_environment(lease: float) -> dict[str, str]:
    """Returns what every process of the cluster needs, the driver too: Ray must not give up on a link before we do."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        # Servers send no pings. gRPC closes a connection whose ping is unanswered for a minute, whatever the timeout.
        "RAY_grpc_keepalive_time_ms": str(_NEVER_MS),
        "RAY_grpc_keepalive_timeout_ms": str(_NEVER_MS),
        "RAY_grpc_client_keepalive_timeout_ms": _as_ms(lease + 10, plus=_TIMEOUT_MARK_MS),
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(_WEEK_S),  # at this timeout Ray ends the process
        "RAY_get_check_signal_interval_milliseconds": "100",
    }


def driver_environment(lease: float) -> dict[str, str]:
    return {
        **link_environment(lease),
        # A call that was given up goes on waiting for its lost GCS, and must never reach this timeout.
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(1000 * _WEEK_S),
        # Or ray.shutdown() would wait 5 s for a lost GCS to take the last events of tasks.
        "RAY_task_events_shutdown_flush_timeout_ms": "100",
        # For a silent peer whose host is not declared lost. Ray pings after 5 minutes, and accepts a ping in 60 s.
        "RAY_grpc_client_keepalive_time_ms": "61000",
    }


def _as_ms(seconds: float, plus: int = 0) -> str:
    return str(min(int(seconds * 1000) + plus, _NEVER_MS - 1))


def _liveness_environment(cluster: ClusterSpec) -> dict[str, str]:
    """Has the GCS tell a dead node from a suspended one by what that node's kernel does.

    The GCS has one rule for all raylets, and reads it only as it starts. So the rule depends neither on the kind of
    node nor on the cluster's size: a node is dead when two health checks in a row have failed. One would not do,
    because a firewall that is reloaded resets sound connections. They fail

    - at once if the raylet was killed, because its kernel refuses the connection;
    - after the lease and one attempt to connect if the host is silent, because the GCS's kernel gives up. See
      `gcs_environment`;
    - after Spark's own timeout if the raylet is only suspended. Its agent restarts it sooner, unless that is
      suspended too, as it is with the whole driver.
    """
    allowed_pause_s = max(cluster.max_pause_s, cluster.lease_ttl) + _PAUSE_MARGIN_S
    return {
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": _as_ms(_HEALTH_CHECK_PERIOD_S),
        "RAY_health_check_failure_threshold": str(_FAILED_CHECKS),
        "RAY_health_check_timeout_ms": _as_ms(allowed_pause_s / _FAILED_CHECKS),
        GCS_SILENCE_VARIABLE: _as_ms(cluster.lease_ttl + _SILENCE_BEYOND_LEASE_S),
        # A client pings this long after it last heard from its server, which may be a GCS on the suspended driver.
        "RAY_grpc_client_keepalive_time_ms": _as_ms(max(cluster.max_pause_s, _RAYS_PING_INTERVAL_S)),
    }


def gcs_environment(env: Mapping[str, str]) -> dict[str, str]:
    """Returns a node's `env` with what only the GCS gets, so that it is the first to give up on a silent host.

    gRPC makes the keepalive timeout each socket's TCP_USER_TIMEOUT, for which an answer from the peer's kernel is
    enough. It does so only if pings are on, but a ping needs an answer from the process, so they are put off for days.
    """
    return {
        **env,
        "RAY_grpc_client_keepalive_timeout_ms": env[GCS_SILENCE_VARIABLE],
        "RAY_grpc_client_keepalive_time_ms": _as_ms(_WEEK_S),
    }


def node_environment(cluster: ClusterSpec) -> dict[str, str]:
    env = {
        **link_environment(cluster.lease_ttl),
        **_liveness_environment(cluster),
        # A driver that registers just as the head dies is blocked, with the GIL, for as long as its raylet lives.
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(int(cluster.lease_ttl) + 60),
        # A raylet that is ready before its own object store would sleep for a second.
        "RAY_raylet_client_connect_timeout_milliseconds": "10",
        "RAY_raylet_client_num_connect_attempts": "1000",
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        # No autoscaler runs. With this, `ray status` asks the GCS instead of reading what an autoscaler has stored.
        "RAY_enable_autoscaler_v2": "1",
        worker_output.SIZE_VARIABLE: str(worker_output.MAX_FILE_BYTES),
        "RAY_ROTATION_BACKUP_COUNT": "1",
        UV_RUN_SWITCH: "0",  # for drivers on a node, which may descend from a `uv run`
    }
    if not cluster.dashboard:
        env["RAY_enable_metrics_collection"] = "0"  # nothing would receive them
    if not cluster.spills:
        env["RAY_automatic_object_spilling_enabled"] = "0"
        # A full store would otherwise put further objects into files. This way it raises OutOfDiskError.
        env[full_store.THRESHOLD_VARIABLE] = "0"
    return env


def group_environment(node: NodeSpec, env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables by which Ray adds a group's resources and labels to those of the node's options."""
    additions: dict[str, Mapping[str, Any]] = {
        "RAY_OVERRIDE_RESOURCES": node.resources,
        "RAY_OVERRIDE_LABELS": {GROUP_LABEL: node.group, **node.labels},
    }
    variables = {}
    for name, values in additions.items():
        try:
            merged = {**json.loads(env.get(name) or "{}"), **values}
        except (TypeError, ValueError):
            continue  # Ray says what is wrong with the user's value
        if merged:
            variables[name] = json.dumps(merged)
    return variables


def with_worker_preload(env: Mapping[str, str]) -> dict[str, str]:
    """Returns `env` with our module among those that each worker imports, after any that the user has named."""
    modules = filter(None, [env.get(_PRELOAD_VARIABLE), _WORKER_PRELOAD])
    return {**env, _PRELOAD_VARIABLE: ",".join(modules)}


def start_environment(options: Options, ports: network.Ports) -> dict[str, str]:
    """Returns the variables that depend on the options of one start."""
    env = {}
    if "head" in options:
        env["DASHBOARD_METRIC_PORT"] = str(ports.take())
    if "ray-client-server-port" in options:  # it forks for each client, and gRPC's fork handlers can crash that
        env["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    return env


def metrics_ports(options: Options, start_env: Mapping[str, str]) -> list[int]:
    """Returns the ports of a node's Prometheus exporters: its agent's, and on the head the dashboard's."""
    ports = [options["metrics-export-port"]]
    if "DASHBOARD_METRIC_PORT" in start_env:
        ports.append(int(start_env["DASHBOARD_METRIC_PORT"]))
    return ports


def auth_environment(token: str | None) -> dict[str, str]:
    if token:
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    return {"RAY_AUTH_MODE": "disabled"}


# Making Ray's tools find this cluster, whatever else runs on the host.


def caller_environment(gcs_address: str, inherited: Mapping[str, str], api_port: int | None = None) -> dict[str, str]:
    """Returns the variables for a process that may call the state API, submit a job or run `ray status`."""
    # Without an address, Ray follows a file in /tmp/ray or takes any GCS of the host. An empty one counts as unset.
    env = {"RAY_ADDRESS": gcs_address}
    if api_port:
        env["RAY_API_SERVER_ADDRESS"] = f"http://{_LOOPBACK}:{api_port}"
    elif "RAY_API_SERVER_ADDRESS" in inherited:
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


# The command line that Ray makes for a raylet, and those of the agents within it.


def flags_of(command: list[str]) -> dict[str, str]:
    """Returns the values of the words that have the form --name=value."""
    return dict(word.split("=", 1) for word in command if word.startswith("--") and "=" in word)


def split_command(command: str) -> list[str]:
    """Reverses list2cmdline, which knows only double quotes."""
    lexer = shlex.shlex(command, posix=True)
    lexer.quotes = '"'
    lexer.commenters = ""
    lexer.whitespace_split = True
    return list(lexer)


def dashboard_agent_command(raylet_flags: dict[str, str]) -> list[str]:
    return split_command(raylet_flags["--dashboard_agent_command"])
