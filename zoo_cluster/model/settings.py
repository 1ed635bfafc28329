"""Every setting, defined once. Arguments, properties, flags, help and the docs derive from this."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from . import parsers as p
from . import properties
from .errors import ConfigError
from .parsers import Range

PREFIX = "spark.zoo."
FORMAT_VERSION = 1
_TABLES = ("env", "extra_params")


def _setting(default: Any, parse: p.Parser, about: str, *, live: bool = False, secret: bool = False) -> Any:
    metadata = {"parse": parse, "about": about, "live": live, "default": default}
    return field(default_factory=lambda: default, metadata=metadata, repr=not secret)


@dataclass(frozen=True)
class Settings:
    num_ray_nodes: Range | None = _setting(
        None, p.node_range, "Nodes on executors: N or MIN:MAX. Unset: one per executor.", live=True
    )
    ray_node_cpu_cores: int | None = _setting(None, p.integer(1), "CPUs of a node. Unset: its part of the executor's.")
    ray_node_gpus: int | None = _setting(None, p.integer(0), "GPUs of a node. Unset: its part of the executor's.")
    ray_node_memory: int | None = _setting(
        None, p.size(2 * p.MIN_OBJECT_STORE), "Memory of a node, object store included. Unset: what the JVM leaves."
    )
    object_store_memory: int | None = _setting(
        None, p.size(p.MIN_OBJECT_STORE), "Object store of a node. Unset: fitted to its memory and /dev/shm."
    )
    head: str = _setting("executor", p.choice("executor", "driver"), "Where the head runs: executor or driver.")
    slots: str = _setting(
        "auto", p.choice("auto", "share", "reserve"), "Whether nodes hold Spark's task slots: share, reserve or auto."
    )
    env: Mapping[str, str] = _setting({}, p.environment, "Environment variables for Ray's processes.", secret=True)
    extra_params: Mapping[str, Any] = _setting({}, p.options, "Options of `ray start`, without dashes.", secret=True)
    redis_port: int | None = _setting(None, p.integer(0, 65535), "The head's port. Unset: a free one.")
    redis_password: str | None = _setting(None, str, "Ignored with a warning: Ray's token replaces it.", secret=True)
    port_range: Range | None = _setting(None, p.port_range, "LOW:HIGH, to hold every port of the cluster.")
    temp_dir: str | None = _setting(None, p.path, "A folder on each host for Ray's session files. Unset: TMPDIR.")
    log_dir: str | None = _setting(None, p.path, "A folder on the driver that keeps events and the nodes' logs.")
    config: str | None = _setting(None, p.path, "A properties file with settings. It is reread when it changes.")
    verbose: bool = _setting(False, p.boolean, "Print events and the timeline of the start.")
    include_webui: bool = _setting(False, p.boolean, "Start Ray's dashboard. Needs ray[default].")
    status_port: int | None = _setting(None, p.integer(0, 65535), "Serve the status page here. 0: on a free port.")
    status_host: str = _setting("127.0.0.1", p.text, "The address that the status page listens on.")
    fast_start: bool = _setting(True, p.boolean, "False starts nodes with Ray's public `ray start`.")
    start_timeout: float = _setting(300, p.seconds(0.1), "Time for init(), and for each later node, to start.")
    lease_ttl: float = _setting(30, p.seconds(2), "How long a node outlives a broken link to the driver.")
    recovery: tuple[str, ...] = _setting(p.RECOVERY_STEPS, p.steps, "The recovery steps allowed, or none.", live=True)
    max_restarts: int = _setting(3, p.integer(0), "Restarts in place per node and restart_window.", live=True)
    restart_window: float = _setting(600, p.seconds(1), "How long a restart counts against a node.", live=True)
    reschedule_timeout: float = _setting(
        20, p.seconds(0), "How long to wait for another executor before the next step.", live=True
    )
    drain_timeout: float = _setting(30, p.seconds(0), "How long a leaving node may finish its work.", live=True)
    elastic_timeout: float | None = _setting(
        None, p.seconds(0), "Fail after this long below MIN. Unset: keep trying.", live=True
    )
    protected_failure_count: int = _setting(
        10, p.integer(1), "Bootstrap failures in a row that stop all launches.", live=True
    )
    launch_batch: int | None = _setting(
        None,
        p.integer(1),
        "The most nodes asked of Spark at a time. Unset: 100, then as many as are placed.",
        live=True,
    )
    autoscale: bool = _setting(False, p.boolean, "Follow Ray's demand between MIN and MAX.", live=True)
    idle_timeout: float = _setting(60, p.seconds(0), "Idle time after which autoscale removes a node.", live=True)
    auto_stop: float | None = _setting(None, p.seconds(1), "Stop a cluster that is idle this long.", live=True)
    health_checks: bool = _setting(
        True, p.boolean, "False ignores health_check, hung raylets and Ray's verdicts.", live=True
    )
    health_interval: float = _setting(5, p.seconds(0.05), "Time between two calls of health_check.")
    health_failures: int = _setting(3, p.integer(1), "Failed checks in a row that make a node unhealthy.", live=True)
    health_grace: float = _setting(10, p.seconds(0), "How long health_check cannot fail a new node.", live=True)
    hook_timeout: float = _setting(60, p.seconds(0.1), "How long one call of a hook may take.")
    pre_hook: Any = _setting(None, p.hook, "Function or command, run on each node before Ray starts.")
    health_check: Any = _setting(None, p.hook, "Function or command, run on each node while Ray runs.")
    on_save: Any = _setting(None, p.hook, "Function of the status, or command: run before a planned loss.")
    on_change: Any = _setting(None, p.hook, "Function of the status, or command: run when membership has changed.")


DEFINITIONS = {item.name: item.metadata for item in fields(Settings)}
_BY_LETTERS = {name.replace("_", ""): name for name in DEFINITIONS}


def parse_value(name: str, value: object, where: str = "") -> Any:
    if name not in DEFINITIONS:
        raise ConfigError(f"{where}there is no setting {name!r}.{p.suggestion(name, DEFINITIONS)}")
    try:
        return DEFINITIONS[name]["parse"](value)
    except ConfigError as error:
        raise ConfigError(f"{where}{name}: {error}") from None


def from_arguments(arguments: Mapping[str, object]) -> dict[str, Any]:
    """The settings among keyword arguments. None means not given."""
    return {
        name: parse_value(name, value)
        for name, value in arguments.items()
        if value is not None or name not in DEFINITIONS
    }


def from_spark_conf(conf: Mapping[str, str]) -> dict[str, Any]:
    ours = sorted(key for key in conf if key.lower().startswith(PREFIX))
    return _from_text((f"Spark property {key}: ", key, conf[key].strip()) for key in ours)


def from_file(data: bytes, file_name: str) -> dict[str, Any]:
    """The settings in a config file. Spark's own properties may stand in it too, and are passed over."""
    return _from_text(
        (f"{file_name}, line {entry.line}: ", entry.key, entry.value)
        for entry in properties.parse(properties.decode(data))
        if entry.key.lower().startswith(PREFIX) or not entry.key.lower().startswith("spark.")
    )


