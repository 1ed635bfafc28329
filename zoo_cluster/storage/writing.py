"""Writes to a program's files so that a failure is never taken for success. It runs in whichever process writes.

Ray stores a checkpoint with `pyarrow.fs.copy_files`. With a file system in Python, that copies each chunk twice, sends
nothing while it reads, and ignores an error from `close`. So on a node `upload` takes its place. Where it is still
used, `OutputStream` has each of its writes wait for the disk.
"""

import functools
import logging
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow.fs

from ..node.ray import patches
from ..wire.messages.storage import CreateDir
from .folder import Folder, StagedFile
from .hadoop.folder import HadoopFolder, HadoopWriter
from .remote import RemoteFolder, RemoteWriter

MIN_COPY_CHUNK_BYTES = 2**20  # the default of pyarrow.fs.copy_files; Ray's chunks are larger
logger = logging.getLogger("zoo_cluster")
CHUNK_BYTES = 2**20
PARALLEL_FILES = 8  # as in PyArrow
AnyFolder = Folder | RemoteFolder | HadoopFolder


class OutputStream:
    """Commits its file when it is closed, unless a write has failed.

    It is no io.IOBase, which closes itself when it is collected: that would commit the half of a failed copy.

    PyArrow's own copy_files ignores an error from `close`. It writes large chunks, and then the rest.
    While a stream's writes look like that, each waits for the disk, so a full one fails a `write`.
    """

    def __init__(self, path: str, writer: StagedFile | RemoteWriter | HadoopWriter) -> None:
        self._path = path
        self._writer = writer
        self._may_be_a_copy = True
        self._failure: str | None = None
        self.closed = False

    def write(self, data: Any) -> None:
        self._raise_if_failed()
        chunk = memoryview(data)
        try:
            self._writer.write(chunk)
            if self._may_be_a_copy:
                self._writer.sync()
        except BaseException as error:
            self._failure = str(error)
            self._writer.discard()
            raise
        if len(chunk) < MIN_COPY_CHUNK_BYTES:
            self._may_be_a_copy = False

    def flush(self) -> None:
        """Does nothing, because nobody can read the file before it is closed."""

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._raise_if_failed()
        try:
            self._writer.commit()
        except OSError as error:
            logger.error("%s was not stored: %s", self._path, error)  # for copy_files, this is all that shows
            raise

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise OSError(f"An earlier write failed: {self._failure}")

    def __del__(self) -> None:
        if not self.closed and self._failure is None:
            self._writer.discard()
            warnings.warn(f"{self._path} was never closed, so it is not stored.", stacklevel=1)


def upload(folder: AnyFolder, source: str, destination: str) -> None:
    """Copies a file, or all that is in a folder. Both paths are absolute."""
    if not os.path.isdir(source):
        _upload_file(folder, source, destination)
        return
    folder.run(CreateDir(destination, recursive=True))
    files = {}
    for info in pyarrow.fs.LocalFileSystem().get_file_info(pyarrow.fs.FileSelector(source, recursive=True)):
        target = os.path.join(destination, os.path.relpath(info.path, source))
        if info.type == pyarrow.fs.FileType.Directory:
            folder.run(CreateDir(target, recursive=True))
        elif info.is_file:
            files[info.path] = target
    with ThreadPoolExecutor(PARALLEL_FILES, "zoo_cluster-upload") as threads:
        for _ in threads.map(functools.partial(_upload_file, folder), files.keys(), files.values()):
            pass  # this raises the first error


def _upload_file(folder: AnyFolder, source: str, destination: str) -> None:
    buffer = memoryview(bytearray(CHUNK_BYTES))
    with open(source, "rb", buffering=0) as file:
        writer = folder.open_writer(destination, append=False)
        try:
            while count := file.readinto(buffer):
                writer.write(buffer[:count])
            writer.commit()
        finally:
            writer.discard()


@functools.cache
def divert_to(handler_class: Any) -> None:
    """Has that class's `upload` copy local files to its file systems. Every other copy stays PyArrow's."""
    if not patches.CHECKPOINT_UPLOAD.available():
        return
    plain_copy_files = pyarrow.fs.copy_files

    @functools.wraps(plain_copy_files)
    def copy_files(
        source: Any, destination: Any, source_filesystem: Any = None, destination_filesystem: Any = None, **options: Any
    ) -> None:
        handler: Any = getattr(destination_filesystem, "handler", None)
        is_local = source_filesystem is None or isinstance(source_filesystem, pyarrow.fs.LocalFileSystem)
        if isinstance(handler, handler_class) and is_local and os.path.exists(source):
            handler.upload(os.path.abspath(source), os.fspath(destination))
        else:
            plain_copy_files(source, destination, source_filesystem, destination_filesystem, **options)

    pyarrow.fs.copy_files = copy_files
