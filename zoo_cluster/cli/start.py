"""`zoo-cluster start`: a cluster that belongs to no script, and runs until it is stopped or idle."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ..driver import names
from ..driver.spark import app as spark_app
from ..owner import OwnedCluster, serving_others
from ..view.text import headline, printable
from ..wire import settings as model
from ..wire.errors import ClusterError, ConfigError
from ..wire.units import format_time
from . import daemon
from .launching import settings_in, spark

DEFAULT_AUTO_STOP = "1h"
OUTPUT_FILE = "driver.log"
OnReady = Callable[[str, str | None], None]  # gets what to tell the user, and the file for later output


def start(options: Namespace) -> int:
    never_stops = options.auto_stop is not None and model.is_unset_word(options.auto_stop)
    if never_stops:
        options.auto_stop = None
    settings = model.from_arguments(settings_in(options))
    if never_stops:
        settings["auto_stop"] = None  # as an argument, None would mean that it is not given
    names.require_free(settings.get("name"))  # before Spark starts
    if options.foreground:
        return _serve(options, settings, lambda message, _log_file: print(message, flush=True))
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        raise ConfigError("spark-submit ends the application when this command returns. Add --foreground.")
    side = daemon.fork()
    if isinstance(side, daemon.Child):
        return side.follow()
    return _serve(options, settings, side.ready)


def _serve(options: Namespace, settings: dict[str, Any], on_ready: OnReady) -> int:
    signal.signal(signal.SIGTERM, _exit_in_order)
    with spark(options, options.name or "zoo-cluster") as context:
        _default_to_auto_stop(context)
        with serving_others(context, settings) as cluster:
            log_file = os.path.join(cluster.log_folder, OUTPUT_FILE) if cluster.log_folder else None
            on_ready(_instructions(cluster), log_file)
            end = cluster.handle.wait_for_end()
            has_lost_spark = spark_app.is_stopped(context)  # nothing in this process has asked for that
    if end.failed or has_lost_spark:
        raise ClusterError(printable(end.reason, keep="\n"))
    print(printable(f"Cluster {cluster.spec.cluster_id} has stopped: {end.reason}"))
    return 0


def _exit_in_order(*_: object) -> None:
    """Stops Spark on the way out, and gives the status that systemd takes for a clean stop."""
    sys.exit(0)


def _default_to_auto_stop(context: Any) -> None:
    """Sets it as a Spark property, which the config file and the flags beat."""
    if "auto_stop" not in model.from_spark_conf(dict(context._conf.getAll())):
        context._conf.set(f"{model.PREFIX}auto_stop", DEFAULT_AUTO_STOP)


def _instructions(cluster: OwnedCluster) -> str:
    settings = cluster.settings
    name = settings.name or cluster.spec.cluster_id
    lines = [
        headline(cluster.snapshot()),
        "",
        f'  Attach on this host:  zoo_cluster.attach("{name}")',
        f"  Attach elsewhere:     zoo-cluster connection-file -c {name} FILE",
        f'  Use Ray\'s commands:   eval "$(zoo-cluster env -c {name})"',
        f"  Stop it:              zoo-cluster stop -c {name}",
    ]
    if cluster.status_url:
        lines.append(f"  Status page:          {cluster.status_url}")
    if settings.auto_stop is not None:
        lines += ["", f"It stops by itself when it has been idle for {format_time(settings.auto_stop)}."]
    return "\n".join(lines)
