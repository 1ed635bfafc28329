"""The settings of node groups. The top-level settings are the group `default`."""

import re
from collections.abc import Mapping
from dataclasses import field
from typing import Any

from . import parsers
from .errors import ConfigError
from .immutable import immutable
from .parsers import Parser, Range
from .specs import DEFAULT_GROUP

GROUP_LABEL = "ray.io/node-group"
MAX_GROUPS = 100
# Ray's rule for a label's value, which a group's name becomes.
_LABEL_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = re.compile(rf"({_LABEL_WORD}/)?{_LABEL_WORD}")
_LABEL_VALUE = re.compile(f"({_LABEL_WORD})?")
_RESOURCES_WITH_A_SETTING = {
    "CPU": "ray_node_cpu_cores",
    "GPU": "ray_node_gpus",
    "memory": "ray_node_memory",
    "object_store_memory": "object_store_memory",
}

GivenGroups = Mapping[str, Mapping[str, Any]]  # by group, the parsed values of those settings that were given


@immutable
class GroupSettings:
    """The parsed settings of one group."""

    num_ray_nodes: Range | None = None
    ray_node_cpu_cores: int | None = None
    ray_node_gpus: int | None = None
    ray_node_memory: int | None = None
    object_store_memory: int | None = None
    resources: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)


def parse_resources(value: object) -> dict[str, float]:
    resources = {}
    for name, amount in parsers.mapping(value).items():
        if name in _RESOURCES_WITH_A_SETTING:
            raise ConfigError(f"{name} is no custom resource. Set {_RESOURCES_WITH_A_SETTING[name]}")
        if name.startswith("node:"):
            raise ConfigError(f"{name!r} starts with 'node:', which Ray keeps for itself")
        resources[name] = parsers.integer(0)(amount)  # a node's amounts are whole in Ray
    return resources


def parse_labels(value: object) -> dict[str, str]:
    rule = "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
    labels = {key: str(label) for key, label in parsers.mapping(value).items()}
    for key, label in labels.items():
        if key == GROUP_LABEL:
            raise ConfigError(f"{key} is always the group's name")
        if not _LABEL_KEY.fullmatch(key):
            raise ConfigError(f"{key!r} cannot be a label's key: {rule}")
        if not _LABEL_VALUE.fullmatch(label):
            raise ConfigError(f"{label!r} cannot be a label's value: {rule}")
    return labels


SIZE_PARSERS: dict[str, Parser] = {
    "num_ray_nodes": parsers.node_range,
    "ray_node_cpu_cores": parsers.integer(1),
    "ray_node_gpus": parsers.integer(0),
    "ray_node_memory": parsers.size(2 * parsers.MIN_OBJECT_STORE),
    "object_store_memory": parsers.size(parsers.MIN_OBJECT_STORE),
}
_DICT_PARSERS: dict[str, Parser] = {"resources": parse_resources, "labels": parse_labels}
_PARSERS = SIZE_PARSERS | _DICT_PARSERS


def parse_name(value: object) -> str:
    name = str(value).strip().lower()
    if "." in name or not re.fullmatch(_LABEL_WORD, name):
        raise ConfigError(
            f"{value!r} cannot name a group: use at most 63 letters, digits, '-' and '_', "
            "with a letter or digit at each end"
        )
    if name == "driver":
        raise ConfigError("'driver' cannot name a group: it is the name of the driver's node")
    return name


def parse(value: object) -> GivenGroups:
    """Takes a dict of dicts. A key may also be a path, such as `gpu.num_ray_nodes` or `gpu.labels.zone`."""
    groups: GivenGroups = {}
    for path, item in parsers.mapping(value).items():
        written_name, _, key = path.partition(".")
        name = parse_name(written_name)
        try:
            given = {key: item} if key else parsers.mapping(item)
            groups = merge(groups, {name: {}})
            for setting_path, setting_value in given.items():
                groups = merge(groups, {name: _parse_setting(name, setting_path, setting_value)})
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
    return groups


def _parse_setting(group: str, path: str, value: object) -> dict[str, Any]:
    written, _, key = path.partition(".")
    if key and written.lower() in _DICT_PARSERS:
        value = {key: value}
    else:
        written = path
    name = parsers.setting_name(written, _PARSERS)
    if name not in _PARSERS:
        advice = parsers.suggestion(name, _PARSERS) or f" It has {', '.join(_PARSERS)}."
        raise ConfigError(f"a group has no setting {written!r}.{advice}")
    if group == DEFAULT_GROUP and name in SIZE_PARSERS:
        raise ConfigError(f"give {name} as a top-level setting")
    if value is None:
        return {}
    try:
        return {name: _PARSERS[name](value)}
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def merge(earlier: GivenGroups, later: GivenGroups) -> GivenGroups:
    """Later values win, setting by setting, and among resources and labels key by key."""
    merged = {name: dict(values) for name, values in earlier.items()}
    for name, values in later.items():
        group = merged.setdefault(name, {})
        for setting, value in values.items():
            if setting in _DICT_PARSERS:
                value = group.get(setting, {}) | value
            group[setting] = value
    if len(merged) > MAX_GROUPS:
        raise ConfigError(f"a cluster has at most {MAX_GROUPS} groups")
    return merged
