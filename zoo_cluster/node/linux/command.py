"""Runs one command in a session of its own, and finds its processes again later, perhaps from another process.

A user's process or a Spark task runs this, and neither stays as the command's parent. So its processes are known by
three signs: the session, a variable that they inherit, and descent from one of those. The `Origin` travels through
Spark as a plain list, which is why it is a NamedTuple.
"""

import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple

from . import procs

MARKER = "ZOO_CLUSTER_COMMAND"
KEPT_OUTPUT_BYTES = 2**20
MAX_OUTPUT_ON_DISK_BYTES = 16 * KEPT_OUTPUT_BYTES
FIRST_POLL_PAUSE_S = 0.001
LONGEST_POLL_PAUSE_S = 0.02
_STAT_BLOCK_BYTES = 512
_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2


class Origin(NamedTuple):
    """Enough to tell a command's processes from later ones that got the same numbers."""

    host: str
    group: int
    start: int
    end: int  # the last start time among the processes that the command left
    marker: str


class CommandResult(NamedTuple):
    out: str
    err: str
    code: int
    origin: Origin


def run(
    command: str | Sequence[str], env: Mapping[str, str] | None, timeout: float | None, feed: bytes = b""
) -> CommandResult:
    """Waits for the command, with `feed` as its input. A timeout or an interrupt kills all that it started."""
    marker = _new_marker()
    # Files, not pipes: a background child can write on after we have gone, and no SIGPIPE kills it.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr, tempfile.TemporaryFile() as stdin:
        stdin.write(feed)
        stdin.seek(0)
        child = subprocess.Popen(
            command,
            shell=isinstance(command, str),
            env={**os.environ, **(env or {}), MARKER: marker},
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=_subreaper_hook(),
        )
        _, start = procs.identity(child.pid)
        origin = Origin(procs.host_id(), group=child.pid, start=start, end=start, marker=marker)
        try:
            _wait(child, timeout, stdout, stderr)
        except BaseException:
            kill(origin)
            child.wait()
            raise
        last_start = max((proc.start for proc in procs.scan() if proc.session == child.pid), default=start)
        return CommandResult(_tail(stdout), _tail(stderr), child.returncode, origin._replace(end=last_start))


def _wait(child: "subprocess.Popen[bytes]", timeout_s: float | None, stdout: IO[bytes], stderr: IO[bytes]) -> None:
    if timeout_s is None:
        timeout_s = math.inf
    deadline = time.monotonic() + timeout_s
    pause_s = FIRST_POLL_PAUSE_S
    while child.poll() is None:
        if time.monotonic() > deadline:
            raise subprocess.TimeoutExpired(child.args, timeout_s, _tail(stdout), _tail(stderr))
        pause_s = min(LONGEST_POLL_PAUSE_S, pause_s * 1.5)
        time.sleep(pause_s)
        _drop_old_output(stdout)
        _drop_old_output(stderr)


def _new_marker() -> str:
    return os.urandom(8).hex()


def _subreaper_hook() -> Callable[[], object]:
    """Returns what makes the command a subreaper: while it runs, even a daemon that it starts stays its descendant."""
    import ctypes

    prctl = ctypes.CDLL(None).prctl  # looked up here, because the loader's lock may be held at the fork
    return lambda: prctl(procs.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _tail(file: IO[bytes]) -> str:
    cut_bytes = max(0, os.fstat(file.fileno()).st_size - KEPT_OUTPUT_BYTES)
    text = os.pread(file.fileno(), KEPT_OUTPUT_BYTES, cut_bytes).decode(errors="replace")
    if cut_bytes:
        return f"[the first {cut_bytes} bytes are cut]\n{text}"
    return text


def _drop_old_output(file: IO[bytes]) -> None:
    """Punches out what will not be returned, so that endless output cannot fill the disk."""
    status = os.fstat(file.fileno())
    if status.st_blocks * _STAT_BLOCK_BYTES <= MAX_OUTPUT_ON_DISK_BYTES:
        return
    import ctypes

    mode = _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE
    hole_bytes = status.st_size - KEPT_OUTPUT_BYTES
    ctypes.CDLL(None).fallocate(file.fileno(), mode, ctypes.c_int64(0), ctypes.c_int64(hole_bytes))


def kill(origin: Origin) -> bool:
    """Ends all that the command started. Returns False if this is not the host where it ran."""
    if origin.host != procs.host_id():
        return False
    known: set[procs.Identity] = set()

    def is_marked(proc: procs.Proc) -> bool:
        return proc.identity in known or procs.has_variable(proc.pid, MARKER, origin.marker)

    def select(table: list[procs.Proc]) -> list[procs.Proc]:
        candidates = [proc for proc in table if proc.start >= origin.start and proc.pid != os.getpid()]
        roots = [proc for proc in candidates if is_marked(proc)]
        group = [proc for proc in candidates if origin.group in (proc.session, proc.group)]
        # The kernel reuses the number only once the group is empty, so one proven member vouches for all.
        if any(proc.start <= origin.end or proc in roots for proc in group):
            roots += group
        found = procs.with_descendants(roots, table)
        known.update(proc.identity for proc in found)
        return found

    procs.kill_all(select)
    return True


def origin_of_group(group: int) -> Origin:
    """Describes a process group as it is on this host now."""
    starts = [proc.start for proc in procs.scan() if proc.group == group]
    return Origin(
        procs.host_id(), group, start=min(starts, default=-1), end=max(starts, default=-1), marker=_new_marker()
    )
