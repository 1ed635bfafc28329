"""Writes a file aside, under a hidden name in its own folder, and stores it only when it is whole and on disk."""

import errno
import fcntl
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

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
