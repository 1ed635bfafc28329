"""Defines every setting once. Arguments, properties, flags, help and the docs derive from this table.

Settings are parsed in the user's process, and the controller reads them. A new one that nodes need takes three files:

1. this one: its line in `Settings`;
2. specs.py: a field of the same name in `ClusterSpec`, which is then filled in and sent to every node;
3. the node's file that uses it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import field, fields
from typing import Any, TypedDict, cast

from . import codec, parsers, properties
from . import groups as group_settings
from .errors import ClusterError, ConfigError
from .groups import SIZE_PARSERS, GivenGroups, GroupSettings
from .immutable import immutable
from .parsers import Parser, Range
from .specs import DEFAULT_GROUP

PREFIX = "spark.zoo."
FORMAT_VERSION = 1  # of the config file
_DICT_SETTINGS = ("env", "extra_params", "groups")  # these merge key by key
_UNSET_WORDS = ("", "none", "null")
_QUOTE_PAIRS = ('""', "''", "\u201c\u201d")
_port = parsers.integer(0, parsers.LAST_PORT)


class Definition(TypedDict):
    """What is known of one setting."""

    default: Any
    parse: Parser
    about: str
    live: bool  # a change in the config file applies to a running cluster


def _setting(default: Any, parse: Parser, about: str, *, live: bool = False, secret: bool = False) -> Any:
    definition = Definition(default=default, parse=parse, about=about, live=live)
    return field(default_factory=lambda: default, metadata=definition, repr=not secret)


@immutable
class Settings:
    """The parsed settings of one cluster. Sizes are in bytes, and times in seconds."""

    # The nodes
    num_ray_nodes: Range | None = _setting(
        None,
        SIZE_PARSERS["num_ray_nodes"],
        "Nodes on executors: N or MIN:MAX. Unset: one per executor that the application starts with.",
        live=True,
    )
    ray_node_cpu_cores: int | None = _setting(
        None, SIZE_PARSERS["ray_node_cpu_cores"], "CPUs of a node. Unset: its part of the executor's."
    )
    ray_node_gpus: int | None = _setting(
        None, SIZE_PARSERS["ray_node_gpus"], "GPUs of a node. Unset: its part of the executor's."
    )
    ray_node_memory: int | None = _setting(
        None,
        SIZE_PARSERS["ray_node_memory"],
        "Memory of a node, object store included. Unset: what the JVM leaves.",
    )
    object_store_memory: int | None = _setting(
        None,
        SIZE_PARSERS["object_store_memory"],
        "Object store of a node. Unset: fitted to its memory and /dev/shm.",
    )
    groups: GivenGroups = _setting(
        {}, group_settings.parse, "Further kinds of nodes, by name. Each has its own count, size, resources and labels."
    )
    head: str = _setting("executor", parsers.choice("executor", "driver"), "Where the head runs: executor or driver.")
    slots: str = _setting(
        "auto",
        parsers.choice("auto", "share", "reserve"),
        "Whether nodes hold Spark's task slots: share, reserve or auto.",
    )

    # Ray's processes, ports and files
    environment: str = _setting(
        "auto",
        parsers.choice("auto", "driver", "executor"),
        "Whose libraries the nodes use: auto, driver or executor.",
    )
    env: Mapping[str, str] = _setting(
        {}, parsers.environment, "Environment variables for Ray's processes.", secret=True
    )
    extra_params: Mapping[str, Any] = _setting(
        {}, parsers.options, "Options of `ray start`, without the leading `--`.", secret=True
    )
    redis_port: int | None = _setting(None, _port, "The head's port. Unset: a free one.")
    redis_password: str | None = _setting(None, str, "Ignored with a warning: Ray's token replaces it.", secret=True)
    driver_host: str | None = _setting(
        None, parsers.text, "Where executors reach this process. Unset: found from Spark."
    )
    port_range: Range | None = _setting(
        None, parsers.port_range, "LOW:HIGH. Every port that the cluster opens is in this range."
    )
    temp_dir: str | None = _setting(None, parsers.path, "A folder on each host for Ray's session files. Unset: TMPDIR.")
    log_dir: str | None = _setting(None, parsers.path, "A folder on the driver that keeps events and the nodes' logs.")
    storage: str | None = _setting(
        None, parsers.storage, "A folder on the driver or a URI, for `ctx.storage`. Unset: ~/ray_results.", secret=True
    )

    encryption: str = _setting(
        "auto", parsers.switch, "TLS between hosts: on, off, or auto, which is on if Spark encrypts its own traffic."
    )
    spilling: str = _setting(
        "auto",
        parsers.switch,
        "Whether Ray spills objects to disk: on, off, or auto, which is off if Spark encrypts disks.",
    )

    # Steering and watching
    name: str | None = _setting(None, parsers.cluster_name, "The cluster's name. It works wherever its id does.")
    config: str | None = _setting(None, parsers.path, "A properties file with settings. It is reread when it changes.")
    verbose: bool = _setting(False, parsers.boolean, "Print events and the timeline of the start.")
    include_webui: bool = _setting(
        False, parsers.boolean, "Start Ray's dashboard at once, and collect Ray's metrics. Needs ray[default]."
    )
    status_port: int | None = _setting(None, _port, "Serve the status page here. 0: on a free port.")
    status_host: str = _setting("127.0.0.1", parsers.text, "The address that the status page listens on.")

    # Start and recovery
    fast_start: bool = _setting(True, parsers.boolean, "False starts nodes with Ray's public `ray start`.")
    preload: tuple[str, ...] = _setting(
        ("auto",),
        parsers.modules,
        "Further modules that a node imports once for all its workers, or none.",
    )
    start_timeout: float = _setting(300, parsers.seconds(0.1), "Time for init(), and for each later node, to start.")
    lease_ttl: float = _setting(30, parsers.seconds(2), "How long a node outlives a broken link to the driver.")
    recovery: tuple[str, ...] = _setting(
        parsers.RECOVERY_STEPS, parsers.steps, "The recovery steps allowed, or none.", live=True
    )
    gcs_restart: bool = _setting(
        True, parsers.boolean, "Keep the GCS's state on the head's disk, so that actors outlive its crash."
    )
    max_restarts: int = _setting(3, parsers.integer(0), "Restarts in place per node and restart_window.", live=True)
    restart_window: float = _setting(600, parsers.seconds(1), "How long a restart counts against a node.", live=True)
    reschedule_timeout: float = _setting(
        20, parsers.seconds(0), "How long to wait for another executor before the next step.", live=True
    )
    drain_timeout: float = _setting(30, parsers.seconds(0), "How long a leaving node may finish its work.", live=True)
    elastic_timeout: float | None = _setting(
        None, parsers.seconds(0), "Fail after this long below MIN. Unset: keep trying.", live=True
    )
    protected_failure_count: int = _setting(
        10, parsers.integer(1), "Failed node starts in a row after which no more are tried.", live=True
    )
    launch_batch: int | None = _setting(
        None,
        parsers.integer(1),
        "The most nodes asked of Spark at a time. Unset: 100, or the number of nodes so far if that is more.",
        live=True,
    )

    # Scaling
    autoscale: bool = _setting(False, parsers.boolean, "Follow Ray's demand between MIN and MAX.", live=True)
    idle_timeout: float = _setting(60, parsers.seconds(0), "Idle time after which autoscale removes a node.", live=True)
    auto_stop: float | None = _setting(None, parsers.seconds(1), "Stop a cluster that is idle this long.", live=True)

    # Health checks and hooks
    health_checks: bool = _setting(
        True, parsers.boolean, "False ignores health_check, hung raylets, and Ray's marking a node dead.", live=True
    )
    health_interval: float = _setting(5, parsers.seconds(0.05), "Time between two calls of health_check.")
    health_failures: int = _setting(
        3, parsers.integer(1), "Failed checks in a row that make a node unhealthy.", live=True
    )
    health_grace: float = _setting(
        10, parsers.seconds(0), "How long a new node's failed health checks are ignored.", live=True
    )
    hook_timeout: float = _setting(60, parsers.seconds(0.1), "How long one call of a hook may take.")
    pre_hook: Any = _setting(None, parsers.hook, "Function or command, run on each node before Ray starts.")
    health_check: Any = _setting(None, parsers.hook, "Function or command, run on each node while Ray runs.")
    on_save: Any = _setting(None, parsers.hook, "Function of the status, or command: run before a planned loss.")
    on_change: Any = _setting(
        None, parsers.hook, "Function of the status, or command: run when membership has changed."
    )

    def node_groups(self) -> dict[str, GroupSettings]:
        """Returns the settings of every group, the default one first."""
        top_level = {name: getattr(self, name) for name in SIZE_PARSERS}
        given = group_settings.merge({DEFAULT_GROUP: top_level}, self.groups)
        return {name: GroupSettings(**values) for name, values in given.items()}


DEFINITIONS = {setting.name: cast(Definition, setting.metadata) for setting in fields(Settings)}


@immutable
class _Property:
    """A setting as text. `where` starts an error about it."""

    where: str
    key: str
    text: str


def is_live(name: str) -> bool:
    """Returns whether a change of this setting applies to a running cluster."""
    return name in DEFINITIONS and DEFINITIONS[name]["live"]


def is_unset_word(text: str) -> bool:
    return text.strip().lower() in _UNSET_WORDS


def parse_value(name: str, value: object, where: str = "") -> Any:
    """Returns the parsed value of one setting. Raises a ConfigError that starts with `where`."""
    if name not in DEFINITIONS:
        raise ConfigError(f"{where}there is no setting {name!r}.{parsers.suggestion(name, DEFINITIONS)}")
    try:
        return DEFINITIONS[name]["parse"](value)
    except ConfigError as error:
        raise ConfigError(f"{where}{name}: {error}") from None


def parse_live_values(values: Mapping[str, object]) -> dict[str, Any]:
    """Parses changes for a running cluster. None unsets a setting."""
    parsed = {}
    for name, value in values.items():
        if not is_live(name):
            raise ClusterError(f"{name} cannot change while the cluster runs.")
        parsed[name] = None if value is None else parse_value(name, value)
    return parsed


def from_arguments(arguments: Mapping[str, object]) -> dict[str, Any]:
    """Parses keyword arguments. None means that a setting is not given."""
    values = {}
    for name, value in arguments.items():
        if value is None and name in DEFINITIONS:
            continue
        values[name] = parse_value(name, value)
    return values


def to_plain(settings: Settings) -> dict[str, Any]:
    """Returns the settings for another process, without the secrets. A function stands as the command `true`."""
    values = {setting.name: getattr(settings, setting.name) for setting in fields(Settings) if setting.repr}
    return {name: "true" if callable(value) else codec.to_plain(value) for name, value in values.items()}


def from_plain(plain: Mapping[str, Any]) -> Settings:
    """Reads the result of `to_plain`."""
    return merge({name: None if value is None else parse_value(name, value) for name, value in plain.items()})


def from_spark_conf(conf: Mapping[str, str]) -> dict[str, Any]:
    """Parses the `spark.zoo.*` properties of a Spark application."""
    keys = sorted(key for key in conf if _has_prefix(key))
    return _from_properties(_Property(f"Spark property {key}: ", key, conf[key].strip()) for key in keys)


def from_file(data: bytes, file_name: str) -> dict[str, Any]:
    """Parses a config file. Spark's own properties may stand in it too, and are passed over."""
    if not data:
        return {}  # so that a driver without a config file needs no parser
    found = []
    for entry in properties.parse(properties.decode(data), file_name):
        belongs_to_spark = entry.key.lower().startswith("spark.") and not _has_prefix(entry.key)
        if not belongs_to_spark:
            where = f"{file_name}, line {entry.line}: "
            properties.check_characters(entry, where)
            found.append(_Property(where, entry.key, entry.value))
    return _from_properties(found)


