"""Gathers the settings from Spark's conf, the config file and the arguments, and follows the file as it changes.

The owner's process runs this. A live setting goes to the controller at once, and any other waits for the next init().
A file that cannot be read or parsed changes nothing.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..node.ray.options import AS_SETTINGS
from ..wire import settings
from ..wire import settings as model
from ..wire.calls import Requester
from ..wire.errors import ClusterError, ConfigError
from ..wire.events import EventKind
from ..wire.messages.client import ChangeSettings, RecordEvent, Scale
from ..wire.settings import Settings
from ..wire.units import MIB
from ..wire.worker import Worker

MAX_FILE_BYTES = MIB
POLL_INTERVAL_S = 0.5
Reading = bytes | str  # the file's content, or why it cannot be read


class SettingsSources:
    """Combines the three sources. An argument beats the config file, which beats Spark's conf.

    `arguments` are already parsed. `files_dir` is where Spark has put the files of `--files`.
    """

    def __init__(self, conf: Mapping[str, str], arguments: Mapping[str, Any], files_dir: str | None = None) -> None:
        self._from_conf = settings.from_spark_conf(conf)
        self._conf_is_known = bool(conf)
        self._arguments = arguments
        config = arguments.get("config") or self._from_conf.get("config")
        self.path = _locate(config, files_dir) if config else None
        self.data = self.read()
        self.settings = self.combine(self.data)

    def read(self) -> bytes:
        """Returns what the config file holds now, or nothing if there is none."""
        if self.path is None:
            return b""
        try:
            with open(self.path, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"config: cannot read {self.path} ({error.strerror})") from None
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"config: {self.path} is larger than 1 MiB, so it is no properties file")
        return data

    def combine(self, data: bytes) -> Settings:
        """Returns the settings that result if the config file holds `data`."""
        from_file = settings.from_file(data, self.path or "")
        layers = [self._from_conf, from_file, self._arguments]
        combined = settings.merge(*(_with_options_as_settings(layer) for layer in layers))
        if self._conf_is_known:
            settings.check_complete(combined)
        return combined


def _locate(config: str, files_dir: str | None) -> str:
    path = os.path.expanduser(config)
    shipped_path = os.path.join(files_dir or "", config)
    if not os.path.exists(path) and os.path.exists(shipped_path):
        path = shipped_path
    return os.path.abspath(path)


def _with_options_as_settings(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Moves the options of `ray start` that are settings of ours out of `extra_params`. The setting itself wins."""
    options = dict(layer.get("extra_params", {}))
    from_options = {}
    for option, name in AS_SETTINGS.items():
        if option in options:
            from_options[name] = settings.parse_value(name, options.pop(option), "extra_params: ")
    return {**from_options, **layer, "extra_params": options}


class ConfigWatcher:
    """Reads the file on a thread of its own, so that a stalled file system stalls nothing else."""

    def __init__(self, sources: SettingsSources, cluster: Requester) -> None:
        self._sources = sources
        self._cluster = cluster
        self._last_reading: Reading = sources.data
        self._handled_reading: Reading = sources.data
        self._in_file = sources.settings
        self._worker = Worker("zoo_cluster-config", poll=self._poll)
        self.settings = sources.settings  # those that are in force

    def start(self) -> None:
        if self._sources.path is not None:
            self._worker.start()

    def stop(self) -> None:
        self._worker.stop()

    def _poll(self) -> float:
        reading = self._read()
        is_steady = reading == self._last_reading  # an editor may be half way through saving
        self._last_reading = reading
        if is_steady and reading != self._handled_reading:
            self._handled_reading = reading
            self._handle(reading)
        return POLL_INTERVAL_S

    def _read(self) -> Reading:
        try:
            return self._sources.read()
        except ConfigError as error:
            return str(error)

    def _handle(self, reading: Reading) -> None:
        try:
            if isinstance(reading, str):
                raise ConfigError(reading)
            self._apply(self._sources.combine(reading))
        except ClusterError as error:
            self._record(EventKind.CONFIG_ERROR, f"the old settings stay: {error}")

    def _apply(self, in_file: Settings) -> None:
        changed = model.differences(self._in_file, in_file)
        live_values = {name: getattr(in_file, name) for name in changed if model.is_live(name)}
        if live_values:
            self._cluster.request(ChangeSettings(live_values))
        if "groups" in changed and _without_sizes(in_file) == _without_sizes(self._in_file):
            self._scale_groups(in_file)
            live_values["groups"] = in_file.groups
        self._in_file = in_file
        self.settings = replace(self.settings, **live_values)
        postponed = [name for name in changed if name not in live_values]
        if postponed:
            self._record(EventKind.CONFIG, f"{', '.join(postponed)} will change at the next init()")

    def _scale_groups(self, in_file: Settings) -> None:
        for name, group in in_file.groups.items():
            nodes = group.get("num_ray_nodes")
            is_running = name in self.settings.groups  # one that was added later waits for the next init()
            if is_running and nodes and nodes != self._in_file.groups[name]["num_ray_nodes"]:
                self._cluster.request(Scale(nodes.low, nodes.high, name))

    def _record(self, kind: EventKind, message: str) -> None:
        with suppress(ClusterError):
            self._cluster.request(RecordEvent(kind, message))


def _without_sizes(settings: Settings) -> dict[str, Any]:
    return {name: {**group, "num_ray_nodes": None} for name, group in settings.groups.items()}