def _from_text(entries: Iterable[tuple[str, str, str]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for where, key, text in entries:
        written = key[len(PREFIX) :] if key.lower().startswith(PREFIX) else key
        table, _, item = written.partition(".")
        if item and _name_of(table) in _TABLES:
            name, value = _name_of(table), parse_value(_name_of(table), {item: text}, where)
        elif (name := _name_of(written)) == "format_version":
            if text != str(FORMAT_VERSION):
                raise ConfigError(f"{where}this release reads format_version {FORMAT_VERSION}, not {text!r}")
            continue
        elif name in DEFINITIONS and DEFINITIONS[name]["default"] is None and text.lower() in ("", "none", "null"):
            value = None
        else:
            is_command = name in DEFINITIONS and DEFINITIONS[name]["parse"] is p.hook
            value = parse_value(name, text if is_command else _unquote(text), where)
        values[name] = {**values.get(name, {}), **value} if name in _TABLES else value
    return values


def _name_of(written: str) -> str:
    return _BY_LETTERS.get(re.sub(r"[-_.]", "", written.lower()), written.lower())


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] + text[-1] in ('""', "''", "\u201c\u201d") else text


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Later layers beat earlier ones. `env` and `extra_params` do so key by key."""
    values: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            values[name] = {**values.get(name, {}), **value} if name in _TABLES else value
    settings = Settings(**values)
    ports, port = settings.port_range, settings.redis_port
    if ports and port and not ports.low <= port <= ports.high:
        raise ConfigError(f"redis_port {port} is outside port_range {ports}")
    store, memory = settings.object_store_memory, settings.ray_node_memory
    if store and memory and store >= memory:
        raise ConfigError("object_store_memory must be less than ray_node_memory, which includes it")
    return settings


def differences(one: Settings, other: Settings) -> list[str]:
    """The names of the settings that differ. A function that was defined again with the same code does not."""
    return [name for name in DEFINITIONS if _essence(getattr(one, name)) != _essence(getattr(other, name))]


def _essence(value: Any) -> Any:
    code = getattr(value, "__code__", value)
    if not hasattr(code, "co_code"):
        return value
    captured = [id(cell.cell_contents) for cell in getattr(value, "__closure__", None) or ()]
    captured += map(id, [getattr(value, "__self__", None), *(getattr(value, "__defaults__", None) or ())])
    return code.co_code, code.co_names, [_essence(constant) for constant in code.co_consts], captured
