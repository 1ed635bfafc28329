"""Spells the folders of a partitioned Parquet write so that Spark reads their keys right. It runs in the write's tasks.

Arrow escapes each UTF-8 byte of `é`, as `%C3%A9`, and has no option against that. Spark takes each escape for a whole
character, and reads `Ã©`. Both read `é` itself correctly, which is also what Spark writes.
"""

import re
import urllib.parse
from typing import Any

import pyarrow.fs

_BEYOND_ASCII = re.compile("(%[89A-F][0-9A-F])+")


def readable_by_spark(filesystem: pyarrow.fs.PyFileSystem, keys: list[str]) -> pyarrow.fs.PyFileSystem:
    return pyarrow.fs.PyFileSystem(_Respelling(filesystem.handler, keys))


@pyarrow.fs.FileSystemHandler.register
class _Respelling:
    """Changes the two calls by which Arrow writes. Renaming afterwards would copy every file of an object store."""

    def __init__(self, handler: pyarrow.fs.FileSystemHandler, keys: list[str]) -> None:
        self._handler = handler
        self._prefixes = tuple(f"{key}=" for key in keys)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)

    def create_dir(self, path: str, recursive: bool) -> None:
        self._handler.create_dir(self._respelled(path), recursive)

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return self._handler.open_output_stream(self._respelled(path), metadata)

    def _respelled(self, path: str) -> str:
        return "/".join(_unescaped(name) if name.startswith(self._prefixes) else name for name in path.split("/"))


def _unescaped(name: str) -> str:
    return _BEYOND_ASCII.sub(lambda escapes: urllib.parse.unquote(escapes[0]), name)
