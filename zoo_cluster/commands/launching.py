"""From flags to a SparkContext and settings."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import sessions
from ..adapters import spark_app
from ..model import properties
from ..model import settings as model
from ..model.errors import ConfigError, StartupError


def _pairs(flag: str, words: list[str]) -> dict[str, str]:
    if not all("=" in word for word in words):
        raise ConfigError(f"{flag} takes KEY=VALUE")
    return dict(word.split("=", 1) for word in words)


def settings_in(options: Namespace) -> dict[str, Any]:
    """Checked, so that a wrong one is reported before Spark starts."""
    given = {name: value for name in model.DEFINITIONS if (value := getattr(options, name)) is not None}
    given |= {name: _pairs(f"--{name}", words) for name, words in given.items() if isinstance(words, list)}
    model.merge(model.from_arguments(given))
    return given


def _spark_conf(options: Namespace) -> dict[str, str]:
    conf = {"spark.ui.showConsoleProgress": "false"}
    if options.properties_file:
        try:
            with open(options.properties_file, "rb") as file:
                conf |= {entry.key: entry.value for entry in properties.parse(properties.decode(file.read()))}
        except OSError as error:
            raise ConfigError(f"cannot read {options.properties_file} ({error.strerror})") from None
    conf |= _pairs("--conf", options.conf)
    model.from_spark_conf(conf)
    return conf


@contextmanager
def spark(options: Namespace, name: str, default_master: str | None = None) -> Iterator[Any]:
    conf = _spark_conf(options)
    submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    master = options.master or conf.get("spark.master") or (None if submitted else default_master)
    conf = {"spark.app.name": name, **conf, **({"spark.master": master} if master else {})}
    python = os.environ.get("PYSPARK_PYTHON") or conf.get("spark.pyspark.python") or sys.executable
    try:
        context = sessions.create_context(None, conf, python, "WARN")
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"Spark did not start: {' '.join(str(error).splitlines()[:2])}") from None
    try:
        yield context
    finally:
        if not spark_app.is_stopped(context):
            context.stop()
