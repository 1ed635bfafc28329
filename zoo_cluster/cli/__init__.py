"""The `zoo-cluster` command. A subcommand's module is loaded only when it runs, to keep the others quick."""

import argparse
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from .. import __version__
from ..wire import parsers
from ..wire.errors import ClusterError, ClusterGone, ConfigError
from ..wire.settings import DEFINITIONS, Definition
from ..wire.specs import DEFAULT_GROUP

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_WRONG_ARGUMENT = 2
EXIT_NO_CLUSTER = 3
EXIT_INTERRUPTED = 130
EXIT_CODES = """exit status:
  0    success
  1    the cluster failed or refused, or doctor or check found a problem
  2    a wrong argument or setting
  3    no such cluster is running
  130  interrupted
`run` exits with the status of its script."""

Subparsers = Any  # argparse gives their type no public name


def parser() -> ArgumentParser:
    top = ArgumentParser(
        prog="zoo-cluster",
        description="Run Ray inside Spark executors.",
        epilog=EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"zoo_cluster {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_commands_that_start_spark(commands)
    _add_commands_that_watch(commands)
    _add_commands_that_steer(commands)
    _add_commands_that_share(commands)
    return top


def _add_commands_that_start_spark(commands: Subparsers) -> None:
    about = "start a cluster, work on every node, stop it, and check that nothing is left"
    demo = _add_command(commands, "demo", about, module="demo")
    _add_settings(demo)

    about = "start a cluster, run a script on it, and exit with the script's status"
    run = _add_command(commands, "run", about, module="run")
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
    run.add_argument(
        "--stop-timeout",
        default="5",
        metavar="TIME",
        help="how long the script may take to end after SIGTERM (default: 5 s)",
    )
    run.add_argument("script", help="a Python file; its plain ray.init() connects to the cluster")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    _add_settings(run)

    start = _add_command(commands, "start", "start a cluster that outlives this command", module="start")
    start.add_argument("--foreground", action="store_true", help="stay until it ends, as for systemd or spark-submit")
    start.epilog = "It stops after an idle hour, unless auto_stop gives another time, or `none`."
    _add_settings(start)

    doctor = _add_command(commands, "doctor", "check every executor without starting Ray", module="doctor")
    _add_settings(doctor)


def _add_commands_that_watch(commands: Subparsers) -> None:
    ls = _add_command(commands, "ls", "list your clusters whose driver is on this host", module="remote")
    ls.add_argument("--json", action="store_true", help="print JSON")

    status = _add_cluster_command(commands, "status", "show a cluster's nodes and clients")
    status.add_argument("--json", action="store_true", help="print JSON")
    status.add_argument("-w", "--watch", action="store_true", help="refresh every second")

    events = _add_cluster_command(commands, "events", "show what has happened to a cluster")
    events.add_argument("--json", action="store_true", help="print JSON lines")

    logs = _add_cluster_command(commands, "logs", "show a node's log files, or a worker's last output")
    subject = logs.add_mutually_exclusive_group(required=True)
    subject.add_argument("rank", metavar="RANK", nargs="?", help="a rank, a node's id, or `driver`")
    subject.add_argument("--task", help="the worker that ran the task with this name or id")
    subject.add_argument("--actor", help="the worker of the actor with this name, class or id")
    logs.add_argument("--previous", action="store_true", help="the last output before the rank's last failure")

    for command in (events, logs):
        command.add_argument("-f", "--follow", action="store_true", help="keep printing what is new")
        command.add_argument("--log-dir", metavar="DIR", help="read the newest run there, which may have ended")


def _add_commands_that_share(commands: Subparsers) -> None:
    about = "write the file with which others join; whoever has it can run code as you"
    connection_file = _add_command(commands, "connection-file", about, module="remote")
    connection_file.add_argument("file", metavar="FILE")
    _add_cluster_flag(connection_file)
    _add_cluster_command(commands, "env", "print the variables that Ray's own commands need")


def _add_commands_that_steer(commands: Subparsers) -> None:
    scale = _add_cluster_command(commands, "scale", "change the number of nodes")
    scale.add_argument("nodes", metavar="N|MIN:MAX")
    scale.add_argument("--group", default=DEFAULT_GROUP, metavar="NAME", help="the group to change")
    _add_commands_that_steer_nodes(commands)
    _add_cluster_command(commands, "stop", "stop a cluster; a notebook or script that started it lives on")
    _add_command(commands, "sweep", "remove what your dead clusters left on this host", module="remote")


def _add_commands_that_steer_nodes(commands: Subparsers) -> None:
    add = partial(_add_cluster_command, commands)
    add("pause", "restart, launch and remove nothing until `resume`")
    add("resume", "leave PAUSED or PROTECTED, and try the hosts that are set aside")

    replace = add("replace", "give a rank a new node, and wait for it")
    replace.add_argument("rank", type=int, metavar="RANK")
    replace.add_argument("--timeout", default="300", metavar="TIME", help="how long to wait (default: 300 s)")

    isolate = add("isolate", "move the nodes off a host, and start none there")
    readmit = add("readmit", "let nodes start on a host again")
    for command in (isolate, readmit):
        command.add_argument("host", metavar="HOST", help="its name or address")
    for command in (replace, isolate):
        command.add_argument("--force", action="store_true", help="move even the head, which ends all tasks and actors")

    check = add("check", "test each node's CPU, memory, disk and network, and name the slow ones")
    check.add_argument("--json", action="store_true", help="print JSON")


def _add_command(commands: Subparsers, name: str, about: str, *, module: str) -> ArgumentParser:
    """Adds a subcommand, which the function of the same name in `module`.py runs."""
    sentence = f"{about[0].upper()}{about[1:]}."
    command: ArgumentParser = commands.add_parser(name, help=about, description=sentence, allow_abbrev=False)
    command.set_defaults(module=module)
    return command


def _add_cluster_command(commands: Subparsers, name: str, about: str) -> ArgumentParser:
    """Adds a subcommand that acts on one running cluster."""
    command = _add_command(commands, name, about, module="remote")
    _add_cluster_flag(command)
    command.add_argument("--connection-file", metavar="FILE", help="for a cluster of another host or account")
    return command


def _add_cluster_flag(command: ArgumentParser) -> None:
    about = "its name, or the start of its id; needed only among several"
    command.add_argument("-c", "--cluster", metavar="ID", help=about)


def _add_settings(command: ArgumentParser) -> None:
    spark = command.add_argument_group("Spark")
    spark.add_argument("--master", metavar="URL", help="default: spark.master, or else local mode")
    spark.add_argument("--conf", action="append", default=[], metavar="KEY=VALUE", help="a Spark property")
    spark.add_argument("--properties-file", metavar="FILE", help="a file of Spark properties")
    settings = command.add_argument_group("settings")
    for name, definition in DEFINITIONS.items():
        about = _help_of(definition)
        if definition["parse"] is parsers.boolean:
            settings.add_argument(_flag_of(name), action=argparse.BooleanOptionalAction, help=about)
        elif definition["default"] == {}:
            settings.add_argument(_flag_of(name), action="append", metavar="KEY=VALUE", help=about)
        else:
            settings.add_argument(_flag_of(name), metavar="VALUE", help=about)


def _flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _help_of(definition: Definition) -> str:
    default = definition["default"]
    if default in (None, {}, ()):
        return definition["about"]
    if isinstance(default, tuple):
        default = ",".join(default)
    return f"{definition['about']} Default: {default}."


def _parse_arguments(arguments: Sequence[str] | None) -> Namespace:
    """Exits at an unknown flag, and suggests the setting that may be meant."""
    top = parser()
    options, unknown = top.parse_known_args(arguments)
    if unknown:
        takes_settings = hasattr(options, "master")
        flags = [_flag_of(name) for name in DEFINITIONS] if takes_settings else []
        flag, _, _ = unknown[0].partition("=")
        top.error(f"{options.command} does not take {unknown[0]}.{parsers.suggestion(flag, flags)}")
    return options


def _exit_status_of(error: ClusterError) -> int:
    if isinstance(error, ClusterGone):
        return EXIT_NO_CLUSTER
    if isinstance(error, ConfigError):
        return EXIT_WRONG_ARGUMENT
    return EXIT_FAILURE


def main(arguments: Sequence[str] | None = None) -> int:
    with suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # logs may not fit the locale
    options = _parse_arguments(arguments)
    try:
        module = import_module(f".{options.module}", __package__)
        status = getattr(module, options.command.replace("-", "_"))(options)
        sys.stdout.flush()
        return EXIT_SUCCESS if status is None else int(status)
    except ClusterError as error:
        print(f"zoo-cluster: {error}", file=sys.stderr)
        return _exit_status_of(error)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_SUCCESS
