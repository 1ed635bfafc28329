"""Run one command in a session of its own, and find its processes again later."""

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from . import procs

MARKER = "ZOO_CLUSTER_COMMAND"
KEPT_OUTPUT = 2**20


class Origin(NamedTuple):
    """Enough to tell a command's processes from later ones that got the same numbers."""

    host: str
    group: int
    start: int
    end: int  # the last start time among the processes that the command left
    marker: str


class Outcome(NamedTuple):
    out: str
    err: str
    code: int
    origin: Origin


def run(
    command: str | Sequence[str], env: Mapping[str, str] | None, timeout: float | None, feed: bytes = b""
) -> Outcome:
    # Files, not pipes: a background child can write on after we have gone, and no SIGPIPE kills it.
    marker = os.urandom(8).hex()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err, tempfile.TemporaryFile() as given:
        given.write(feed)
        given.seek(0)
        child = subprocess.Popen(
            command,
            shell=isinstance(command, str),
            env={**os.environ, **(env or {}), MARKER: marker},
            stdin=given,
            stdout=out,
            stderr=err,
            start_new_session=True,
            preexec_fn=_hold_orphans(),
        )
        start = procs.identity(child.pid)[1]
        origin = Origin(procs.host_id(), child.pid, start, start, marker)
        deadline, pause = float("inf") if timeout is None else time.monotonic() + timeout, 0.001
        try:
            while child.poll() is None:
                if time.monotonic() > deadline:
                    raise subprocess.TimeoutExpired(command, timeout or 0, _tail(out), _tail(err))
                time.sleep(pause := min(0.02, pause * 1.5))
                _drop_old_output(out)
                _drop_old_output(err)
        except BaseException:
            kill(origin)
            child.wait()
            raise
        last = max((proc.start for proc in procs.scan() if proc.session == child.pid), default=start)
        return Outcome(_tail(out), _tail(err), child.returncode, origin._replace(end=last))


def _hold_orphans():  # type: ignore[no-untyped-def]
    """While the command runs, even a daemon that it starts stays its descendant."""
    import ctypes

    prctl = ctypes.CDLL(None).prctl  # looked up here, because the loader's lock may be held at the fork
    return lambda: prctl(36, 1, 0, 0, 0)


def _tail(file: IO[bytes]) -> str:
    size = os.fstat(file.fileno()).st_size
    text = os.pread(file.fileno(), KEPT_OUTPUT, max(0, size - KEPT_OUTPUT)).decode(errors="replace")
    return text if size <= KEPT_OUTPUT else f"[the first {size - KEPT_OUTPUT} bytes are cut]\n{text}"


def _drop_old_output(file: IO[bytes]) -> None:
    """Punch out what will not be returned, so that endless output cannot fill the disk."""
    found = os.fstat(file.fileno())
    if found.st_blocks * 512 > 16 * KEPT_OUTPUT:
        import ctypes

        ctypes.CDLL(None).fallocate(file.fileno(), 3, ctypes.c_int64(0), ctypes.c_int64(found.st_size - KEPT_OUTPUT))


def kill(origin: Origin) -> bool:
    """End all that the command started. False if this is not the host where it ran."""
    if origin.host != procs.host_id():
        return False
    marker = f"{MARKER}={origin.marker}".encode()
    known: set[tuple[int, int]] = set()

    def select(table: list[procs.Proc]) -> list[procs.Proc]:
        later = [p for p in table if p.start >= origin.start and p.pid != os.getpid()]
        roots = [p for p in later if p.identity in known or marker in procs.read(p.pid, "environ").split(b"\0")]
        group = [p for p in later if origin.group in (p.session, p.group)]
        # The kernel reuses the number only once the group is empty, so one proven member vouches for all.
        if any(p.start <= origin.end or p in roots for p in group):
            roots += group
        found = roots + procs.below([p.pid for p in roots], table)
        known.update(p.identity for p in found)
        return found

    procs.kill_all(select)
    return True


def origin_of_group(group: int) -> Origin:
    """For a process group that exists on this host now."""
    starts = [proc.start for proc in procs.scan() if proc.group == group] or [-1]
    return Origin(procs.host_id(), group, min(starts), max(starts), os.urandom(8).hex())
