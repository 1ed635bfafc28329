"""The `zoo-cluster` command. A subcommand's module is loaded only when it runs, to keep the others quick."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from . import __version__
from .model.errors import ClusterError, ConfigError
from .model.parsers import boolean
from .model.settings import DEFINITIONS
from .system.registry import Gone

EXIT_CODES = """exit status:
  0    success
  1    the cluster failed or refused, or doctor found a problem
  2    a wrong argument or setting
  3    no such cluster is running
  130  interrupted
`run` exits with the status of its script."""


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="zoo-cluster",
        description="Run Ray inside Spark executors.",
        epilog=EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"zoo_cluster {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, about: str, *, of_a_cluster: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=about, description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=False
        )
        command.set_defaults(module=module)
        if of_a_cluster:
            command.add_argument("-c", "--cluster", metavar="ID", help="the start of its id; needed only among several")
        return command

    _add_settings(add("demo", "demo", "start a cluster, work on every node, stop it, and check that nothing is left"))
    run = add("run", "run", "start a cluster, run a script on it, and exit with the script's status")
    run.add_argument(
        "--restarts",
        type=int,
        metavar="N",
        help="run it again after each change of membership, and after up to N failures",
    )
    run.add_argument(
        "--wait-for-max",
        default="10",
        metavar="TIME",
        help="how long to wait for MAX nodes before a run (default: 10 s)",
    )
    run.add_argument("script", help="a Python file; its plain ray.init() connects to the cluster")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    _add_settings(run)
    _add_settings(add("doctor", "doctor", "check every executor without starting Ray"))
    add("ls", "remote", "list your clusters whose driver is on this host").add_argument(
        "--json", action="store_true", help="print JSON"
    )
    status = add("status", "remote", "show a cluster's nodes and clients", of_a_cluster=True)
    status.add_argument("--json", action="store_true", help="print JSON")
    status.add_argument("-w", "--watch", action="store_true", help="refresh every second")
    events = add("events", "remote", "show what has happened to a cluster", of_a_cluster=True)
    events.add_argument("--json", action="store_true", help="print JSON lines")
    logs = add("logs", "remote", "show a node's output and Ray's log files", of_a_cluster=True)
    logs.add_argument("rank", metavar="RANK", help="a rank, a node's id, or `driver`")
    logs.add_argument("--previous", action="store_true", help="the last words of the rank's last failure")
    for command in (events, logs):
        command.add_argument("-f", "--follow", action="store_true", help="keep printing what is new")
    add("scale", "remote", "change the number of nodes", of_a_cluster=True).add_argument("nodes", metavar="N|MIN:MAX")
    add("stop", "remote", "stop a cluster; its driver lives on", of_a_cluster=True)
    add("sweep", "remote", "remove what your dead clusters left on this host")
    return top


def _add_settings(command: argparse.ArgumentParser) -> None:
    spark = command.add_argument_group("Spark")
    spark.add_argument("--master", metavar="URL", help="default: spark.master, or else local mode")
    spark.add_argument("--conf", action="append", default=[], metavar="KEY=VALUE", help="a Spark property")
    spark.add_argument("--properties-file", metavar="FILE", help="a file of Spark properties")
    group = command.add_argument_group("settings")
    for name, definition in DEFINITIONS.items():
        default, flag = definition["default"], f"--{name.replace('_', '-')}"
        shown = ",".join(default) if isinstance(default, tuple) else default
        about = definition["about"] + ("" if default in (None, {}) else f" Default: {shown}.")
        if definition["parse"] is boolean:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=about)
        elif default == {}:
            group.add_argument(flag, action="append", metavar="KEY=VALUE", help=about)
        else:
            group.add_argument(flag, metavar="VALUE", help=about)


def main(arguments: Sequence[str] | None = None) -> int:
    with suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # logs may not fit the locale
    top = parser()
    options, unknown = top.parse_known_args(arguments)
    if unknown:
        from .model.parsers import suggestion

        flags = [f"--{name.replace('_', '-')}" for name in DEFINITIONS] if hasattr(options, "master") else []
        top.error(f"{options.command} does not take {unknown[0]}.{suggestion(unknown[0].partition('=')[0], flags)}")
    try:
        status = getattr(import_module(f".commands.{options.module}", __package__), options.command)(options)
        sys.stdout.flush()
        return int(status or 0)
    except ClusterError as error:
        print(f"zoo-cluster: {error}", file=sys.stderr)
        return 3 if isinstance(error, Gone) else 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