def _has_prefix(key: str) -> bool:
    return key.lower().startswith(PREFIX)


def _from_properties(found: Iterable[_Property]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for each in found:
        where, key, text = each.where, each.key, each.text
        if _has_prefix(key):
            key = key[len(PREFIX) :]
        before_dot, _, dict_key = key.partition(".")
        dict_name = parsers.setting_name(before_dot, DEFINITIONS)
        name = parsers.setting_name(key, DEFINITIONS)
        if dict_key and dict_name in _DICT_SETTINGS:
            if dict_name == "groups":  # in the others, quotes may be part of the value
                text = _unquote(text)
            _put(values, dict_name, parse_value(dict_name, {dict_key: text}, where))
        elif name == "format_version":
            _check_format_version(text, where)
        else:
            _put(values, name, _parse_text(name, text, where))
    return values


def _check_format_version(text: str, where: str) -> None:
    if text != str(FORMAT_VERSION):
        raise ConfigError(f"{where}this release reads format_version {FORMAT_VERSION}, not {text!r}")


def _parse_text(name: str, text: str, where: str) -> Any:
    definition = DEFINITIONS.get(name)
    if definition is not None:
        if definition["default"] is None and is_unset_word(text):
            return None
        if definition["parse"] is not parsers.hook:  # a command's quotes are the shell's
            text = _unquote(text)
    return parse_value(name, text, where)


def _unquote(text: str) -> str:
    if len(text) > 1 and text[0] + text[-1] in _QUOTE_PAIRS:
        return text[1:-1]
    return text


def _put(values: dict[str, Any], name: str, value: Any) -> None:
    if name == "groups":
        value = group_settings.merge(values.get(name, {}), value)
    elif name in _DICT_SETTINGS:
        value = {**values.get(name, {}), **value}
    values[name] = value


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Combines parsed values. Later layers beat earlier ones, and in a dict they do so key by key."""
    values: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            _put(values, name, value)
    settings = Settings(**values)
    _check_consistency(settings)
    return settings


def check_complete(settings: Settings) -> None:
    """Raises for what is wrong only if no further source of settings mends it."""
    for name, group in settings.node_groups().items():
        if group.num_ray_nodes:
            check_head_has_a_node(settings, name, group.num_ray_nodes)
        elif name != DEFAULT_GROUP:
            raise ConfigError(f"groups: {name} needs num_ray_nodes, such as 2 or 0:4")


def check_head_has_a_node(settings: Settings, group: str, nodes: Range) -> None:
    if group == DEFAULT_GROUP and nodes.low == 0 and settings.head == "executor":
        raise ConfigError("num_ray_nodes: the head needs a node, so MIN is at least 1. For 0, set head to driver.")


def _check_consistency(settings: Settings) -> None:
    ports = settings.port_range
    head_port = settings.redis_port
    if ports and head_port and not ports.low <= head_port <= ports.high:
        raise ConfigError(f"redis_port {head_port} is outside port_range {ports}")
    for name, group in settings.node_groups().items():
        object_store = group.object_store_memory
        memory = group.ray_node_memory
        if object_store and memory and object_store >= memory:
            where = "" if name == DEFAULT_GROUP else f"groups: {name}: "
            raise ConfigError(f"{where}object_store_memory must be less than ray_node_memory, which includes it")


def differences(one: Settings, other: Settings) -> list[str]:
    """Names the settings that differ. A function that was defined again with the same code does not."""
    return [name for name in DEFINITIONS if _comparable(getattr(one, name)) != _comparable(getattr(other, name))]


def _comparable(value: Any) -> Any:
    """Returns a function's code and the identities of what it has captured. Any other value stays as it is."""
    code = getattr(value, "__code__", value)
    if not hasattr(code, "co_code"):
        return value
    cells = getattr(value, "__closure__", None) or ()
    defaults = getattr(value, "__defaults__", None) or ()
    captured = [cell.cell_contents for cell in cells]
    captured.append(getattr(value, "__self__", None))
    captured.extend(defaults)
    constants = [_comparable(constant) for constant in code.co_consts]
    return code.co_code, code.co_names, constants, [id(item) for item in captured]
