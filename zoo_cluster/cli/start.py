"""`zoo-cluster start`: a cluster that belongs to no script, and runs until it is stopped or idle.

The command forks a daemon, which becomes the cluster's owner. It shows the daemon's output until the cluster is ready,
so that a failed start fails the command.
"""

import os
import select
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..driver import discovery
from ..driver.spark import app as spark_app
from ..node.linux import procs
from ..owner import OwnedCluster, serving_others
from ..view import links
from ..view.text import headline, printable
from ..wire import settings as model
from ..wire.errors import ClusterError, ConfigError
from ..wire.units import format_time
from .launching import settings_in, spark

DEFAULT_AUTO_STOP = "1h"
OUTPUT_FILE = "driver.log"
OnReady = Callable[[str, str | None], None]  # gets what to tell the user, and the file for later output
CHUNK_BYTES = 2**16
LAST_OUTPUT_TIMEOUT_S = 30.0
MAX_LOG_BYTES = 32 * 2**20
_SIGNAL_STATUS_BASE = 128  # a shell reports death by signal N as 128 + N


def start(options: Namespace) -> int:
    never_stops = options.auto_stop is not None and model.is_unset_word(options.auto_stop)
    if never_stops:
        options.auto_stop = None
    settings = model.from_arguments(settings_in(options))
    if never_stops:
        settings["auto_stop"] = None  # as an argument, None would mean that it is not given
    discovery.require_free(settings.get("name"))  # before Spark starts
    if options.foreground:
        return _serve(options, settings, lambda message, _log_file: print(message, flush=True))
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        raise ConfigError("spark-submit ends the application when this command returns. Add --foreground.")
    side = fork()
    if isinstance(side, Child):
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
        if advice := links.tunnel_advice([cluster.status_url]):
            lines.append(f"                        {advice}")
    if settings.auto_stop is not None:
        lines += ["", f"It stops by itself when it has been idle for {format_time(settings.auto_stop)}."]
    return "\n".join(lines)


class Daemon:
    """The forked side. Until `ready`, its output goes to the command, and it gets SIGTERM if that ends."""

    def __init__(self, command_pid: int, output: int, ready: int) -> None:
        self._command_pid = command_pid
        self._output = output
        self._ready = ready

    def ready(self, message: str, log_file: str | None) -> None:
        """Lets the command print `message` and exit. Later output goes to `log_file`, or nowhere."""
        procs.signal_on_parent_death(self._command_pid, 0)
        with open(self._ready, "wb") as pipe:
            pipe.write(message.encode())
        # The JVM has the pipe too, and cannot be given another.
        threading.Thread(target=self._keep_output, args=[log_file], name="zoo_cluster-output", daemon=True).start()

    def _keep_output(self, log_file: str | None) -> None:
        while chunk := os.read(self._output, CHUNK_BYTES):
            if log_file:
                with suppress(OSError):  # a full disk must not block those who write
                    _append(log_file, chunk)


class Child:
    """The command's side."""

    def __init__(self, pid: int, output: int, ready: int) -> None:
        self._pid = pid
        self._output = output
        self._ready = ready

    def follow(self) -> int:
        """Shows the daemon's output until it is ready, or it and its children have ended. Returns an exit status."""
        try:
            message = self._await_message()
        except BaseException:
            os.kill(self._pid, signal.SIGTERM)
            self._await_end()
            raise
        if not message:
            return self._await_end()
        print(message)
        return 0

    def _await_message(self) -> str:
        while self._ready not in select.select([self._output, self._ready], [], [])[0]:
            self._relay()
        with open(self._ready, "rb", closefd=False) as pipe:
            return pipe.read().decode()

    def _await_end(self) -> int:
        """The output ends when the last process that has it is gone, which is the JVM."""
        deadline = time.monotonic() + LAST_OUTPUT_TIMEOUT_S
        while select.select([self._output], [], [], max(0, deadline - time.monotonic()))[0]:
            if not self._relay():
                break
        else:
            os.kill(self._pid, signal.SIGKILL)
        _, wait_status = os.waitpid(self._pid, 0)
        exit_code = os.waitstatus_to_exitcode(wait_status)
        if exit_code < 0:
            return _SIGNAL_STATUS_BASE - exit_code
        return exit_code or 1  # it never was ready

    def _relay(self) -> bool:
        chunk = os.read(self._output, CHUNK_BYTES)
        sys.stderr.buffer.write(chunk)
        sys.stderr.flush()
        return bool(chunk)


def fork() -> Daemon | Child:
    """Returns in both processes. Call it before there are threads."""
    command_pid = os.getpid()
    output_reader, output_writer = os.pipe()
    ready_reader, ready_writer = os.pipe()
    sys.stdout.flush()
    sys.stderr.flush()
    pid = os.fork()
    if pid:
        os.close(output_writer)
        os.close(ready_writer)
        return Child(pid, output_reader, ready_reader)
    os.setsid()
    procs.signal_on_parent_death(command_pid, signal.SIGTERM)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output_writer, 1)
    os.dup2(output_writer, 2)
    _close_all_but({0, 1, 2, output_reader, ready_writer})
    return Daemon(command_pid, output_reader, ready_writer)


def _close_all_but(kept: set[int]) -> None:
    """An inherited pipe or lock would keep the caller's shell, or its ssh, waiting."""
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - kept:
        with suppress(OSError):
            os.close(descriptor)


def _append(path: str, chunk: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
        file.write(chunk)
        is_full = file.tell() > MAX_LOG_BYTES
    if is_full:
        os.replace(path, f"{path}.1")
