"""A node's private folder, the record of who owns it, and the sweep for those whose owners died.

All that a node writes lies in this folder, or behind a link in it, so removing it leaves nothing. The guard and the
agent write their identities into its record. Any later agent, `purge()` or `zoo-cluster sweep` removes a folder whose
owners are all dead, and kills its processes. A folder that cannot be judged is left alone.
"""

import json
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from ...wire.immutable import immutable
from . import procs

FORMAT_VERSION = 1
MARKER = "ZOO_CLUSTER_HOME"  # the variable that tells a node's processes their folder, and a sweep whose they are
OWNER_FILE = "owner.json"
CLUSTER_FILE = "cluster.json"
UNCLAIMED_GRACE_S = 60  # from the making of a folder to the first write of its record
LONGEST_BASE_BYTES = 16  # Ray appends some 75 bytes, and the path of a Unix socket may have 107
_NODE_DIR_NAME = re.compile(r"zoo-[0-9a-f]{10}")
_USABLE_BASE = re.compile(rf"/[\w./-]{{1,{LONGEST_BASE_BYTES}}}", re.ASCII)


def bases() -> list[str]:
    """Returns where node folders may be: short and plain paths only, for Ray's sockets and command lines."""
    candidates = [os.environ.get("TMPDIR", "").rstrip("/"), "/tmp", "/var/tmp", "/dev/shm"]
    return [base for base in dict.fromkeys(candidates) if _USABLE_BASE.fullmatch(base)]


def write_private(path: str, data: bytes) -> None:
    """Replaces a file in one step. Only its owner can read it."""
    partial = f"{path}.new"
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(descriptor, "wb") as file:
        file.write(data)
    os.replace(partial, path)


def read_record(path: str) -> dict[str, Any] | None:
    """Returns None if the record is missing, damaged, or from a release that we cannot judge."""
    with suppress(OSError, ValueError, RecursionError), open(path, encoding="utf-8") as file:
        record = json.load(file)
        if isinstance(record, dict) and record.get("version") == FORMAT_VERSION:
            return record
    return None


def write_record(path: str, record: dict[str, Any]) -> None:
    write_private(path, json.dumps({"version": FORMAT_VERSION, **record}).encode())


@immutable
class Ownership:
    """What a node folder's owner.json says."""

    host: str  # as procs.host_id gives it
    owners: list[procs.Identity]  # the folder is in use while one of these lives
    processes: list[procs.Identity]


class NodeDir:
    """The folder that holds all that a node writes, or links to it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._ownership = Ownership(procs.host_id(), owners=[], processes=[])

    @classmethod
    def create(cls) -> "NodeDir":
        errors = []
        for base in bases():
            node_dir = cls(f"{base}/zoo-{os.urandom(5).hex()}")
            try:
                os.mkdir(node_dir.path, 0o700)
                node_dir.add_owner()
                return node_dir
            except OSError as error:
                node_dir.remove()
                errors.append(f"{base} ({error.strerror})")
        raise OSError(f"no temp folder is writable: {', '.join(errors)}. Point TMPDIR at a short path that is")

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def add_owner(self) -> None:
        """Keeps sweeps away for as long as this process lives."""
        self._ownership.owners.append(procs.identity(os.getpid()))
        self._write_ownership()

    def note_processes(self, identities: list[procs.Identity]) -> None:
        """Records the node's processes, so that a sweep can find even those that cleared their environment."""
        if identities == self._ownership.processes:
            return
        self._ownership = replace(self._ownership, processes=identities)
        with suppress(OSError):  # a full disk is reported elsewhere
            self._write_ownership()

    def make_folder(self, name: str, under: str | None) -> str:
        """Makes a private folder with a short path. Under a user's folder it is a new one, which alone is ours."""
        path = self.file(name)
        if under is None:
            os.mkdir(path, 0o700)
            return path
        under = os.path.abspath(os.path.expanduser(under))
        outer = os.path.join(under, self._outer_name(name))
        inner = os.path.join(outer, name)  # Ray opens its folders to everyone, so it gets one inside ours
        os.symlink(inner, path)  # first, so that a kill between the two leaves no unrecorded folder
        try:
            os.makedirs(under, exist_ok=True)
            os.mkdir(outer, 0o700)
            os.mkdir(inner, 0o700)
        except OSError:
            with suppress(OSError):
                os.rmdir(outer)
            os.unlink(path)
            raise
        return path

    def remove(self) -> None:
        """Removes the folder, and those that `make_folder` made elsewhere."""
        with suppress(OSError):
            links = [entry for entry in os.scandir(self.path) if entry.is_symlink()]
            for link in links:
                outer = os.path.dirname(os.readlink(link.path))
                if os.path.basename(outer) == self._outer_name(link.name):
                    remove_tree(outer)
        remove_tree(self.path)

    def _outer_name(self, name: str) -> str:
        return f"{os.path.basename(self.path)}-{name}"

    def _write_ownership(self) -> None:
        write_record(self.file(OWNER_FILE), asdict(self._ownership))


