"""Find and end processes. A process is known by its pid and start time, because pids are reused."""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

TICKS = os.sysconf("SC_CLK_TCK")
PAGE = os.sysconf("SC_PAGE_SIZE")
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36


class Proc(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    group: int
    session: int
    start: int
    cpu: float
    rss: int
    threads: int

    @property
    def running(self) -> bool:
        return self.state not in "ZX" or self.threads > 1  # a leader is a zombie while its other threads run on

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.start


def read(pid: int, name: str) -> bytes:
    """A file of /proc/PID, or nothing if the process is gone or closed to us."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def look_up(pid: int) -> Proc | None:
    before, _, after = read(pid, "stat").rpartition(b")")  # the name may hold spaces and brackets
    f = after.split()
    if len(f) < 22:
        return None
    name, cpu = before.partition(b"(")[2].decode(errors="replace"), (int(f[11]) + int(f[12])) / TICKS
    return Proc(
        pid, name, f[0].decode(), int(f[1]), int(f[2]), int(f[3]), int(f[19]), cpu, int(f[21]) * PAGE, int(f[17])
    )


def identity(pid: int) -> tuple[int, int]:
    proc = look_up(pid)
    return pid, proc.start if proc else -1


def is_alive(pid: int, start: int) -> bool:
    proc = look_up(pid)
    return proc is not None and proc.start == start and proc.running


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def scan(pids: Iterable[int] | None = None) -> list[Proc]:
    return [proc for proc in map(look_up, all_pids() if pids is None else pids) if proc]


def below(roots: Collection[int], table: Iterable[Proc]) -> list[Proc]:
    """The descendants of the roots, parents first."""
    children: dict[int, list[Proc]] = {}
    for proc in table:
        children.setdefault(proc.parent, []).append(proc)
    found = [child for root in roots for child in children.pop(root, [])]
    for proc in found:
        found += children.pop(proc.pid, [])
    return found


def kill(pid: int, start: int) -> None:
    """SIGKILL, if the pid still belongs to the process that started then."""
    try:
        handle = os.pidfd_open(pid)  # pins the process between the check and the signal
    except (AttributeError, OSError):
        handle = None
    try:
        if identity(pid)[1] == start:
            with suppress(OSError):
                if handle is None:
                    os.kill(pid, signal.SIGKILL)
                else:
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
    finally:
        if handle is not None:
            os.close(handle)


def kill_all(select: Callable[[list[Proc]], list[Proc]], timeout: float = 20) -> list[Proc]:
    """Kill what `select` picks until it picks nothing that runs. Returns the survivors."""
    deadline, pause, clean = time.monotonic() + timeout, 0.002, 0
    while True:
        targets = [proc for proc in select(scan()) if proc.running]
        clean = 0 if targets else clean + 1
        if clean == 2 or time.monotonic() > deadline:  # one scan can miss a process that forks and exits meanwhile
            return targets
        for proc in targets:
            kill(*proc.identity)
        if targets:
            time.sleep(pause)
            pause = min(0.05, pause * 1.5)


def kill_descendants(spare: Collection[int] = ()) -> list[Proc]:
    """For a subreaper, which no descendant can escape."""
    me = os.getpid()
    return kill_all(lambda table: [proc for proc in below([me], table) if proc.pid not in spare])


def reap() -> dict[int, int]:
    """Collect the children that have ended: pid to exit code, negative for a signal."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def describe_exit(code: int) -> str:
    if code < 0 and -code in set(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


def _prctl(option: int, value: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def become_subreaper() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def signal_on_parent_death(parent: int, number: int = signal.SIGKILL) -> None:
    _prctl(_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)


def host_id() -> str:
    """Equal for two processes only if pids mean the same to both."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{os.uname().nodename}/{file.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"


class Tree:
    """The descendants of this process, cheap to refresh on a host with thousands of others."""

    def __init__(self) -> None:
        self._foreign: set[int] = set()

    def refresh(self) -> list[Proc]:
        pids = all_pids()
        self._foreign &= pids
        table = scan(pids - self._foreign)
        ours = below([os.getpid()], table)
        known, seen = {proc.pid for proc in ours}, {proc.pid for proc in table} | self._foreign
        # A process whose parent vanished during the scan may yet be ours.
        self._foreign |= {p.pid for p in table if p.pid not in known and (p.parent in seen or p.parent <= 1)}
        return [proc for proc in ours if proc.running]


def owner(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def proportional_size(proc: Proc) -> int:
    """Its memory, with each shared page divided among those that share it. Dearer to read than `rss`."""
    _, found, rest = read(proc.pid, "smaps_rollup").partition(b"\nPss:")
    return int(rest.split(None, 1)[0]) * 1024 if found else proc.rss
