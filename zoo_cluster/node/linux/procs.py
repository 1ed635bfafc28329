"""Finds and ends processes, from /proc. A process is known by its pid and start time, because pids are reused.

Any of our processes may use it, also a worker reaper that runs without site-packages. So it imports little, and there
is no psutil. `Proc` is a NamedTuple for that reason, and because one scan makes thousands.
"""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

TICKS = os.sysconf("SC_CLK_TCK")  # per second
PAGE = os.sysconf("SC_PAGE_SIZE")  # in bytes
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
FIRST_KILL_PAUSE_S = 0.002
LONGEST_KILL_PAUSE_S = 0.05
CLEAN_SCANS = 2  # one scan can miss a process that forks and exits meanwhile

# Positions in /proc/PID/stat, counted from the field after the name.
_STATE = 0
_PARENT = 1
_GROUP = 2
_SESSION = 3
_USER_TICKS = 11
_SYSTEM_TICKS = 12
_THREADS = 17
_START = 19
_RSS_PAGES = 21

Identity = tuple[int, int]  # pid and start time


class Proc(NamedTuple):
    """One row of the process table."""

    pid: int
    name: str
    state: str
    parent: int
    group: int
    session: int
    start: int  # in ticks since boot
    cpu: float  # in seconds
    rss: int  # in bytes
    threads: int

    @property
    def running(self) -> bool:
        return self.state not in "ZX" or self.threads > 1  # a leader is a zombie while its other threads run on

    @property
    def identity(self) -> Identity:
        return self.pid, self.start


def read(pid: int, name: str) -> bytes:
    """Returns a file of /proc/PID, or nothing if the process is gone or closed to us."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def has_variable(pid: int, name: str, value: str) -> bool:
    """Returns whether the process was started with this in its environment."""
    return os.fsencode(f"{name}={value}") in read(pid, "environ").split(b"\0")


def look_up(pid: int) -> Proc | None:
    pid_and_name, _, rest = read(pid, "stat").rpartition(b")")  # the name may hold spaces and brackets
    fields = rest.split()
    if len(fields) <= _RSS_PAGES:
        return None
    _, _, name = pid_and_name.partition(b"(")
    return Proc(
        pid=pid,
        name=name.decode(errors="replace"),
        state=fields[_STATE].decode(),
        parent=int(fields[_PARENT]),
        group=int(fields[_GROUP]),
        session=int(fields[_SESSION]),
        start=int(fields[_START]),
        cpu=(int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS])) / TICKS,
        rss=int(fields[_RSS_PAGES]) * PAGE,
        threads=int(fields[_THREADS]),
    )


def identity(pid: int) -> Identity:
    """Returns the pid and its start time, which is -1 if there is no such process."""
    proc = look_up(pid)
    if proc is None:
        return pid, -1
    return proc.identity


def is_alive(pid: int, start: int) -> bool:
    proc = look_up(pid)
    return proc is not None and proc.start == start and proc.running


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def scan(pids: Iterable[int] | None = None) -> list[Proc]:
    """Returns those of the processes that exist, by default of all."""
    if pids is None:
        pids = all_pids()
    return [proc for proc in map(look_up, pids) if proc]


def below(roots: Collection[int], table: Iterable[Proc]) -> list[Proc]:
    """Returns the descendants of the roots, parents first."""
    children: dict[int, list[Proc]] = {}
    for proc in table:
        children.setdefault(proc.parent, []).append(proc)
    found = []
    for root in roots:
        found += children.pop(root, [])
    for proc in found:  # the list grows under the loop
        found += children.pop(proc.pid, [])
    return found


def with_descendants(roots: list[Proc], table: Iterable[Proc]) -> list[Proc]:
    return roots + below([proc.pid for proc in roots], table)


def kill(pid: int, start: int, number: int = signal.SIGKILL) -> None:
    """Sends the signal, if the pid still belongs to the process that started then."""
    try:
        pidfd = os.pidfd_open(pid)  # pins the process between the check and the signal
    except (AttributeError, OSError):
        pidfd = None
    try:
        if identity(pid) != (pid, start):
            return
        with suppress(OSError):
            if pidfd is None:
                os.kill(pid, number)
            else:
                signal.pidfd_send_signal(pidfd, number)
    finally:
        if pidfd is not None:
            os.close(pidfd)


def kill_all(select: Callable[[list[Proc]], list[Proc]], timeout: float = 20) -> list[Proc]:
    """Kills what `select` picks from the process table, until it picks nothing that runs. Returns the survivors."""
    deadline = time.monotonic() + timeout
    pause_s = FIRST_KILL_PAUSE_S
    clean_scans = 0
    while clean_scans < CLEAN_SCANS:
        targets = [proc for proc in select(scan()) if proc.running]
        if time.monotonic() > deadline:
            return targets
        if not targets:
            clean_scans += 1
            continue
        clean_scans = 0
        for proc in targets:
            kill(proc.pid, proc.start)
        time.sleep(pause_s)
        pause_s = min(LONGEST_KILL_PAUSE_S, pause_s * 1.5)
    return []


def kill_descendants(spare: Collection[int] = ()) -> list[Proc]:
    """Kills this process's descendants, and returns the survivors. None of them can escape a subreaper."""
    own_pid = os.getpid()
    return kill_all(lambda table: [proc for proc in below([own_pid], table) if proc.pid not in spare])


