"""A node as Ray is told of it: options of `ray start`, and environment variables. Only `validate` imports Ray."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ...wire import network
from ...wire.errors import ConfigError, StartupError
from ...wire.groups import GROUP_LABEL
from ...wire.parsers import LAST_PORT, suggestion
from ...wire.specs import ClusterSpec, NodeSpec
from ..memory import Budget

Options = dict[str, Any]
HEAD_ONLY = {"port", "include-dashboard", "dashboard-host", "dashboard-port", "ray-client-server-port", "system-config"}
FOR_EXECUTORS = {"num-cpus", "num-gpus", "memory", "resources", "labels", "labels-file", "object-store-memory"}
AS_SETTINGS = {"temp-dir": "temp_dir", "port": "redis_port", "include-dashboard": "include_webui"}
# Options that the user may not give, each with the setting to use instead.
OWNED = {"head": "head", "address": "head", "block": None, "node-ip-address": None, "temp-dir": None}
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
_WORKER_PRELOAD = "zoo_cluster.storage.worker_preload,zoo_cluster.node.ray.worker_preload"
_TIMEOUT_MARK_MS = 7  # no other library's sockets have so odd a timeout, so `lost_connections` can tell Ray's by it
_WEEK_S = 7 * 86400
_HEALTH_CHECK_FAILURES = 3
_HEALTH_CHECK_PERIOD_PER_NODE_MS = 3
_MIN_HEALTH_CHECK_PERIOD_MS = 100
_MAX_HEALTH_CHECK_PERIOD_MS = 3000
_TRAIN_POLL_PER_NODE_S = 0.01  # its controller asks every worker, so a large cluster is asked less often
_MIN_TRAIN_POLL_S = 0.05
_RAYS_TRAIN_POLL_S = 2.0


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
    return options | from_user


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


def link_environment(lease: float) -> dict[str, str]:
    """Returns what every process of the cluster needs, the driver too: Ray must not give up on a link before we do."""
    keepalive_timeout_ms = int((lease + 10) * 1000)
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        "RAY_grpc_keepalive_timeout_ms": str(keepalive_timeout_ms),
        "RAY_grpc_client_keepalive_timeout_ms": str(keepalive_timeout_ms + _TIMEOUT_MARK_MS),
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


def node_environment(cluster: ClusterSpec) -> dict[str, str]:
    period_ms = _HEALTH_CHECK_PERIOD_PER_NODE_MS * cluster.expected_nodes
    period_ms = min(_MAX_HEALTH_CHECK_PERIOD_MS, max(_MIN_HEALTH_CHECK_PERIOD_MS, period_ms))
    train_poll_s = min(_RAYS_TRAIN_POLL_S, max(_MIN_TRAIN_POLL_S, _TRAIN_POLL_PER_NODE_S * cluster.expected_nodes))
    env = {
        **link_environment(cluster.lease_ttl),
        # A driver that registers just as the head dies is blocked, with the GIL, for as long as its raylet lives.
        "RAY_gcs_rpc_server_reconnect_timeout_s": str(int(cluster.lease_ttl) + 60),
        # A refused connection fails a check at once, so a killed raylet is dead after three periods.
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": str(period_ms),
        "RAY_health_check_failure_threshold": str(_HEALTH_CHECK_FAILURES),
        "RAY_health_check_timeout_ms": str(int(cluster.lease_ttl * 1000 / _HEALTH_CHECK_FAILURES) + 1000),
        # A raylet that is ready before its own object store would sleep for a second.
        "RAY_raylet_client_connect_timeout_milliseconds": "10",
        "RAY_raylet_client_num_connect_attempts": "1000",
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        # No autoscaler runs. With this, `ray status` asks the GCS instead of reading what an autoscaler has stored.
        "RAY_enable_autoscaler_v2": "1",
        # Ray Train takes one report from a worker per poll, and `train.report` waits for that.
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": f"{train_poll_s:.2f}",
        "RAY_ROTATION_MAX_BYTES": str(32 * 2**20),
        "RAY_ROTATION_BACKUP_COUNT": "1",
        UV_RUN_SWITCH: "0",  # for drivers on a node, which may descend from a `uv run`
    }
    if not cluster.dashboard:
        env["RAY_enable_metrics_collection"] = "0"  # nothing would receive them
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
