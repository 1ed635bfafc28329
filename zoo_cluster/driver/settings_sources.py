"""Gathers the settings from Spark's conf, the config file and the arguments."""

import os
from collections.abc import Mapping
from typing import Any

from ..node.ray.options import AS_SETTINGS
from ..wire import settings
from ..wire.errors import ConfigError
from ..wire.settings import Settings
from ..wire.units import MIB

MAX_FILE_BYTES = MIB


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
