"""Turns the flags of a subcommand into settings and a SparkContext."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import sessions
from ..driver.spark import app as spark_app
from ..driver.spark.classic import SparkApp
from ..wire import properties, settings
from ..wire.errors import ConfigError, StartupError


def settings_in(options: Namespace) -> dict[str, Any]:
    """Returns the settings that were given as flags. It checks them, so that a wrong one shows before Spark starts."""
    given = {}
    for name in settings.DEFINITIONS:
        value = getattr(options, name)
        if isinstance(value, list):
            value = _parse_pairs(f"--{name}", value)
        if value is not None:
            given[name] = value
    settings.merge(settings.from_arguments(given))
    return given


@contextmanager
def spark(options: Namespace, name: str, default_master: str | None = None) -> Iterator[Any]:
    """Starts a SparkContext as the flags ask, and stops it afterwards."""
    conf = {"spark.app.name": name, **_spark_conf(options)}
    master = options.master or conf.get("spark.master")
    under_spark_submit = "PYSPARK_GATEWAY_PORT" in os.environ
    if not master and not under_spark_submit:
        master = default_master
    if master:
        conf["spark.master"] = master
    sc = _start_spark(conf)
    try:
        yield sc
    finally:
        if not spark_app.is_stopped(sc):
            sc.stop()


def _start_spark(conf: dict[str, str]) -> Any:
    chosen_python = os.environ.get("PYSPARK_PYTHON") or conf.get("spark.pyspark.python")
    try:
        sc = sessions.create_context(None, conf, chosen_python or sys.executable, "WARN")
    except StartupError:
        raise
    except Exception as error:
        cause = " ".join(str(error).splitlines()[:2])  # the rest is Java's stack trace
        raise StartupError(f"Spark did not start: {cause}") from None
    if not chosen_python:
        SparkApp(sc).fall_back_to_usual_python()
    return sc


def _spark_conf(options: Namespace) -> dict[str, str]:
    conf = {"spark.ui.showConsoleProgress": "false"}
    if options.properties_file:
        conf.update(_read_properties(options.properties_file))
    conf.update(_parse_pairs("--conf", options.conf))
    settings.from_spark_conf(conf)  # raises at a wrong one
    return conf


def _read_properties(path: str) -> dict[str, str]:
    try:
        with open(path, "rb") as file:
            text = properties.decode(file.read())
    except OSError as error:
        raise ConfigError(f"cannot read {path} ({error.strerror})") from None
    return {entry.key: entry.value for entry in properties.parse(text, path)}


def _parse_pairs(flag: str, words: list[str]) -> dict[str, str]:
    if not all("=" in word for word in words):
        raise ConfigError(f"{flag} takes KEY=VALUE")
    return dict(word.split("=", 1) for word in words)
