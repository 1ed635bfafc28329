"""Files as their own host sees them: in their server, or on a node that shares them.

Every path that a node names is checked against the grants here. A file is written aside, under a hidden name in its
own folder, and gets its name only when it is whole and on disk. So a lost node leaves no half of a checkpoint.
"""

import errno
import fcntl
import io
import os
import shutil
import socket
import stat
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..wire.messages.storage import (
    Copy,
    CreateDir,
    DeleteDir,
    DeleteFile,
    EmptyDir,
    FileEntry,
    ListDir,
    Located,
    Move,
    Operation,
    Stat,
)
from . import disks
from .grants import Grants

COPY_BYTES = 4 * 2**20
HIDDEN_PREFIX = ".zoo_cluster-"  # Ray Data, PyArrow and Spark skip a name that starts with a dot
ABANDONED_AFTER_S = 24 * 3600
WRITEBACK_BYTES = 8 * 2**20
ROOM_CHECK_BYTES = 2**20
MAX_RESERVE_BYTES = 2**30
RESERVE_SHARE = 0.05
_appending = threading.Lock()  # for file systems without `flock`


class StagedFile:
    """A new version of the file at `path`, or an addition to it, which nobody sees before `commit`.

    Any error discards it. It leaves a reserve on the disk, which Spark and Ray on that host need to live.
    """

    def __init__(self, path: str, append: bool = False) -> None:
        self._path = os.path.realpath(path)  # `open()` writes through a link, and does not replace it
        self._append = append
        self._staged_path = hidden_path(os.path.dirname(self._path))
        self._unflushed_bytes = 0
        self._bytes_with_room = 0
        with explaining_full_disk(path):
            self._file = open(self._staged_path, "xb+")

    def write(self, data: bytes | memoryview) -> None:
        with self._discarding_on_error():
            if len(data) > self._bytes_with_room:
                self._bytes_with_room = min(self._require_room(len(data)), max(len(data), ROOM_CHECK_BYTES))
            self._bytes_with_room -= len(data)
            self._unflushed_bytes += self._file.write(data)
            if self._unflushed_bytes >= WRITEBACK_BYTES:
                # The disk starts now instead of at the commit, and the file does not fill the driver's page cache.
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._unflushed_bytes = 0

    def sync(self) -> None:
        """Returns when all that was written is on disk. NFS reports a full quota only then."""
        with self._discarding_on_error():
            self._file.flush()
            os.fsync(self._file.fileno())

    def commit(self) -> None:
        if self._append:
            with self._discarding_on_error():
                self._add_to_file()
            self.discard()
            return
        self.sync()
        with self._discarding_on_error():
            self._file.close()
            os.replace(self._staged_path, self._path)

    def discard(self) -> None:
        """Does nothing after a commit."""
        with suppress(OSError):  # closing flushes, which fails on a full disk
            self._file.close()
        with suppress(FileNotFoundError):
            os.unlink(self._staged_path)

    def _add_to_file(self) -> None:
        """Adds all of this stream in one piece, or none of it."""
        self._require_room(self._file.tell())
        self._file.seek(0)
        with _appending, open(self._path, "ab", buffering=0) as target:
            with suppress(OSError):
                fcntl.flock(target, fcntl.LOCK_EX)
            size_before = os.fstat(target.fileno()).st_size
            try:
                with open(target.fileno(), "ab", closefd=False) as buffered:  # a raw file may write only a part
                    shutil.copyfileobj(self._file, buffered, WRITEBACK_BYTES)
                os.fsync(target.fileno())
            except OSError:
                target.truncate(size_before)
                raise

    def _require_room(self, size: int) -> int:
        """Returns how many bytes may still be written."""
        disk = os.fstatvfs(self._file.fileno())
        if not disk.f_blocks:  # a mounted bucket has no size
            return max(size, ROOM_CHECK_BYTES)
        reserve = min(MAX_RESERVE_BYTES, int(RESERVE_SHARE * disk.f_blocks * disk.f_frsize))
        room = disk.f_bavail * disk.f_frsize - reserve
        if size > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return room

    @contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            with explaining_full_disk(self._path):
                yield
        except BaseException:
            self.discard()
            raise