def remove_tree(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if os.path.islink(path) or not os.path.isdir(path):
        return
    # A task may have left folders that are closed even to us.
    for parent, names, _ in os.walk(path):
        for name in names:
            folder = os.path.join(parent, name)
            if not os.path.islink(folder):
                with suppress(OSError):
                    os.chmod(folder, 0o700)
    shutil.rmtree(path, ignore_errors=True)


def own_node_dirs() -> Iterator[str]:
    """Yields the paths of this user's node folders on this host."""
    for base in bases():
        try:
            names = os.listdir(base)
        except OSError:
            continue
        for name in names:
            path = os.path.join(base, name)
            if _NODE_DIR_NAME.fullmatch(name) and _is_own_folder(path):
                yield path


def _is_own_folder(path: str) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def read_ownership(path: str) -> Ownership | None:
    """Returns who owns the node folder at `path`, or None if it has no record that we can judge."""
    record = read_record(os.path.join(path, OWNER_FILE))
    if record is None:
        return None
    host = record.get("host")
    owners = _parse_identities(record.get("owners"))
    processes = _parse_identities(record.get("processes"))
    if not isinstance(host, str) or owners is None or processes is None:
        return None
    return Ownership(host, owners, processes)


def _parse_identities(pairs: Any) -> list[procs.Identity] | None:
    if not isinstance(pairs, list):
        return None
    identities = []
    for pair in pairs:
        match pair:
            case [int(pid), int(start)]:
                identities.append((pid, start))
            case _:
                return None
    return identities


@immutable
class Swept:
    folders: list[str]
    processes: list[int]


def sweep() -> Swept:
    """Removes what this user's dead nodes left on this host."""
    swept = Swept(folders=[], processes=[])
    this_host = procs.host_id()
    for path in own_node_dirs():
        ownership = read_ownership(path)
        if ownership is None:
            _remove_if_never_claimed(path)
            continue
        if ownership.host == this_host:
            if any(procs.is_alive(*owner) for owner in ownership.owners):
                continue
            swept.processes.extend(_kill_leftovers(path, ownership.processes))
        elif not procs.is_earlier_boot(ownership.host):
            continue
        NodeDir(path).remove()
        swept.folders.append(path)
    return swept


def _remove_if_never_claimed(path: str) -> None:
    with suppress(OSError):
        if time.time() - os.stat(path).st_mtime > UNCLAIMED_GRACE_S:
            os.rmdir(path)  # only if empty: its maker died before the first write


def _kill_leftovers(path: str, recorded: list[procs.Identity]) -> set[int]:
    """Kills the recorded processes, those that carry the folder's marker, and their descendants. Returns their pids."""
    known = set(recorded)
    killed: set[int] = set()

    def select(table: list[procs.Proc]) -> list[procs.Proc]:
        roots = [proc for proc in table if proc.identity in known or procs.has_variable(proc.pid, MARKER, path)]
        found = [proc for proc in procs.with_descendants(roots, table) if proc.pid != os.getpid()]
        known.update(proc.identity for proc in found)
        killed.update(proc.pid for proc in found if proc.running)
        return found

    procs.kill_all(select)
    return killed
