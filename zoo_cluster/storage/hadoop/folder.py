"""Files and folders under one root, with the calls of a `Folder`. Every error is Python's own, and names the URI.

A file is written under a hidden name in its own folder, and gets its name when it is whole. In S3 it is an upload that
shows only once it is complete. The gateway discards either when the writer's connection ends without a commit.
"""

import errno
import posixpath
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from ...wire.messages.storage import (
    Copy,
    CreateDir,
    DeleteDir,
    DeleteFile,
    EmptyDir,
    FileEntry,
    ListDir,
    Move,
    Operation,
    Stat,
)
from ..folder import ABANDONED_AFTER_S, COPY_BYTES, HIDDEN_PREFIX, hidden_path
from ..remote import GATHER_BYTES, SeekableReader
from . import routes
from .gateway import NO_CREDENTIALS, Session

_WORDS_PER_ENTRY = 4
_MAX_FRAME_BYTES = 2**30


class HadoopFolder:
    """It keeps no state, so any thread may use it. Paths are absolute."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._scheme, _, self._authority = root.partition("://")

    def has_connector(self) -> bool:
        try:  # without a root, the driver gets no token for it
            session, _ = routes.attempt("", lambda session: session.call("connector", self._scheme))
        except OSError as error:
            if error.errno == errno.EPROTONOSUPPORT:
                return False
            raise
        session.close()
        return True

    def glob(self, pattern: str) -> list[str]:
        return [entry.path for entry in _entries(self._call("glob", pattern))]

    def run(self, operation: Operation) -> list[FileEntry]:
        match operation:
            case Stat(paths):
                return [entry for path in paths if (entry := self._find(path))]
            case ListDir(path, recursive):
                self._require(path, is_dir=True)
                return list(self._list(path, recursive))
            case CreateDir(path, recursive):
                if not recursive:
                    self._require(posixpath.dirname(path), is_dir=True)
                self._call("mkdirs", path)
            case DeleteDir(path):
                self._require(path, is_dir=True)
                self._call("delete", path, "recursive")
            case EmptyDir(path):
                self._require(path, is_dir=True)
                for entry in self._list(path, recursive=False):
                    self._call("delete", entry.path, "recursive")
            case DeleteFile(path):
                self._require(path, is_dir=False)
                self._call("delete", path, "")
            case Move(source, target):
                self._call("rename", source, target)
            case Copy(source, target):
                self._copy(source, target)
        return []

    def open_reader(self, path: str) -> "HadoopReader":
        return HadoopReader(self, path)

    def open_writer(self, path: str, append: bool) -> "HadoopWriter":
        if (entry := self._find(path)) and entry.is_dir:
            raise IsADirectoryError(errno.EISDIR, "This is a folder, not a file", self._root + path)
        session, _ = self.begin("append" if append else "create", path, hidden_path(posixpath.dirname(path)))
        commit = ["commit-append" if append else "commit", self._scheme, self._authority, path]
        return HadoopWriter(self, path, session, commit)

    def begin(self, command: str, path: str, *more: str) -> tuple[Session, list[str]]:
        """Returns the answer, with the session, which stays open."""
        with self.naming(path):
            return routes.attempt(
                self._root, lambda session: session.call(command, self._scheme, self._authority, path, *more)
            )

    @contextmanager
    def naming(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            code = errno.EACCES if error.errno == NO_CREDENTIALS else error.errno or errno.EIO
            raise OSError(code, error.strerror or str(error), self._root + path) from None

    def _call(self, command: str, path: str, *more: str) -> list[str]:
        session, answer = self.begin(command, path, *more)
        session.close()
        return answer

    def _find(self, path: str) -> FileEntry | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            [entry] = _entries(self._call("stat", path))
            return FileEntry(path, entry.is_dir, entry.size, entry.mtime_ns)
        return None

    def _require(self, path: str, is_dir: bool) -> None:
        [entry] = _entries(self._call("stat", path))
        if is_dir and not entry.is_dir:
            raise NotADirectoryError(errno.ENOTDIR, "This is a file, not a folder", self._root + path)
        if entry.is_dir and not is_dir:
            raise IsADirectoryError(errno.EISDIR, "This is a folder, not a file", self._root + path)

    def _list(self, folder: str, recursive: bool) -> Iterator[FileEntry]:
        for entry in _entries(self._call("list", folder)):
            name = posixpath.basename(entry.path)
            path = posixpath.join(folder, name)
            if not name.startswith(HIDDEN_PREFIX):
                yield FileEntry(path, entry.is_dir, entry.size, entry.mtime_ns)
                if recursive and entry.is_dir:
                    with suppress(FileNotFoundError):  # it was deleted meanwhile
                        yield from self._list(path, recursive)
            elif time.time() - entry.mtime_ns / 1e9 > ABANDONED_AFTER_S:  # its gateway was killed
                with suppress(OSError):
                    self._call("delete", path, "")

    def _copy(self, source: str, target: str) -> None:
        with self.open_reader(source) as reader:
            writer = self.open_writer(target, append=False)
            try:
                while chunk := reader.read(COPY_BYTES):
                    writer.write(chunk)
                writer.commit()
            finally:
                writer.discard()


def _entries(words: list[str]) -> Iterator[FileEntry]:
    for start in range(0, len(words), _WORDS_PER_ENTRY):
        path, kind, size, modified_ms = words[start : start + _WORDS_PER_ENTRY]
        yield FileEntry(path, kind == "folder", int(size), int(modified_ms) * 10**6)


class HadoopReader(SeekableReader):
    """If the gateway dies, it goes on with the next, unless the file has changed."""

    def __init__(self, folder: HadoopFolder, path: str) -> None:
        self._folder = folder
        self._path = path
        self._session: Session | None = None
        self._session, self._version = folder.begin("open", path)
        super().__init__(next(_entries(self._version)).size)

    def _read_at(self, offset: int, buffer: memoryview) -> None:
        with suppress(ConnectionError):
            self._try_read(offset, buffer)
            return
        self._try_read(offset, buffer)

    def _try_read(self, offset: int, buffer: memoryview) -> None:
        session = self._session or self._reopen()
        self._session = None
        try:
            with self._folder.naming(self._path):
                session.call("read", offset, len(buffer), into=buffer)
        except BaseException:
            session.close()  # the next read would get the rest of this one's bytes
            raise
        self._session = session

    def _reopen(self) -> Session:
        session, version = self._folder.begin("open", self._path)
        if version != self._version:
            with closing(session), self._folder.naming(self._path):
                raise OSError(errno.ESTALE, "This file has changed while it was read")
        return session

    def close(self) -> None:
        if self._session:
            self._session.close()
        super().close()


class HadoopWriter:
    """Small writes are gathered. A failure shows at `sync` or `commit`."""

    def __init__(self, folder: HadoopFolder, path: str, session: Session, commit: list[str]) -> None:
        self._folder = folder
        self._path = path
        self._session = session
        self._commit = commit
        self._gathered = bytearray()

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        if len(self._gathered) + len(view) <= GATHER_BYTES:
            self._gathered += view
            return
        with self._folder.naming(self._path):
            self._send_gathered()
            for start in range(0, len(view), _MAX_FRAME_BYTES):
                self._session.write(view[start : start + _MAX_FRAME_BYTES])

    def sync(self) -> None:
        self._finish("sync")

    def commit(self) -> None:
        with closing(self._session):
            self._finish(*self._commit)

    def discard(self) -> None:
        self._session.close()

    def _finish(self, *command: str) -> None:
        with self._folder.naming(self._path):
            self._send_gathered()
            self._session.call(*command)

    def _send_gathered(self) -> None:
        if self._gathered:
            self._session.write(self._gathered)
            self._gathered = bytearray()
