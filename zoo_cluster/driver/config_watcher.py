"""Applies changes of the config file to a running cluster."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..wire import settings as model
from ..wire.calls import Requester
from ..wire.errors import ClusterError, ConfigError
from ..wire.events import EventKind
from ..wire.messages.client import ChangeSettings, RecordEvent, Scale
from ..wire.settings import Settings
from ..wire.worker import Worker
from .settings_sources import SettingsSources

POLL_INTERVAL_S = 0.5
Reading = bytes | str  # the file's content, or why it cannot be read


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
