"""Runs commands in sessions of their own, and makes sure that they end with the driver. As in Analytics Zoo."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from .driver import exit_hooks
from .node.linux import command as commands
from .node.linux import procs
from .wire import network
from .wire.errors import ClusterError, ConfigError
from .wire.immutable import immutable

__all__ = ["ProcessInfo", "ProcessMonitor", "pids_from_gpid", "session_execute"]
CLEAN_UP_TIMEOUT_S = 15.0
MAX_ERROR_CHARS = 4000


class ProcessInfo:
    """What a command printed, and the processes that it left. `master_addr` is set on the head alone."""

    def __init__(
        self,
        out: str,
        err: str,
        errorcode: int,
        pgid: int,
        tag: str | None = "default",
        pids: list[int] | None = None,
        node_ip: str | None = None,
    ) -> None:
        self.out = _text(out)
        self.err = _text(err)
        self.errorcode = errorcode
        self.pgid = pgid
        self.tag = tag
        self.pids = pids
        self.node_ip = node_ip
        self.master_addr: str | None = None
        self.host: str | None = None
        self.origin: commands.Origin | None = None  # tells its processes from others with the same numbers

    def __str__(self) -> str:
        facts = {
            "node_ip": self.node_ip,
            "tag": self.tag,
            "pgid": self.pgid,
            "pids": self.pids,
            "errorcode": self.errorcode,
            "master_addr": self.master_addr,
        }
        lines = [", ".join(f"{name}: {value}" for name, value in facts.items() if value is not None)]
        if self.out:
            lines.append(f"out: {self.out}")
        if self.err:
            lines.append(f"err: {self.err}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"ProcessInfo(tag={self.tag!r}, node_ip={self.node_ip!r}, pgid={self.pgid}, errorcode={self.errorcode})"


def _text(output: object) -> str:
    if isinstance(output, bytes):
        output = output.decode(errors="replace")
    return str(output or "").strip()


def pids_from_gpid(gpid: int) -> list[int]:
    """Returns the living members of a process group on this host."""
    from .driver import leak_check  # it needs psutil, which nothing else here does

    return leak_check.pids_in_group(gpid)


def session_execute(
    command: str | Sequence[str],
    env: Mapping[str, str] | None = None,
    tag: str | None = None,
    fail_fast: bool = False,
    timeout: float | None = 120,
) -> ProcessInfo:
    """Runs a shell string or an argument list in a new session, with `env` added to this process's environment.

    It returns when the command exits, whatever that leaves in the background. At the timeout all that it started
    is killed, and `subprocess.TimeoutExpired` is raised. With `fail_fast`, a failure raises `ClusterError`.
    """
    out, err, exit_code, origin = commands.run(command, env, timeout)
    host = os.uname().nodename
    if exit_code and fail_fast:
        commands.kill(origin)  # the caller gets no ProcessInfo to do that with
        last_output = err.strip()[-MAX_ERROR_CHARS:]
        raise ClusterError(f"The command {procs.describe_exit(exit_code)} on {host}: {last_output}")
    ip = network.own_address(os.environ.get("SPARK_LOCAL_IP"), host)
    # Not pids_from_gpid: this runs on executors, which may have been shipped the package without psutil.
    pids = sorted(process.pid for process in procs.scan() if process.group == origin.group and process.running)
    info = ProcessInfo(out, err, exit_code, origin.group, tag or "default", pids, ip)
    info.host = host
    info.origin = origin
    return info


@immutable
class _Command:
    """A command whose processes can be told from all others."""

    info: ProcessInfo
    origin: commands.Origin


class ProcessMonitor:
    """Sorts processes into the master and its slaves, and ends them all when the driver ends."""

    def __init__(
        self, process_infos: Iterable[ProcessInfo], sc: Any, ray_rdd: Any, raycontext: Any, verbose: bool = False
    ) -> None:
        self.sc = sc
        self.ray_rdd = ray_rdd
        self.raycontext = raycontext
        self.verbose = verbose
        self.process_infos = list(process_infos)
        self.master = _only_master(self.process_infos)
        self.slaves = [info for info in self.process_infos if info is not self.master]
        self.pgids = [info.pgid for info in self.process_infos]
        self.node_ips = [info.node_ip for info in self.process_infos]

        # Without a host and a start time, a pgid could be anybody's. So only those with an origin are killed.
        self._to_kill: list[_Command] = []
        self._without_origin: list[ProcessInfo] = []
        for info in self.process_infos:
            origin = getattr(info, "origin", None)
            if origin:
                self._to_kill.append(_Command(info, origin))
            else:
                self._without_origin.append(info)
        if self._to_kill:
            exit_hooks.add(self.clean_fn)
        if verbose:
            self._print_infos()

    def _print_infos(self) -> None:
        print("\n".join(str(info) for info in self.process_infos))

    def print_ray_remote_err_out(self) -> None:
        """Prints what the processes printed. Raises `ClusterError` if one of them failed."""
        failures = [str(info) for info in self.process_infos if info.errorcode]
        if failures:
            raise ClusterError("\n\n".join(["A process failed.", *failures]))
        self._print_infos()

    def clean_fn(self) -> list[str]:
        """Ends the processes on all hosts. Returns, and warns of, the hosts that it did not reach."""
        exit_hooks.remove(self.clean_fn)
        unidentified = self._without_origin
        if self.raycontext is not None:
            self.raycontext.stop()
            unidentified = []  # they were its nodes
        self._without_origin = []
        self._kill_on_this_host()
        if self._to_kill:
            self._kill_on_executors()

        left = [command.info for command in self._to_kill] + unidentified
        hosts = sorted({_host_of(info) for info in left})
        if hosts:
            text = f"Processes may be left on {', '.join(hosts)}, which clean-up did not reach."
            if unidentified:
                text += " Only those from session_execute can be told from other processes."
            warnings.warn(text, stacklevel=2)
        return hosts

    def _kill_on_this_host(self) -> None:
        elsewhere = []
        for command in self._to_kill:
            was_killed = commands.kill(command.origin)
            if not was_killed:
                elsewhere.append(command)
        self._to_kill = elsewhere

    def _kill_on_executors(self) -> None:
        from .driver.spark import app as spark_app

        sc = spark_app.context_of(self.sc)
        if sc is None or spark_app.is_stopped(sc):
            return
        origins = [list(command.origin) for command in self._to_kill]
        outcome = spark_app.run_on_executors(
            spark_app.describe(sc), "kill_commands", origins, about="end processes", timeout=CLEAN_UP_TIMEOUT_S
        )
        killed = {index for indices in outcome.results.values() for index in indices}
        self._to_kill = [command for index, command in enumerate(self._to_kill) if index not in killed]

    @staticmethod
    def register_shutdown_hook(pgid: int | None = None, extra_close_fn: Callable[[], object] | None = None) -> None:
        """When this process ends, calls `extra_close_fn`, then kills the process group `pgid` of this host."""
        if pgid is not None:
            if pgid <= 1 or pgid == os.getpgrp():
                raise ConfigError(f"pgid {pgid} is not a group that this process started.")
            exit_hooks.add(partial(commands.kill, commands.origin_of_group(pgid)))
        if extra_close_fn:
            exit_hooks.add(extra_close_fn)


def _only_master(infos: list[ProcessInfo]) -> ProcessInfo:
    masters = [info for info in infos if info.master_addr]
    if len(masters) != 1:
        raise ConfigError(f"Exactly one ProcessInfo must have a master_addr, and {len(masters)} have.")
    return masters[0]


def _host_of(info: ProcessInfo) -> str:
    """Users may pass objects of their own, which have only the fields of Analytics Zoo."""
    return str(getattr(info, "host", None) or info.node_ip)