class Folder:
    """Carries out operations on absolute paths. With `grants`, it refuses all others with PermissionError."""

    def __init__(self, grants: Grants | None) -> None:
        self._grants = grants

    def prepare(self, path: str) -> None:
        """Makes a folder, and proves that it can be written to."""
        self.run(CreateDir(path, recursive=True))
        StagedFile(os.path.join(path, "probe")).discard()
        self.run(ListDir(path, recursive=False))  # for what killed processes have left

    def run(self, operation: Operation) -> list[FileEntry]:
        match operation:
            case Stat(paths):
                return list(self._stat(paths))
            case ListDir(path, recursive):
                return list(self._list(path, recursive))
            case CreateDir(path, recursive):
                self._create_dir(self._confine(path), recursive)
            case DeleteDir(path):
                shutil.rmtree(self._confine_removal(path))
            case EmptyDir(path):
                self._empty_dir(self._confine(path))
            case DeleteFile(path):
                os.unlink(self._confine(path))
            case Move(source, target):
                os.replace(self._confine_removal(source), self._confine_removal(target))
            case Copy(source, target):
                self._copy(source, target)
        return []

    def open_reader(self, path: str) -> io.FileIO:
        return io.FileIO(self._confine(path, writable=False))

    def open_writer(self, path: str, append: bool) -> StagedFile:
        return StagedFile(self._confine_new_file(path), append)

    @contextmanager
    def locating(self, path: str, writable: bool) -> Iterator[Located]:
        """Gives the grant that covers the path, with a witness that stays until the block ends."""
        assert self._grants is not None
        root = self._grants.root_of(self._confine(path, writable), writable)
        assert root is not None
        is_dir = os.path.isdir(root)
        with ExitStack() as undo:
            probe = _make_probe(root, undo) if writable and is_dir else None
            witness = None
            with suppress(FileNotFoundError, NotADirectoryError):
                witness = disks.stamp_of(probe or _first_file(root))
            yield Located(root, is_dir, witness, is_probe=probe is not None)

    def _confine(self, path: str, writable: bool = True) -> str:
        """Returns the path without `..`, if it may be used so."""
        if "\0" in path:
            raise OSError(errno.EINVAL, "A path cannot hold a null byte", path)
        normal = os.path.normpath(path)
        if self._grants is not None:
            self._grants.check(normal, writable)
        return normal

    def _confine_removal(self, path: str) -> str:
        path = self._confine(path)
        if self._grants is not None and self._grants.is_storage_folder(path):
            raise PermissionError(errno.EACCES, "The storage folder itself cannot be moved or deleted", path)
        return path

    def _confine_new_file(self, path: str) -> str:
        """Raises now what would otherwise show only at the commit."""
        path = self._confine(path)
        if os.path.isdir(path):
            raise IsADirectoryError(errno.EISDIR, "This is a folder, not a file", path)
        if not os.path.isdir(os.path.dirname(path)):
            raise FileNotFoundError(errno.ENOENT, "The folder for this file does not exist", path)
        return path

    def _stat(self, paths: list[str]) -> Iterator[FileEntry]:
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                yield entry_of(path, os.stat(self._confine(path, writable=False)))

    def _list(self, path: str, recursive: bool) -> Iterator[FileEntry]:
        for name in sorted(os.listdir(self._confine(path, writable=False))):
            child = os.path.join(path, name)
            if name.startswith(HIDDEN_PREFIX):
                if self._allows(child, writable=True):
                    remove_if_abandoned(child)
                continue
            # Left out: links that lead out of the grants, in a circle or nowhere, and what is deleted meanwhile.
            is_link = os.path.islink(child)
            if is_link and not (os.path.exists(child) and self._allows(child, writable=False)):
                continue
            with suppress(FileNotFoundError):
                entry = entry_of(child, os.stat(child))
                yield entry
                if recursive and entry.is_dir and not (is_link and disks.is_within(path, child)):
                    yield from self._list(child, recursive)

    def _allows(self, path: str, writable: bool) -> bool:
        return self._grants is None or self._grants.root_of(os.path.normpath(path), writable) is not None

    def _create_dir(self, path: str, recursive: bool) -> None:
        if not recursive and not os.path.isdir(os.path.dirname(path)):
            raise FileNotFoundError(errno.ENOENT, "The parent of this folder does not exist", path)
        with explaining_full_disk(path):
            os.makedirs(path, exist_ok=True)

    def _empty_dir(self, path: str) -> None:
        for child in list(os.scandir(path)):
            if child.name.startswith(HIDDEN_PREFIX):
                continue
            if child.is_dir(follow_symlinks=False):
                shutil.rmtree(child.path)
            else:
                os.unlink(child.path)

    def _copy(self, source: str, target: str) -> None:
        with self.open_reader(source) as reader:
            staged = self.open_writer(target, append=False)
            try:
                while chunk := reader.read(COPY_BYTES):
                    staged.write(chunk)
                staged.commit()
            finally:
                staged.discard()


def entry_of(path: str, status: os.stat_result) -> FileEntry:
    return FileEntry(path, stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime_ns)


def _make_probe(folder: str, undo: ExitStack) -> str | None:
    path = hidden_path(folder)
    try:
        open(path, "x").close()
    except OSError:  # the folder is full or read-only, which the write itself will say
        return None
    undo.callback(_remove_probe, path)
    return path


def _remove_probe(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _first_file(root: str) -> str:
    """A mounted bucket makes up the times of a folder, and keeps those of a file. Without any file it is the root."""
    for folder, _, names in os.walk(root):
        for name in names:
            path = os.path.join(folder, name)
            if not name.startswith(HIDDEN_PREFIX) and not os.path.islink(path):
                return path
    return root


def hidden_path(folder: str) -> str:
    return os.path.join(folder, HIDDEN_PREFIX + uuid.uuid4().hex)


@contextmanager
def explaining_full_disk(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = (
            f"The disk or quota of this folder on {socket.gethostname()} is full, or nearly. "
            "Write to a URI such as s3://... or hdfs://..., free some space, "
            "or keep fewer checkpoints with CheckpointConfig(num_to_keep=...). Not written"
        )
        raise OSError(error.errno, reason, path) from None


def remove_if_abandoned(path: str) -> None:
    """Removes a hidden file that a killed process left. A newer one may be another's, and still grow."""
    with suppress(OSError):
        if time.time() - os.stat(path).st_mtime > ABANDONED_AFTER_S:
            remove = shutil.rmtree if os.path.isdir(path) else os.unlink  # 0.1.0 kept them in a folder
            remove(path)
