"""Run commands in sessions of their own, and make sure that they end with the driver. As in Analytics Zoo."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from .model.errors import ClusterError, ConfigError
from .system import command as commands
from .system import exit_hooks, network, procs

__all__ = ["ProcessInfo", "ProcessMonitor", "pids_from_gpid", "session_execute"]
CLEAN_UP = 15.0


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
        self.out, self.err, self.errorcode, self.pgid = _text(out), _text(err), errorcode, pgid
        self.tag, self.pids, self.node_ip = tag, pids, node_ip
        self.master_addr: str | None = None
        self.host: str | None = None
        self.origin: commands.Origin | None = None  # tells its processes from others with the same numbers

    def __str__(self) -> str:
        facts = {name: getattr(self, name) for name in ("node_ip", "tag", "pgid", "pids", "errorcode", "master_addr")}
        lines = [", ".join(f"{name}: {value}" for name, value in facts.items() if value is not None)]
        return "\n".join(lines + [f"{name}: {text}" for name, text in (("out", self.out), ("err", self.err)) if text])

    def __repr__(self) -> str:
        return f"ProcessInfo(tag={self.tag!r}, node_ip={self.node_ip!r}, pgid={self.pgid}, errorcode={self.errorcode})"


def _text(output: object) -> str:
    return (output.decode(errors="replace") if isinstance(output, bytes) else str(output or "")).strip()


def pids_from_gpid(gpid: int) -> list[int]:
    """The living members of a process group on this host."""
    return sorted(proc.pid for proc in procs.scan() if proc.group == gpid and proc.running)


def session_execute(
    command: str | Sequence[str],
    env: Mapping[str, str] | None = None,
    tag: str | None = None,
    fail_fast: bool = False,
    timeout: float | None = 120,
) -> ProcessInfo:
    """Run a shell string or an argument list in a new session, with `env` added to this process's environment.

    It returns when the command exits, whatever that leaves in the background. At the timeout all that it started
    is killed, and `subprocess.TimeoutExpired` is raised. With `fail_fast`, a failure raises `ClusterError`.
    """
    out, err, code, origin = commands.run(command, env, timeout)
    if code and fail_fast:
        commands.kill(origin)  # the caller gets no ProcessInfo to do that with
        raise ClusterError(f"The command {procs.describe_exit(code)} on {os.uname().nodename}: {err.strip()[-4000:]}")
    ip = network.own_address(os.environ.get("SPARK_LOCAL_IP"), os.uname().nodename)
    info = ProcessInfo(out, err, code, origin.group, tag or "default", pids_from_gpid(origin.group), ip)
    info.host, info.origin = os.uname().nodename, origin
    return info


class ProcessMonitor:
    """Sorts processes into the master and its slaves, and ends them all when the driver ends."""

    def __init__(
        self, process_infos: Iterable[ProcessInfo], sc: Any, ray_rdd: Any, raycontext: Any, verbose: bool = False
    ) -> None:
        self.sc, self.ray_rdd, self.raycontext, self.verbose = sc, ray_rdd, raycontext, verbose
        self._sort(list(process_infos))
        self._pending = [info for info in self.process_infos if getattr(info, "origin", None)]
        self._unknown = [info for info in self.process_infos if info not in self._pending]
        if self._pending:
            exit_hooks.add(self.clean_fn)
        if verbose:
            print("\n".join(map(str, self.process_infos)))

    def _sort(self, infos: list[ProcessInfo]) -> None:
        masters = [info for info in infos if info.master_addr]
        if len(masters) != 1:
            raise ConfigError(f"Exactly one ProcessInfo must have a master_addr, and {len(masters)} have.")
        self.process_infos, self.master = infos, masters[0]
        self.slaves = [info for info in infos if info is not self.master]
        self.pgids, self.node_ips = [info.pgid for info in infos], [info.node_ip for info in infos]

    def print_ray_remote_err_out(self) -> None:
        """Print what the processes printed. Raises `ClusterError` if one of them failed."""
        if failed := [str(info) for info in self.process_infos if info.errorcode]:
            raise ClusterError("\n\n".join(["A process failed.", *failed]))
        print("\n".join(map(str, self.process_infos)))

    def clean_fn(self) -> list[str]:
        """End the processes on all hosts. Returns, and warns of, the hosts that it did not reach."""
        exit_hooks.remove(self.clean_fn)
        if self.raycontext is not None:
            self.raycontext.stop()
        # Without a host and a start time, a pgid could be anybody's.
        unsafe, self._unknown = self._unknown if self.raycontext is None else [], []
        self._pending = [info for info in self._pending if info.origin and not commands.kill(info.origin)]
        if self._pending:
            self._clean_on_executors()
        if hosts := sorted({str(getattr(info, "host", None) or info.node_ip) for info in self._pending + unsafe}):
            why = " Only those from session_execute can be told from other processes." if unsafe else ""
            warnings.warn(
                f"Processes may be left on {', '.join(hosts)}, which clean-up did not reach.{why}", stacklevel=2
            )
        return hosts

    def _clean_on_executors(self) -> None:
        from .adapters import spark_app
        from .driver import errands

        context = spark_app.context_of(self.sc)
        if context is not None and not spark_app.is_stopped(context):
            origins = [list(info.origin or ()) for info in self._pending]
            app = spark_app.SparkApp(context)
            results = errands.run(app, "kill_commands", origins, about="end processes", timeout=CLEAN_UP)[0]
            ended = {index for indices in results.values() for index in indices}
            self._pending = [info for index, info in enumerate(self._pending) if index not in ended]

    @staticmethod
    def register_shutdown_hook(pgid: int | None = None, extra_close_fn: Callable[[], object] | None = None) -> None:
        """When this process ends, call `extra_close_fn`, then kill the process group `pgid` of this host."""
        if pgid is not None:
            if pgid <= 1 or pgid == os.getpgrp():
                raise ConfigError(f"pgid {pgid} is not a group that this process started.")
            exit_hooks.add(partial(commands.kill, commands.origin_of_group(pgid)))
        if extra_close_fn:
            exit_hooks.add(extra_close_fn)
