"""Uploads a node's own files, such as a checkpoint, to the storage folder."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow.fs

from ..wire.messages.storage import CreateDir
from .folder import Folder
from .remote_folder import RemoteFolder

CHUNK_BYTES = 2**20
PARALLEL_FILES = 8  # as in PyArrow


def upload(folder: Folder | RemoteFolder, source: str, destination: str) -> None:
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


def _upload_file(folder: Folder | RemoteFolder, source: str, destination: str) -> None:
    buffer = memoryview(bytearray(CHUNK_BYTES))
    with open(source, "rb", buffering=0) as file:
        writer = folder.open_writer(destination, append=False)
        try:
            while count := file.readinto(buffer):
                writer.write(buffer[:count])
            writer.commit()
        finally:
            writer.discard()
