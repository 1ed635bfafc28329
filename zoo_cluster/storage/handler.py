"""PyArrow's calls to a file system, turned into those of a `Folder`, wherever that is."""

import io
import os
from typing import Any

import pyarrow
from pyarrow.fs import FileInfo, FileSelector, FileSystemHandler, FileType

from ..wire.messages.storage import Copy, CreateDir, DeleteDir, DeleteFile, EmptyDir, FileEntry, ListDir, Move, Stat
from . import writing
from .writing import AnyFolder, OutputStream

READ_AHEAD_BYTES = 2**16
PATHS_PER_STAT = 500


class FolderHandler(FileSystemHandler):
    """A subclass says which folder has a path. A relative path starts at `root`."""

    def __init__(self, root: str) -> None:
        self._root = root

    def _folder(self, *paths: str) -> AnyFolder:
        raise NotImplementedError

    def _folder_to_list(self, base_dir: str, recursive: bool) -> AnyFolder:
        return self._folder(base_dir)

    def _folder_to_append(self, path: str) -> AnyFolder:
        return self._folder(path)

    def get_type_name(self) -> str:
        return "zoo_cluster"

    def normalize_path(self, path: str) -> str:
        return os.path.normpath(self._absolute(path))

    def get_file_info(self, paths: list[str]) -> list[FileInfo]:
        absolute_paths = [self._absolute(path) for path in paths]
        found = {}
        for start in range(0, len(paths), PATHS_PER_STAT):
            page = absolute_paths[start : start + PATHS_PER_STAT]
            for entry in self._folder(*page).run(Stat(page)):
                found[entry.path] = entry
        return [_file_info(path, found.get(self._absolute(path))) for path in paths]

    def get_file_info_selector(self, selector: FileSelector) -> list[FileInfo]:
        base_dir = self._absolute(selector.base_dir)
        try:
            entries = self._folder_to_list(base_dir, selector.recursive).run(ListDir(base_dir, selector.recursive))
        except FileNotFoundError:
            if selector.allow_not_found:
                return []
            raise
        # Callers cut the base folder off each path, so it must be spelled as they spelled it.
        return [_file_info(selector.base_dir + entry.path.removeprefix(base_dir), entry) for entry in entries]

    def create_dir(self, path: str, recursive: bool) -> None:
        self._folder(path).run(CreateDir(self._absolute(path), recursive))

    def delete_dir(self, path: str) -> None:
        self._folder(path).run(DeleteDir(self._absolute(path)))

    def delete_dir_contents(self, path: str, missing_dir_ok: bool = False) -> None:
        try:
            self._folder(path).run(EmptyDir(self._absolute(path)))
        except FileNotFoundError:
            if not missing_dir_ok:
                raise

    def delete_root_dir_contents(self) -> None:
        self.delete_dir_contents(self._root)

    def delete_file(self, path: str) -> None:
        self._folder(path).run(DeleteFile(self._absolute(path)))

    def move(self, src: str, dest: str) -> None:
        self._folder(src, dest).run(Move(self._absolute(src), self._absolute(dest)))

    def copy_file(self, src: str, dest: str) -> None:
        self._folder(src, dest).run(Copy(self._absolute(src), self._absolute(dest)))

    def open_input_stream(self, path: str) -> pyarrow.NativeFile:
        return self.open_input_file(path)

    def open_input_file(self, path: str) -> pyarrow.NativeFile:
        reader = self._folder(path).open_reader(self._absolute(path))
        return pyarrow.PythonFile(_InputStream(reader, READ_AHEAD_BYTES), mode="r")

    def open_output_stream(self, path: str, metadata: object) -> pyarrow.NativeFile:
        writer = self._folder(path).open_writer(self._absolute(path), append=False)
        return pyarrow.PythonFile(OutputStream(path, writer), mode="w")

    def open_append_stream(self, path: str, metadata: object) -> pyarrow.NativeFile:
        writer = self._folder_to_append(path).open_writer(self._absolute(path), append=True)
        return pyarrow.PythonFile(OutputStream(path, writer), mode="w")

    def upload(self, local_path: str, path: str) -> None:
        writing.upload(self._folder(path), local_path, self._absolute(path))

    def _absolute(self, path: str) -> str:
        return os.path.join(self._root, path)


class _InputStream(io.BufferedReader):
    def read(self, size: Any = None) -> Any:
        """Reads into Arrow's pool, which reuses its pages. New bytes for each of Ray's large chunks are much slower."""
        buffer = pyarrow.allocate_buffer(size, resizable=True)
        buffer.resize(self.readinto(buffer))
        return buffer


def _file_info(path: str, entry: FileEntry | None) -> FileInfo:
    if entry is None:
        return FileInfo(path, FileType.NotFound)
    if entry.is_dir:
        return FileInfo(path, FileType.Directory, mtime_ns=entry.mtime_ns)
    return FileInfo(path, FileType.File, mtime_ns=entry.mtime_ns, size=entry.size)