def reap() -> dict[int, int]:
    """Collects the children that have ended. Returns their exit codes by pid, negative for a signal."""
    exit_codes = {}
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            exit_codes[pid] = os.waitstatus_to_exitcode(status)
    return exit_codes


def describe_exit(code: int) -> str:
    if code < 0 and -code in set(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


def _prctl(option: int, value: int) -> None:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "prctl failed")


def become_subreaper() -> None:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def signal_on_parent_death(parent: int, number: int = signal.SIGKILL) -> None:
    """Has the kernel signal this process when its parent dies. Exits at once if that has happened already."""
    _prctl(PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)


def host_id() -> str:
    """Returns a text that is equal for two processes only if pids mean the same to both."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        boot_id = file.read().strip()
    pid_namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{os.uname().nodename}/{boot_id}/{pid_namespace}"


def is_earlier_boot(other_host_id: str) -> bool:
    """Returns whether that id is of this host before a reboot, so that none of its processes can be left."""
    own_name, own_boot_id, _ = host_id().rsplit("/", 2)
    match other_host_id.rsplit("/", 2):
        case [name, boot_id, _]:
            return name == own_name and boot_id != own_boot_id
        case _:
            return False


class Tree:
    """The descendants of this process, cheap to refresh on a host with thousands of others."""

    def __init__(self) -> None:
        self._foreign: set[int] = set()

    def refresh(self) -> list[Proc]:
        """Returns the descendants that run."""
        pids = all_pids()
        self._foreign &= pids
        table = scan(pids - self._foreign)
        descendants = below([os.getpid()], table)
        own_pids = {proc.pid for proc in descendants}
        seen_pids = {proc.pid for proc in table} | self._foreign
        for proc in table:
            # A process whose parent vanished during the scan may yet be ours.
            parent_is_known = proc.parent in seen_pids or proc.parent <= 1
            if parent_is_known and proc.pid not in own_pids:
                self._foreign.add(proc.pid)
        return [proc for proc in descendants if proc.running]


def owner(pid: int) -> int | None:
    """Returns the id of the process's user."""
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def proportional_size(proc: Proc) -> int:
    """Returns its memory, with each shared page divided among those that share it. Dearer to read than `rss`."""
    _, found, rest = read(proc.pid, "smaps_rollup").partition(b"\nPss:")
    if not found:
        return proc.rss
    size_kib = int(rest.split(None, 1)[0])
    return size_kib * 1024
